// What is drawn over a slide. A score is one pixel of a small picture, so the number of tiles hardly matters.
import { api } from "./api.js";
import { h } from "./dom.js";
import { boundsOf } from "./zoom.js";

const VIRIDIS = [[68, 1, 84], [71, 45, 123], [59, 82, 139], [44, 114, 142], [33, 145, 140], [40, 174, 128], [94, 201, 98], [173, 220, 48], [253, 231, 37]];
const SIDE = 256;
const FEWEST_PX_A_NODE = 12;
const BUCKET_TILES = 16;

// Each is [name, title, make]; `make` gives the layer and its legend.
export function overlaysOf(slide, scores, classes) {
  const { key } = slide.slide;
  const scored = (name, title, values) => [name, title, async () => [scoreLayer(scores, values), ramp(title)]];
  return [
    ["none", "None", async () => [null, null]],
    ["tissue", "Tissue", async () => [pictureLayer(await createImageBitmap(await api(`slides/${key}/tissue.png`)), slide.bounds), "Green is tissue"]],
    ...(scores ? [
      scored("heat", `Looks like ${scores.heat_means}`, scores.heat),
      ...classes.map((name, index) => scored(`class-${index}`, `Evidence for ${name}`, scores.by_class[index])),
      ["graph", "Tile graph", async () => [graphLayer(scores, await api(`slides/${key}/edges`)), "Tiles and their edges. Zoom in if none show."]],
      ...(scores.tamper ? [scored("tamper", "Looks tampered with", scores.tamper)] : []),
    ] : []),
  ];
}

function colour(value) {
  const place = Math.min(Math.max(value, 0), 1) * (VIRIDIS.length - 1);
  const below = Math.min(Math.floor(place), VIRIDIS.length - 2);
  return VIRIDIS[below].map((channel, index) => channel + (place - below) * (VIRIDIS[below + 1][index] - channel));
}

function ramp(title) {
  const backgroundImage = `linear-gradient(to right, ${VIRIDIS.map((rgb) => `rgb(${rgb})`)})`;
  return [title, h("div.ramp", { style: { backgroundImage } }, h("span", {}, "0"), h("span", {}, "1"))];
}

// `paint` draws in level-0 pixels, and is told the part that it must cover.
function canvasLayer(box, paint) {
  const layer = L.gridLayer({ tileSize: SIDE, bounds: boundsOf(box), minZoom: -30, zIndex: 2, updateInterval: 60 });
  layer.createTile = ({ x, y, z }) => {
    const canvas = h("canvas.overlay", { width: SIDE, height: SIDE });
    const context = canvas.getContext("2d");
    const scale = 2 ** z;
    context.setTransform(scale, 0, 0, scale, -x * SIDE, -y * SIDE);
    paint(context, (x * SIDE) / scale, (y * SIDE) / scale, SIDE / scale, scale);
    return canvas;
  };
  return layer;
}

function pictureLayer(picture, box) {
  return canvasLayer(box, (context, left, top, span, scale) => {
    context.imageSmoothingEnabled = (box[2] / picture.width) * scale < 1;
    context.drawImage(picture, ...box);
  });
}

function extentOf({ x, y, side }) {
  const [[left, right], [top, bottom]] = [x, y].map((values) => [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))));
  return [left, top, right - left + side, bottom - top + side];
}

function scoreLayer(scores, values) {
  const box = extentOf(scores);
  const [width, height] = box.slice(2).map((length) => Math.round(length / scores.side));
  const pixels = new ImageData(width, height);
  values.forEach((value, tile) => {
    const [column, row] = [scores.x[tile] - box[0], scores.y[tile] - box[1]].map((offset) => Math.round(offset / scores.side));
    pixels.data.set([...colour(value), 255], 4 * (row * width + column));
  });
  const picture = h("canvas", { width, height });
  picture.getContext("2d").putImageData(pixels, 0, 0);
  return pictureLayer(picture, box);
}

function graphLayer(scores, [from, to]) {
  const { side } = scores;
  const [x, y] = [scores.x, scores.y].map((corners) => corners.map((corner) => corner + side / 2));
  const buckets = new Map();
  const eachBucket = (left, top, right, bottom, use) => {
    const [x0, y0, x1, y1] = [left, top, right, bottom].map((edge) => Math.floor(edge / (BUCKET_TILES * side)));
    for (let column = x0; column <= x1; column++) for (let row = y0; row <= y1; row++) use(row * 65536 + column);
  };
  from.forEach((a, edge) => {
    const b = to[edge];
    eachBucket(Math.min(x[a], x[b]), Math.min(y[a], y[b]), Math.max(x[a], x[b]), Math.max(y[a], y[b]), (bucket) => {
      if (!buckets.has(bucket)) buckets.set(bucket, []);
      buckets.get(bucket).push(edge);
    });
  });
  return canvasLayer(extentOf(scores), (context, left, top, span, scale) => {
    if (side * scale < FEWEST_PX_A_NODE) return;
    const [lines, dots] = [new Path2D(), new Set()];
    eachBucket(left - side, top - side, left + span + side, top + span + side, (bucket) => {
      for (const edge of buckets.get(bucket) ?? []) {
        lines.moveTo(x[from[edge]], y[from[edge]]);
        lines.lineTo(x[to[edge]], y[to[edge]]);
        dots.add(from[edge]).add(to[edge]);
      }
    });
    const size = Math.min(side / 4, 9 / scale);
    Object.assign(context, { strokeStyle: "#003a70", fillStyle: "#003a70", lineWidth: Math.min(side / 24, 2 / scale) });
    context.stroke(lines);
    for (const tile of dots) context.fillRect(x[tile] - size / 2, y[tile] - size / 2, size, size);
  });
}
