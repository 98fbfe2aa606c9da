"""Laying a grid of tiles over a slide's tissue."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.arrays import Floats, Integers, Mask, Pixels
from histograph.errors import InputError, UsageError
from histograph.slides.masks import read_mask
from histograph.slides.scale import pixel_size
from histograph.slides.slide import Box, Slide
from histograph.slides.tissue import DETECTION_MPP, find_tissue, is_dark_field

_LARGEST_OVERVIEW_PX = 20_000_000  # 25 × 50 mm at the detection scale: all of a standard slide
_UNKNOWN_SCALE_DOWNSAMPLE = 4


@dataclass(frozen=True)
class TilingSettings:
    mpp: float = options.MPP
    tile_px: int = options.TILE_PX
    min_tissue: float = options.MIN_TISSUE
    """The share of a tile that must be tissue."""
    slide_mpp: float | None = None
    """The source's own pixel size, where the user declares it."""
    region: Box | None = None
    """Tile this part alone."""

    def __post_init__(self) -> None:
        for option, value, least, most in (
            ("--mpp", self.mpp, 0.05, 100),
            ("--tile", self.tile_px, 32, 4096),
            ("--min-tissue", self.min_tissue, 0, 1),
            ("--slide-mpp", self.slide_mpp, 0.01, 100),
        ):
            if value is not None and not least <= value <= most:
                raise UsageError(f"{option} is {value}. Give a value from {least} to {most}.")


@dataclass(frozen=True)
class Tiling:
    """Where a slide's tiles are, and the evidence for putting them there."""

    coords: Integers
    """Top-left x and y of each tile in level-0 pixels, row by row."""
    tile_level0_px: int
    tile_px: int
    slide_mpp: float | None
    bounds: Box
    overview: Pixels
    tissue: Mask

    def read(self, slide: Slide, rows: slice = slice(None)) -> Pixels:
        side, size = self.tile_level0_px, (self.tile_px, self.tile_px)
        return slide.read_all([Box(x, y, side, side) for x, y in self.coords[rows].tolist()], size)


def tile_slide(slide: Slide, settings: TilingSettings, mask: Path | None = None) -> Tiling:
    """Find the tissue, or take the user's mask, and keep the tiles that hold enough of it."""
    mpp = pixel_size(slide, settings.mpp, settings.slide_mpp)
    side = max(round(settings.tile_px * settings.mpp / mpp), 1) if mpp else settings.tile_px
    if settings.region:
        slide.narrow_to(_in_whole_tiles(settings.region, side))
    area = slide.bounds.width * slide.bounds.height
    downsample = max(
        DETECTION_MPP / mpp if mpp else _UNKNOWN_SCALE_DOWNSAMPLE, math.sqrt(area / _LARGEST_OVERVIEW_PX), 1
    )
    overview = slide.overview(downsample)
    if mask is not None:
        tissue = read_mask(mask, slide, overview.shape[:2])
    elif is_dark_field(overview):
        raise InputError(
            slide.path,
            "is dark throughout, like a fluorescence scan or a label mask",
            "Give a brightfield slide, or say where its tissue is with --mask",
        )
    else:
        tissue = find_tissue(overview)
    rows, columns = np.nonzero(_tissue_shares(tissue, slide.bounds, side) >= settings.min_tissue)
    coords = np.stack([slide.bounds.x + columns * side, slide.bounds.y + rows * side], axis=1)
    slide.expect_rows(side, side / settings.tile_px)
    return Tiling(coords.astype(np.int64), side, settings.tile_px, mpp, slide.bounds, overview, tissue)


def _in_whole_tiles(region: Box, side: int) -> Box:
    """The nearest box about the same centre that tiles fill exactly."""
    width, height = (max(round(length / side), 1) * side for length in (region.width, region.height))
    return Box(region.x + (region.width - width) // 2, region.y + (region.height - height) // 2, width, height)


def as_one_tile(slide: Slide, tiling: Tiling) -> Tiling:
    """The tiling of a plain image that is encoded whole."""
    if not slide.is_plain:
        raise InputError(slide.path, "is a scan, too large to encode as one image", "Leave out --whole-image-only")
    return replace(tiling, coords=np.array([tiling.bounds[:2]]), tile_level0_px=max(tiling.bounds[2:]))


def why_no_tiles(slide: Slide, tiling: Tiling) -> InputError:
    width, height, side = slide.bounds.width, slide.bounds.height, tiling.tile_level0_px
    if max(width, height) < side:
        cause = f"at {width} × {height} px it is smaller than one tile ({side} px) and holds too little tissue"
        return InputError(slide.path, cause, "Give a larger image, or a smaller --tile or --mpp")
    cause = "no tile holds enough tissue" if tiling.tissue.any() else "no tissue was found, only glass or ink"
    return InputError(slide.path, cause, "Look at its preview, then give a --mask or lower --min-tissue")


def _tissue_shares(tissue: Mask, bounds: Box, side: int) -> Floats:
    """The share of each grid cell that is tissue. What lies past the slide's edge counts as none."""
    shares: Floats = tissue.astype(np.float16)
    for axis, length in enumerate((bounds.height, bounds.width)):
        count = shares.shape[axis]
        edges = np.arange(math.ceil(length / side) + 1) * side * count / length
        starts = np.minimum(np.rint(edges[:-1]).astype(int), count - 1)
        pixels = np.maximum(np.diff(starts, append=count), 1)
        on_slide = (np.minimum(edges[1:], count) - edges[:-1]) / np.diff(edges)
        weights = np.expand_dims(on_slide / pixels, 1 - axis)
        shares = np.add.reduceat(shares, starts, axis=axis, dtype=np.float32) * weights
    return np.round(shares, 6)
