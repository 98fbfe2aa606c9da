"""`evaluate`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.cohort.classes import Classes
from histograph.cohort.names import patient_keys
from histograph.cohort.splits import group_by_shared_keys
from histograph.errors import Failure, HistographError, InputError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.grader import CARD_FILE, Grader
from histograph.grading.metrics import Metrics, measure
from histograph.grading.overlap import TrainingSet
from histograph.grading.sites import UNKNOWN_SITE, measure_by_site
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.reports.grades import Prediction, write_metrics, write_predictions
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.labelled import cases_to_test, table_for
from histograph.workflows.prediction import grade_sample


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found. Slides that the model was trained on are among the `failures`."""

    folder: Path
    classes: Classes
    metrics: Metrics
    by_site: dict[str, Metrics] | None
    without_label: list[str]
    failures: list[Failure]


def evaluate(
    model: StrPath,
    inputs: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Evaluation:
    """Score a model on labelled slides, and write `metrics.json` and `predictions.csv` to `out`.

    A slide is not counted if the model was trained on its id, its patient or its content.
    The label options are those of `train`, and the rest those of `predict`.
    """
    folder, grader = Path(out), Grader.load(Path(model))
    if (folder / CARD_FILE).exists():
        raise InputError(folder, "is a model, whose metrics.json would be overwritten", "Give another --out")
    classes, training = grader.card.classes, TrainingSet(grader.card.trained_on)
    follower = RecipeFollower(
        grader.card.recipe, Path(model), Declaration(encoder, mpp), slide_mpp, mask, weights, runtime
    )
    files, failures = gather(inputs)
    table = table_for(grader.card, files, labels, label_column, patient_column, site_column)
    matching, known, mislabelled = cases_to_test(grader.card, files, table)
    failures += mislabelled

    countable = {}
    for name in known:
        try:
            training.refuse_if_seen(str(files[name]), name, matching.cases[name].patient)
            countable[name] = files[name]
        except InputError as error:
            failures.append(error.as_failure())

    def grade(bag: Bag) -> tuple[Prediction, list[str]]:
        patient, fingerprints = matching.cases[bag.id].patient, bag.fingerprints
        training.refuse_if_seen(str(files[bag.id]), bag.id, patient, fingerprints)
        sample = Sample.of(bag)
        return grade_sample(grader, bag.id, sample), fingerprints + patient_keys(bag.id, patient)

    with exclusive_folder(folder):
        graded, failed = follower.apply(grade, countable, folder / "features", "Grading")
        failures += failed
        if not graded:
            raise HistographError(f"None of the {len(failures)} slides can be counted. The first: {failures[0]}")
        predictions = [prediction for prediction, _ in graded]
        cases = [matching.cases[prediction.slide_id] for prediction in predictions]
        truth = np.array([classes.index(case.label) for case in cases])
        scored = (
            truth,
            np.array([classes.names.index(each.prediction) for each in predictions]),
            np.array([list(each.probabilities.values()) for each in predictions]),
            group_by_shared_keys([keys for _, keys in graded]),
            classes.ordered,
        )
        metrics = measure(*scored)
        by_site = measure_by_site([case.site or UNKNOWN_SITE for case in cases], *scored) if site_column else None
        write_predictions(
            folder / "predictions.csv", predictions, classes, {"label": [classes.names[i] for i in truth]}
        )
        split = {"method": "slides and patients that the model was not trained on", "not_counted": failures}
        write_metrics(folder / "metrics.json", metrics, classes, by_site=by_site, split=split)
    return Evaluation(folder, classes, metrics, by_site, list(matching.without_label), failures)
