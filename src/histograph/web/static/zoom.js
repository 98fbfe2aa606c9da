// Deep zoom. Map units are level-0 pixels, and zoom 0 shows them one to one.
import { picturePath } from "./api.js";
import { h } from "./dom.js";
import { picture, tileLayer } from "./pictures.js";

const PIXELS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
const OVERVIEW_PX = 170;

export const boundsOf = ([x, y, width, height]) => L.latLngBounds([y, x], [y + height, x + width]);
export const boxOf = (bounds) =>
  [bounds.getWest(), bounds.getSouth(), bounds.getEast() - bounds.getWest(), bounds.getNorth() - bounds.getSouth()].map(Math.round);

export function inset(map, position, element) {
  const control = L.control({ position });
  control.onAdd = () => element;
  L.DomEvent.disableClickPropagation(element);
  control.addTo(map);
  return element;
}

// `element` must be on the page already. `folder`, in the API, holds the tiles, as {power}/{column}/{row}.jpg.
export function zoomMap(element, slide, folder, signal, { side = slide.tile_side, minZoom = -slide.top_power - 1 } = {}) {
  const map = L.map(element, {
    crs: PIXELS, attributionControl: false, zoomSnap: 0, zoomDelta: 1, wheelPxPerZoomLevel: 45,
    minZoom, maxZoom: 2, maxBounds: boundsOf(slide.bounds).pad(0.5), boxZoom: false,
  });
  const topPower = Math.max(Math.ceil(Math.log2(Math.max(...slide.size) / side)), 0);
  const layer = tileLayer(`${folder}/{power}/{x}/{y}.jpg`, {
    power: ({ z }) => -z, tileSize: side, bounds: boundsOf([0, 0, ...slide.size]),
    minZoom, maxZoom: 2, minNativeZoom: -topPower, maxNativeZoom: 0, updateWhenZooming: false, updateInterval: 60,
  }).addTo(map);
  const fault = inset(map, "topleft", h("div.inset", { role: "alert" }));
  layer.on("tileerror", ({ error }) => (fault.textContent = error.needsToken ? error.message : "Part of this slide cannot be read."));
  if (slide.mpp) scaleBar(map, slide.mpp);
  signal.addEventListener("abort", () => map.off().stop().remove()); // stopping fires "moveend"
  return map;
}

function scaleBar(map, mpp) {
  const bar = h("div.scale");
  inset(map, "bottomleft", h("div.inset", {}, bar));
  map.on("zoom", () => {
    const micronsAPixel = mpp / 2 ** map.getZoom();
    const decade = 10 ** Math.floor(Math.log10(150 * micronsAPixel));
    const microns = decade * [5, 2, 1].find((step) => step * decade <= 150 * micronsAPixel);
    bar.style.width = `${microns / micronsAPixel}px`;
    bar.textContent = microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm`;
  });
}

export function addOverview(map, slide) {
  const [left, top, width, height] = slide.bounds;
  const scale = OVERVIEW_PX / Math.max(width, height);
  const frame = h("div");
  const whole = picture("img", picturePath(slide.slide.key, 2 * OVERVIEW_PX), { alt: "Overview", width: width * scale, height: height * scale });
  whole.onclick = (event) => map.panTo([top + event.offsetY / scale, left + event.offsetX / scale]);
  inset(map, "topright", h("div.inset.overview", {}, whole, frame));
  map.on("move", () => {
    const [x, y, across, down] = boxOf(map.getBounds());
    const pixels = (length) => `${length * scale}px`;
    Object.assign(frame.style, { left: pixels(x - left), top: pixels(y - top), width: pixels(across), height: pixels(down) });
  });
}

// Lets the user drag one box. `done` gets it, or null. Returns a function that cancels.
export function drawBox(map, done) {
  const element = map.getContainer();
  const ending = new AbortController();
  const outline = L.rectangle([[0, 0], [0, 0]], { color: "#0b5cad", weight: 2, dashArray: "5", interactive: false });
  let start = null;
  const end = (box) => {
    ending.abort();
    outline.remove();
    element.classList.remove("drawing");
    map.dragging.enable();
    done(box);
  };
  const on = (name, handle) => element.addEventListener(name, handle, { signal: ending.signal });
  element.classList.add("drawing");
  map.dragging.disable();
  on("pointerdown", (event) => {
    start = map.mouseEventToLatLng(event);
    element.setPointerCapture(event.pointerId);
    outline.setBounds([start, start]).addTo(map);
  });
  on("pointermove", (event) => start && outline.setBounds([start, map.mouseEventToLatLng(event)]));
  on("pointerup", () => start && end(boxOf(outline.getBounds()).map((value, index) => (index < 2 ? value : Math.max(value, 1)))));
  return () => end(null);
}
