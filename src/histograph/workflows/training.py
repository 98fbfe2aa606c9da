"""`train`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from histograph import options
from histograph.cohort.classes import Classes
from histograph.cohort.given_splits import read_splits
from histograph.cohort.labels import read_labels
from histograph.discovery import FEATURE_SUFFIXES, named_paths
from histograph.errors import Failure, UsageError
from histograph.features.calibration import find_calibration
from histograph.features.other_tools import clam_patches_of
from histograph.features.recipe import Declaration
from histograph.grading.decision import not_finite
from histograph.grading.folds import given_folds, stratified_folds
from histograph.grading.metrics import Metrics
from histograph.grading.model_folder import ModelFolder
from histograph.grading.settings import choose_settings
from histograph.grading.sites import SiteReport
from histograph.grading.training import name_run, train_grader
from histograph.options import Decision, DenoiserName, Inputs, ModelName, Preset, StrPath
from histograph.progress import log
from histograph.reports.training_files import write_cohort, write_figures, write_held_out
from histograph.workflows.gathering import gather
from histograph.workflows.labelled import cases_to_train_on, load_dataset
from histograph.workflows.sealed_inputs import require_sealed


@dataclass(frozen=True)
class Training:
    """What `train` did. Its figures are from slides held out by cross-validation."""

    folder: Path
    results: Path
    """The folder with the tables by slide, which the model's own folder does not hold."""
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
    results: StrPath | None = None,
    overwrite: bool = False,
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
        out: The model folder. It names no slide, patient or path.
        results: The folder for the tables by slide. By default `<out>-results`.
        overwrite: Replace a finished model of other data or settings in `out`.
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
    features, labels, splits = named_paths(features), named_paths(labels), named_paths(splits or [])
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

    read = [*files.values(), *labels, *(split.path for split in given), duplicates, key]
    folder = ModelFolder.of(out, results, overwrite, read)
    with folder.locked():
        dataset, unreadable = load_dataset(files, cases, table, class_order, Declaration(encoder, mpp), Path(out))
        matching.log_leftovers()
        calibration, needed = dataset.recipe.calibration, {}
        if calibration:
            found = find_calibration(calibration, {path.parent for path in files.values()})
            needed[found.name] = found.read_bytes()
        parts = given_folds(dataset, given) if given else stratified_folds(dataset, folds, seed)
        run = name_run(dataset, asdict(settings), [part.as_lists() for part in parts], seed)
        with folder.training(run) as progress:
            trained = train_grader(dataset, settings, parts, seed, site_column is not None, run, progress)
            if dataset.recipe.weights_sha256 and any(sample.texture is None for sample in dataset.samples):
                log.warning(
                    "Some features lack their pixels' texture, so this model has no tamper flag. Extract them anew"
                )
            held_out, failures = trained.held_out, failures + unreadable
            tested = dict(sorted({row: part.number for part in parts for row in part.tested.tolist()}.items()))
            fold_of = {row: fold for row, fold in tested.items() if held_out.predictions[row] >= 0}
            failures += [not_finite().as_failure(files[dataset.slides[row].id]) for row in tested if row not in fold_of]
            split = {
                "method": "given splits" if given else "stratified cross-validation",
                "by": "patient" if dataset.patients.is_named.any() else "slide (no patient ids)",
                "folds": len(parts),
                "seed": seed,
            }
            folder.save(trained.grader, needed)
            write_figures(folder, dataset, held_out, trained.metrics, sites=trained.sites, split=split)
            write_held_out(folder, "cross_validation.csv", dataset, held_out, fold_of)
            write_cohort(folder, dataset, matching.without_label, failures)
    return Training(
        folder.model.path,
        folder.results.path,
        dataset.classes,
        trained.metrics,
        trained.sites,
        list(matching.without_label),
        matching.without_file,
        dataset.likely_duplicates,
        failures,
    )
