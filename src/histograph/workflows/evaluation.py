"""`evaluate`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.classes import Classes
from histograph.cohort.patients import group_patients
from histograph.cohort.seen import find_seen, not_counted
from histograph.discovery import is_feature_file, named_paths
from histograph.errors import Failure, HistographError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.features.source import Source
from histograph.grading.batch import Sample
from histograph.grading.metrics import Metrics, measure
from histograph.grading.overlap import Candidate, find_overlap
from histograph.grading.sites import UNKNOWN_SITE, measure_by_site
from histograph.grading.stored import StoredGrader
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.outputs import OutputFolder
from histograph.reports.grade_folder import METRICS, OWNER, GradeFolder
from histograph.reports.grades import Prediction, write_metrics
from histograph.slides.masks import mask_files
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
    likely_duplicates: list[str]
    """Not counted, as they look like duplicates of training slides."""
    failures: list[Failure]


def evaluate(
    model: StrPath,
    inputs: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    overwrite: bool = False,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    duplicates: StrPath | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Evaluation:
    """Score a model on labelled slides, and write `metrics.json` and `predictions.csv` to `out`.

    A slide is not counted if the model was trained on its id, its patient, its content or a duplicate of it.
    A label that the model lacks stops the call.
    The label options are those of `train`, and the rest those of `predict`.
    """
    folder, stored = Path(out), StoredGrader.open(Path(model))
    grader, classes = stored.grader, stored.grader.card.classes
    follower = RecipeFollower(
        grader.card.recipe, Path(model), Declaration(encoder, mpp), slide_mpp, mask, weights, runtime
    )
    files, failures = gather(inputs)
    table = table_for(grader.card, files, labels, label_column, patient_column, site_column)
    matching, truth = cases_to_test(grader.card, files, table, duplicates)
    cases = matching.cases
    identities = [case.identity(name) for name, case in cases.items()]
    seen = find_seen(grader.card.trained_on.seen, identities, group_patients(identities).groups)
    output = OutputFolder.of(
        folder, OWNER, [*files.values(), *named_paths(labels), duplicates, *mask_files(mask), weights]
    )

    def grade(bag: Bag) -> tuple[Prediction, Source | None, Candidate]:
        return grade_sample(grader, bag.id, Sample.of(bag)), bag.source, Candidate.of(bag, cases[bag.id])

    output.check(METRICS)
    with exclusive_folder(folder):
        grades = GradeFolder(output, stored.card_sha256, classes, follower.tiler, overwrite)
        unseen, refused = grades.admit({name: files[name] for name in cases if name not in seen}, options.COVERAGE)
        graded, failed = follower.apply(grade, unseen, folder / "features", "Grading")
        # Those ruled out already are not encoded, but where their features are at hand they give away their duplicates.
        at_hand = {name: files[name] for name in seen if is_feature_file(files[name])}
        ruled_out, _ = follower.apply(lambda bag: Candidate.of(bag, cases[bag.id]), at_hand, folder, "Reading")
        overlap = find_overlap(grader, [candidate for _, _, candidate in graded] + ruled_out)
        failures += [not_counted(files[name], cause).as_failure() for name, cause in (seen | overlap.seen).items()]
        failures += refused + failed
        if not (
            counted := {each.slide_id: (each, source) for each, source, _ in graded if overlap.is_new(each.slide_id)}
        ):
            why = f"The first: {failures[0]}" if failures else "They look like duplicates of training slides."
            raise HistographError(f"None of the {len(cases)} slides can be counted. {why}")
        scored = (
            np.array([truth[name] for name in counted]),
            np.array([classes.names.index(each.prediction) for each, _ in counted.values()]),
            np.array([list(each.probabilities.values()) for each, _ in counted.values()]),
            overlap.patients_of(list(counted)),
            classes,
        )
        metrics = measure(*scored)
        by_site = (
            measure_by_site([cases[name].site or UNKNOWN_SITE for name in counted], *scored) if site_column else None
        )
        grades.forget_evaluation()
        grades.add(
            [(each, files[name], source) for name, (each, source) in counted.items()],
            {name: classes.names[truth[name]] for name in counted},
        )
        method = "slides that the model was not trained on"
        split = {"method": method, "not_counted": failures, "likely_duplicates": overlap.alike}
        with output.file(METRICS) as path:
            write_metrics(path, metrics, classes, by_site=by_site, split=split)
    return Evaluation(folder, classes, metrics, by_site, list(matching.without_label), overlap.alike, failures)
