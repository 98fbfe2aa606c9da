"""Searching the archive by a box or an image, and its map."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Depends, Query

from histograph import options
from histograph.errors import InputError
from histograph.features.source import Source
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.searching import Answer
from histograph.slides.slide import Box
from histograph.web.viewer import TheViewer, Viewer, needed

router = APIRouter(tags=["search"])
Count = Annotated[int, Query(ge=1, le=100)]


@dataclass(frozen=True)
class Case:
    id: str
    label: str
    key: str | None
    """Its slide in this viewer. None if that lies outside the folders given, or has changed."""
    box: Box | None


@dataclass(frozen=True)
class FoundCase(Case):
    distance: float
    label_of: Literal["region", "slide"]
    patient: str | None
    metadata: dict[str, str]


@dataclass(frozen=True)
class Found:
    level: ItemLevel
    close_match: bool | None
    box: Box | None
    """What was searched for, rounded to whole tiles."""
    hits: list[FoundCase]
    likely_duplicates: list[str]
    """Cases that were left out, as they look like duplicates of the query."""


@dataclass(frozen=True)
class MappedCase(Case):
    x: float
    y: float


@dataclass(frozen=True)
class Map:
    level: ItemLevel
    total: int
    points: list[MappedCase]


def _conditions(where: Annotated[list[str] | None, Query(description="COLUMN=VALUE")] = None) -> list[tuple[str, str]]:
    return [options.read_condition(each) for each in where or ()]


Conditions = Annotated[list[tuple[str, str]], Depends(_conditions)]


@router.post("/slides/{key}/search")
def search_region(
    viewer: TheViewer,
    key: str,
    x: int,
    y: int,
    width: Annotated[int, Query(ge=1)],
    height: Annotated[int, Query(ge=1)],
    where: Conditions,
    k: Count = options.HITS,
) -> Found:
    item, desk = viewer.shelf[key], needed(viewer.search, "--archive")
    return _found(viewer, desk.by_region(item.id, viewer.shelf.checked(item.path), Box(x, y, width, height), k, where))


@router.post("/search")
def search_image(
    viewer: TheViewer,
    image: Annotated[bytes, Body(media_type="application/octet-stream")],
    where: Conditions,
    mpp: float | None = None,
    k: Count = options.HITS,
    name: str = "",
    patient: str | None = None,
) -> Found:
    """The body is a PNG, JPEG or TIFF image. `mpp` is its pixel size in µm, and `name` its file's name.

    The cases of `patient` are left out, and so are those of the patient that a TCGA or BreakHis `name` tells.
    """
    return _found(viewer, needed(viewer.search, "--archive").by_image(image, name, patient, mpp, k, where))


@router.get("/archive/filters")
def filters(viewer: TheViewer) -> dict[str, list[str]]:
    return needed(viewer.search, "--archive").filters()


@router.get("/archive/map")
def archive_map(viewer: TheViewer, level: ItemLevel = "region") -> Map:
    found = needed(viewer.search, "--archive").map(level)
    keys = {source: _key(viewer, source, checked=False) for source in {point.source for point in found.points}}
    return Map(
        found.level, found.total, [MappedCase(p.id, p.label, keys[p.source], p.box, p.x, p.y) for p in found.points]
    )


def _found(viewer: Viewer, answer: Answer) -> Found:
    hits = [
        FoundCase(h.id, h.label, _key(viewer, h.source), h.box, h.distance, h.label_of, h.patient, h.metadata)
        for h in answer.hits
    ]
    return Found(answer.level, answer.close_match, answer.box, hits, answer.likely_duplicates)


def _key(viewer: Viewer, source: Source | None, checked: bool = True) -> str | None:
    """`checked` makes sure that it is still the slide that was archived, which can take hashing it."""
    with suppress(InputError):
        if source and (item := viewer.shelf.item_at(source.path)) and (not checked or source.is_still_there()):
            return item.key
    return None
