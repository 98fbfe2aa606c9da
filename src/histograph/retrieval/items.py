"""What can be searched for in a slide or image: its tiles, its regions, and all of it."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse

from histograph.arrays import Floats, Integers
from histograph.features.bag import Bag, as_boxes
from histograph.slides.outlines import Outline, fill_outlines
from histograph.slides.slide import Box

ItemLevel = Literal["tile", "region", "slide"]
LEVELS: tuple[ItemLevel, ...] = ("tile", "region", "slide")

_REGION_TILES = 3  # a region is 3 × 3 tiles, and one starts at every second tile
_REGION_STEP = 2
_FEWEST_IN_A_REGION = 4
_CELLS_A_TILE = 8  # the resolution at which annotations are compared with boxes


@dataclass(frozen=True)
class Items:
    level: ItemLevel
    descriptors: Floats
    """(items, 1 or 2, width): the mean of each item's tiles and, for a plain image, its whole-image vector."""
    boxes: Integers | None = None
    """(items, 4): x, y, width and height in level-0 pixels."""
    labels: list[str | None] | None = None
    """Each item's own label, where it has one; its slide's label is not its own."""


def is_image(bag: Bag) -> bool:
    """One field, whose label is its own, rather than a slide that is mostly something else."""
    return bag.whole_image is not None or bag.recipe.whole_image_only or (len(bag.features) == 1 and bag.coords is None)


def describe(bag: Bag) -> Floats:
    """One descriptor (1 or 2, width) for all of `bag`."""
    mean = bag.features.mean(axis=0)
    return mean[None] if bag.whole_image is None else np.stack([mean, bag.whole_image])


def stack_descriptors(descriptors: list[Floats]) -> Floats:
    """One array, with NaN for a whole-image vector that only some have."""
    stacked = np.full((len(descriptors), max(map(len, descriptors)), descriptors[0].shape[1]), np.nan, np.float32)
    for row, descriptor in zip(stacked, descriptors, strict=True):
        row[: len(descriptor)] = descriptor
    return stacked


def items_of(bag: Bag) -> list[Items]:
    """A plain image is one region. A slide is one slide, and has regions if its tiles have positions."""
    boxes = bag.boxes
    extent = np.array([bag.bounds]) if bag.bounds else None
    found = [Items("region" if is_image(bag) else "slide", describe(bag)[None], extent)]
    if not is_image(bag) or bag.whole_image is not None:
        found.append(Items("tile", bag.features[:, None], boxes))
    if not is_image(bag) and bag.coords is not None:
        regions = _regions(bag.features, as_boxes(bag.coords, bag.tile_level0_px))
        found.append(replace(regions, boxes=None) if bag.in_microns else regions)
    return found


def _regions(features: Floats, boxes: Integers) -> Items:
    cells = np.rint((boxes[:, :2] - boxes[:, :2].min(axis=0)) / max(boxes[0, 2], 1)).astype(np.int64)
    starts = cells[:, None] - np.indices((_REGION_TILES, _REGION_TILES)).reshape(2, -1).T
    tile, offset = np.nonzero(((starts % _REGION_STEP == 0) & (starts >= 0)).all(axis=2))
    _, region, sizes = np.unique(starts[tile, offset], axis=0, return_inverse=True, return_counts=True)
    means = sparse.csr_array((1 / sizes[region], (region, tile)), dtype=np.float32) @ features
    near, far = np.full((len(sizes), 2), np.iinfo(np.int64).max), np.full((len(sizes), 2), np.iinfo(np.int64).min)
    np.minimum.at(near, region, boxes[tile, :2])
    np.maximum.at(far, region, boxes[tile, :2] + boxes[tile, 2:])
    kept = sizes >= min(_FEWEST_IN_A_REGION, sizes.max())
    return Items("region", means[kept, None], np.hstack([near, far - near])[kept])


def annotate(items: Items, outlines: list[Outline], bounds: Box | None) -> Items:
    """Give each tile or region the class of the annotations that cover at least half of it."""
    if items.level == "slide" or items.boxes is None:
        return items
    corners = items.boxes[:, :2] - (bounds[:2] if bounds else 0)
    cell = max(int(items.boxes[:, 2:].max()) // (_CELLS_A_TILE * (_REGION_TILES if items.level == "region" else 1)), 1)
    (x0, y0), (x1, y1) = np.maximum(corners // cell, 0).T, (-(-(corners + items.boxes[:, 2:]) // cell)).T
    size = (int(x1.max()), int(y1.max()))
    labels: list[str | None] = [None] * len(corners)
    # Smaller annotations come last and win, as a gland drawn inside a larger area should.
    masks = {
        name: fill_outlines((o for o in outlines if o.label == name), Box(0, 0, size[0] * cell, size[1] * cell), size)
        for name in sorted({outline.label for outline in outlines if outline.label})
    }
    for name in sorted(masks, key=lambda name: -masks[name].sum()):
        below = np.pad(masks[name].cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        covered = below[y1, x1] - below[y0, x1] - below[y1, x0] + below[y0, x0]
        for index in np.flatnonzero(2 * covered >= (x1 - x0) * (y1 - y0)):
            labels[index] = name
    return replace(items, labels=labels)
