"""Extraction from slide file to feature file, beside LazySlide with the same weights.

The default and the fast encoder are shorter than `dinov2-small`, and are timed beside LazySlide on all of it.

Needs LazySlide in an environment of its own:
    python3 -m venv peer && peer/bin/pip install lazyslide
    python benchmarks/extraction.py --peer peer/bin/python
"""

import itertools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import arguments, row
from composed import PATCH_MPP
from PIL import Image

import histograph
from histograph import options
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import open_runtime
from histograph.features.reading import read_bag
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box
from histograph.slides.writing import write_pyramid

COMPARED_TILES = 48
TIMED_CALL = """
import json, sys, time
from histograph import extract
start = time.perf_counter()
result = extract(**json.loads(sys.argv[1]))
print(json.dumps({"tiles": result.tiles, "seconds": time.perf_counter() - start, "note": result.precision}))
"""


def mosaic(path, patches, side):
    """side × side real patches on glass."""
    rng = np.random.default_rng(0)
    rows = [np.hstack([np.asarray(Image.open(p)) for p in rng.choice(patches, side)]) for _ in range(side)]
    write_pyramid(path, np.pad(np.vstack(rows), ((1424,) * 2, (1424,) * 2, (0, 0)), constant_values=244), PATCH_MPP)


def timed(*command):
    start = time.perf_counter()
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1]) | {"process": time.perf_counter() - start}


def cosine_to_reference(reference, slide_path, feature_file):
    bag = read_bag(feature_file)
    chosen = np.random.default_rng(0).permutation(len(bag.features))[:COMPARED_TILES]
    side = int(bag.tile_level0_px)
    with open_slide(slide_path) as slide:
        tiles = [slide.read(Box(int(x), int(y), side, side), (256, 256)) for x, y in bag.coords[chosen]]
    a, b = bag.features[chosen], np.concatenate([reference.encode(tile[None]) for tile in tiles])
    return float(np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def main():
    parser = arguments(__doc__)
    parser.add_argument("--peer", required=True, help="a Python that has LazySlide")
    parser.add_argument("--encoder", nargs="+", default=["resnet50", "dinov2-small"])
    args = parser.parse_args()
    work = args.work / "extraction"
    shutil.rmtree(work, ignore_errors=True)
    patches = sorted((args.data / "gleason-patches").glob("*/*.jpg"))
    slide, small = work / "timed.tiff", work / "small.tiff"
    mosaic(slide, patches[::2], 22)
    mosaic(small, patches[1::2], 6)  # other patches: for tuning the peer, compiling, and calibrating int8
    peer = (args.peer, Path(__file__).with_name("peers") / "lazyslide_extraction.py")

    row("encoder", "tool", "tiles", "tiles/s", "× tuned", "whole process, s", "cosine to fp32")
    for encoder in args.encoder:
        tuning = timed(*peer, encoder, small, work / "peer.zarr", "tune")
        print(encoder, "peer tuning, tiles/s:", tuning["tried"], file=sys.stderr)
        best = json.dumps(tuning["best"])
        runs = {
            "LazySlide tuned": timed(*peer, encoder, slide, work / "tuned.zarr", best) | {"note": best},
            "LazySlide as installed": timed(*peer, encoder, slide, work / "plain.zarr", "{}"),
        }
        ours = [encoder, options.ENCODER, "dinov2-small-fast"] if encoder == "dinov2-small" else [encoder]
        for name, precision in itertools.product(ours, ("auto", "int8")):
            reference = open_runtime(find_encoder(name), "reference", "fp32")
            warm, out = work / f"{name}-{precision}-warm", work / f"{name}-{precision}"
            histograph.extract(small, out=warm, encoder=name, precision=precision)
            call = {"inputs": str(slide), "out": str(out), "encoder": name, "precision": precision}
            call["calibration"] = next(map(str, warm.glob("*.calibration")), None)
            run = runs[f"Histograph {name} {precision}"] = timed(sys.executable, "-c", TIMED_CALL, json.dumps(call))
            run["cosine"] = f"{cosine_to_reference(reference, slide, out / 'timed.h5'):.4f}"
        rates = {name: run["tiles"] / run["seconds"] for name, run in runs.items()}
        for name, run in runs.items():
            ratio = rates[name] / rates["LazySlide tuned"]
            tool = f"{name} {run.get('note', '')}"
            row(encoder, tool, run["tiles"], rates[name], ratio, round(run["process"]), run.get("cosine", ""))


if __name__ == "__main__":
    main()
