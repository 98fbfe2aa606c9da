"""The int8 calibration file, which lies beside all that depends on it."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from histograph.arrays import Pixels
from histograph.encoders.encoder import Encoder
from histograph.errors import HistographError, InputError
from histograph.features.tiler import Tiler
from histograph.progress import log
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.tiling import tile_slide
from histograph.storage import not_ours, write_bytes

_CALIBRATION_TILES = 64
_CALIBRATION_SLIDES = 16


CALIBRATION_FILES = "int8-*.calibration"


def calibration_name(calibration_hash: str) -> str:
    return f"int8-{calibration_hash[:16]}.calibration"


def find_calibration(calibration_hash: str, beside: Iterable[Path]) -> Path:
    """In one of the folders `beside`."""
    name = calibration_name(calibration_hash)
    found = next((place / name for place in beside if (place / name).is_file()), None)
    if found is None:
        raise InputError(
            name,
            "is not beside the int8 features that it made",
            "Copy it from the folder that `extract` wrote",
        )
    return found


def make_calibration(encoder: Encoder, tiler: Tiler, slides: dict[str, Path]) -> bytes:
    from histograph.encoders.quantisation import calibrate

    log.info("Calibrating %s for int8, once for this folder", encoder.entry.name)
    return calibrate(encoder, sample_tiles(slides, tiler, _CALIBRATION_TILES, seed=0))


def keep_calibration(given: Path, folder: Path) -> Path:
    """Put the calibration beside the features that depend on it."""
    if not given.is_file():
        raise InputError(given, "this int8 calibration is missing", "Put it back, or give its place with --calibration")
    content = given.read_bytes()
    kept = folder / calibration_name(hashlib.sha256(content).hexdigest())
    if not os.path.lexists(kept):
        write_bytes(kept, content)
    elif not kept.is_file() or kept.read_bytes() != content:
        raise not_ours(kept)
    return kept


def sample_tiles(slides: dict[str, Path], tiler: Tiler, count: int, seed: int) -> Pixels:
    """Tiles from across the cohort. A slide that fails is passed over here, and reported by extraction."""
    rng = np.random.default_rng(seed)
    candidates = list(slides.items())
    each = max(count // min(len(candidates), _CALIBRATION_SLIDES), 1)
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
        if len(tiles) >= count:
            break
    if not tiles:
        raise HistographError(f"No slide gave tiles to try the precision on: {problem}")
    return np.concatenate(tiles)
