// Choosing the page for an address.
import { address, api } from "./api.js";
import { attackPage } from "./attack.js";
import { cohortPage } from "./cohort.js";
import { fill, h, loading, notice, problem } from "./dom.js";
import { watchGrading } from "./grading.js";
import { searchPage } from "./search.js";
import { slidePage } from "./slide.js";
import { takeTokenFromAddress } from "./token.js";

const PAGES = { cohort: cohortPage, slide: slidePage, search: searchPage, attack: attackPage };
const overview = takeTokenFromAddress().then(() => api("overview"));
let leaving = new AbortController();

async function show() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const { page, key, view } = address();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.pages.includes(page) ? "page" : null;
  const place = h("div", { style: { height: "100%" } }, loading());
  fill(document.querySelector("main"), place);
  try {
    if (!Object.hasOwn(PAGES, page)) fill(place, notice("There is no such page", h("a", { href: "#/" }, "Go to the cohort")));
    else await PAGES[page]({ place, key, view, signal, overview: await overview });
  } catch (error) {
    fill(place, h("div.page", {}, problem(error), !error.needsToken && h("a", { href: "#/" }, "Back to the cohort")));
  }
}

addEventListener("hashchange", show);
show();
overview.then(({ model }) => model && watchGrading(), () => {});
