"""OME-TIFF, whose pyramid and pixel size OpenSlide does not see."""

import functools
import itertools
import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image

from histograph.arrays import Pixels
from histograph.errors import InputError
from histograph.slides.slide import Box, Slide, on_background

_MICRONS_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_SEGMENT_LIMIT_PX = 200_000_000


class OmeTiffSlide(Slide):
    """The largest image in the file; the others are labels and overviews."""

    kind = "OME-TIFF"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = tifffile.TiffFile(path)
        try:
            self._describe()
        except BaseException:
            self.close()
            raise

    def _describe(self) -> None:
        self._file.filehandle.set_lock(True)
        index, series = max(enumerate(self._file.series), key=lambda item: _area(item[1].keyframe))
        first = series.keyframe
        sizes = dict(zip(series.axes, series.shape, strict=True))
        channels = sizes.get("C", 1) * sizes.get("S", 1)
        planes = math.prod(size for axis, size in sizes.items() if axis not in "CSYX")
        if channels not in (1, 3, 4) or planes > 1 or first.dtype not in (np.uint8, np.uint16):
            raise InputError(
                self.path,
                f"is not one brightfield picture (axes {series.axes}, shape {series.shape}, {series.dtype})",
                "Export one plane as 8-bit RGB",
            )
        if math.prod(first.chunks[:2]) > _SEGMENT_LIMIT_PX:
            raise InputError(self.path, "is stored as one huge strip", "Save it as a tiled, pyramidal TIFF")
        self._levels: list[list[Any]] = [list(level.pages) for level in series.levels]
        self.size = (first.imagewidth, first.imagelength)
        self.source_tile_px = first.tilelength or first.rowsperstrip
        self.bounds = Box(0, 0, *self.size)
        self.downsamples = tuple(first.imagewidth / level.keyframe.imagewidth for level in series.levels)
        pixels = ElementTree.fromstring(self._file.ome_metadata or "").findall(".//{*}Pixels")[index]
        self._spare_bits = max(int(pixels.get("SignificantBits", first.bitspersample)) - 8, 0)
        across, down = (
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * _MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        self.recorded_mpp = (across, down or across) if across else None
        self._set_cache(32 << 20)

    def _set_cache(self, size_bytes: int) -> None:
        segment_bytes = math.prod(self._levels[0][0].keyframe.chunks)
        self._segment = functools.lru_cache(max(size_bytes // segment_bytes, 4))(self._decode)

    def _decode(self, level: int, page_index: int, index: int) -> Pixels | None:
        """One tile or strip as (rows, columns, samples), or None where nothing was scanned."""
        page = self._levels[level][page_index]
        if not page.databytecounts[index]:
            return None
        handle = page.parent.filehandle
        with handle.lock:
            handle.seek(page.dataoffsets[index])
            encoded = handle.read(page.databytecounts[index])
        segment = page.keyframe.decode(encoded, index, jpegtables=page.jpegtables)[0][0]
        return (segment >> self._spare_bits).astype(np.uint8, copy=False)

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        pages = self._levels[level]
        layout = pages[0].keyframe
        separate, _, full_height, full_width, interleaved = layout.shaped
        step_y = layout.tilelength or layout.rowsperstrip
        step_x = layout.tilewidth or full_width
        down, across = math.ceil(full_height / step_y), math.ceil(full_width / step_x)
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, full_width), min(y + height, full_height)
        region = np.full((height, width, len(pages), separate, interleaved), 255, np.uint8)
        for page, plane, row, column in itertools.product(
            range(len(pages)),
            range(separate),
            range(top // step_y, math.ceil(bottom / step_y) if bottom > top else 0),
            range(left // step_x, math.ceil(right / step_x) if right > left else 0),
        ):
            segment = self._segment(level, page, (plane * down + row) * across + column)
            if segment is not None:
                y0, y1 = max(top, row * step_y), min(bottom, (row + 1) * step_y)
                x0, x1 = max(left, column * step_x), min(right, (column + 1) * step_x)
                piece = segment[y0 - row * step_y :, x0 - column * step_x :][: y1 - y0, : x1 - x0]
                region[y0 - y : y1 - y, x0 - x : x1 - x, page, plane] = piece
        channels = region.reshape(height, width, -1)
        return on_background(Image.fromarray(channels[..., 0] if channels.shape[2] == 1 else channels))

    def close(self) -> None:
        self._file.close()
        vars(self).pop("_segment", None)  # the cache refers back to this slide


def _area(page: tifffile.TiffPage) -> int:
    return page.imagewidth * page.imagelength
