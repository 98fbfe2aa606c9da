"""Writing slides that OpenSlide opens, and plain images, so that they read back at their own scale."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tifffile
from PIL import Image

from histograph.arrays import Pixels
from histograph.slides.image_slide import MICRONS_PER_INCH
from histograph.slides.layers import Picture, blank_layer
from histograph.slides.slide import Box, Slide
from histograph.storage import atomic_path

_TILE_PX = 256
_LEVEL_STEP = 4


def write_pyramid(
    path: Path, pixels: Picture, mpp: float | None, compression: Literal["jpeg", "zlib"] = "jpeg"
) -> None:
    """Write levels 1, 4, 16, … tile by tile, with the pixel size in the resolution tags, as PANDA's slides have it."""
    with atomic_path(path) as partial, tifffile.TiffWriter(partial, bigtiff=True) as tiff, ExitStack() as layers:
        for level in itertools.count():
            per_cm = 10_000 / (mpp * _LEVEL_STEP**level) if mpp else None
            height, width = (math.ceil(length / _LEVEL_STEP) for length in pixels.shape[:2])
            reduced = layers.enter_context(blank_layer(height, width, np.uint8, path.parent))
            tiff.write(
                _tiles(pixels, reduced),
                shape=pixels.shape,
                dtype=np.uint8,
                tile=(_TILE_PX, _TILE_PX),
                photometric="rgb",
                compression=compression,
                compressionargs={"level": 90 if compression == "jpeg" else 1},
                predictor=compression == "zlib",
                resolution=(per_cm, per_cm) if per_cm else None,
                resolutionunit="CENTIMETER" if per_cm else None,
                subfiletype=int(level > 0),
                metadata=None,
                buffersize=16 << 20,
            )
            if level > 0 and max(pixels.shape) <= 2 * _TILE_PX:
                break
            pixels = reduced


def _tiles(pixels: Picture, reduced: Any) -> Iterator[Pixels]:
    """Row by row, filling in the next level on the way."""
    for top, left in itertools.product(*(range(0, length, _TILE_PX) for length in pixels.shape[:2])):
        tile = np.ascontiguousarray(pixels[top : top + _TILE_PX, left : left + _TILE_PX])
        small, y, x = Image.fromarray(tile).reduce(_LEVEL_STEP), top // _LEVEL_STEP, left // _LEVEL_STEP
        reduced[y : y + small.height, x : x + small.width] = np.asarray(small)
        yield tile


def lossless_suffix(slide: Slide) -> str:
    """A plain image stays one, or it would be graded as a scan."""
    return ".png" if slide.is_plain else ".tiff"


def write_lossless(path: Path, slide: Slide, mpp: float | None) -> None:
    """The scanned part of `slide`, pixel for pixel."""
    if slide.is_plain:
        dpi = {"dpi": (MICRONS_PER_INCH / mpp,) * 2} if mpp else {}
        with atomic_path(path) as partial:
            Image.fromarray(slide.read(slide.bounds, slide.bounds[2:])).save(partial, "PNG", compress_level=1, **dpi)
    else:
        slide.expect_rows(_TILE_PX, 1)
        write_pyramid(path, _Scanned(slide), mpp, "zlib")


class _Scanned:
    def __init__(self, slide: Slide) -> None:
        self._slide, self.shape = slide, (slide.bounds.height, slide.bounds.width, 3)

    def __getitem__(self, where: tuple[slice, slice]) -> Pixels:
        (top, bottom, _), (left, right, _) = (part.indices(n) for part, n in zip(where, self.shape, strict=False))
        size, bounds = (right - left, bottom - top), self._slide.bounds
        return self._slide.read(Box(bounds.x + left, bounds.y + top, *size), size)
