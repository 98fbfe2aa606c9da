"""Writing a pyramidal TIFF that OpenSlide opens."""

from pathlib import Path
from typing import Literal

import numpy as np
import tifffile
from PIL import Image

from histograph.arrays import Pixels
from histograph.storage import atomic_path

_TILE_PX = 256
_LEVEL_STEP = 4


def write_pyramid(path: Path, pixels: Pixels, mpp: float | None, compression: Literal["jpeg", "zlib"] = "jpeg") -> None:
    """Write levels 1, 4, 16, … with the pixel size in the resolution tags, as PANDA's slides have it."""
    image = Image.fromarray(pixels)
    with atomic_path(path) as partial, tifffile.TiffWriter(partial, bigtiff=True) as tiff:
        for level in range(16):
            per_cm = 10_000 / (mpp * _LEVEL_STEP**level) if mpp else None
            tiff.write(
                np.asarray(image),
                tile=(_TILE_PX, _TILE_PX),
                photometric="rgb",
                compression=compression,
                compressionargs={"level": 90} if compression == "jpeg" else None,
                resolution=(per_cm, per_cm) if per_cm else None,
                resolutionunit="CENTIMETER" if per_cm else None,
                subfiletype=int(level > 0),
                metadata=None,
            )
            if level > 0 and max(image.size) <= 2 * _TILE_PX:
                break
            image = image.reduce(_LEVEL_STEP)
