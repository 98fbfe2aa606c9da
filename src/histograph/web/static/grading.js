// The progress of grading, in the header. Pages hear of each new grade through the event "graded".
import { api, pause, send } from "./api.js";
import { fill, h, problem } from "./dom.js";

const place = document.querySelector("#grading");
let watching = false;

export async function grade(keys) {
  await send("grading", { keys }).catch((error) => fill(place, problem(error)));
  dispatchEvent(new Event("graded"));
  watchGrading();
}

export async function watchGrading() {
  if (watching) return;
  watching = true;
  const text = h("span.quiet");
  const bar = h("progress", { "aria-label": "Grading" });
  const stop = h("button", { onclick: () => api("grading", {}, { method: "DELETE" }) }, "Stop");
  try {
    for (let seen = null; ; await pause(600)) {
      const { current, share, waiting, finished } = await api("grading");
      const total = finished + waiting + (current ? 1 : 0);
      if (finished !== seen && finished) dispatchEvent(new Event("graded"));
      if (finished === total) break;
      if (seen === null) fill(place, text, bar, stop);
      seen = finished;
      text.textContent = `Grading ${finished + 1} of ${total}`;
      bar.value = (finished + share) / total;
    }
    fill(place);
  } catch (error) {
    fill(place, problem(error));
  }
  watching = false;
}
