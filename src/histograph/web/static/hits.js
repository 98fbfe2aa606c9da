// A search's filters and its gallery, on whichever page it is made.
import { api, picturePath, slideLink } from "./api.js";
import { choice, field, h, load, notice } from "./dom.js";
import { picture } from "./pictures.js";

export function filterControls(onchange) {
  const chosen = new Map();
  let k = "6";
  const element = h("div.row");
  load(element, async () => {
    const columns = Object.entries(await api("archive/filters")).map(([column, values]) =>
      field(column, choice([["", "Any"], ...values.map((value) => [value, value])], "", (value) => onchange(chosen.set(column, value)))));
    return [...columns, field("Hits", choice(["6", "12", "24"].map((each) => [each, each]), k, (value) => onchange((k = value))))];
  }, null);
  const values = () => ({ k, where: [...chosen].filter(([, value]) => value).map(([column, value]) => `${column}=${value}`) });
  return { element, values };
}

export function gallery({ hits, close_match: isClose, level, likely_duplicates: alike }) {
  if (!hits.length) return notice("No case matches", "Loosen the filters. A slide's own patient is always left out.");
  const cards = hits.map((hit, index) => {
    const heading = [
      hit.key ? picture("img", picturePath(hit.key, 300, hit.box), { alt: "" }) : h("div.absent.quiet", {}, "Not in the folders given"),
      h("strong", {}, `${index + 1}. ${hit.label || "No label"}`),
      hit.label && hit.label_of === "slide" && level !== "slide" && h("span.quiet", {}, " (slide's label)"),
      h("div", {}, hit.id),
    ];
    const details = [["distance", hit.distance.toFixed(2)], ["patient", hit.patient], ...Object.entries(hit.metadata)];
    return h("li", {},
      hit.key ? h("a", { href: slideLink(hit.key, hit.box) }, heading) : heading,
      details.map(([name, value]) => value && h("div.quiet", {}, `${name} ${value}`)));
  });
  return [isClose === false && h("p.caution", {}, "Nothing in the archive is close. These are only the least unlike."),
    alike.length > 0 && h("p.quiet", {}, `Left out, as they look like duplicates of the query: ${alike.join(", ")}.`),
    h("ol.hits", {}, cards)];
}
