// Downloads. Following a link to one that fails would replace the page with its error.
import { api } from "./api.js";
import { h, problem } from "./dom.js";

export function exportLink(path, text, name, classes = "") {
  let failure = null;
  const link = h(`a.button${classes}`, { href: `api/${path}` }, text);
  link.onclick = async (event) => {
    event.preventDefault();
    failure?.remove();
    try {
      const href = URL.createObjectURL(await api(path));
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    } catch (error) {
      link.parentElement.after((failure = problem(error)));
    }
  };
  return link;
}
