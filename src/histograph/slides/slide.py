"""One handle and one way to read, whatever the file format."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from histograph.arrays import Pixels
from histograph.errors import InputError

WHITE = (255, 255, 255)
DECODED_CACHE_LIMIT_BYTES = 512 << 20
_LEVEL_TOLERANCE = 1.02  # a level may be this much coarser than asked: downsamples are rarely exact
_BLOCK_PX = 2048


class Box(NamedTuple):
    """A rectangle in level-0 pixels."""

    x: int
    y: int
    width: int
    height: int


class Slide(ABC):
    """A slide or a plain image. Reading is safe from several threads."""

    path: Path
    kind: str
    """The file format, for people."""
    size: tuple[int, int]
    """Width and height at level 0."""
    bounds: Box
    """The part that was scanned."""
    downsamples: tuple[float, ...]
    recorded_mpp: tuple[float, float] | None = None
    """The pixel size that the file claims, across and down. `scale.pixel_size` judges it."""
    objective_power: float | None = None
    source_tile_px: int = 512
    """The height of the file's own tiles."""
    is_plain: bool = False
    """A photograph of one field rather than a scan."""
    _before_narrowing: Box | None = None

    @abstractmethod
    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        """RGB pixels, with position and size in that level's own pixels."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _set_cache(self, size_bytes: int) -> None: ...

    def best_level(self, downsample: float) -> int:
        """The coarsest level that still has the detail asked for."""
        fine_enough = [i for i, d in enumerate(self.downsamples) if d <= downsample * _LEVEL_TOLERANCE]
        return max(fine_enough, key=self.downsamples.__getitem__, default=0)

    def read(self, box: Box, size: tuple[int, int]) -> Pixels:
        """`box`, resampled to `size` (width, height). Transparent and outlying parts are background."""
        return np.asarray(self.read_image(box, size))

    def read_all(self, boxes: list[Box], size: tuple[int, int]) -> Pixels:
        """(boxes, height, width, 3)."""
        return np.stack([self.read(box, size) for box in boxes])

    def read_image(self, box: Box, size: tuple[int, int]) -> Image.Image:
        level = self.best_level(min(box.width / size[0], box.height / size[1]))
        x, y, width, height = (round(value / self.downsamples[level]) for value in box)
        try:
            image = self._read_level(level, x, y, max(width, 1), max(height, 1))
        except Exception as error:  # each codec has error types of its own
            raise damaged(self.path, error) from error
        return image if image.size == size else image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3.0)

    def overview(self, downsample: float) -> Pixels:
        """The scanned part, reduced. Read block by block, so that no pyramid is needed."""
        left, top, full_width, full_height = self.bounds
        width, height = max(round(full_width / downsample), 1), max(round(full_height / downsample), 1)
        step = max(int(_BLOCK_PX * self.downsamples[self.best_level(downsample)] / downsample), 1)
        picture = np.empty((height, width, 3), np.uint8)
        for row in range(0, height, step):
            for column in range(0, width, step):
                block = picture[row : row + step, column : column + step]
                x0, x1 = (round(c * full_width / width) for c in (column, column + block.shape[1]))
                y0, y1 = (round(r * full_height / height) for r in (row, row + block.shape[0]))
                box = Box(left + x0, top + y0, x1 - x0, y1 - y0)
                block[:] = self.read(box, (block.shape[1], block.shape[0]))
        return picture

    def expect_rows(self, height_level0: int, downsample: float) -> None:
        """Keep enough decoded pixels that reading row after row decodes each source tile once."""
        scale = self.downsamples[self.best_level(downsample)]
        margin = 2 * self.source_tile_px
        needed = 4 * (self.bounds.width / scale + margin) * (height_level0 / scale + margin)
        self._set_cache(min(int(needed), DECODED_CACHE_LIMIT_BYTES))

    @property
    def scanned(self) -> Box:
        """`bounds` before any narrowing, which is what masks refer to."""
        return self._before_narrowing or self.bounds

    def narrow_to(self, region: Box) -> None:
        """From now on, treat `region` as all that was scanned."""
        left, top = max(region.x, self.bounds.x), max(region.y, self.bounds.y)
        right = min(region.x + region.width, self.bounds.x + self.bounds.width)
        bottom = min(region.y + region.height, self.bounds.y + self.bounds.height)
        if right <= left or bottom <= top:
            cause = f"the region lies outside its {self.size[0]} × {self.size[1]} px"
            raise InputError(self.path, cause, "Give --region X,Y,W,H in level-0 pixels")
        self._before_narrowing = self.scanned
        self.bounds = Box(left, top, right - left, bottom - top)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def damaged(path: Path, error: BaseException) -> InputError:
    return InputError(
        path,
        f"cannot be read as a slide or image ({error})",
        "Check that the file is complete, or export it again from the scanner's software",
    )


def on_background(image: Image.Image, background: tuple[int, int, int] = WHITE) -> Image.Image:
    """RGB with transparent parts showing the background rather than black."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    if image.getchannel("A").getextrema() == (255, 255):
        return image.convert("RGB")
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image)
    return flat
