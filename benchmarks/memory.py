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


def huge_slide(path, bands):
    """Synthetic tissue in `bands` strips of 4,096 px across the whole width; 25 cover it all."""
    tissue = draw_biopsy(2, 0)[512:768, 1400:1656]
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for downsample in (1, 4, 16):
            shrunk = np.tile(np.asarray(Image.fromarray(tissue).reduce(downsample)), (downsample, downsample, 1))
            glass, stained = (imagecodecs.jpeg8_encode(t, 80) for t in (np.full_like(tissue, 243), shrunk))
            count = -(-SIDE // downsample // TILE)
            tiles = (
                stained if y * TILE * downsample < bands * 4096 else glass for y in range(count) for _ in range(count)
            )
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
    """VmHWM is read in the process itself: a child's `ru_maxrss` starts from its parent's."""
    script = (
        "import sys, histograph; r = histograph.extract(sys.argv[3:], out=sys.argv[1], encoder=sys.argv[2]);"
        "print(r.tiles, open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    tiles, kilobytes = subprocess.check_output([sys.executable, "-c", script, out, encoder, *inputs]).split()
    row(name, int(tiles), int(kilobytes) // 1024)


def main():
    parser = arguments(__doc__, needs_data=False)
    parser.add_argument("--bands", type=int, default=4, help="of 25: how much of the huge slide is tissue")
    args = parser.parse_args()
    work = args.work / "memory"
    shutil.rmtree(work, ignore_errors=True)
    light = light_encoder(work / "encoder")
    huge_slide(work / "huge.tiff", args.bands)
    cohort = [work / f"{number}.tiff" for number in range(200)]
    write_pyramid(cohort[0], draw_biopsy(1, 0), MPP)
    for copy in cohort[1:]:
        os.link(cohort[0], copy)

    row("input", "tiles", "peak MB")
    measure("huge slide, light encoder, compiled in this run", [work / "huge.tiff"], work / "a", light)
    measure("20 biopsies, light encoder", cohort[:20], work / "b", light)
    measure("200 biopsies, light encoder", cohort, work / "c", light)
    measure("1 biopsy, dinov2-small", cohort[:1], work / "d", "dinov2-small")


if __name__ == "__main__":
    main()
