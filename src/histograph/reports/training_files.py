"""What `train` and `harden` write about a model: figures in its folder, and tables by slide beside it."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from histograph.errors import Failure
from histograph.grading.crossvalidation import HeldOut
from histograph.grading.dataset import Dataset
from histograph.grading.metrics import Metrics
from histograph.grading.model_folder import RECORDS, ModelFolder
from histograph.grading.sharing import Movement
from histograph.progress import log
from histograph.reports.grades import Prediction, write_metrics, write_predictions
from histograph.reports.tables import write_csv, write_json
from histograph.reports.training_page import TRAINING_PAGE, write_training_page


def write_figures(
    folder: ModelFolder, dataset: Dataset, held_out: HeldOut, metrics: Metrics, **context: object
) -> None:
    curves = [fit.curve for fit in held_out.fitted]
    _write_records(folder, lambda path: write_metrics(path, metrics, dataset.classes, **context), curves)


def write_held_out(
    folder: ModelFolder, name: str, dataset: Dataset, held_out: HeldOut, fold_of: Mapping[int, int]
) -> None:
    """`fold_of` holds the rows that were graded."""
    names, slides = dataset.classes.names, dataset.slides
    predictions = [
        Prediction(
            slides[row].id,
            names[held_out.predictions[row]],
            dict(zip(names, held_out.probabilities[row].tolist(), strict=True)),
        )
        for row in fold_of
    ]
    columns = {
        "label": [names[dataset.labels[row]] for row in fold_of],
        "patient": [slides[row].case.patient for row in fold_of],
        "fold": list(fold_of.values()),
    }
    with folder.results.file(name) as path:
        write_predictions(path, predictions, dataset.classes, columns)


def write_cohort(
    folder: ModelFolder, dataset: Dataset, without_label: Mapping[str, str], failures: Sequence[Failure]
) -> None:
    with folder.results.file("likely_duplicates.csv") as path:
        write_csv(path, ["slide_id", "duplicate"], dataset.likely_duplicates)
    with folder.results.file("left_out.csv") as path:
        write_csv(
            path, ["slide", "reason"], [*without_label.items(), *((each.source, each.cause) for each in failures)]
        )


def copy_figures(original: Path, folder: ModelFolder, moved: Movement) -> list[str]:
    """For a shareable model. Figures by site go, since a small site's are nearly one patient's diagnosis."""
    try:
        metrics, curves = (json.loads((original / name).read_bytes()) for name in ("metrics.json", "curves.json"))
    except OSError, ValueError:
        log.warning("%s has no record of its training, so its copy has no figures either", original)
        return []
    split = {key: value for key, value in metrics["split"].items() if key in ("method", "by", "folds", "seed")}
    notes = [*metrics.get("notes", ()), "These figures are of the model that this shareable copy was made from."]
    kept = {key: value for key, value in metrics.items() if key not in ("sites", "hardening")}
    _write_records(
        folder, lambda path: write_json(path, kept | {"split": split, "notes": notes, "moved": moved}), curves
    )
    return list(RECORDS)


def _write_records(folder: ModelFolder, write_metrics_to: Callable[[Path], None], curves: object) -> None:
    with folder.model.file("metrics.json") as path:
        write_metrics_to(path)
    with folder.model.file("curves.json") as path:
        write_json(path, curves)
    with folder.model.file(TRAINING_PAGE) as path:
        write_training_page(folder.model.path, path)
