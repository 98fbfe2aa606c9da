"""What one slide or feature file is like, found without encoding it."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from histograph.arrays import Floats
from histograph.errors import require_utf8
from histograph.features.extractor import Extractor
from histograph.features.reading import read_bag
from histograph.features.recipe import Declaration, Recipe
from histograph.features.tiler import Tiler
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.opening import slide_files
from histograph.slides.scale import pixel_size
from histograph.slides.tiling import Tiling, tile_slide, why_no_tiles

_TILES_TIMED = 4
_LIKENESS_PX = 24
READERS = min(os.process_cpu_count() or 1, 8)


@dataclass(frozen=True)
class Survey:
    """None is unknown, or was not looked for."""

    id: str
    path: Path
    format: str
    size_bytes: int
    slide_mpp: float | None
    width: int | None = None
    height: int | None = None
    tiles: int | None = None
    tissue_mm2: float | None = None


@dataclass(frozen=True)
class Surveyed:
    survey: Survey
    likeness: Floats | None = None
    """Near that of a duplicate: the mean of the features, or a tiny picture of the tissue."""
    recipe: Recipe | None = None
    fingerprints: tuple[str, ...] = ()
    reading_seconds: float = 0.0
    """What one core would take to find the tissue and read all its tiles."""
    is_plain: bool = False


def survey_slide(name: str, path: Path, tiler: Tiler, seeks_tissue: bool) -> Surveyed:
    """Raises the `InputError` that extraction would, as far as this look can tell."""
    require_utf8(str(path.absolute()), path)
    started, settings = time.perf_counter(), tiler.settings
    with IsolatedSlide(path) as slide:
        mpp, mask = pixel_size(slide, settings.mpp, settings.slide_mpp), tiler.mask_for(name)
        survey = Survey(
            name, path, slide.kind, sum(file.stat().st_size for file in slide_files(path)), mpp, *slide.size
        )
        if not seeks_tissue:
            return Surveyed(survey, is_plain=slide.is_plain)
        tiling = tile_slide(slide, settings, mask)
        if not (tiles := len(tiling.coords)):
            raise why_no_tiles(slide, tiling)
        tiled = time.perf_counter()
        timed = len(tiling.read(slide, slice(tiles // 2, tiles // 2 + _TILES_TIMED)))
        seconds = tiled - started + (time.perf_counter() - tiled) * tiles / timed
    area = mpp and float(tiling.tissue.mean()) * slide.bounds.width * slide.bounds.height * mpp**2 / 1e6
    return Surveyed(replace(survey, tiles=tiles, tissue_mm2=area), _likeness(tiling), None, (), seconds, slide.is_plain)


def extraction_seconds(reading: float, encoding: float, extractor: Extractor) -> float:
    """`reading` is one core's time. It shares the cores with the encoder, unless that runs on a GPU."""
    if extractor.runtime_name == "cuda":
        return max(reading / extractor.readers, encoding)
    return reading / READERS + encoding


def survey_features(name: str, path: Path, declared: Declaration) -> Surveyed:
    bag = read_bag(path, declared)
    recipe, tiles = bag.recipe, len(bag.features)
    kind = f"{recipe.encoder or 'unknown'} features, {recipe.width} wide" + ", without positions" * (bag.coords is None)
    area = tiles * (recipe.mpp * recipe.tile_px) ** 2 / 1e6 if recipe.mpp and recipe.tile_px else None
    width, height = bag.slide_size or (None, None)
    survey = Survey(name, path, kind, path.stat().st_size, bag.slide_mpp, width, height, tiles, area)
    return Surveyed(survey, bag.features.mean(axis=0), recipe, tuple(bag.fingerprints))


def _likeness(tiling: Tiling) -> Floats:
    tissue = Image.fromarray(tiling.overview).convert("L").crop(Image.fromarray(tiling.tissue).getbbox())
    return np.asarray(tissue.resize((_LIKENESS_PX,) * 2, Image.Resampling.BOX), np.float32).ravel()
