"""Cross-validated training of a grader, from a dataset to a model and its honest figures."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from histograph.cohort.seen import TRAINED, Seen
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


def name_run(dataset: Dataset, *choices: object) -> str:
    """The same for two trainings exactly if they give the same model."""
    recipe = replace(dataset.recipe, weights_file=None, hardened_on=None)
    recipe = replace(recipe, encoder=None) if recipe.weights_sha256 else recipe  # it may have moved
    return hash_values(dataset.content_hash, asdict(recipe), choices)[:32]


def train_grader(
    dataset: Dataset, settings: Settings, folds: list[Fold], seed: int, by_site: bool, run: str, progress: Path
) -> Trained:
    """Checkpoints go under `progress`, and are taken up again only for the same data and settings."""
    samples, labels, groups = dataset.samples, dataset.labels, dataset.groups
    settings = fitting_to(samples, settings)
    folder = progress / run
    if folder.exists():
        log.info("Resuming an interrupted run")

    fitter = Fitter(samples, labels, groups, dataset.classes, settings)
    held_out = hold_out_each(fitter, folds, seed, folder, "fold")
    predictions, probabilities = held_out.predictions, held_out.probabilities
    report = None
    if by_site:
        sites = [slide.case.site or UNKNOWN_SITE for slide in dataset.slides]
        report = study_sites(
            fitter, dataset.patients, sites, folds, predictions, probabilities, seed, folder / hash_values(sites)[:16]
        )

    rule = mean_rule([fit.rule for fit in held_out.fitted])
    card = ModelCard(dataset.classes, dataset.recipe, settings, rule, describe_training(dataset, folds), run)
    tested = np.flatnonzero(predictions >= 0)
    safeguards = Safeguards.fit(samples, labels, groups, np.arange(len(samples)), tested, probabilities[tested])
    grader = Grader(
        card, [fit.member for fit in held_out.fitted], fit_tile_scorer(samples, labels, dataset.classes), safeguards
    )
    metrics = measure(
        labels[tested], predictions[tested], probabilities[tested], dataset.patients[tested], dataset.classes
    )
    return Trained(grader, metrics, held_out, report)


def describe_training(dataset: Dataset, folds: Sequence[Fold] = ()) -> TrainedOn:
    """With the slides that the encoder was hardened on, which can no more test this model than its own can."""
    slides = [slide.identity for slide in dataset.slides]
    seen = Seen.of(TRAINED, slides)
    folds_by_key = {key: fold.number for fold in folds for row in fold.tested for key in slides[row].content_keys}
    return TrainedOn(
        [seen, *(record.hashed() for record in dataset.encoder_saw)],
        dict(sorted(zip(seen.digests_of(list(folds_by_key)), folds_by_key.values(), strict=True))),
        bool(dataset.patients.is_named.all()),
        *dataset.columns,
    )
