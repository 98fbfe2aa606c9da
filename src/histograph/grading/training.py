"""Cross-validated training of a grader, from a dataset to a model and its honest figures."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from histograph.cohort.names import patient_keys
from histograph.grading.crossvalidation import HeldOut, hold_out_each
from histograph.grading.dataset import Dataset
from histograph.grading.decision import mean_rule
from histograph.grading.fitting import Fitter, fitting_to
from histograph.grading.folds import Fold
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
    sites: SiteReport | None


def train_grader(
    dataset: Dataset, settings: Settings, folds: list[Fold], seed: int, by_site: bool, progress: Path
) -> Trained:
    """Checkpoints go under `progress`, and are taken up again only for the same data and settings."""
    samples, labels, groups = dataset.samples, dataset.labels, dataset.groups
    settings = fitting_to(samples, settings)
    parts = [(fold.seen.tolist(), fold.validation is not None and fold.validation.tolist()) for fold in folds]
    folder = progress / hash_values(dataset.identity, asdict(settings), parts, seed)[:16]
    if folder.exists():
        log.info("Resuming an interrupted run")

    fitter = Fitter(samples, labels, groups, dataset.classes, settings)
    held_out = hold_out_each(fitter, folds, seed, folder, "fold")
    predictions, probabilities = held_out.predictions, held_out.probabilities
    report = None
    if by_site:
        sites = [slide.case.site or UNKNOWN_SITE for slide in dataset.slides]
        report = study_sites(fitter, sites, folds, predictions, probabilities, seed, folder / hash_values(sites)[:16])

    rule = mean_rule([fit.rule for fit in held_out.fitted])
    card = ModelCard(dataset.classes, dataset.recipe, settings, rule, describe_training(dataset))
    tested = np.flatnonzero(predictions >= 0)
    safeguards = Safeguards.fit(samples, labels, groups, np.arange(len(samples)), tested, probabilities[tested])
    grader = Grader(
        card, [fit.member for fit in held_out.fitted], fit_tile_scorer(samples, labels, dataset.classes), safeguards
    )
    metrics = measure(
        labels[tested], predictions[tested], probabilities[tested], groups[tested], dataset.classes.ordered
    )
    return Trained(grader, metrics, held_out, report)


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
