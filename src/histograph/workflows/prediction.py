"""`predict`."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from histograph import options
from histograph.discovery import named_paths
from histograph.errors import Failure, UsageError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.features.source import Source
from histograph.grading.batch import Sample
from histograph.grading.evidence import Evidence, find_evidence
from histograph.grading.grader import Grader
from histograph.grading.safeguards import require_coverage
from histograph.grading.stored import StoredGrader
from histograph.options import Inputs, RuntimeName, Scheduler, StrPath
from histograph.outputs import OutputFolder
from histograph.progress import log
from histograph.reports.gallery import cards_of, write_gallery
from histograph.reports.geojson import write_geojson
from histograph.reports.grade_folder import OWNER, SIMILAR, GradeFolder, file_of
from histograph.reports.grades import Prediction, write_tile_scores
from histograph.reports.pictures import save_picture
from histograph.retrieval.queries import Query
from histograph.retrieval.searching import Answer, Searcher
from histograph.retrieval.store import open_store
from histograph.slides.masks import mask_files
from histograph.slides.slide import Box
from histograph.storage import exclusive_folder, scratch_folder
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower, workers_for
from histograph.workflows.sealed_inputs import keep_sealed, require_sealed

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
    overwrite: bool = False,
    archive: StrPath | None = None,
    heatmaps: bool = True,
    coverage: float = options.COVERAGE,
    key: StrPath | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
    scheduler: Scheduler | None = None,
) -> Predictions:
    """Grade slides, and write `predictions.csv`, `heatmaps/<id>.png` and `tiles/<id>.csv` to `out`.

    Slides are encoded as the model's training slides were, into `out/features`. A second call with the same model
    adds its rows to the table, and removes what a changed slide outdates.

    Args:
        model: The folder that `train` wrote.
        inputs: Slides, plain images, feature files, or folders of them.
        out: The folder for the results.
        overwrite: Delete the grades that `out` holds, even another model's.
        archive: Also write `similar.csv` and `similar/<id>.png`: cases like the tiles that drove each grade.
        heatmaps: Whether to write each slide's evidence: heatmap, tamper map, tile scores, GeoJSON and report.
        coverage: How often the conformal set should hold the true class.
        key: A public key. The model and each input must then verify under a seal that it signed.
        slide_mpp: The source's own pixel size. It overrides the file's.
        mask: A tissue mask or GeoJSON, or a folder of them named by slide.
        weights: Where the encoder's local weights are now, if they have moved.
        runtime: As for `extract`.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
        scheduler: As for `extract`.
    """
    require_coverage(coverage)
    if key is not None:
        require_sealed(key, [model, archive, mask, weights])
    folder, stored = Path(out), StoredGrader.open(Path(model))
    grader = stored.grader
    if grader.safeguards is None:
        log.warning("%s has no conformal sets, review flags or certificates. Train it again to get them", model)
    follower = RecipeFollower(
        grader.card.recipe, Path(model), Declaration(encoder, mpp), slide_mpp, mask, weights, runtime
    )
    inputs = named_paths(inputs)
    files, failures = gather(inputs)
    if key is not None:
        files, unsealed = keep_sealed(key, inputs, files)
        failures += unsealed

    if archive is not None and not heatmaps:
        raise UsageError("--archive lists regions like the tiles that heatmaps score. Leave out --no-heatmaps.")

    with ExitStack() as held:
        searcher = None if archive is None else Searcher(held.enter_context(open_store(Path(archive))), _SIMILAR)
        if searcher is not None:
            searcher.recipe.require(grader.card.recipe, str(archive))
        output = OutputFolder.of(folder, OWNER, [*files.values(), *mask_files(mask), weights, key])
        held.enter_context(exclusive_folder(folder))
        grades = GradeFolder(output, stored.card_sha256, grader.card.classes, follower.tiler, overwrite)
        if heatmaps:
            output.check_generated("qupath", "heatmaps", "slide-reports")
        if searcher is not None:
            output.check(SIMILAR)
            output.check_generated("similar")
        files, refused = grades.admit(files, coverage)
        # Features from an earlier run are under no seal.
        features = folder / "features" if key is None else held.enter_context(scratch_folder(folder))
        follower = replace(follower, workers=held.enter_context(workers_for(files, folder, scheduler, runtime)))
        grading = _Grading(stored, coverage, output if heatmaps else None)
        graded, failed = follower.apply(grading, files, features, "Grading")
        predictions = [prediction for prediction, _, _ in graded]
        similar = [answer for _, _, tiles in graded if searcher for answer in _find_similar(searcher, tiles, output)]
        if (
            grader.safeguards
            and grader.safeguards.tamper
            and (count := sum(p.tamper_score is None for p in predictions))
        ):
            log.warning("%d feature files were not checked for tampering: they lack their pixels' texture", count)
        grades.add([(each, files[each.slide_id], source) for each, source, _ in graded], similar=similar)
    return Predictions(folder, predictions, similar, failures + refused + failed)


@dataclass(frozen=True)
class _Grading:
    model: StoredGrader
    coverage: float
    evidence_folder: OutputFolder | None

    def __call__(self, bag: Bag) -> tuple[Prediction, Source | None, list[Query]]:
        """Also the tiles that drove the grade."""
        grader, sample = self.model.grader, Sample.of(bag)
        prediction = grade_sample(grader, bag.id, sample, self.coverage)
        if self.evidence_folder is None:
            return prediction, bag.source, []
        evidence = _explain(grader, bag, sample, prediction, self.evidence_folder)
        return prediction, bag.source, _driving_tiles(bag, evidence)


def grade_sample(grader: Grader, slide_id: str, sample: Sample, coverage: float = options.COVERAGE) -> Prediction:
    names = grader.card.classes.names
    predicted, probabilities = grader.grade(sample)
    graded = slide_id, names[predicted], dict(zip(names, probabilities.tolist(), strict=True))
    if grader.safeguards is None:
        return Prediction(*graded)
    review = grader.safeguards.review(sample, predicted, probabilities, coverage)
    grade_set = [names[index] for index in review.grade_set]
    return Prediction(
        *graded, grade_set, review.reasons, review.novelty, review.tamper, names[review.vote], review.certified_tiles
    )


def _explain(grader: Grader, bag: Bag, sample: Sample, prediction: Prediction, output: OutputFolder) -> Evidence:
    from histograph.reports.slide_page import draw_evidence, write_slide_page

    classes = grader.card.classes
    evidence = find_evidence(grader, sample, classes.names.index(prediction.prediction))
    maps = draw_evidence(bag, prediction, evidence)
    output.check(*(file_of(kind, bag.id) for kind in ("tiles", "qupath", "slide-reports", *maps)))
    output.check_generated(*maps)
    with output.file(file_of("tiles", bag.id)) as path:
        write_tile_scores(path, bag, evidence, classes)
    if bag.coords is not None and not bag.in_microns:
        with output.file(file_of("qupath", bag.id), generated=True) as path:
            write_geojson(path, bag, evidence, classes)
    output.remove(file_of("tamper", bag.id))
    for kind, picture in maps.items():
        with output.file(file_of(kind, bag.id), generated=True) as path:
            save_picture(picture, path)
    with output.file(file_of("slide-reports", bag.id), generated=True) as path:
        write_slide_page(path, bag, prediction, evidence, maps)
    return evidence


def _driving_tiles(bag: Bag, evidence: Evidence) -> list[Query]:
    boxes, whole, queries = bag.boxes, Query.of(bag), []
    for tile in evidence.most_influential(_DRIVING_TILES):
        box = None if boxes is None else Box(*boxes[tile].tolist())
        queries.append(replace(whole, descriptor=bag.features[[tile]], box=box))
    return queries


def _find_similar(searcher: Searcher, tiles: list[Query], output: OutputFolder) -> list[Answer]:
    answers = [searcher.search(tile, searcher.level_for("tile", exactly=False)) for tile in tiles]
    with output.file(file_of("similar", answers[0].query), generated=True) as path:
        write_gallery([cards_of(answer) for answer in answers], path)
    return answers
