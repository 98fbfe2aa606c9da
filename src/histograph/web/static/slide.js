// The slide page: the slide and its overlays, and beside it the grade and similar cases.
import { api, oneAtATime, picturePath, remember } from "./api.js";
import { choice, count, field, fill, flags, h, load, loading, problem, shares } from "./dom.js";
import { exportButton } from "./exports.js";
import { grade } from "./grading.js";
import { filterControls, gallery } from "./hits.js";
import { overlaysOf } from "./overlays.js";
import { picture } from "./pictures.js";
import { addOverview, boundsOf, boxOf, drawBox, inset, zoomMap } from "./zoom.js";

export async function slidePage({ place, key, view, signal, overview }) {
  const slide = await api(`slides/${key}`);
  if (signal.aborted) return;
  const canvas = h("div.map", { "aria-label": "The slide. Arrow keys pan; plus and minus zoom." });
  const [tools, similar, verdict, influential] = [h("div.row"), h("section"), h("div"), h("section")];
  const size = `${slide.size.join(" × ")} px · ${slide.mpp ? `${slide.mpp.toPrecision(3)} µm/px` : "scale unknown"}`;
  fill(place, h("div.slide", {}, tools, canvas, h("aside", {}, h("section", {}, h("h1", {}, slide.slide.id), h("span.quiet", {}, size)), similar, verdict, influential)));

  const map = zoomMap(canvas, slide, `slides/${key}/tiles`, signal);
  const outline = L.rectangle([[0, 0], [0, 0]], { color: "#d55e00", weight: 3, fill: false, interactive: false });
  const mark = (box) => {
    outline.setBounds(boundsOf(box)).addTo(map);
    remember({ box: box.join(",") });
  };
  const jump = (box) => {
    map.fitBounds(boundsOf(box).pad(0.6), { maxZoom: 0.5 });
    mark(box);
  };
  addOverview(map, slide);
  map.on("moveend", () => remember({ x: Math.round(map.getCenter().lng), y: Math.round(map.getCenter().lat), zoom: map.getZoom().toFixed(2) }));
  const [box, at] = [view.box?.split(",").map(Number), [view.y, view.x, view.zoom].map(Number)];
  const isBox = box?.length === 4 && box.every(Number.isFinite);
  if (at.every(Number.isFinite)) map.setView(at.slice(0, 2), at[2]);
  else map.fitBounds(isBox ? boundsOf(box).pad(0.6) : boundsOf(slide.bounds).pad(0.04), { maxZoom: 0.5 });
  if (isBox) mark(box);

  const overlay = overlayControls(map, slide, view, overview, signal);
  const shortcuts = { o: overlay.next, f: () => map.fitBounds(boundsOf(slide.bounds)) };
  fill(tools, overlay.controls, overview.has_archive && searchTools(map, key, similar, mark, shortcuts));
  addEventListener("keydown", (event) => {
    const isPlain = !(event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select"));
    if (isPlain && Object.hasOwn(shortcuts, event.key)) shortcuts[event.key]();
  }, { signal });
  canvas.focus({ preventScroll: true, focusVisible: false });

  let shown = null;
  const show = (row) => {
    if (row.state === shown) return;
    shown = row.state;
    fill(verdict, row.state === "graded" ? gradeSections(row, overview) : h("section", {}, h("h2", {}, "Grade"), ungraded(row, overview)));
    if (row.state !== "graded") return overlay.offer(null);
    load(influential, async () => {
      const scores = await api(`slides/${key}/scores`);
      overlay.offer(scores);
      const tiles = scores.most_influential.map((tile, rank) => {
        const tileBox = [scores.x[tile], scores.y[tile], scores.side, scores.side];
        return h("button", { onclick: () => jump(tileBox) }, picture("img", picturePath(key, 200, tileBox), { alt: `Go to tile ${rank + 1}` }));
      });
      return [h("h2", {}, "Tiles that mattered most"), h("div.tiles", {}, tiles)];
    }, loading("Finding the evidence"));
  };
  show(slide.slide);
  addEventListener("graded", () => shown === "graded" || api(`slides/${key}`).then((now) => show(now.slide), () => {}), { signal });
}

function ungraded({ key, state, error }, overview) {
  if (!overview.model) return h("p.quiet", {}, "Start the viewer with --model to grade slides.");
  if (state === "grading") return loading("Grading");
  return [error && problem(error), h("button.primary", { onclick: () => grade([key]) }, "Grade this slide")];
}

function gradeSections({ key, id, grade: found }, overview) {
  const probabilities = overview.classes.map((name) => [name, found.probabilities[name]]);
  return [
    h("section", {}, h("h2", {}, "Grade"), h("p.grade", {}, found.prediction), flags(found.review ?? []), shares(probabilities)),
    found.conformal_set && h("section", {},
      h("h2", {}, "Conformal set, 90%"), found.conformal_set.map((name) => h("span.chip", {}, name)),
      h("h2", { style: { marginTop: "12px" } }, "Certificate"),
      h("p", {}, "The tiles vote ", h("strong", {}, found.vote), found.certified_tiles ? `. No change to any ${count(found.certified_tiles, "tile")} alters that vote.` : ", too narrowly to certify."),
      found.vote !== found.prediction && h("p.quiet", {}, "The vote differs from the grade, and never overrides it. A small focus is outvoted.")),
    h("section", {}, h("div.row", {},
      exportButton(`slides/${key}/report.html`, "Report", `${id}.html`),
      exportButton(`slides/${key}/tiles.geojson`, "QuPath GeoJSON", `${id}.geojson`),
      h("a.button", { href: `#/attack/${key}` }, "Attack"))),
  ];
}

function overlayControls(map, slide, view, overview, signal) {
  const [legend, picker] = [inset(map, "bottomright", h("div.inset.legend")), h("select")];
  const opacity = h("input", { type: "range", min: 0, max: 1, step: 0.05, value: view.opacity ?? 0.5 });
  let [offered, layer, wanted] = [[], null, view.overlay ?? "heat"];
  const draw = () =>
    load(legend, async () => {
      const name = picker.value;
      layer?.remove();
      const [made, explanation] = await offered[picker.selectedIndex][2]();
      if (name !== picker.value || signal.aborted) return null;
      layer?.remove();
      layer = made?.setOpacity(Number(opacity.value)).addTo(map);
      return explanation;
    }, "Loading…");
  picker.onchange = () => {
    wanted = picker.value;
    remember({ overlay: wanted });
    draw();
  };
  opacity.oninput = () => layer?.setOpacity(Number(opacity.value));
  opacity.onchange = () => remember({ opacity: opacity.value });
  const offer = (scores) => {
    offered = overlaysOf(slide, scores, overview.classes);
    fill(picker, offered.map(([value, title]) => h("option", { value, selected: value === wanted }, title)));
    draw();
  };
  const next = () => {
    picker.selectedIndex = (picker.selectedIndex + 1) % offered.length;
    picker.onchange();
  };
  offer(null);
  return { controls: [field("Overlay", picker), field("Opacity", opacity)], offer, next };
}

function searchTools(map, key, place, mark, shortcuts) {
  let [box, cancel] = [null, null];
  const [results, ask] = [h("div"), oneAtATime()];
  const filters = filterControls(() => search(box));
  const close = h("button.apart", { onclick: () => fill(place) }, "Close");
  const search = (wanted) => {
    box = wanted;
    if (!place.contains(results)) fill(place, h("div.row", {}, h("h2", {}, "Similar cases"), close), filters.element, results);
    mark(box);
    load(results, async () => {
      const [x, y, width, height] = wanted;
      const found = await ask(`slides/${key}/search`, { x, y, width, height, ...filters.values() }, { method: "POST" });
      if (box === wanted && results.isConnected) mark(found.box);
      return gallery(found);
    }, loading("Searching"));
  };
  const button = h("button.apart", { ariaPressed: "false" }, "Draw a box to search");
  button.onclick = shortcuts.b = () => {
    if (cancel) return cancel();
    button.ariaPressed = "true";
    cancel = drawBox(map, (drawn) => {
      [cancel, button.ariaPressed] = [null, "false"];
      if (drawn) search(drawn);
    });
  };
  shortcuts.Escape = () => cancel?.();
  shortcuts.s = () => search(boxOf(map.getBounds()));
  return [button, h("button", { onclick: shortcuts.s }, "Search this view")];
}
