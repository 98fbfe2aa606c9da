"""`index evaluate`."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.diagnoses import find_diagnoses
from histograph.cohort.known_duplicates import with_known_duplicates
from histograph.cohort.labels import read_labels
from histograph.cohort.names import read_breakhis_name
from histograph.cohort.seen import find_seen, not_counted
from histograph.discovery import is_feature_file, named_paths
from histograph.errors import Failure, HistographError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.grading.overlap import seen_by_encoder
from histograph.options import Inputs, Precision, RuntimeName, Split, StrPath, listed
from histograph.outputs import OutputFolder
from histograph.progress import log
from histograph.reports.gallery import Card, write_gallery
from histograph.reports.pairs import Pair, write_pairs
from histograph.reports.tables import write_records
from histograph.retrieval.collection import Collection, Specimen, by_magnification
from histograph.retrieval.evaluation import (
    Outcome,
    Result,
    SearchProtocol,
    example_pairs,
    mean_result,
    run_protocol,
    scorable,
    score,
)
from histograph.retrieval.methods import DEFAULT, PUBLISHED, find_method
from histograph.slides.masks import mask_files
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower, planned_recipe

_BREAKHIS_NEIGHBOURS = 25
_GALLERY_QUERIES = 5
_RESULTS, _GALLERY, _PAIRS = "results.csv", "figures/gallery.png", "figures/embeddings.png"


@dataclass(frozen=True)
class SearchEvaluation:
    folder: Path
    results: list[Result]
    failures: list[Failure]


def index_evaluate(
    inputs: Inputs,
    *,
    out: StrPath,
    labels: Inputs | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    duplicates: StrPath | None = None,
    method: Sequence[str] = (DEFAULT, *PUBLISHED),
    encoder: Sequence[str] = (),
    split: Split = "patient",
    transductive: bool = False,
    folds: int = options.FOLDS,
    holdout: bool = False,
    k: int = options.HITS,
    neighbours: int | None = None,
    seed: int = 0,
    weights: StrPath | None = None,
    mpp: float | None = None,
    tile: int | None = None,
    views: int = 1,
    whole_image_only: bool = False,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    precision: Precision = "auto",
    runtime: RuntimeName = "auto",
) -> SearchEvaluation:
    """Score search methods by mAP@k and mMV@k, for each encoder and magnification.

    Writes `results.csv`, and for the first encoder and method `figures/gallery.png` and `figures/embeddings.png`.
    Features are kept in `out/features`, so a second run with other methods is quick.

    Args:
        inputs: Plain images, slides, feature files, or folders of them.
        out: The folder for the results.
        labels: A table. Without one, class folders or BreakHis names tell.
        duplicates: A table of pairs of slides that are of the same tissue. Each pair stays in one fold.
        method: The methods to compare.
        encoder: The encoders to compare. Left out, it is the default one.
        split: `image` lets one patient be on both sides, as the paper does.
        transductive: Let queries join the training graph without their labels, as the paper does.
        folds: How many folds.
        holdout: One split into 70% archive, 10% validation and 20% queries, in place of folds.
        k: How many hits are scored.
        neighbours: The k of the published autoencoders' graph: 25 for BreakHis, otherwise 15.

    The remaining options are those of `extract`.
    """
    folder = Path(out)
    methods, encoders = listed(method), listed(encoder)
    for name in set(methods) - {DEFAULT}:
        find_method(name)
    files, failures = gather(inputs, class_folders=labels is None)
    cases = find_diagnoses(files, read_labels(labels, label_column, patient_column, None, files) if labels else None)
    cases = with_known_duplicates(cases, duplicates)
    output = OutputFolder.of(
        out, "index-evaluate", [*files.values(), *named_paths(labels or []), duplicates, *mask_files(mask), weights]
    )
    output.check(_RESULTS, _GALLERY, _PAIRS)
    output.check_generated("figures")
    files = {name: path for name, path in files.items() if cases[name].label}
    if not files:
        raise HistographError("No image has a label. Give --labels, or put each class in a folder of its own.")
    if len(encoders) > 1 and any(map(is_feature_file, files.values())):
        raise HistographError("Feature files come from one encoder. To compare several, give the images.")
    usual = _BREAKHIS_NEIGHBOURS if all(map(read_breakhis_name, files)) else SearchProtocol.neighbours
    protocol = SearchProtocol(
        split, None if holdout else folds, transductive, k, usual if neighbours is None else neighbours, seed
    )
    if split == "patient" and (anonymous := sum(cases[name].patient is None for name in files)):
        log.warning("%d images have no patient id, so each counts as a patient of its own", anonymous)

    hardening = functools.cache(lambda recipe: seen_by_encoder(recipe, next(iter(encoders), None)))

    def specimen_of(bag: Bag) -> Specimen:
        specimen = Specimen.of(bag, cases[bag.id], len(files))
        if seen := find_seen(hardening(bag.recipe), [specimen.identity]):
            raise not_counted(files[bag.id], seen[bag.id])
        return specimen

    results: list[Result] = []
    with exclusive_folder(folder):
        for encoder_name in encoders or ("",):
            plan = planned_recipe(files, encoder_name, mpp, tile, views, whole_image_only)
            follower = RecipeFollower(
                plan,
                folder,
                Declaration(encoder_name or None, mpp),
                slide_mpp,
                mask,
                weights,
                runtime,
                precision=precision,
                binding=False,
            )
            place = folder / "features" / re.sub(r"[^\w.-]+", "_", str(plan.encoder))
            specimens, failed = follower.apply(specimen_of, files, place, "Reading")
            failures += failed
            if not specimens:
                raise HistographError(f"No input gave features. The first: {failures[0]}")
            collections = scorable(by_magnification(specimens), protocol)
            for method_name in methods:
                log.info("Scoring %s", method_name)
                outcomes = [run_protocol(each.examples, method_name, protocol) for each in collections]
                scored = [score(*pair, method_name, protocol) for pair in zip(collections, outcomes, strict=True)]
                if not results:
                    _write_figures(collections, outcomes, method_name, protocol, output)
                results += scored + [mean_result(scored)] * (len(scored) > 1)
        with output.file(_RESULTS) as path:
            write_records(path, results)
    return SearchEvaluation(folder, results, failures)


def _write_figures(
    collections: list[Collection], outcomes: list[Outcome], method: str, protocol: SearchProtocol, output: OutputFolder
) -> None:
    rng, rows = np.random.default_rng(protocol.seed), []
    for collection, outcome in zip(collections, outcomes, strict=True):
        labels = collection.labels
        for index in rng.permutation(len(outcome.queries))[: -(-_GALLERY_QUERIES // len(collections))]:
            query = outcome.queries[index]
            marks = ["Query:", *("✓" if labels[hit] == labels[query] else "✗" for hit in outcome.hits[index])]
            shown = (collection.specimens[row] for row in (query, *outcome.hits[index][:10]))
            rows.append([_card(specimen, mark) for specimen, mark in zip(shown, marks, strict=False)])
    with output.file(_GALLERY, generated=True) as path:
        write_gallery(rows, path)

    collection, outcome = collections[0], outcomes[0]
    tested, pairs = outcome.first_queries, []
    for places in example_pairs(collection.labels[tested], collection.examples.groups[tested], protocol.seed):
        a, b = tested[list(places)]
        embeddings = outcome.first_embedding.embed(collection.examples.descriptors[[a, b]])
        cards = _card(collection.specimens[a]), _card(collection.specimens[b])
        pairs.append(Pair(cards, embeddings, collection.labels[a] == collection.labels[b]))
    if pairs:
        with output.file(_PAIRS) as path:
            write_pairs(pairs, f"Embeddings of held-out images: {method}", path)


def _card(specimen: Specimen, mark: str = "") -> Card:
    return Card(specimen.source, None, (f"{mark} {specimen.case.label}".strip(), specimen.id))
