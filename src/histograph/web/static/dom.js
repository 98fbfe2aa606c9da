// Building the page. Text only ever goes in as text: nothing here or elsewhere parses HTML.

export function h(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key === "style") Object.assign(element.style, value);
    else if (key in element && key !== "list") element[key] = value;
    else element.setAttribute(key, value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(2).filter((child) => child || child === 0));
  return element;
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const notice = (title, text) => h("div.notice", {}, h("strong", {}, title), text);
export const problem = (error) => h("p.problem", { role: "alert" }, error.message ?? error);
export const loading = (text = "Loading") => h("div.notice", { role: "status" }, h("progress"), h("p", {}, `${text}…`));
export const meter = (share) => [h("span.meter", {}, h("span", { style: { width: percent(share) } })), percent(share)];
export const flags = (reasons) => reasons.map((reason) => h("span.chip.flag", {}, `⚑ ${reason}`));
export const field = (text, control) => h("label", {}, text, control);

export function choice(options, chosen, onchange) {
  const items = options.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  return h("select", { onchange: (event) => onchange?.(event.target.value) }, items);
}

// Pairs of a class and its probability: an object would put names that are numbers first.
export function shares(probabilities) {
  const rows = probabilities.map(([name, share]) => h("tr", {}, h("td", {}, name), h("td", {}, meter(share))));
  return h("table.shares", {}, h("tbody", {}, rows));
}

const turns = new WeakMap();

// Shows `waiting`, and then what `build` gives or its error, unless a later call has taken the place.
export async function load(place, build, waiting = loading()) {
  const turn = Symbol();
  turns.set(place, turn);
  if (waiting) fill(place, waiting);
  const content = await build().catch(problem);
  if (turns.get(place) === turn) fill(place, content);
}
