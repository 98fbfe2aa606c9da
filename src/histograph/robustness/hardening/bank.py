"""The tiles that an encoder is hardened on: a sample of each slide, shrunk as the encoder sees them."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from histograph.arrays import Floats, Integers, Pixels
from histograph.encoders.resizing import network_input
from histograph.encoders.table import Preprocessing
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.extractor import Extractor
from histograph.features.tiler import Tiler
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.tiling import Tiling, tile_slide, why_no_tiles
from histograph.storage import write_bytes

_MOST_BYTES = 2 << 30
_MOST_TILES_A_SLIDE = 256


@dataclass(frozen=True)
class SlideTiles:
    pixels: Pixels
    taught: Floats
    """The teacher's features of the first few `pixels`: as many as there was time for."""
    total: int
    """How many tiles the whole slide has."""
    seconds_to_read: float
    """All of them."""


Teacher = Callable[[str, Tiling, Integers, Pixels], Floats]
"""From a slide's id, its tiling, some of its rows and their pixels, to features of the first few."""


def no_teacher(*_: object) -> Floats:
    return np.zeros((0, 0), np.float32)


def stored_teacher(read: Callable[[str], Bag | None]) -> Teacher:
    """Features that were extracted earlier, with the same tiles."""

    def teach(name: str, tiling: Tiling, rows: Integers, _: Pixels) -> Floats:
        if (bag := read(name)) is None:
            return no_teacher()
        if bag.coords is None or not np.array_equal(bag.coords, tiling.coords):
            raise InputError(
                bag.path, "holds other tiles than its slide now gives", "Use the same --mpp, --tile and --mask"
            )
        return bag.features[rows]

    return teach


def timed_teacher(extractor: Extractor, seconds_a_slide: float) -> Teacher:
    credit = 0.0

    def teach(name: str, tiling: Tiling, rows: Integers, tiles: Pixels) -> Floats:
        nonlocal credit
        runtime, encoded = extractor.runtime, list[Floats]()
        at_once, credit = max(runtime.batch_size // 4, 1), credit + seconds_a_slide
        batches = [tiles[start : start + at_once] for start in range(0, len(tiles), at_once)]
        with ThreadPoolExecutor(runtime.concurrency) as pool:
            while credit > 0 and len(encoded) < len(batches):
                start = time.monotonic()
                encoded += pool.map(extractor.encode, batches[len(encoded) :][: runtime.concurrency])
                credit -= time.monotonic() - start
        return np.concatenate(encoded) if encoded else no_teacher()

    return teach


@dataclass(frozen=True)
class Bank:
    tiler: Tiler
    preprocessing: Preprocessing
    teacher: Teacher
    slides: int
    folder: Path

    def tiles_of(self, name: str, path: Path) -> SlideTiles:
        """Kept in `folder`, for a run that resumes."""
        file = self.folder / f"{name}.safetensors"
        if not file.exists():
            write_bytes(file, safetensors.numpy.save(self._sample(name, path)))
        kept = safetensors.numpy.load_file(file)
        return SlideTiles(kept["pixels"], kept["taught"], int(kept["counts"][0]), float(kept["counts"][1]))

    def _sample(self, name: str, path: Path) -> dict[str, Pixels | Floats]:
        most = int(np.clip(_MOST_BYTES / (3 * self.preprocessing.size_px**2 * self.slides), 2, _MOST_TILES_A_SLIDE))
        start = time.monotonic()
        with IsolatedSlide(path) as slide:
            tiling = tile_slide(slide, self.tiler.settings, self.tiler.mask_for(name))
            if not len(tiling.coords):
                raise why_no_tiles(slide, tiling)
            rows, tiled = np.random.default_rng(0).permutation(len(tiling.coords))[:most], time.monotonic()
            tiles = np.concatenate([tiling.read(slide, slice(row, row + 1)) for row in rows])
        seconds = tiled - start + (time.monotonic() - tiled) * len(tiling.coords) / len(rows)
        return {
            "pixels": np.concatenate([network_input(tile, self.preprocessing) for tile in tiles]),
            "taught": np.ascontiguousarray(self.teacher(name, tiling, rows, tiles)),
            "counts": np.array([len(tiling.coords), seconds]),
        }
