"""The viewer: a region search beside its encoding; 10,000 slides; a large overlay."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from common import arguments, row
from races.stage import best_of

import histograph
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import offered_precisions, open_runtime
from histograph.slides import synthetic
from histograph.slides.writing import write_pyramid


def client_of(link):
    origin, _, token = link.partition("/?token=")
    return httpx.Client(base_url=f"{origin}/api", params={"token": token}, trust_env=False, timeout=600)


def region_search(work, slide):
    histograph.index_add(work / "archive", slide)
    runtime = open_runtime(find_encoder("dinov2-small"), "openvino", offered_precisions("openvino")[0])
    pixels = np.random.default_rng(0).integers(256, size=(9, 1, 256, 256, 3), dtype=np.uint8)
    other = work / "slides/query.tiff"
    write_pyramid(other, synthetic.draw_biopsy(2, 1), synthetic.MPP)

    with histograph.viewer_running(slides=other.parent, archive=work / "archive", port=0, out=work / "out") as link:
        client = client_of(link)
        key = client.get("slides").json()["rows"][0]["key"]
        for side in (320, 640, 960):
            box = {"x": 1600 - side // 2, "y": 640 - side // 2, "width": side, "height": side}
            searching = best_of(3, lambda box=box: client.post(f"slides/{key}/search", params=box).raise_for_status())
            with ThreadPoolExecutor(runtime.concurrency) as pool:
                encoding = best_of(3, lambda side=side: list(pool.map(runtime.encode, pixels[: (side // 320) ** 2])))
            row(f"{(side // 320) ** 2} tiles", searching, encoding, searching / encoding)


def large_cohort(work):
    write_pyramid(first := work / "cohort/0.tiff", synthetic.draw_biopsy(1, 0), synthetic.MPP)
    for number in range(1, 10_000):
        os.link(first, first.with_stem(str(number)))
    start = time.perf_counter()
    with histograph.viewer_running(slides=first.parent, port=0, out=work / "out") as link:
        row("10,000 slides: starting", time.perf_counter() - start)
        client = client_of(link)
        row("a sorted page", best_of(3, lambda: client.get("slides", params={"sort": "confidence"}).raise_for_status()))
        large_overlay(link)


def large_overlay(link):
    """The viewer's own layers, over made-up scores for 400 × 250 tiles, panned by 25 px in each frame."""
    from playwright.sync_api import sync_playwright

    script = """async ([name, zoom]) => {
      const [{ overlaysOf }, { zoomMap }] = await Promise.all([import("/overlays.js"), import("/zoom.js")]);
      const each = (value) => Array.from({ length: 100000 }, (_, tile) => value(tile));
      const [x, y] = [each((tile) => (tile % 400) * 320), each((tile) => Math.floor(tile / 400) * 320)];
      const [scores, size] = [{ side: 320, x, y, heat: each(Math.random) }, [128000, 80000]];
      const slide = { slide: { key: "large" }, size, bounds: [0, 0, ...size], tile_side: 256, top_power: 9 };
      const [element, leaving] = [document.createElement("div"), new AbortController()];
      element.style.height = "100%";
      document.querySelector("main").replaceChildren(element);
      const map = zoomMap(element, slide, "none", leaving.signal);
      map.eachLayer((layer) => layer.remove());
      map.setView([40000, 40000], zoom);
      (await overlaysOf(slide, scores, []).find(([own]) => own === name)[2]())[0]?.setOpacity(0.5).addTo(map);
      const times = [];
      for (let frame = 0; frame < 90; frame++) {
        times.push(await new Promise(requestAnimationFrame));
        map.panBy([frame % 60 < 30 ? 25 : -25, 4], { animate: false });
      }
      leaving.abort();
      return times.slice(11).map((time, index) => time - times[index + 10]);
    }"""
    tiles = np.arange(100_000).reshape(250, 400)
    ends = [
        (tiles[:, :-1], tiles[:, 1:]),
        (tiles[:-1], tiles[1:]),
        (tiles[:-1, :-1], tiles[1:, 1:]),
        (tiles[1:, :-1], tiles[:-1, 1:]),
    ]
    edges = np.hstack([np.reshape(pair, (2, -1)) for pair in ends]).tolist()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.route("**/large/edges", lambda route: route.fulfill(json=edges))
        page.goto(link)
        page.wait_for_selector("tbody tr")  # the page has taken the token by then
        row("overlay", "zoom", "median frame, ms", "95th percentile")
        for name, zoom in (("heat", -6), ("heat", -2), ("graph", -4), ("graph", -2)):
            row(name, zoom, *np.percentile(page.evaluate(script, [name, zoom]), (50, 95)).round().astype(int).tolist())


def main():
    parser = arguments(__doc__)
    parser.add_argument("part", choices=["search", "size"])
    args = parser.parse_args()
    shutil.rmtree(work := args.work / "viewer", ignore_errors=True)
    if args.part == "search":
        row("region", "search over HTTP, s", "encoding alone, s", "ratio")
        region_search(work, args.data / "slides/CMU-1-Small-Region.svs")
    else:
        large_cohort(work)


if __name__ == "__main__":
    main()
