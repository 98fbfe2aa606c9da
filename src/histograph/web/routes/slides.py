"""One slide: its pixels, its evidence and its exports. Label and macro images have no route."""

import copy
import io
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from fastapi import APIRouter, BackgroundTasks, Query, Response
from PIL import Image

from histograph.errors import InputError
from histograph.reports.geojson import write_geojson
from histograph.reports.pictures import picture_of
from histograph.reports.slide_page import draw_evidence, write_slide_page
from histograph.slides.scale import pixel_size
from histograph.slides.slide import Box
from histograph.slides.tiling import tile_slide
from histograph.slides.zooming import as_jpeg
from histograph.web.routes.cohort import SlideRow, row_of
from histograph.web.routes.files import Jpeg, Png, download, zoom_tile
from histograph.web.viewer import TheViewer, needed

router = APIRouter(prefix="/slides/{key}", tags=["slide"])
_INFLUENTIAL_TILES = 6
_ANY_SCALE = 1e6


@dataclass(frozen=True)
class SlideDetails:
    slide: SlideRow
    size: tuple[int, int]
    bounds: Box
    mpp: float | None
    tile_side: int
    top_power: int


@dataclass(frozen=True)
class TileScores:
    """Each list has one value for each tile."""

    side: float
    x: list[float]
    y: list[float]
    heat: list[float]
    heat_means: str
    by_class: list[list[float]]
    tamper: list[float] | None
    most_influential: list[int]


@router.get("/tiles/{power}/{column}/{row}.jpg", response_class=Jpeg)
def tile(viewer: TheViewer, key: str, power: int, column: int, row: int) -> Jpeg:
    """A square of `tile_side` · 2^power pixels of the slide, at `tile_side`."""
    return zoom_tile(viewer.shelf.tiles(viewer.shelf[key]), power, column, row)


@router.get("")
def details(viewer: TheViewer, key: str, later: BackgroundTasks) -> SlideDetails:
    item = viewer.shelf[key]
    tiles, mpp = viewer.shelf.tiles(item), None
    with suppress(InputError):  # a slide of unknown or implausible scale is shown without a scale bar
        mpp = pixel_size(tiles.slide, _ANY_SCALE, viewer.tiler.settings.slide_mpp)
    if viewer.search:
        later.add_task(viewer.search.prepare_for, item.path)
    return SlideDetails(row_of(viewer, item), tiles.slide.size, tiles.slide.bounds, mpp, tiles.side, tiles.top_power)


@router.get("/picture.jpg", response_class=Jpeg)
def picture(
    viewer: TheViewer,
    key: str,
    size: Annotated[int, Query(ge=16, le=1024)] = 256,
    box: Annotated[list[int] | None, Query(min_length=4, max_length=4, description="x, y, width, height")] = None,
) -> Jpeg:
    """The scanned part, or a box of it, with its longer side at `size`."""
    tiles = viewer.shelf.tiles(viewer.shelf[key])
    slide = copy.copy(tiles.slide)  # narrowed for this request alone
    slide.narrow_to(Box(*box) if box else slide.bounds)
    return Jpeg(as_jpeg(picture_of(slide, size)))


@router.get("/tissue.png", response_class=Png)
def tissue(viewer: TheViewer, key: str) -> Png:
    """Opaque on tissue. It covers the slide's `bounds`."""
    item = viewer.shelf[key]
    with viewer.shelf.open(item.path) as slide:
        found = tile_slide(slide, viewer.tiler.settings, viewer.tiler.mask_for(item.id)).tissue
    mask = Image.fromarray(found.astype(np.uint8), "P")
    mask.putpalette([0, 0, 0, 0, 158, 115])
    mask.save(file := io.BytesIO(), "PNG", transparency=0, compress_level=1)
    return Png(file.getvalue())


@router.get("/scores")
def scores(viewer: TheViewer, key: str) -> TileScores:
    found = needed(viewer.grading, "--model").explain(viewer.shelf[key])
    evidence, coords = found.evidence, found.bag.coords
    assert coords is not None  # it was extracted from a slide
    heat, by_class = (values.astype(float).round(3).tolist() for values in (evidence.heat, evidence.by_class.T))
    tamper = None if evidence.tamper is None else evidence.tamper.astype(float).round(3).tolist()
    influential = evidence.most_influential(_INFLUENTIAL_TILES).tolist()
    x, y = coords.T.tolist()
    return TileScores(found.bag.tile_level0_px or 1, x, y, heat, evidence.heat_means, by_class, tamper, influential)


@router.get("/edges")
def edges(viewer: TheViewer, key: str) -> list[list[int]]:
    """Two lists: the tiles at either end of each edge."""
    sample = needed(viewer.grading, "--model").explain(viewer.shelf[key]).sample
    return np.stack(np.divmod(sample.graph.pairs, len(sample.x))).tolist()


@router.get("/tiles.geojson", response_class=Response)
def geojson(viewer: TheViewer, key: str) -> Response:
    desk = needed(viewer.grading, "--model")
    found, classes = desk.explain(viewer.shelf[key]), desk.grader.card.classes
    return download(
        viewer, f"{found.bag.id}.geojson", lambda path: write_geojson(path, found.bag, found.evidence, classes)
    )


@router.get("/report.html", response_class=Response)
def report(viewer: TheViewer, key: str) -> Response:
    found = needed(viewer.grading, "--model").explain(viewer.shelf[key])
    shown = found.bag, found.prediction, found.evidence
    return download(viewer, f"{found.bag.id}.html", lambda path: write_slide_page(path, *shown, draw_evidence(*shown)))
