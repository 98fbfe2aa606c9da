"""Settling everything that decides a cohort's features, before any are made."""

import functools
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from histograph.arrays import Floats, Pixels
from histograph.encoders.checked_runtime import CheckedRuntime
from histograph.encoders.encoder import Encoder
from histograph.encoders.resizing import view
from histograph.encoders.runtime import (
    SettledPrecision,
    offered_precisions,
    open_runtime,
    precisions_here,
    settle_runtime,
)
from histograph.encoders.self_check import CHECKED_TILES
from histograph.errors import HistographError, UsageError
from histograph.features.calibration import calibration_name, keep_calibration, make_calibration, sample_tiles
from histograph.features.files import recipes_of
from histograph.features.recipe import Recipe
from histograph.features.tiler import Tiler
from histograph.options import Precision, RuntimeName
from histograph.parallel.workers import THIS_PROCESS, Portable, Workers
from histograph.progress import log, seconds_of
from histograph.storage import hash_file

_MOST_READERS, _CORES_A_READER = 16, 16


@dataclass(frozen=True)
class Extractor(Portable):
    encoder: Encoder
    tiler: Tiler
    wanted_runtime: RuntimeName
    precision: SettledPrecision
    """The cohort's. fp32 is used instead wherever this fails its check."""
    calibration: Path | None = None
    """Features keep to it even in fp32, which is what it approximates, so that its models accept them."""
    precision_is_free: bool = False
    """The user asked for none, so stored features of any floating-point precision will do."""

    @functools.cached_property
    def runtime_name(self) -> RuntimeName:
        """Each machine settles its own."""
        return settle_runtime(self.wanted_runtime, "int8" if self.calibration else "auto")

    @property
    def readers(self) -> int:
        """How many processes decode slides. A GPU outruns any one, and leaves the cores free for more."""
        cores = os.process_cpu_count() or 1
        return min(cores, _MOST_READERS) if self.runtime_name == "cuda" else -(-cores // _CORES_A_READER)

    @property
    def precision_here(self) -> SettledPrecision:
        """A worker that joins late may lack the cohort's half precision. fp32 can stand in for that."""
        if self.precision in offered_precisions(self.runtime_name):
            return self.precision
        if not self.precision_is_free:
            raise UsageError(f"A worker cannot do {self.precision}. Leave --precision out, or give fp32.")
        return "fp32"

    @functools.cached_property
    def runtime(self) -> CheckedRuntime:
        """Loaded on first use, so that a rerun with nothing to do never waits for it."""
        runtime = open_runtime(self.encoder, self.runtime_name, self.precision_here, self.calibration)
        return CheckedRuntime(self.encoder.entry.name, runtime, self.precision_here)

    @functools.cached_property
    def _calibration_hash(self) -> str | None:
        return hash_file(self.calibration) if self.calibration else None

    def with_tiler(self, tiler: Tiler) -> Self:
        """Shares this one's loaded runtime."""
        other = replace(self, tiler=tiler)
        vars(other).update(vars(self), tiler=tiler, runtime=self.runtime, _calibration_hash=self._calibration_hash)
        return other

    def encode(self, tiles: Pixels) -> Floats:
        """The mean of the features of each view. Thread-safe once `runtime` is loaded."""
        return np.mean([self.runtime.encode(view(tiles, number)) for number in range(self.tiler.views)], axis=0)

    def seconds_a_tile(self) -> float:
        """Of encoding, timed on noise with all threads busy. Noise must not decide the check against fp32."""
        rng, runtime, side = np.random.default_rng(0), self.runtime.unchecked, self.tiler.settings.tile_px
        shape = (runtime.concurrency, max(runtime.batch_size // 2, 1), side, side, 3)
        with ThreadPoolExecutor(runtime.concurrency) as pool:
            seconds = seconds_of(lambda: list(pool.map(runtime.encode, rng.integers(256, size=shape, dtype=np.uint8))))
        return self.tiler.views * seconds / (shape[0] * shape[1])

    def recipe(self, width: int, scale_known: bool) -> Recipe:
        encoder, settings = self.encoder, self.tiler.settings
        _, preprocessing, readout = network_of(encoder)
        return Recipe(
            width,
            encoder.entry.name,
            encoder.weights_hash,
            str(encoder.weights.absolute()) if encoder.has_own_weights else None,
            preprocessing,
            self.precision,
            self._calibration_hash,
            settings.mpp if scale_known else None,
            settings.tile_px,
            settings.min_tissue,
            self.tiler.views,
            self.tiler.whole_image_only,
            encoder.hardened_on,
            readout,
        )


def settle_extractor(
    encoder: Encoder,
    tiler: Tiler,
    slides: dict[str, Path],
    folder: Path,
    precision: Precision,
    runtime: RuntimeName,
    calibration: Path | None = None,
    following: Recipe | None = None,
    workers: Workers = THIS_PROCESS,
) -> Extractor:
    """`auto` keeps to the precision of `following`, or else of the features already in `folder`.

    It is otherwise the fastest that all the workers offer.
    """
    is_free = precision == "auto"
    network = network_of(encoder)
    alike = (each for each in recipes_of(folder.glob("*.h5")) if each.network == network)
    earlier = following or next(alike, None)
    if calibration is not None and precision not in ("auto", "int8"):
        raise UsageError(f"--calibration is for int8, not {precision}. Leave one of the two out.")
    if calibration is None and earlier and earlier.calibration and precision in ("auto", "int8"):
        calibration = folder / calibration_name(earlier.calibration)
        log.info("Keeping to the int8 calibration of the features in %s", folder)
    if calibration is not None:
        precision = "int8"
    offers = workers.ask_each(functools.partial(precisions_here, runtime, precision))
    offered = [each for each in offers[0] if all(each in offer for offer in offers)]
    wanted = precision if precision != "auto" else earlier.precision if earlier else None
    settled = next((each for each in offered if each == wanted), offered[0])
    if precision not in ("auto", settled):
        raise UsageError(
            f"--runtime {runtime} cannot do {precision} on every processor in use. Choose from {', '.join(offered)}."
        )
    extractor = Extractor(encoder, tiler, runtime, settled, None, is_free)
    if settled == "int8" and calibration is None:
        return _calibrated(extractor, slides, folder)
    if calibration is not None:
        extractor = replace(extractor, calibration=keep_calibration(calibration, folder))
    if not is_free and earlier and earlier.precision == "fp32" != settled and slides and not workers.are_elsewhere:
        # The check usually waits for the first tiles. But features that fell back to fp32 should not be made again
        # only to fall back again.
        with suppress(HistographError):  # extraction reports it
            return extractor if _passes(extractor, slides) else replace(extractor, precision="fp32")
    return extractor


def _calibrated(extractor: Extractor, slides: dict[str, Path], folder: Path) -> Extractor:
    """With a new int8 calibration, or in fp32 if that fails its check: nothing may come to depend on a bad one."""
    with tempfile.TemporaryDirectory() as scratch:
        candidate = Path(scratch, "candidate.calibration")
        candidate.write_bytes(make_calibration(extractor.encoder, extractor.tiler, slides))
        if not _passes(replace(extractor, calibration=candidate), slides):
            return replace(extractor, precision="fp32")
        return replace(extractor, calibration=keep_calibration(candidate, folder))


def _passes(extractor: Extractor, slides: dict[str, Path]) -> bool:
    seed = 1  # not the draw that calibrates
    return extractor.runtime.passes(lambda: sample_tiles(slides, extractor.tiler, CHECKED_TILES, seed), afresh=True)


def network_of(encoder: Encoder) -> tuple[str, str, str | None]:
    """As `Recipe.network`."""
    entry = encoder.entry
    return encoder.weights_hash, json.dumps(asdict(entry.preprocessing)), str(entry.readout or "") or None
