"""`search`."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.known_duplicates import read_known_duplicates
from histograph.discovery import is_feature_file
from histograph.errors import Failure, InputError, UsageError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.options import Inputs, Level, RuntimeName, StrPath, require_choice
from histograph.outputs import OutputFile
from histograph.reports.gallery import cards_of, write_gallery
from histograph.reports.hits import write_hits
from histograph.retrieval.items import ItemLevel, describe, is_image
from histograph.retrieval.queries import Query
from histograph.retrieval.searching import Answer, Searcher
from histograph.retrieval.store import open_store
from histograph.slides.masks import mask_files
from histograph.slides.slide import Box
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower


@dataclass(frozen=True)
class Search:
    answers: list[Answer]
    failures: list[Failure]


def search(
    archive: StrPath,
    queries: Inputs,
    *,
    k: int = options.HITS,
    region: tuple[int, int, int, int] | None = None,
    level: Level = "auto",
    patient: str | None = None,
    duplicates: StrPath | None = None,
    include_own: bool = False,
    where: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    out: StrPath | None = None,
    picture: StrPath | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Search:
    """Find the archived cases most like each query. Queries are encoded as the archive's cases were.

    Args:
        archive: The archive's folder.
        queries: Plain images, slides, feature files, or folders of them.
        k: How many hits, each from another case.
        region: x, y, width and height in level-0 pixels: search for this part, rounded to whole tiles.
        level: What to search among. `auto` is slides for a slide, and regions for an image or a region.
        patient: The queries' patient, whose cases are left out. TCGA and BreakHis names tell it anyway.
        duplicates: A table of pairs of slides that are of the same tissue. A query's are left out.
        include_own: Do not leave out the query's own file, its patient and its duplicates.
        where: Columns and the values that hits must have. Several values for a column are alternatives.
        out: Write the hits to this CSV file.
        picture: Write a picture of the queries and their hits.

    The remaining options are those of `predict`.
    """
    require_choice("--level", level, Level)
    box = Box(*region) if region else None
    if box and min(box.width, box.height) < 1:
        raise UsageError("--region is X,Y,W,H with a width and height of 1 or more.")
    if out is not None and picture is not None and Path(out).resolve() == Path(picture).resolve():
        raise UsageError("--out and --picture are one file. Give two.")
    conditions = [(name, str(value)) for name, value in (where.items() if isinstance(where, Mapping) else where)]
    with open_store(Path(archive)) as store, tempfile.TemporaryDirectory() as scratch:
        searcher = Searcher(store, k, conditions)
        files, failures = gather(queries, class_folders=True)
        read = [*files.values(), duplicates, *mask_files(mask), weights]
        table = None if out is None else OutputFile.of(out, "search-table", read)
        drawing = None if picture is None else OutputFile.of(picture, "search-picture", read)
        archived = [] if duplicates is None else [*files, *(case.entry.id for case in store.cases())]
        listed = {} if duplicates is None else read_known_duplicates(Path(duplicates), archived)
        follower = RecipeFollower(
            searcher.recipe, store.folder, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime, region=box
        )

        def answer(bag: Bag) -> Answer:
            holds_more, own = is_feature_file(files[bag.id]), listed.get(bag.id.casefold(), ())
            return answer_query(searcher, bag, box, level, patient, include_own, holds_more, own)

        answers, failed = follower.apply(answer, files, Path(scratch), "Searching")
    if table and answers:
        with table.writing() as path:
            write_hits(path, answers)
    if drawing and answers:
        with drawing.writing() as path:
            write_gallery([cards_of(each) for each in answers], path, drawing.name.lower().endswith((".jpg", ".jpeg")))
    return Search(answers, failures + failed)


def answer_query(
    searcher: Searcher,
    bag: Bag,
    region: Box | None,
    level: Level = "auto",
    patient: str | None = None,
    include_own: bool = False,
    holds_more: bool = False,
    duplicates: Sequence[str] = (),
) -> Answer:
    """`holds_more` says that the bag is of the whole slide, not only of the `region`."""
    query = replace(Query.of(bag, patient, duplicates), include_own=include_own)
    if region and not holds_more:
        query = replace(query, whole=None)
    if region and holds_more:
        bag = _within(bag, region)
        query = replace(query, descriptor=describe(bag), box=region)
    wanted = _natural_level(bag, region, searcher) if level == "auto" else level
    return searcher.search(query, searcher.level_for(wanted, exactly=level != "auto"))


def _natural_level(bag: Bag, region: Box | None, searcher: Searcher) -> ItemLevel:
    if region is None and not is_image(bag):
        return "slide"
    is_one_tile = len(bag.features) == 1 and bag.coords is not None
    return "tile" if is_one_tile and "slide" in searcher.levels else "region"


def _within(bag: Bag, region: Box) -> Bag:
    """The stored tiles whose centres lie in `region` or, for a small one, the tile under its centre."""
    boxes = bag.boxes
    if boxes is None:
        raise InputError(
            bag.path, "has no tile positions in pixels", "Leave out --region or, for STAMP's files, give --slide-mpp"
        )
    offsets = np.abs(boxes[:, :2] + boxes[:, 2:] / 2 - np.add(region[:2], np.divide(region[2:], 2)))
    inside = (2 * offsets <= np.maximum(region[2:], boxes[:, 2:])).all(axis=1)
    if not inside.any():
        raise InputError(bag.path, "has no tile in that region", "Give --region X,Y,W,H on tissue, in level-0 pixels")
    return replace(bag, features=bag.features[inside], whole_image=None)
