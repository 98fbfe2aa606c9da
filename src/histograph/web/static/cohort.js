// The cohort page. The server sorts, filters and pages, so its size does not matter here.
import { api, picturePath, remember, slideLink } from "./api.js";
import { choice, count, field, fill, flags, h, load, meter, notice, problem } from "./dom.js";
import { exportButton } from "./exports.js";
import { grade } from "./grading.js";
import { picture } from "./pictures.js";

const PAGE = 50;
const COLUMNS = { name: "Slide", grade: "Grade", confidence: "Confidence", review: "Review" };
const SHOWN = [["all", "All slides"], ["referred", "Referred for review"], ["graded", "Graded"], ["ungraded", "Not graded"], ["failed", "Failed"]];

export function cohortPage({ place, view, signal, overview }) {
  if (!overview.slides) return fill(place, notice("No slides", "Start the viewer with --slides and a folder of slides or images."));
  const [summary, body, pager, message] = [h("p.quiet"), h("tbody"), h("span.quiet"), h("div")];
  const rows = new Map(); // kept while unchanged, so that progress takes neither the focus nor a picture away
  const change = (changes) => {
    Object.assign(view, { offset: null }, changes);
    remember(view);
    refresh();
  };
  const turn = (text, step) => h("button", { onclick: () => change({ offset: Number(view.offset ?? 0) + step }) }, text);
  const [previous, next] = [turn("Previous", -PAGE), turn("Next", PAGE)];
  const gradeAll = h("button.primary", { onclick: () => grade(null) }, "Grade all ungraded");
  const headers = Object.entries(COLUMNS).map(([sort, text]) => {
    const onclick = () => change({ sort, descending: (view.sort ?? "name") === sort && !view.descending ? "true" : null });
    return h("th", { scope: "col", "data-sort": sort }, h("button", { onclick }, text));
  });

  let asked = 0;
  const refresh = () =>
    load(message, async () => {
      const mine = ++asked;
      const found = await api("slides", { ...view, limit: PAGE });
      if (mine !== asked) return null;
      const offset = Number(view.offset ?? 0);
      const shown = found.rows.map((row) => {
        const known = JSON.stringify(row);
        if (rows.get(row.key)?.known !== known) rows.set(row.key, { known, element: slideRow(row, overview) });
        return rows.get(row.key).element;
      });
      [...body.children].filter((row) => !shown.includes(row)).forEach((row) => row.remove());
      shown.forEach((row, index) => body.children[index] === row || body.insertBefore(row, body.children[index] ?? null));
      for (const header of headers) {
        header.ariaSort = header.dataset.sort !== (view.sort ?? "name") ? null : view.descending ? "descending" : "ascending";
      }
      summary.textContent = count(overview.slides, "slide") + (overview.model ? ` · ${found.graded} graded by ${overview.model} · ${found.referred} referred for review` : "");
      pager.textContent = found.rows.length ? `${offset + 1}–${offset + found.rows.length} of ${found.matching}` : "";
      [previous.disabled, next.disabled, gradeAll.disabled] = [!offset, offset + PAGE >= found.matching, found.graded === overview.slides];
      return found.rows.length ? null : notice("No slide matches", "Change or clear the filters.");
    }, null);

  const name = h("input", { type: "search", value: view.name ?? "", oninput: () => change({ name: name.value }) });
  const grades = [["", "Any grade"], ...(overview.classes ?? []).map((each) => [each, each])];
  fill(place, h("div.page", {},
    h("div.row", {}, h("div", {}, h("h1", {}, "Cohort"), summary), overview.model && [
      exportButton("training.html", "Training report", "report.html", ".apart"),
      exportButton("predictions.csv", "Export grades", "predictions.csv"),
      gradeAll,
    ]),
    overview.left_out.length > 0 && h("details.caution", {}, h("summary", {}, `${count(overview.left_out.length, "file")} left out`), overview.left_out.map((why) => h("p", {}, why))),
    h("div.row", {},
      field("Name", name),
      overview.model && field("Grade", choice(grades, view.grade, (value) => change({ grade: value }))),
      field("Show", choice(SHOWN, view.show, (show) => change({ show }))),
      h("div.apart", {}, pager), previous, next),
    h("div.panel.flush", {}, h("table.cohort", {}, h("thead", {}, h("tr", {}, h("th", { "aria-label": "Picture" }), headers)), body), message)));
  addEventListener("graded", refresh, { signal });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === name) return;
    event.preventDefault();
    name.focus();
  }, { signal });
  return refresh();
}

function slideRow({ key, id, state, grade: found, error }, overview) {
  const rest = h("td", { colSpan: 3 });
  const thumbnail = picture("img.thumbnail", picturePath(key, 212), { alt: "" }, (_, reason) => error || rest.prepend(problem(reason)));
  const row = h("tr", {}, h("td", {}, thumbnail), h("td", {}, h("a", { href: slideLink(key) }, id)));
  if (state === "graded") {
    const review = found.review?.length ? flags(found.review) : h("span.quiet", {}, found.review ? "None" : "");
    row.append(h("td", {}, h("span.chip", {}, found.prediction)), h("td", {}, meter(found.probabilities[found.prediction])), h("td", {}, review));
  } else {
    const button = overview.model ? h("button", { onclick: () => grade([key]) }, "Grade") : h("span.quiet", {}, "No model was given");
    row.append(fill(rest, state === "grading" ? h("span.quiet", {}, "Grading…") : [error && problem(error), button]));
  }
  return row;
}
