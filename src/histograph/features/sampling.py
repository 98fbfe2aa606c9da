"""A few tiles of each of some slides, through several encoders, with nothing written."""

import hashlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Pixels
from histograph.encoders.self_check import a_few_of
from histograph.errors import Failure, InputError
from histograph.features.extractor import Extractor
from histograph.features.tiler import Tiler
from histograph.progress import progress_bar
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.tiling import tile_slide, why_no_tiles


@dataclass(frozen=True)
class SlideSample:
    features: list[Floats]
    """From each extractor: a row for each sampled tile and then, for a plain image, one for all of it."""
    is_plain: bool
    fingerprint: str
    """Of the sampled pixels, which are the same for a copy of the slide."""
    vectors: int
    """How many extraction would encode."""
    reading_seconds: float
    """What one core would take to find the tissue and read all the tiles."""


def sample_slides(
    slides: dict[str, Path], extractors: Sequence[Extractor], tiles: int, seed: int
) -> tuple[dict[str, SlideSample], list[Failure]]:
    """Each slide is read once. The extractors share one tiler."""
    samples, failures = {}, []
    with (
        ThreadPoolExecutor(max(extractor.runtime.concurrency for extractor in extractors)) as pool,
        progress_bar("Encoding a sample", len(slides), "slides") as bar,
    ):
        for name, path in slides.items():
            try:
                pixels, is_plain, vectors, seconds = _read(name, path, extractors[0].tiler, tiles, seed)
                features = [_encode(pixels, extractor, pool) for extractor in extractors]
                if not all(np.isfinite(each).all() for each in features):
                    raise InputError(path, "an encoder gave NaN or infinite values", "Check its weights")
                samples[name] = SlideSample(
                    features, is_plain, hashlib.sha256(pixels.data).hexdigest(), vectors, seconds
                )
            except InputError as error:
                failures.append(error.as_failure())
            bar.update()
    return samples, failures


def _read(name: str, path: Path, tiler: Tiler, count: int, seed: int) -> tuple[Pixels, bool, int, float]:
    started = time.perf_counter()
    with IsolatedSlide(path) as slide:
        tiling = tile_slide(slide, tiler.settings, tiler.mask_for(name))
        if not (total := len(tiling.coords)):
            raise why_no_tiles(slide, tiling)
        tiled, rows = time.perf_counter(), np.sort(np.random.default_rng(seed).permutation(total)[:count])
        pixels = [tiling.read(slide, slice(row, row + 1)) for row in rows]
        seconds = tiled - started + (time.perf_counter() - tiled) * total / len(rows)
        if slide.is_plain:
            pixels.append(slide.read(slide.bounds, (tiling.tile_px, tiling.tile_px))[None])
    return np.concatenate(pixels), slide.is_plain, total + slide.is_plain, seconds


def _encode(pixels: Pixels, extractor: Extractor, pool: ThreadPoolExecutor) -> Floats:
    extractor.runtime.passes(lambda: pixels[a_few_of(len(pixels))])
    batches = np.array_split(pixels, len(pixels) if extractor.runtime_name == "openvino" else 1)
    return np.concatenate(list(pool.map(extractor.encode, batches)))
