// The server, and the address that holds the view.
import { authorization } from "./token.js";

export function url(path, parameters = {}) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const query = new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")).toString();
  return query ? `${path}?${query}` : path;
}

export async function api(path, parameters, options = {}) {
  const headers = { ...options.headers, ...authorization() };
  const response = await fetch(url(`api/${path}`, parameters), { ...options, headers }).catch(() => {
    throw new Error("The viewer is not answering. Is `histograph serve` still running?");
  });
  if (response.ok) return response.headers.get("content-type") === "application/json" ? response.json() : response.blob();
  const { detail } = await response.json().catch(() => ({ detail: "Histograph failed. The terminal has the details." }));
  const message = Array.isArray(detail) ? detail.map((each) => `${each.loc.at(-1)}: ${each.msg}.`).join(" ") : detail;
  throw Object.assign(new Error(message), { needsToken: response.status === 401 });
}

// Like `api`, but a call waits for the last and is dropped if another comes. A queue of searches would starve the tiles.
export function oneAtATime() {
  let [running, latest] = [Promise.resolve(), null];
  return (...call) => {
    latest = call;
    const next = () => (latest === call ? api(...call) : Promise.reject(new Error("A newer search took its place.")));
    return (running = running.then(next, next));
  };
}

export const send = (path, body) =>
  api(path, {}, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export const picturePath = (key, size, box) => url(`slides/${key}/picture.jpg`, { size, box });
export const slideLink = (key, box) => url(`#/slide/${key}`, { box: box?.join(",") });

export function address() {
  const [path, query] = location.hash.slice(2).split("?");
  const [page, key] = path.split("/");
  return { page: page || "cohort", key, path, view: Object.fromEntries(new URLSearchParams(query)) };
}

export function remember(changes) {
  const { path, view } = address();
  history.replaceState(null, "", url(`#/${path}`, { ...view, ...changes }));
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
