"""Polygons from GeoJSON, as QuPath writes it: level-0 pixels from the corner of the scanned part."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from histograph.arrays import Floats, Mask
from histograph.errors import InputError
from histograph.slides.slide import Box

OUTLINE_SUFFIXES = (".geojson", ".json")
_FURTHEST_PX = 1e8


@dataclass(frozen=True)
class Outline:
    rings: list[Floats]
    """The boundary and then any holes, each (points, 2)."""
    label: str | None


def read_outlines(path: Path) -> list[Outline]:
    try:
        outlines = list(_outlines(json.loads(path.read_bytes()), None))
        if not outlines:
            raise ValueError("no polygon")
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        IndexError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise InputError(path, f"cannot be read as outlines ({error!r})", "Give GeoJSON with polygons") from error
    return outlines


def fill_outlines(outlines: Iterable[Outline], extent: Box, size: tuple[int, int]) -> Mask:
    """True inside any outline, on a picture of `size` (width, height) that shows `extent`."""
    canvas = Image.new("L", size)
    for outline in outlines:
        rings = [(ring - extent[:2]) * np.divide(size, extent[2:]) - 0.5 for ring in outline.rings]
        corner = np.clip(rings[0].min(axis=0), 0, size).astype(int)
        far_corner = np.clip(rings[0].max(axis=0) + 2, 0, size).astype(int)
        # Drawn apart, so that one polygon's hole does not erase another polygon.
        shape = Image.new("1", tuple((far_corner - corner).tolist()))
        for index, ring in enumerate(rings):
            ImageDraw.Draw(shape).polygon(np.rint(ring - corner).ravel().tolist(), fill=index == 0)
        canvas.paste(255, tuple(corner.tolist()), shape)
    return np.asarray(canvas) > 0


def _outlines(node: Any, label: str | None) -> Iterator[Outline]:
    if isinstance(node, list):
        for child in node:
            yield from _outlines(child, label)
    elif isinstance(node, dict) and node.get("type") in ("Polygon", "MultiPolygon"):
        for polygon in [node["coordinates"]] if node["type"] == "Polygon" else node["coordinates"]:
            rings = [np.array(ring, float)[:, :2] for ring in polygon]
            if not all(len(ring) >= 3 and (np.abs(ring) < _FURTHEST_PX).all() for ring in rings) or not rings:
                raise ValueError("a polygon has fewer than three points, or one that is no place on a slide")
            yield Outline(rings, label)
    elif isinstance(node, dict):
        named = (node.get("properties") or {}).get("classification")
        if isinstance(named, dict):
            named = named.get("name") or ": ".join(named.get("names", ()))
        yield from _outlines(
            [node.get(key) for key in ("features", "geometry", "geometries")], str(named) if named else label
        )
