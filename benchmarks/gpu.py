"""Extraction on a GPU, from slide file to feature file, beside a DataLoader script that runs whole `dinov2-small`.

The slides are composed of real patches. Imports and loading the network are not timed, except in the last column.
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import arguments, row
from extraction import cosine_to_reference, mosaic, timed
from races.extraction import plans_for
from races.stage import PEERS

from histograph import options
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import open_runtime

COHORTS = {"4 large slides": (4, 70), "200 biopsies": (200, 8)}
"""How many slides, and how many patches along the side of each."""

TIMED_CALL = """
import json, sys, time
from histograph import extract
first, slides, out, encoder = sys.argv[1:]
extract(first, out=out + "/first", encoder=encoder)
start = time.perf_counter()
result = extract(slides, out=out + "/timed", encoder=encoder)
print(json.dumps({"tiles": result.tiles, "seconds": time.perf_counter() - start}))
"""


def compose(folder, patches, count, side):
    """Each slide has patches of its own, so that none is a copy of another."""
    paths = [folder / f"{number}.tiff" for number in range(count)]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda n: paths[n].exists() or mosaic(paths[n], patches[:n] + patches[n + 1 :], side), range(count)
            )
        )
    return paths


def main():
    parser = arguments(__doc__)
    parser.add_argument("--encoder", nargs="+", default=list(dict.fromkeys([options.ENCODER, "dinov2-small"])))
    args = parser.parse_args()
    patches, work = sorted((args.data / "gleason-patches").glob("*/*.jpg")), args.work / "gpu"
    (first,) = compose(work / "first", patches, 1, 8)
    row("input", "tool", "tiles", "tiles/s", "× the script", "whole process, s", "cosine to fp32")
    for name, (count, side) in COHORTS.items():
        slides, out = compose(work / name, patches, count, side), Path(tempfile.mkdtemp(dir=work))
        script = (sys.executable, PEERS / "plain_gpu.py", plans_for(slides, out)[0], out)
        by_workers = [timed(*script, os.process_cpu_count() // share) for share in (2, 1)]
        runs = {"script": min(by_workers, key=lambda run: run["seconds"])}
        for encoder in args.encoder:
            run = runs[encoder] = timed(sys.executable, "-c", TIMED_CALL, first, work / name, out / encoder, encoder)
            reference = open_runtime(find_encoder(encoder), "reference", "fp32")
            run["cosine"] = f"{cosine_to_reference(reference, slides[0], out / encoder / 'timed' / '0.h5'):.4f}"
        rates = {tool: run["tiles"] / run["seconds"] for tool, run in runs.items()}
        for tool, run in runs.items():
            ratio = rates[tool] / rates["script"]
            row(name, tool, run["tiles"], round(rates[tool]), ratio, round(run["process"]), run.get("cosine", ""))
        shutil.rmtree(out)


if __name__ == "__main__":
    main()
