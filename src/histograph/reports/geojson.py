"""A slide's tiles with their scores, as GeoJSON that QuPath imports."""

from pathlib import Path

import numpy as np
from PIL import ImageColor
from pydantic_core import to_json

from histograph.cohort.classes import Classes
from histograph.features.bag import Bag
from histograph.grading.evidence import Evidence
from histograph.reports.grades import tile_scores
from histograph.reports.pictures import COLOURS

_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)])


def write_geojson(path: Path, bag: Bag, evidence: Evidence, classes: Classes) -> None:
    """QuPath counts from the corner of the scanned part, and fails on a class that has a name but no colour."""
    assert bag.coords is not None
    corners = bag.coords - (bag.bounds[:2] if bag.bounds else 0)
    rings = np.rint(corners[:, None] + _SQUARE * (bag.tile_level0_px or 1)).astype(int).tolist()
    kinds = [
        {"name": name, "color": ImageColor.getrgb(COLOURS[i % len(COLOURS)])} for i, name in enumerate(classes.names)
    ]
    scores = tile_scores(evidence, classes)
    rows = np.stack(list(scores.values()), axis=1).astype(float).round(6).tolist()
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {
                "objectType": "tile",
                "classification": kinds[kind],
                "measurements": dict(zip(scores, row, strict=True)),
            },
        }
        for ring, kind, row in zip(rings, evidence.by_class.argmax(axis=1).tolist(), rows, strict=True)
    ]
    path.write_bytes(to_json({"type": "FeatureCollection", "features": features}))
