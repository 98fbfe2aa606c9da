"""One slide's features in memory."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Integers
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.slides.slide import Box


@dataclass(frozen=True)
class Bag:
    id: str
    path: Path
    features: Floats
    """(tiles, width), float32."""
    recipe: Recipe
    coords: Floats | None = None
    """(tiles, 2): top-left x and y in level-0 pixels."""
    tile_level0_px: float | None = None
    whole_image: Floats | None = None
    """(width,): for a plain image, the features of all of it shrunk to one tile."""
    source: Source | None = None
    bounds: Box | None = None
    """The scanned part of the slide."""
    texture: Floats | None = None
    """(tiles, 9): see `texture_of`."""
    tile_size_is_guessed: bool = False
    slide_mpp: float | None = None
    slide_size: tuple[int, int] | None = None
    in_microns: bool = False
    """Positions and tile size are in µm, for want of the slide's pixel size: good for a graph, but for no overlay."""

    @property
    def boxes(self) -> Integers | None:
        """(tiles, 4): x, y, width and height in level-0 pixels, where those are known."""
        return None if self.coords is None or self.in_microns else as_boxes(self.coords, self.tile_level0_px)

    @property
    def fingerprint(self) -> str:
        """The slide's hash or, where that is unknown, the features'."""
        return self.source.sha256 if self.source else self.fingerprints[0]

    @property
    def fingerprints(self) -> list[str]:
        """What stays the same when the slide or its feature file is renamed."""
        own = hashlib.sha256(np.ascontiguousarray(self.features).data).hexdigest()
        return [own, self.source.sha256] if self.source else [own]


def as_boxes(coords: Floats, side: float | None) -> Integers:
    return np.rint(np.hstack([coords, np.full_like(coords, side or 1)])).astype(np.int64)
