"""`train`."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from histograph import options
from histograph.cohort.classes import Classes
from histograph.cohort.given_splits import read_splits
from histograph.cohort.labels import read_labels
from histograph.discovery import FEATURE_SUFFIXES, named_paths
from histograph.errors import Failure, UsageError
from histograph.features.calibration import copy_calibration
from histograph.features.other_tools import clam_patches_of
from histograph.features.recipe import Declaration
from histograph.grading.dataset import Dataset
from histograph.grading.folds import Fold, given_folds, stratified_folds
from histograph.grading.metrics import Metrics
from histograph.grading.settings import choose_settings
from histograph.grading.sites import SiteReport
from histograph.grading.training import Trained, train_grader
from histograph.options import Decision, DenoiserName, Inputs, ModelName, Preset, StrPath
from histograph.progress import log
from histograph.reports.grades import Prediction, write_metrics, write_predictions
from histograph.reports.tables import write_csv, write_json
from histograph.reports.training_page import TRAINING_PAGE, write_training_page
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather
from histograph.workflows.labelled import cases_to_train_on, load_dataset
from histograph.workflows.sealed_inputs import require_sealed


@dataclass(frozen=True)
class Training:
    """What `train` did. Its figures are from slides held out by cross-validation."""

    folder: Path
    classes: Classes
    metrics: Metrics
    sites: SiteReport | None
    without_label: list[str]
    without_file: list[str]
    likely_duplicates: list[tuple[str, str]]
    failures: list[Failure]


def train(
    features: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    class_order: Sequence[str] | None = None,
    without_benign: bool = False,
    duplicates: StrPath | None = None,
    model: ModelName = options.MODEL,
    preset: Preset = "default",
    denoiser: DenoiserName = "closed-form",
    summary_head: bool | None = None,
    decision: Decision | None = None,
    epochs: int | None = None,
    folds: int = options.FOLDS,
    splits: Inputs | None = None,
    seed: int = 0,
    key: StrPath | None = None,
    encoder: str | None = None,
    mpp: float | None = None,
) -> Training:
    """Train a grader by cross-validation over patients, and write the ensemble of its folds to `out`.

    The same call gives the same model. If it is interrupted, calling it again carries on.

    Args:
        features: Feature files (`.h5`, `.pt`, `.npy`), or folders of them.
        labels: A CSV, TSV or xlsx table with one row for each slide, or STAMP's pair of tables.
        out: The model folder.
        label_column: By default ISUP grade, Gleason score, `label` or the only other column.
        patient_column: By default `patient_id` or the like; else TCGA and BreakHis names tell.
        site_column: Adds figures by site, a leave-one-site-out run and a site-only baseline.
        class_order: The classes from lowest to highest, where they are not numbers or grades.
        without_benign: Leave benign slides out, as the paper does.
        duplicates: A table of pairs of slides that are of the same tissue. Each pair stays in one fold.
        model: The graph transformer, or a baseline.
        preset: `paper` is the architecture and recipe as published.
        denoiser: The graph transformer's denoiser: in closed form, as the literal fit, or off.
        summary_head: Blend in kernel regression on pooled features. On for the default model only.
        decision: Choose an ordered grade for the best expected kappa, or as the most probable one.
        epochs: The most epochs for each fold.
        folds: How many folds.
        splits: CLAM's split files, or their folder, in place of `folds`. Slides that none names are left out.
        seed: Decides the split and the initial weights.
        key: A public key. The features and the table must then verify under seals that it signed.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
    """
    settings = choose_settings(model, preset, denoiser, epochs, summary_head, decision)
    if folds < 2 or seed < 0:
        raise UsageError(f"--folds is {folds} and --seed is {seed}. Give 2 or more folds, and a seed of 0 or more.")
    folder, features = Path(out), named_paths(features)
    labels, splits = named_paths(labels), named_paths(splits or [])
    files, failures = gather(features, FEATURE_SUFFIXES)
    if key is not None:
        patches = {found.parent for path in files.values() if (found := clam_patches_of(path))}
        require_sealed(key, [*features, *labels, *splits, duplicates, *patches])
    table = read_labels(labels, label_column, patient_column, site_column, files)
    matching = table.match(files)
    cases = cases_to_train_on(table, matching, class_order, without_benign, duplicates)
    if given := read_splits(splits, cases):
        cases = {name: case for name, case in cases.items() if any(name in split.part_of for split in given)}
        log.info("The %d splits name %d of the %d labelled slides", len(given), len(cases), len(matching.cases))

    with exclusive_folder(folder):
        dataset, unreadable = load_dataset(files, cases, table, class_order, Declaration(encoder, mpp), folder)
        matching.log_leftovers()
        if dataset.recipe.calibration:
            copy_calibration(dataset.recipe.calibration, {path.parent for path in files.values()}, folder)
        parts = given_folds(dataset, given) if given else stratified_folds(dataset, folds, seed)
        trained = train_grader(dataset, settings, parts, seed, site_column is not None, folder / ".progress")
        if dataset.recipe.weights_sha256 and any(sample.texture is None for sample in dataset.samples):
            log.warning("Some features lack their pixels' texture, so this model has no tamper flag. Extract them anew")
        _write(trained, dataset, parts, "given splits" if given else "stratified cross-validation", folder, seed)
        shutil.rmtree(folder / ".progress")
    unmatched = list(matching.without_label), matching.without_file
    return Training(
        folder, dataset.classes, trained.metrics, trained.sites, *unmatched, _duplicates(dataset), failures + unreadable
    )


def _duplicates(dataset: Dataset) -> list[tuple[str, str]]:
    return [(dataset.slides[a].id, dataset.slides[b].id) for a, b in dataset.likely_duplicates]


def _write(trained: Trained, dataset: Dataset, folds: list[Fold], method: str, folder: Path, seed: int) -> None:
    names, held_out, slides = dataset.classes.names, trained.held_out, dataset.slides
    fold_of = dict(sorted({row: fold.number for fold in folds for row in fold.tested.tolist()}.items()))
    trained.grader.save(folder)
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
    write_predictions(folder / "cross_validation.csv", predictions, dataset.classes, columns)
    write_csv(folder / "likely_duplicates.csv", ["slide_id", "duplicate"], _duplicates(dataset))
    write_json(folder / "curves.json", [fit.curve for fit in held_out.fitted])
    split = {
        "method": method,
        "by": "patient" if any(columns["patient"]) else "slide (no patient ids)",
        "folds": len(folds),
        "seed": seed,
        "fold_of": {slides[row].id: fold for row, fold in fold_of.items()},
    }
    write_metrics(folder / "metrics.json", trained.metrics, dataset.classes, sites=trained.sites, split=split)
    write_training_page(folder, folder / TRAINING_PAGE)
