"""Cross-validated training of a grader, from a dataset to a model and its honest figures."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.names import patient_keys
from histograph.cohort.splits import assign_folds
from histograph.errors import UsageError
from histograph.grading.crossvalidation import HeldOut, hold_out_each
from histograph.grading.dataset import Dataset
from histograph.grading.decision import mean_rule
from histograph.grading.fitting import Fitter
from histograph.grading.grader import Grader, ModelCard, TrainedOn
from histograph.grading.metrics import Metrics, measure
from histograph.grading.safeguards import Safeguards
from histograph.grading.settings import Settings
from histograph.grading.sites import UNKNOWN_SITE, SiteReport, study_sites
from histograph.grading.tile_scorer import fit_tile_scorer
from histograph.progress import log
from histograph.storage import hash_values


@dataclass(frozen=True)
class Trained:
    grader: Grader
    metrics: Metrics
    held_out: HeldOut
    fold_of: Integers
    sites: SiteReport | None


def train_grader(dataset: Dataset, settings: Settings, folds: int, seed: int, by_site: bool, progress: Path) -> Trained:
    """Checkpoints go under `progress`, and are taken up again only for the same data and settings."""
    samples, labels, groups = dataset.samples, dataset.labels, dataset.groups
    if any(sample.whole_image is None for sample in samples):
        settings = replace(settings, whole_image=False)
    patients = len(set(groups))
    fold_of = assign_folds(labels, groups, min(folds, patients), seed)
    if patients < folds or min(len(set(groups[fold_of != fold])) for fold in range(folds)) < 2:
        raise UsageError(f"{patients} patients are too few for {folds} folds. Add slides, or lower --folds.")
    folder = progress / hash_values(dataset.identity, asdict(settings), folds, seed)[:16]
    if folder.exists():
        log.info("Resuming an interrupted run")

    fitter = Fitter(samples, labels, groups, dataset.classes, settings)
    held_out = hold_out_each(fitter, fold_of, seed, folder, "fold")
    predictions, probabilities = held_out.predictions, held_out.probabilities
    report = None
    if by_site:
        sites = [slide.case.site or UNKNOWN_SITE for slide in dataset.slides]
        report = study_sites(fitter, sites, fold_of, predictions, probabilities, seed, folder / hash_values(sites)[:16])

    rule = mean_rule([fit.rule for fit in held_out.fitted])
    card = ModelCard(dataset.classes, dataset.recipe, settings, rule, describe_training(dataset))
    rows = np.arange(len(samples))
    safeguards = Safeguards.fit(samples, labels, groups, rows, rows, probabilities)
    grader = Grader(
        card, [fit.member for fit in held_out.fitted], fit_tile_scorer(samples, labels, dataset.classes), safeguards
    )
    metrics = measure(labels, predictions, probabilities, groups, dataset.classes.ordered)
    return Trained(grader, metrics, held_out, fold_of, report)


def describe_training(dataset: Dataset) -> TrainedOn:
    """With the slides that the encoder was hardened on, which can no more test this model than its own can."""
    seen = dataset.encoder_saw
    patients = {key for slide in dataset.slides for key in patient_keys(slide.id, slide.case.patient)}
    return TrainedOn(
        [slide.id for slide in dataset.slides] + seen.slides,
        sorted(patients.union(seen.patients)),
        [fingerprint for slide in dataset.slides for fingerprint in slide.fingerprints] + seen.fingerprints,
        *dataset.columns,
    )
