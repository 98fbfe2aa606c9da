"""A TIFF slide's own JPEG tiles, which a browser can show as they are and libjpeg can decode at a reduced size."""

import io
import math
from typing import Any, Self

import numpy as np
import tifffile
from PIL import Image

from histograph.slides.openslide_slide import OpenSlideSlide
from histograph.slides.slide import WHITE, Box, Slide

_NOT_YCBCR = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # a marker: the channels are R, G and B
_PLAIN_GRIDS = ("aperio", "generic-tiff")
_SIDES = range(128, 1025, 16)


class JpegLevels:
    """Only pages that OpenSlide counts as levels are kept, so never a label or a macro image."""

    def __init__(self, file: tifffile.TiffFile, pages: dict[int, Any]) -> None:
        self._file, self._pages, self.side = file, pages, pages[0].tilewidth
        self.powers = sorted(pages)
        """Each is a level, reduced 2 to that power times."""
        file.filehandle.set_lock(True)

    @classmethod
    def of(cls, slide: Slide) -> Self | None:
        """None unless the tiles are such JPEGs, and one of them looks the same as through OpenSlide."""
        if not isinstance(slide, OpenSlideSlide) or slide.properties.get("openslide.vendor") not in _PLAIN_GRIDS:
            return None
        file, pages = tifffile.TiffFile(slide.path), dict[int, Any]()
        page: Any
        for page in file.pages:
            power = round(math.log2(slide.size[0] / page.imagewidth))
            is_level = (page.imagewidth, page.imagelength) in slide.level_sizes
            if is_level and page.compression == tifffile.COMPRESSION.JPEG and page.chunks[2:] == (3,):
                square = page.tilewidth == page.tilelength == pages.get(0, page).tilewidth in _SIDES
                if square and abs(slide.size[0] / 2**power - page.imagewidth) < 1.5:
                    pages.setdefault(power, page)
        if 0 in pages and (levels := cls(file, pages))._agrees_with(slide):
            return levels
        file.close()
        return None

    def stored(self, power: int, column: int, row: int) -> bytes | None:
        """A complete JPEG, if that tile is stored and has no padding."""
        page = self._pages.get(power)
        if page is None or (column + 1) * self.side > page.imagewidth or (row + 1) * self.side > page.imagelength:
            return None
        return self._jpeg(page, column, row)

    def reduced(self, power: int, column: int, row: int, factor: int) -> Image.Image:
        """A tile made of `factor` × `factor` of that level's, for a factor of 1, 2, 4 or 8."""
        page, side = self._pages[power], self.side // factor
        picture = Image.new("RGB", (self.side, self.side), WHITE)
        width, height = page.imagewidth - column * factor * self.side, page.imagelength - row * factor * self.side
        for y in range(min(factor, math.ceil(height / self.side))):
            for x in range(min(factor, math.ceil(width / self.side))):
                if jpeg := self._jpeg(page, column * factor + x, row * factor + y):
                    part = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
                    part.draft("RGB", (side, side))
                    picture.paste(part, (x * side, y * side))
        picture.paste(WHITE, (min(max(width, 0) // factor, self.side), 0, self.side, self.side))
        picture.paste(WHITE, (0, min(max(height, 0) // factor, self.side), self.side, self.side))
        return picture

    def close(self) -> None:
        self._file.close()

    def _jpeg(self, page: Any, column: int, row: int) -> bytes | None:
        index, handle = row * math.ceil(page.imagewidth / self.side) + column, self._file.filehandle
        if not (length := page.databytecounts[index]):
            return None
        with handle.lock:
            handle.seek(page.dataoffsets[index])
            tile = handle.read(length)
        if len(tile) < length:
            raise OSError("the file ends in the middle of a tile")
        marker = _NOT_YCBCR if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
        return tile[:2] + marker + (page.jpegtables or b"")[2:-2] + tile[2:]

    def _agrees_with(self, slide: Slide) -> bool:
        column, row = (length // 2 // self.side for length in slide.size)
        expected = slide.read(Box(column * self.side, row * self.side, self.side, self.side), (self.side,) * 2)
        return bool(np.abs(np.asarray(self.reduced(0, column, row, 1), np.int16) - expected).mean() < 2)
