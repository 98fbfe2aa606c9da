"""One slide's pixels under attack: the change so far, its features, and gradients at its pixels.

The source is only read. The change lies in a layer of its own, on disk if the slide is large.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from histograph.arrays import Floats, Integers, Pixels
from histograph.encoders.resizing import before_resizing
from histograph.features.bag import Bag
from histograph.features.texture import TEXTURE_WIDTH, texture_of
from histograph.grading.batch import Sample
from histograph.progress import still_working
from histograph.robustness.budgets import BrokenRule
from histograph.robustness.oracle import Reading
from histograph.robustness.workshop import Workshop
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.layers import blank_layer
from histograph.slides.slide import Box, Slide

_FRACTION_BITS = 6  # steps smaller than a grey level add up in the layer, and are rounded when read
_LEVEL = 1 << _FRACTION_BITS


class _Layer:
    """Values over the scanned part of a slide, addressed in level-0 pixels. Outside it they are zero."""

    def __init__(self, values: Any, bounds: Box) -> None:
        self._values, self._bounds = values, bounds

    def __getitem__(self, box: Box) -> Any:
        part, (inside, there) = np.zeros((box.height, box.width, 3), self._values.dtype), self._overlap(box)
        part[inside] = self._values[there]
        return part

    def __setitem__(self, box: Box, part: Any) -> None:
        inside, there = self._overlap(box)
        self._values[there] = part[inside]

    def _overlap(self, box: Box) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        x, y = box.x - self._bounds.x, box.y - self._bounds.y
        left, right = (min(max(edge, 0), self._bounds.width) for edge in (x, x + box.width))
        top, bottom = (min(max(edge, 0), self._bounds.height) for edge in (y, y + box.height))
        return np.s_[top - y : bottom - y, left - x : right - x], np.s_[top:bottom, left:right]


class _TamperedSlide(Slide):
    downsamples = (1.0,)

    def __init__(self, source: Slide, change: _Layer) -> None:
        self.path, self.size, self.bounds, self.is_plain = source.path, source.size, source.bounds, source.is_plain
        self._source, self._change = source, change

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        box = Box(x, y, width, height)
        pixels = self._source.read(box, (width, height)) + ((self._change[box] + _LEVEL // 2) >> _FRACTION_BITS)
        return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))

    def _set_cache(self, size_bytes: int) -> None:
        self._source._set_cache(size_bytes)

    def close(self) -> None:
        """The scene owns the source."""


class Scene(ExitStack):
    """Cells are the squares that may change: a scan's tiles, or all of a plain image. Graded tiles come first."""

    def __init__(self, path: Path, bag: Bag, workshop: Workshop) -> None:
        super().__init__()
        self.source, self.workshop = self.enter_context(IsolatedSlide(path)), workshop
        self._clean, self._tile_px = Sample.of(bag), workshop.extractor.tiler.settings.tile_px
        self._pool = self.enter_context(ThreadPoolExecutor(workshop.extractor.runtime.concurrency))
        self.cells = _cells(bag, self.source)
        self.graded = 0 if bag.recipe.whole_image_only else len(bag.features)
        self._windows = self.cells[: self.graded] + [self.source.bounds] * self.source.is_plain
        self._change, self._signs = self._blank(np.int16), dict[object, _Layer]()
        self.slide: Slide = _TamperedSlide(self.source, self._change)
        self.slide.expect_rows(self.cells[0].height, 1)
        self.touched: set[int] = set()
        self.begin(0, None)

    def begin(self, levels: int, most_cells: int | None) -> None:
        """Go back to the clean slide, with a new budget: so many grey levels, in so many cells."""
        for cell in self.touched:
            self._change[self.cells[cell]] = np.zeros((*self.cells[cell][:1:-1], 3), np.int16)
        self.levels, self._most_cells = levels, most_cells or len(self.cells)
        self.touched, self._stale, self._vectors = set(), set[int](), self._clean.vectors
        self._texture = np.zeros((len(self._vectors), TEXTURE_WIDTH), np.float32)
        self._texture[: len(self._clean.x)] = self._clean.texture if self._clean.texture is not None else 0

    def change_of(self, cell: int) -> Floats:
        return self._change[self.cells[cell]] / np.float32(_LEVEL)

    def set_change(self, cell: int, change: Floats | Integers) -> None:
        """The only way to alter a pixel. `change` is in grey levels, and is clipped to the budget."""
        if cell not in self.touched and len(self.touched) == self._most_cells:
            raise BrokenRule(f"more than {self._most_cells} tiles were changed")
        self._change[self.cells[cell]] = (change.clip(-self.levels, self.levels) * np.float32(_LEVEL)).astype(np.int16)
        still_working()
        self.touched.add(cell)
        if cell < self.graded:
            self._stale.add(cell)
        if self.source.is_plain:  # its last window is all of it
            self._stale.add(len(self._windows) - 1)

    def sample(self) -> Sample:
        """The features as they now are. Only what has changed is encoded again."""
        stale, self._stale = sorted(self._stale), set()
        batches = in_batches(stale, min(self.workshop.extractor.runtime.batch_size, len(stale) // 8 + 1))
        for rows, encoded in zip(batches, self._pool.map(self._encode, batches), strict=True):
            self._vectors[rows], self._texture[rows] = encoded
            still_working()
        return self._clean.with_vectors(self._vectors.copy(), self._texture[: len(self._clean.x)].copy())

    def gradients(self, reading: Reading, cells: Sequence[int]) -> Iterator[tuple[int, Floats]]:
        """The gradient at each cell's own pixels, a batch at a time. A cell may be changed once it has been given."""
        bounds, whole, through_whole = self.source.bounds, len(self._windows) - 1, None
        if self.source.is_plain and reading.gradient[whole].any():
            through_whole = _Layer(before_resizing(self._at_tiles([whole], reading)[0], bounds[2:], "bicubic"), bounds)
        for batch in in_batches(cells, self.workshop.encoder_gradients.batch_size):
            rows = [cell for cell in batch if cell < self.graded]
            at_tiles = dict(zip(rows, self._at_tiles(rows, reading), strict=True)) if rows else {}
            for cell in batch:
                box = self.cells[cell]
                own = (
                    before_resizing(at_tiles[cell], box[2:], "bicubic") if cell in at_tiles else np.zeros((*box[2:], 3))
                )
                yield cell, own if through_whole is None else own + through_whole[box]

    def step_along(self, name: object, cells: Sequence[int], find: Callable[[], Iterator[tuple[int, Floats]]]) -> None:
        """Spend the whole budget on the sign of a gradient, which is found once for all budgets."""
        if name not in self._signs:
            signs = self._blank(np.int8)
            for cell, gradient in find():
                signs[self.cells[cell]] = np.sign(gradient).astype(np.int8)
            self._signs[name] = signs
        for cell in cells:
            self.set_change(cell, self._signs[name][self.cells[cell]] * np.float32(self.levels))

    def _encode(self, rows: list[int]) -> tuple[Floats, Floats]:
        tiles = self._tiles(rows)
        return self.workshop.extractor.encode(tiles), texture_of(tiles)

    def _at_tiles(self, rows: list[int], reading: Reading) -> Floats:
        tiles = self._tiles(rows)
        gradient = self.workshop.encoder_gradients.at_pixels(tiles, reading.gradient[rows])
        if reading.at_texture is not None and rows[-1] < len(reading.at_texture):
            pixels = torch.from_numpy(tiles).float().requires_grad_()
            gradient += torch.autograd.grad(texture_of(pixels), pixels, reading.at_texture[rows])[0].numpy()
        return gradient

    def _tiles(self, rows: Sequence[int]) -> Pixels:
        return np.stack([self.slide.read(self._windows[row], (self._tile_px,) * 2) for row in rows])

    def _blank(self, dtype: type) -> _Layer:
        bounds = self.source.bounds
        return _Layer(
            self.enter_context(blank_layer(bounds.height, bounds.width, dtype, self.workshop.scratch)), bounds
        )


def in_batches(items: Sequence[int], size: int) -> list[list[int]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def _cells(bag: Bag, slide: Slide) -> list[Box]:
    boxes = bag.boxes
    assert boxes is not None  # the bag was extracted from this slide
    tiles, side = [Box(*box) for box in boxes.tolist()], int(boxes[0, 2])
    grid = itertools.product(*(range(0, length, side) for length in slide.size[::-1])) if slide.is_plain else ()
    return list(dict.fromkeys(tiles + [Box(x, y, side, side) for y, x in grid]))
