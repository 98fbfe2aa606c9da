"""An archive laid out in two dimensions."""

from dataclasses import dataclass

import numpy as np

from histograph.features.source import Source
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.searching import Searcher
from histograph.slides.slide import Box

_MOST_POINTS = 3000


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    id: str
    label: str
    box: Box | None
    source: Source | None


@dataclass(frozen=True)
class ArchiveMap:
    level: ItemLevel
    total: int
    points: list[Point]


def map_archive(searcher: Searcher, level: ItemLevel) -> ArchiveMap:
    """A sample of the items, on the two main axes of their embedding. Their own labels are not let in to place them."""
    store, numbers = searcher.store, searcher.store.item_numbers(level)
    items = store.items(np.sort(np.random.default_rng(0).permutation(numbers)[:_MOST_POINTS]).tolist())
    vectors = searcher.embedding(level).features(store.descriptors(items))
    centred = vectors - vectors.mean(axis=0)
    places = (centred @ np.linalg.eigh(centred.T @ centred)[1][:, [-1, -2]]).tolist()
    entries = {number: store.case(number).entry for number in {item.case_number for item in items}}
    points = [
        Point(x, y, (entry := entries[item.case_number]).id, item.label or entry.label, item.box, entry.source)
        for (x, y), item in zip(places, items, strict=True)
    ]
    return ArchiveMap(level, len(numbers), points)
