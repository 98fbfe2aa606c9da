"""Settling everything that decides a cohort's features, before any are made."""

import functools
import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from histograph import options
from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.resizing import view
from histograph.encoders.runtime import (
    Runtime,
    SettledPrecision,
    offered_precisions,
    open_runtime,
    precisions_here,
    settle_runtime,
)
from histograph.errors import HistographError, InputError, UsageError
from histograph.features.files import read_description
from histograph.features.recipe import Recipe
from histograph.options import Precision, RuntimeName
from histograph.parallel.workers import THIS_PROCESS, Portable, Workers
from histograph.progress import log, seconds_of
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.masks import find_mask
from histograph.slides.tiling import TilingSettings, tile_slide
from histograph.storage import hash_file, write_bytes

_CALIBRATION_TILES = 64
_CALIBRATION_SLIDES = 16


@dataclass(frozen=True)
class Tiler:
    settings: TilingSettings
    masks: Path | None = None
    """One mask, or a folder of them named by slide."""
    views: int = 1
    whole_image_only: bool = False

    def __post_init__(self) -> None:
        if self.views not in options.VIEWS:
            raise UsageError(f"--views is {self.views}. Choose from {', '.join(map(str, options.VIEWS))}.")

    def mask_for(self, slide_id: str) -> Path | None:
        return find_mask(self.masks, slide_id) if self.masks else None


@dataclass(frozen=True)
class Extractor(Portable):
    encoder: Encoder
    tiler: Tiler
    wanted_runtime: RuntimeName
    precision: SettledPrecision
    """The cohort's."""
    calibration: Path | None = None
    precision_is_free: bool = False
    """The user asked for none, so stored features of any floating-point precision will do."""

    @functools.cached_property
    def runtime_name(self) -> RuntimeName:
        """Each machine settles its own."""
        return settle_runtime(self.wanted_runtime, "int8" if self.calibration else "auto")

    @property
    def precision_here(self) -> SettledPrecision:
        """A worker that joins late may lack the cohort's half precision. fp32 can stand in for that."""
        return self.precision if self.precision in offered_precisions(self.runtime_name) else "fp32"

    @functools.cached_property
    def runtime(self) -> Runtime:
        """Loaded on first use, so that a rerun with nothing to do never waits for it."""
        return open_runtime(self.encoder, self.runtime_name, self.precision_here, self.calibration)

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
        """Of encoding, timed on noise with all threads busy."""
        rng, runtime, side = np.random.default_rng(0), self.runtime, self.tiler.settings.tile_px
        shape = (runtime.concurrency, max(runtime.batch_size // 2, 1), side, side, 3)
        with ThreadPoolExecutor(runtime.concurrency) as pool:
            seconds = seconds_of(lambda: list(pool.map(self.encode, rng.integers(256, size=shape, dtype=np.uint8))))
        return seconds / (shape[0] * shape[1])

    def recipe(self, width: int, scale_known: bool) -> Recipe:
        encoder, settings = self.encoder, self.tiler.settings
        return Recipe(
            width,
            encoder.entry.name,
            encoder.weights_hash,
            str(encoder.weights.absolute()) if encoder.has_own_weights else None,
            json.dumps(asdict(encoder.entry.preprocessing)),
            self.precision,
            self._calibration_hash,
            settings.mpp if scale_known else None,
            settings.tile_px,
            settings.min_tissue,
            self.tiler.views,
            self.tiler.whole_image_only,
        )


def calibration_name(calibration_hash: str) -> str:
    return f"int8-{calibration_hash[:16]}.calibration"


def copy_calibration(calibration_hash: str, beside: Iterable[Path], folder: Path) -> None:
    """Give a model its own copy of the int8 calibration that lies in one of the folders `beside`."""
    name = calibration_name(calibration_hash)
    found = next((place / name for place in beside if (place / name).is_file()), None)
    if found is None:
        raise InputError(
            name,
            "is not beside the int8 features that it made",
            "Copy it from the folder that `extract` wrote",
        )
    write_bytes(folder / name, found.read_bytes())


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
    earlier = following or _earlier_recipe(folder, encoder)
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
    if settled == "int8":
        calibration = _keep_calibration(calibration, encoder, tiler, slides, folder)
    return Extractor(encoder, tiler, runtime, settled, calibration, is_free)


def _earlier_recipe(folder: Path, encoder: Encoder) -> Recipe | None:
    for path in sorted(folder.glob("*.h5"), key=lambda path: -path.lstat().st_mtime):
        with suppress(OSError, InputError), h5py.File(path, "r") as file:
            description = read_description(file)
            if description and description[0].weights_sha256 == encoder.weights_hash:
                return description[0]
    return None


def _keep_calibration(
    given: Path | None, encoder: Encoder, tiler: Tiler, slides: dict[str, Path], folder: Path
) -> Path:
    """Put the calibration beside the features that depend on it, making it first if none is given."""
    if given is None:
        from histograph.encoders.quantisation import calibrate

        log.info("Calibrating %s for int8, once for this folder", encoder.entry.name)
        content = calibrate(encoder, _sample_tiles(slides.items(), tiler))
    elif given.is_file():
        content = given.read_bytes()
    else:
        raise InputError(given, "this int8 calibration is missing", "Put it back, or give its place with --calibration")
    kept = folder / calibration_name(hashlib.sha256(content).hexdigest())
    if kept != given:
        write_bytes(kept, content)
    return kept


def _sample_tiles(slides: Iterable[tuple[str, Path]], tiler: Tiler) -> Pixels:
    """Tiles from across the cohort. A slide that fails is passed over here, and reported by extraction."""
    rng = np.random.default_rng(0)
    candidates = list(slides)
    each = max(_CALIBRATION_TILES // min(len(candidates), _CALIBRATION_SLIDES), 1)
    tiles: list[Pixels] = []
    problem: HistographError | str = "no tissue was found"
    for index in rng.permutation(len(candidates)):
        name, path = candidates[index]
        try:
            with IsolatedSlide(path) as slide:
                tiling = tile_slide(slide, tiler.settings, tiler.mask_for(name))
                tiles += [tiling.read(slide, slice(i, i + 1)) for i in rng.permutation(len(tiling.coords))[:each]]
        except InputError as error:
            problem = error
        if len(tiles) >= _CALIBRATION_TILES:
            break
    if not tiles:
        raise HistographError(f"No slide gave tiles to calibrate int8 on: {problem}")
    return np.concatenate(tiles)
