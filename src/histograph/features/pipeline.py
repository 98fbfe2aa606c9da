"""From slides to feature files, with reading, encoding and writing overlapped.

A pool of threads reads and encodes batches of tiles. Meanwhile this thread finds the tissue of the
next slide and writes finished batches, so the encoder does not wait between slides.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histograph.arrays import Floats, Pixels
from histograph.encoders.self_check import a_few_of
from histograph.errors import Failure, InputError
from histograph.features.extractor import Extractor
from histograph.features.files import write_features
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.features.texture import texture_of
from histograph.parallel.guard import shared_readers
from histograph.progress import progress_bar
from histograph.slides.isolated import IsolatedSlide, start_readers
from histograph.slides.slide import Slide
from histograph.slides.tiling import Tiling, as_one_tile, tile_slide, why_no_tiles

OnTiled = Callable[[str, Tiling], None]

_TILES_WORTH_A_CHECK = 1000  # beside so many it costs little, so an earlier run's pass is not relied on


@dataclass
class Extraction:
    """What `extract` did."""

    folder: Path
    precision: str
    """fp32 if the one that was settled failed its check anywhere."""
    extracted: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    tiles: int = 0
    seconds: float = 0.0
    reading_share: float = 0.0
    """The share of the workers' time spent reading. Near 1, the disk or the decoder is the limit."""

    def file(self, slide_id: str) -> Path:
        return self.folder / f"{slide_id}.h5"

    def include(self, share: Extraction) -> None:
        if share.tiles:
            self.reading_share += (share.reading_share - self.reading_share) * share.tiles / (self.tiles + share.tiles)
        if share.precision == "fp32":
            self.precision = "fp32"
        self.extracted += share.extracted
        self.failures += share.failures
        self.tiles += share.tiles


class _Batch(NamedTuple):
    features: Floats
    texture: Floats
    reading_seconds: float
    seconds: float


@dataclass
class _Job:
    name: str
    slide: Slide
    tiling: Tiling
    recipe: Recipe
    source: Source
    batches: deque[Future[_Batch]]


class Pipeline:
    def __init__(
        self,
        extractor: Extractor,
        result: Extraction,
        on_tiled: OnTiled | None,
        required: Recipe | None,
        count: int,
    ) -> None:
        self._extractor, self._result, self._on_tiled, self._required = extractor, result, on_tiled, required
        start_readers(extractor.readers)
        self._runtime, self._count = extractor.runtime, count
        self._pool = ThreadPoolExecutor(self._runtime.concurrency)
        self._bar = progress_bar("Extracting", count, "slides")
        self._jobs: deque[_Job] = deque()
        self._started = time.perf_counter()
        self._tiles_seen, self._reading_seconds, self._working_seconds = 0, 0.0, 0.0

    def run(self, slides: dict[str, Path]) -> None:
        try:
            for name, path in slides.items():
                self._start(name, path)
                while sum(len(job.batches) for job in list(self._jobs)[1:]) >= 2 * self._runtime.concurrency:
                    self._finish_oldest()
            while self._jobs:
                self._finish_oldest()
        except KeyboardInterrupt:
            for job in self._jobs:
                job.slide.close()
            for reader in shared_readers():
                reader.stop()  # or a read that hangs would be waited for
            raise
        finally:
            self._pool.shutdown(cancel_futures=True)
            self._bar.close()
            for job in self._jobs:
                job.slide.close()
        self._result.reading_share = self._reading_seconds / (self._working_seconds or 1)

    def _start(self, name: str, path: Path) -> None:
        try:
            with ExitStack() as unless_started:
                self._jobs.append(self._submit(name, unless_started.enter_context(IsolatedSlide(path))))
                unless_started.pop_all()
        except InputError as error:
            self._result.failures.append(error.as_failure())
            self._bar.total -= 1

    def _submit(self, name: str, slide: Slide) -> _Job:
        tiler = self._extractor.tiler
        mask = tiler.mask_for(name)
        source = Source.of(slide.path, tiler.settings.slide_mpp, mask)
        tiling = tile_slide(slide, tiler.settings, mask)
        recipe = self._extractor.recipe(self._runtime.width, scale_known=tiling.slide_mpp is not None)
        recipe = replace(recipe, precision=self._extractor.precision_here)
        if self._required:
            recipe.require(self._required, str(slide.path))
        if self._on_tiled:
            self._on_tiled(name, tiling)
        if not (tiling.tissue.any() if tiler.whole_image_only else len(tiling.coords)):
            raise why_no_tiles(slide, tiling)
        size = self._runtime.batch_size
        if self._count == 1:  # no other slide would keep the idle threads busy
            size = max(min(size, len(tiling.coords) // self._runtime.concurrency), 1)
        reads: list[Callable[[], Pixels]] = [
            partial(tiling.read, slide, slice(start, start + size)) for start in range(0, len(tiling.coords), size)
        ]
        whole = [lambda: slide.read(slide.bounds, (tiling.tile_px, tiling.tile_px))[None]]
        if tiler.whole_image_only:
            tiling, reads = as_one_tile(slide, tiling), [*whole]
        elif slide.is_plain:
            reads += whole
        few = partial(tiling.read, slide, a_few_of(len(tiling.coords)))
        is_long = self._count * len(tiling.coords) >= _TILES_WORTH_A_CHECK
        if not self._runtime.passes(whole[0] if tiler.whole_image_only else few, afresh=is_long):
            recipe, self._result.precision = replace(recipe, precision="fp32"), "fp32"
        return _Job(name, slide, tiling, recipe, source, deque(self._pool.submit(self._encode, r) for r in reads))

    def _encode(self, read: Callable[[], Pixels]) -> _Batch:
        start = time.perf_counter()
        tiles = read()
        reading = time.perf_counter() - start
        return _Batch(self._extractor.encode(tiles), texture_of(tiles), reading, time.perf_counter() - start)

    def _finish_oldest(self) -> None:
        job, result = self._jobs[0], self._result
        try:
            batches = self._collect(job)
            write_features(result.file(job.name), batches, job.tiling, job.slide.size, job.recipe, job.source)
        except InputError as error:
            wait([batch for batch in job.batches if not batch.cancel()])
            result.failures.append(error.as_failure())
            self._bar.total -= 1
        else:
            result.extracted.append(job.name)
            result.tiles += len(job.tiling.coords)
        self._bar.n = len(result.extracted)
        self._jobs.popleft().slide.close()

    def _collect(self, job: _Job) -> Iterator[tuple[Floats, Floats]]:
        share = (1 - 1e-9) / len(job.batches)  # rounding must not carry the bar past its end
        while job.batches:
            batch = job.batches[0].result()
            job.batches.popleft()
            if not np.isfinite(batch.features).all():
                raise InputError(job.slide.path, "the encoder gave NaN or infinite values", "Try --precision fp32")
            self._tiles_seen += len(batch.features)
            self._reading_seconds += batch.reading_seconds
            self._working_seconds += batch.seconds
            rate = self._tiles_seen / (time.perf_counter() - self._started)
            self._bar.set_postfix_str(f"{rate:.1f} tiles/s", refresh=False)
            self._bar.update(share)
            yield batch.features, batch.texture
