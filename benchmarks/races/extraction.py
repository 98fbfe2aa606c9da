"""`extract` beside a plain script, and beside the encoder alone on as many tiles already in memory."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from peers import plain
from races.stage import ENCODER, PEERS, Lap, command, script, seconds

import histograph
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import open_runtime, precisions_here, settle_runtime
from histograph.slides.opening import open_slide
from histograph.slides.tiling import TilingSettings, tile_slide


def plans_for(paths, folder, slide_mpp=None):
    """The plain scripts' input, and how many vectors it asks for."""
    plans = []
    for path in paths:
        with open_slide(path) as slide:
            tiling = tile_slide(slide, TilingSettings(slide_mpp=slide_mpp))
            place = {"coords": tiling.coords.tolist(), "side": tiling.tile_level0_px}
            plans.append({"path": str(path), "whole": slide.is_plain, **place})
    (folder / "plans.json").write_text(json.dumps(plans))
    return folder / "plans.json", sum(len(plan["coords"]) + plan["whole"] for plan in plans)


def encoding_seconds(runtime, tiles):
    batches = np.array_split(
        np.random.default_rng(0).integers(256, size=(tiles, 256, 256, 3), dtype=np.uint8), tiles // 2
    )
    with ThreadPoolExecutor(runtime.concurrency) as pool:
        return seconds(lambda: list(pool.map(runtime.encode, batches)))


def race(stage):
    folder = stage.empty()
    inputs = {
        "20 small slides": ([stage.slide(folder / f"{n}.tiff", 2, 2) for n in range(20)], None),
        "a 40× slide": ([stage.slide(folder / "fine.tiff", 11, 10, magnified=2)], None),
        "JPEG 2000": ([stage.data / "slides/tcga-cr-7395-01a-01-ts1.svs"], 0.5),
        "24 plain images": ([stage.image(folder / f"{n}.jpg", 512) for n in range(24)], None),
    }
    runtime = open_runtime(find_encoder(ENCODER), settle_runtime("auto", "auto"), precisions_here("auto", "auto")[0])
    first = [stage.image(folder / "first.jpg", 256)]
    histograph.extract(first, out=stage.empty(), encoder=ENCODER), plain.extract(plans_for(first, folder)[0], folder)
    for name, (paths, mpp) in inputs.items():
        plans, tiles = plans_for(paths, folder, mpp)
        ours, alone = (
            seconds(histograph.extract, paths, out=stage.empty(), encoder=ENCODER, slide_mpp=mpp),
            encoding_seconds(runtime, tiles),
        )
        note = f"{tiles} tiles; {ours / alone:.2f} of the encoder's own time"
        yield Lap(name, "Python", ours, "plain script", seconds(plain.extract, plans, folder), note)
        ours = command(
            "extract", *paths, "--out", stage.empty(), "--encoder", ENCODER, *["--slide-mpp", mpp] * bool(mpp)
        )
        theirs = script(PEERS / "plain.py", "extract", plans, folder)
        yield Lap(name, "command", ours, "plain script", theirs, f"{ours / alone:.2f} of the encoder's own time")
