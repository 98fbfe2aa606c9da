// Downloads. They are buttons, since a link could not send the token without showing it.
import { api } from "./api.js";
import { h, problem } from "./dom.js";

export function exportButton(path, text, name, classes = "") {
  let failure = null;
  const button = h(`button${classes}`, {}, text);
  button.onclick = async () => {
    failure?.remove();
    try {
      const href = URL.createObjectURL(await api(path));
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      button.parentElement.after((failure = problem(error)));
    }
  };
  return button;
}
