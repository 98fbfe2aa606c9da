// Pictures from the API. An <img> cannot send a header, so each is fetched and then shown from memory.
import { api } from "./api.js";
import { h } from "./dom.js";

const addresses = new FinalizationRegistry((address) => URL.revokeObjectURL(address));

// It is fetched when it comes near the screen. `onfailure` gets the image and the error.
export function picture(tag, path, properties, onfailure = (image, error) => (image.alt = error.message)) {
  const image = h(tag, properties);
  const watcher = new IntersectionObserver((entries) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    watcher.disconnect();
    api(path).then((blob) => addresses.register(image, (image.src = URL.createObjectURL(blob))), (error) => onfailure(image, error));
  }, { root: document.querySelector("main"), rootMargin: "600px" });
  watcher.observe(image);
  return image;
}

// Leaflet's layer of tiles. A tile that leaves the view before it has come is no longer waited for.
export function tileLayer(path, options) {
  const layer = L.tileLayer(path, options);
  const requests = new WeakMap();
  layer.createTile = (place, done) => {
    // On a zoom, Leaflet drops the tiles that are not `complete`.
    const [tile, request] = [Object.assign(h("canvas"), { complete: false }), new AbortController()];
    requests.set(tile, request);
    api(layer.getTileUrl(place), {}, { signal: request.signal }).then(createImageBitmap).then((bitmap) => {
      Object.assign(tile, { width: bitmap.width, height: bitmap.height, complete: true });
      tile.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
      if (!request.signal.aborted) done(null, tile);
    }, (error) => request.signal.aborted || done(error, tile));
    return tile;
  };
  return layer.on("tileunload tileabort", ({ tile }) => requests.get(tile).abort());
}
