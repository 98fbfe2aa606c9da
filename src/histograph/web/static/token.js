// The token. It is kept in local storage, which belongs to one port, and goes only into a header: never into an address.

const ITEM = "token";
let unstored = ""; // for a browser that blocks storage, where the link must be opened again after a reload

const bearer = (token) => ({ Authorization: `Bearer ${encodeURIComponent(token)}` });

// Read for each request, so a tab left open follows when the link of a restarted viewer is opened in another.
export function authorization() {
  try {
    return bearer(unstored || (localStorage.getItem(ITEM) ?? ""));
  } catch {
    return bearer("");
  }
}

// Only a token that the server accepts is kept: an old link, or another site's, must not replace a good one.
export async function takeTokenFromAddress() {
  const token = new URLSearchParams(location.search).get("token");
  const answer = token && (await fetch("api/overview", { headers: bearer(token) }).catch(() => null));
  try {
    if (answer?.ok) localStorage.setItem(ITEM, token);
  } catch {
    unstored = token;
  }
  history.replaceState(null, "", `/${location.hash}`);
}
