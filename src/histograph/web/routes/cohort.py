"""The cohort: what the viewer has, its slides in order, and grading them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Body, Query, Response

from histograph.errors import printable
from histograph.reports.grades import Prediction, write_predictions
from histograph.reports.training_page import TRAINING_PAGE, write_training_page
from histograph.web.jobs import Progress
from histograph.web.routes.files import download
from histograph.web.shelf import Item
from histograph.web.viewer import TheViewer, Viewer, needed

router = APIRouter(tags=["cohort"])
State = Literal["ungraded", "grading", "graded", "failed"]


@dataclass(frozen=True)
class Overview:
    slides: int
    classes: list[str] | None
    """None without a model."""
    model: str | None
    has_archive: bool
    left_out: list[str]
    """Why files in the folders are not listed."""


@dataclass(frozen=True)
class SlideRow:
    key: str
    id: str
    state: State
    grade: Prediction | None
    error: str | None


@dataclass(frozen=True)
class SlideList:
    matching: int
    graded: int
    referred: int
    rows: list[SlideRow]


def row_of(viewer: Viewer, item: Item, checked: bool = True) -> SlideRow:
    """`checked` makes sure that the slide has not changed since it was graded."""
    desk = viewer.grading
    is_queued = desk is not None and desk.worker.has(item.key)  # read first: a grade lands before its job ends
    grade = None if desk is None else desk.current(item) if checked else desk.last_known(item)
    state: State = "grading" if is_queued else "graded" if grade else "failed" if item.error else "ungraded"
    return SlideRow(item.key, item.id, state, grade, item.error and printable(item.error))


@router.get("/overview")
def overview(viewer: TheViewer) -> Overview:
    desk = viewer.grading
    classes, model = (
        (list(desk.grader.card.classes.names), printable(desk.follower.home.resolve().name)) if desk else (None, None)
    )
    return Overview(
        len(viewer.shelf.items), classes, model, viewer.search is not None, list(map(printable, viewer.shelf.failures))
    )


@router.get("/slides")
def list_slides(
    viewer: TheViewer,
    name: str = "",
    grade: str | None = None,
    show: Literal["all", "referred", "graded", "ungraded", "failed"] = "all",
    sort: Literal["name", "grade", "confidence", "review"] = "name",
    descending: bool = False,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> SlideList:
    """Slides without a grade come last, whichever way a grade's column is sorted."""
    everything = [row_of(viewer, item, checked=False) for item in viewer.shelf.items.values()]
    referred = {row.key for row in everything if row.grade and row.grade.review}
    rows = [
        row
        for row in everything
        if name.casefold() in row.id.casefold()
        and grade in (None, row.grade and row.grade.prediction)
        and (show in ("all", row.state) or (show == "referred" and row.key in referred))
    ]
    rows.sort(key=lambda row: row.id.casefold(), reverse=descending and sort == "name")
    if sort != "name":
        rows.sort(key=lambda row: (0, _rank(row.grade, sort) * (-1 if descending else 1)) if row.grade else (1, 0))
    shown = [row_of(viewer, viewer.shelf[row.key]) for row in rows[offset : offset + limit]]
    return SlideList(len(rows), sum(row.grade is not None for row in everything), len(referred), shown)


def _rank(grade: Prediction, sort: str) -> float:
    if sort == "grade":
        return list(grade.probabilities).index(grade.prediction)
    return grade.probabilities[grade.prediction] if sort == "confidence" else len(grade.review or ())


@router.post("/grading")
def grade(viewer: TheViewer, keys: Annotated[list[str] | None, Body(embed=True)] = None) -> Progress:
    """Grade these slides next or, without `keys`, all that have no grade."""
    desk = needed(viewer.grading, "--model")
    for item in viewer.shelf.items.values() if keys is None else [viewer.shelf[key] for key in reversed(keys)]:
        if keys is not None or desk.current(item) is None:
            desk.request(item, first=keys is not None)
    return desk.worker.progress


@router.get("/grading")
def grading_progress(viewer: TheViewer) -> Progress:
    return needed(viewer.grading, "--model").worker.progress


@router.delete("/grading")
def stop_grading(viewer: TheViewer) -> Progress:
    """The slide that is being graded is finished."""
    worker = needed(viewer.grading, "--model").worker
    worker.drop_waiting()
    return worker.progress


@router.get("/predictions.csv", response_class=Response)
def predictions(viewer: TheViewer) -> Response:
    desk = needed(viewer.grading, "--model")
    grades = list(filter(None, map(desk.current, viewer.shelf.items.values())))
    return download(viewer, "predictions.csv", lambda path: write_predictions(path, grades, desk.grader.card.classes))


@router.get("/training.html", response_class=Response)
def training_report(viewer: TheViewer) -> Response:
    model = needed(viewer.grading, "--model").follower.home
    return download(viewer, TRAINING_PAGE, lambda path: write_training_page(model, path))
