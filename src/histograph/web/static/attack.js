// The attack page: choose an attack, and see the slide and its grade before and after.
import { api, pause, remember, send, slideLink } from "./api.js";
import { choice, field, fill, flags, h, loading, notice, problem, shares } from "./dom.js";
import { picture } from "./pictures.js";
import { boundsOf, zoomMap } from "./zoom.js";

const WIDEST_ZOOM = -3; // the difference is taken at full resolution, and averages away further out

export async function attackPage({ place, key, view, signal, overview }) {
  if (!overview.model || !overview.slides) return fill(place, notice("Nothing to attack", "Start the viewer with --slides and --model."));
  const [attacks, { rows }, own] = await Promise.all([api("attacks"), api("slides", { limit: 200 }), key && api(`slides/${key}`)]);
  const slides = new Map([own?.slide, ...rows].filter(Boolean).map((row) => [row.key, row.id]));
  const slide = choice([...slides], key);
  const [budget, tiles, about] = [h("input.short", { required: true }), h("input.short", { type: "number", min: 1, placeholder: "all" }), h("p.quiet")];
  const target = choice([["", "Any wrong class"], ...overview.classes.map((name) => [name, name])]);
  const describe = (name) => {
    const entry = attacks.find((each) => each.name === name);
    [budget.value, target.disabled] = [entry.budget, !entry.can_target];
    about.textContent = `${entry.name}: ${entry.summary} (${entry.knowledge} box). The budget is the ${entry.unit}.`;
  };
  const attack = choice(attacks.map(({ name }) => [name, name]), "pgd", describe);
  const run = h("button.primary", {}, "Run the attack");
  const outcome = h("div.panel", {}, notice("No attack yet", "It works on a copy. The slide itself is only read."));
  let shown = new AbortController();
  signal.addEventListener("abort", () => shown.abort());

  const follow = async (start) => {
    shown.abort();
    shown = new AbortController();
    run.disabled = true;
    fill(outcome, loading("Attacking. A large slide, or a model that resists, can take many minutes"));
    try {
      let state = await start;
      if (!signal.aborted) remember({ run: state.id });
      for (; !state.result && !state.error && !signal.aborted; state = await api(`attacks/${state.id}`)) await pause(500);
      if (state.error) throw new Error(state.error);
      const details = await api(`slides/${state.key}`);
      if (!signal.aborted) showOutcome(outcome, state, details, overview.classes, shown.signal);
    } catch (error) {
      fill(outcome, problem(error));
    }
    run.disabled = false;
  };
  const onsubmit = (event) => {
    event.preventDefault();
    const aim = (!target.disabled && target.value) || null;
    follow(send("attacks", { key: slide.value, attack: attack.value, budget: budget.value, target: aim, tiles: tiles.value || null }));
  };
  const fields = [field("Slide", slide), field("Attack", attack), field("Budget", budget), field("Target", target), field("Tiles", tiles)];
  fill(place, h("div.page", {}, h("h1", {}, "Attack a slide"), h("form.panel", { onsubmit }, h("div.row", {}, fields, run), about), outcome));
  describe(attack.value);
  if (view.run) follow(api(`attacks/${encodeURIComponent(view.run)}`));
}

function showOutcome(place, { id, key, attack, result, gain, tile_side: side }, slide, classes, signal) {
  const moved = result.before !== result.after;
  const headline = moved ? `The grade moved from ${result.before} to ${result.after || "no grade"}` : `The grade stayed ${result.before}`;
  const column = (title, content, probabilities) =>
    h("div", {}, h("h2", {}, title), content, probabilities && shares(classes.map((name) => [name, probabilities[name]])));
  const maps = gain ? [1, 2, 3].map(() => h("div.map")) : [];
  fill(place,
    h("p.grade", {}, headline),
    h("p", {}, h("a", { href: slideLink(key) }, slide.slide.id), ` under ${attack}. `,
      result.review ? ["It is referred for review: ", flags(result.review.split("; "))] : result.review === "" && "It is not referred for review."),
    h("div.triptych", {},
      column("Clean", maps[0], result.probabilities_before),
      column("Attacked", maps[1], result.probabilities_after),
      gain ? column(`Difference × ${gain}`, maps[2]) : column("The graph", picture("img", `attacks/${id}/picture.png`, { alt: "The graph before and after", style: { width: "100%" } }))));
  const folders = [`slides/${key}/tiles`, `attacks/${id}/attacked`, `attacks/${id}/difference`];
  const views = maps.map((element, index) => zoomMap(element, slide, folders[index], signal, { side: index ? side : slide.tile_side, minZoom: WIDEST_ZOOM }));
  let following = false;
  for (const map of views) {
    map.setView(boundsOf(result.changed_place ?? slide.bounds).getCenter(), 0);
    map.on("move", () => {
      if (following) return;
      following = true;
      for (const other of views) if (other !== map) other.setView(map.getCenter(), map.getZoom(), { animate: false });
      following = false;
    });
  }
}
