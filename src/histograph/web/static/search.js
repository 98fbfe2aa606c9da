// The search page: an image dropped in, its similar cases, and the map of the archive.
import { api, oneAtATime, slideLink } from "./api.js";
import { count, field, fill, h, load, loading, notice } from "./dom.js";
import { filterControls, gallery } from "./hits.js";

const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"];
const SHAPES = ["●", "▲", "■", "◆", "▼"];
const [WIDTH, HEIGHT, MARGIN] = [900, 760, 30];

export function searchPage({ place, overview }) {
  if (!overview.has_archive) return fill(place, notice("No archive", "Start the viewer with --archive. `histograph index add` makes one."));
  let image = null;
  const ask = oneAtATime();
  const [preview, chart] = [h("div"), h("div")];
  const results = h("div", {}, notice("No search yet", "Drop in an image, or open a slide and draw a box on it."));
  const mpp = h("input.short", { type: "number", min: 0.01, step: "any", placeholder: "from file", onchange: () => search() });
  const patient = h("input", { placeholder: "to leave out", onchange: () => search() });
  const filters = filterControls(() => search());
  const showMap = (level, hits) => load(chart, async () => scatter(await api("archive/map", { level }), hits), chart.firstChild ? null : loading());
  const search = () =>
    image && load(results, async () => {
      const options = { method: "POST", headers: { "Content-Type": "application/octet-stream" }, body: image };
      const found = await ask("search", { name: image.name, patient: patient.value.trim(), mpp: mpp.value, ...filters.values() }, options);
      showMap(found.level, found.hits);
      return gallery(found);
    }, loading("Searching"));
  const take = (file) => {
    if (!file) return;
    image = file;
    const picture = h("img", { src: URL.createObjectURL(file), alt: "The image searched for" });
    picture.onload = () => URL.revokeObjectURL(picture.src);
    picture.onerror = () => fill(preview, h("span.quiet", {}, file.name)); // few browsers show TIFF
    fill(preview, picture);
    search();
  };
  const chooser = h("input", { type: "file", hidden: true, accept: ".png,.jpg,.jpeg,.tif,.tiff", onchange: () => take(chooser.files[0]) });
  const drop = h("div.drop", {}, preview, h("div", {}, h("p", {}, "Drop a PNG, JPEG or TIFF image here."), h("button", { onclick: () => chooser.click() }, "Choose an image"), chooser));
  drop.ondragover = drop.ondragleave = drop.ondrop = (event) => {
    event.preventDefault();
    drop.classList.toggle("over", event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files[0]);
  };
  fill(place, h("div.page", {}, h("h1", {}, "Search the archive"), h("div.search", {},
    h("div.panel", {}, drop, h("div.row", {}, field("Pixel size, µm", mpp), field("Patient", patient), filters.element), results),
    h("div.panel", {}, h("h2", {}, "Map of the archive"), chart))));
  showMap("region", []);
}

function scatter({ points, level, total }, hits) {
  const labels = [...new Set(points.map((point) => point.label))].sort();
  const look = (label) => (label ? [COLOURS, SHAPES].map((all) => all[labels.filter(Boolean).indexOf(label) % all.length]) : ["#999", "·"]);
  const [across, down] = [["x", WIDTH], ["y", HEIGHT]].map(([axis, length]) => {
    const values = points.map((point) => point[axis]);
    const [least, most] = [Math.min(...values), Math.max(...values)];
    return (point) => MARGIN + ((point[axis] - least) / (most - least || 1)) * (length - 2 * MARGIN);
  });
  const canvas = h("canvas.scatter", { width: WIDTH, height: HEIGHT, role: "img", ariaLabel: "Each archived item, placed by its likeness to the others" });
  const context = Object.assign(canvas.getContext("2d"), { font: "20px sans-serif", textAlign: "center", textBaseline: "middle", lineWidth: 3 });
  for (const point of points) {
    const [fillStyle, shape] = look(point.label);
    Object.assign(context, { fillStyle }).fillText(shape, across(point), down(point));
  }
  for (const point of points.filter(({ id, box }) => hits.some((hit) => hit.id === id && `${hit.box}` === `${box}`))) {
    context.strokeRect(across(point) - 14, down(point) - 14, 28, 28);
  }
  const under = (event) => {
    const away = (point) => Math.hypot(across(point) - (event.offsetX * WIDTH) / canvas.clientWidth, down(point) - (event.offsetY * WIDTH) / canvas.clientWidth);
    const nearest = points.reduce((a, b) => (away(b) < away(a) ? b : a));
    return away(nearest) < 16 ? nearest : null;
  };
  canvas.onpointermove = (event) => {
    const point = under(event);
    canvas.title = point ? `${point.id}: ${point.label || "no label"}` : "";
    canvas.style.cursor = point?.key ? "pointer" : "";
  };
  canvas.onclick = (event) => {
    const point = under(event);
    if (point?.key) location.hash = slideLink(point.key, point.box);
  };
  const legend = labels.map((label) => h("span.key", {}, h("span", { style: { color: look(label)[0] } }, look(label)[1]), ` ${label || "no label"}`));
  const sample = points.length < total ? `A sample of ${count(total, level)}` : count(total, level);
  return [canvas, h("p", {}, legend), h("p.quiet", {}, `${sample}, on the two main axes of their features. Hits among them are boxed. Click one to open it.`)];
}
