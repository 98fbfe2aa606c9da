"""`predict`."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from histograph.discovery import generated_folder
from histograph.errors import Failure, UsageError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.evidence import Evidence, find_evidence
from histograph.grading.grader import Grader
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.reports.gallery import cards_of, write_gallery
from histograph.reports.grades import Prediction, write_predictions, write_tile_scores
from histograph.reports.hits import write_hits
from histograph.retrieval.items import tile_boxes
from histograph.retrieval.searching import Answer, Query, Searcher
from histograph.retrieval.store import open_store
from histograph.slides.slide import Box
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower

_DRIVING_TILES = 3
_SIMILAR = 3


@dataclass(frozen=True)
class Predictions:
    """What `predict` did."""

    folder: Path
    predictions: list[Prediction]
    similar: list[Answer]
    failures: list[Failure]


def predict(
    model: StrPath,
    inputs: Inputs,
    *,
    out: StrPath,
    archive: StrPath | None = None,
    heatmaps: bool = True,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Predictions:
    """Grade slides, and write `predictions.csv`, `heatmaps/<id>.png` and `tiles/<id>.csv` to `out`.

    Slides are encoded as the model's training slides were, into `out/features`.

    Args:
        model: The folder that `train` wrote.
        inputs: Slides, plain images, feature files, or folders of them.
        out: The folder for the results.
        archive: Also write `similar.csv` and `similar/<id>.png`: cases like the tiles that drove each grade.
        heatmaps: Whether to write each slide's heatmap and tile scores.
        slide_mpp: The source's own pixel size. It overrides the file's.
        mask: A tissue mask or GeoJSON, or a folder of them named by slide.
        weights: Where the encoder's local weights are now, if they have moved.
        runtime: As for `extract`.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
    """
    folder, grader = Path(out), Grader.load(Path(model))
    follower = RecipeFollower(
        grader.card.recipe, Path(model), Declaration(encoder, mpp), slide_mpp, mask, weights, runtime
    )
    files, failures = gather(inputs)

    if archive is not None and not heatmaps:
        raise UsageError("--archive lists regions like the tiles that heatmaps score. Leave out --no-heatmaps.")
    similar: list[Answer] = []

    def grade(bag: Bag) -> Prediction:
        sample = Sample.of(bag)
        prediction = grade_sample(grader, bag.id, sample)
        if heatmaps:
            evidence = _explain(grader, bag, sample, prediction, folder)
            if searcher is not None:
                similar.extend(_find_similar(searcher, bag, evidence, folder))
        return prediction

    with ExitStack() as held:
        searcher = None if archive is None else Searcher(held.enter_context(open_store(Path(archive))), _SIMILAR)
        if searcher is not None:
            searcher.recipe.require(grader.card.recipe, str(archive))
        held.enter_context(exclusive_folder(folder))
        predictions, failed = follower.apply(grade, files, folder / "features", "Grading")
        if predictions or not (folder / "predictions.csv").exists():
            write_predictions(folder / "predictions.csv", predictions, grader.card.classes)
            if searcher is not None:
                write_hits(folder / "similar.csv", similar)
    return Predictions(folder, predictions, similar, failures + failed)


def grade_sample(grader: Grader, slide_id: str, sample: Sample) -> Prediction:
    names = grader.card.classes.names
    predicted, probabilities = grader.grade(sample)
    return Prediction(slide_id, names[predicted], dict(zip(names, probabilities.tolist(), strict=True)))


def _explain(grader: Grader, bag: Bag, sample: Sample, prediction: Prediction, folder: Path) -> Evidence:
    from histograph.reports.heatmap import write_heatmap

    classes = grader.card.classes
    evidence = find_evidence(grader, sample, classes.names.index(prediction.prediction))
    write_tile_scores(folder / "tiles" / f"{bag.id}.csv", bag, evidence, classes)
    write_heatmap(bag, evidence, prediction.caption, generated_folder(folder / "heatmaps") / f"{bag.id}.png")
    return evidence


def _find_similar(searcher: Searcher, bag: Bag, evidence: Evidence, folder: Path) -> list[Answer]:
    boxes, level, fingerprint = tile_boxes(bag), searcher.level_for("tile", exactly=False), bag.fingerprints[-1]
    answers = []
    for tile in (-evidence.influence).argsort(kind="stable")[:_DRIVING_TILES]:
        box = None if boxes is None else Box(*boxes[tile].tolist())
        query = Query(bag.id, bag.features[tile, None], None, fingerprint, box, bag.source)
        answers.append(searcher.search(query, level))
    write_gallery([cards_of(answer) for answer in answers], generated_folder(folder / "similar") / f"{bag.id}.png")
    return answers
