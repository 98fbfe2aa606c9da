"""Peak memory of `histograph extract` on a 100,000 × 100,000 px slide, and over a growing cohort."""

import json
import os
import shutil
import subprocess
import sys

import imagecodecs
import numpy as np
import safetensors.torch
import tifffile
import timm
from common import arguments, row
from PIL import Image

from histograph.slides.synthetic import MPP, draw_biopsy
from histograph.slides.writing import write_pyramid

SIDE, TILE = 100_000, 256


def huge_slide(path, height):
    """Synthetic tissue across the whole width, in the top `height` pixels."""
    tissue = draw_biopsy(2, 0)[512:768, 1400:1656]
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            shrunk = np.tile(np.asarray(Image.fromarray(tissue).reduce(downsample)), (downsample, downsample, 1))
            shrunk[height // downsample :] = 243  # for a strip thinner than this level's tiles
            glass, stained = (imagecodecs.jpeg8_encode(t, 80) for t in (np.full_like(tissue, 243), shrunk))
            count = -(-SIDE // downsample // TILE)
            tiles = (stained if y * TILE * downsample < height else glass for y in range(count) for _ in range(count))
            tiff.write(
                tiles,
                shape=(SIDE // downsample, SIDE // downsample, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                photometric="rgb",
                compression="jpeg",
                resolution=(10_000 / MPP / downsample,) * 2,
                resolutionunit="CENTIMETER",
                subfiletype=int(downsample > 1),
                metadata=None,
            )


def light_encoder(folder):
    """Random weights and almost no work, so that tens of thousands of tiles pass in minutes."""
    folder.mkdir(parents=True)
    config = {"architecture": "test_resnet", "input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.5] * 3}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    return folder


def measure(name, inputs, out, encoder):
    """The process's peak plus its readers'. Each reads its own: a child's `ru_maxrss` starts from its parent's."""
    script = (
        "import sys, histograph; r = histograph.extract(sys.argv[3:], out=sys.argv[1], encoder=sys.argv[2]);"
        "from histograph.parallel.guard import shared_readers; from pathlib import Path;"
        "me = Path('/proc/self/status'); statuses = me.read_text(), *(r.call(me.read_text) for r in shared_readers());"
        "print(r.tiles, sum(int(status.split('VmHWM:')[1].split()[0]) for status in statuses))"
    )
    tiles, kilobytes = subprocess.check_output([sys.executable, "-c", script, out, encoder, *inputs]).split()
    row(name, int(tiles), int(kilobytes) // 1024)


def main():
    parser = arguments(__doc__, needs_data=False)
    parser.add_argument("--height", type=int, default=16_384, help="of the huge slide's tissue, in pixels")
    args = parser.parse_args()
    work = args.work / "memory"
    shutil.rmtree(work, ignore_errors=True)
    os.environ["HISTOGRAPH_CACHE"] = str(work / "cache")
    light = light_encoder(work / "encoder")
    huge_slide(work / "huge.tiff", args.height)
    huge_slide(work / "strip.tiff", 256)
    cohort = [work / f"{number}.tiff" for number in range(200)]
    write_pyramid(cohort[0], draw_biopsy(1, 0), MPP)
    for copy in cohort[1:]:
        os.link(cohort[0], copy)

    row("input", "tiles", "peak MB")
    measure("huge slide, light encoder, compiled in this run", [work / "huge.tiff"], work / "a", light)
    measure("20 biopsies, light encoder", cohort[:20], work / "b", light)
    measure("200 biopsies, light encoder", cohort, work / "c", light)
    measure(
        "huge slide with one row of tissue, dinov2-small, compiled in this run",
        [work / "strip.tiff"],
        work / "d",
        "dinov2-small",
    )


if __name__ == "__main__":
    main()
