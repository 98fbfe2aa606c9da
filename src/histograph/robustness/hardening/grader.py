"""Training the grader on a hardened encoder's features, and calibrating it on slides that neither has seen."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from histograph.arrays import Floats, Mask
from histograph.cohort.splits import assign_folds
from histograph.grading.crossvalidation import HeldOut
from histograph.grading.dataset import Dataset
from histograph.grading.decision import GradeRule, decide
from histograph.grading.fitting import Fitter
from histograph.grading.grader import Grader, ModelCard
from histograph.grading.member import for_each
from histograph.grading.safeguards import Safeguards
from histograph.grading.settings import Settings
from histograph.grading.tile_scorer import fit_tile_scorer
from histograph.grading.training import describe_training
from histograph.progress import progress_bar
from histograph.regression.calibration import fit_blend
from histograph.robustness.hardening.feature_threat import FeatureThreat

MEMBERS = 3
_CALIBRATION_FOLDS = 5


def train_hardened_grader(
    dataset: Dataset, is_held_out: Mask, settings: Settings, threat: FeatureThreat, seed: int, run: str, progress: Path
) -> tuple[Grader, HeldOut, dict[int, int]]:
    """Also each held-out slide's grade, as calibrated on the other folds of held-out patients, and its fold."""
    samples, labels, groups, classes = dataset.samples, dataset.labels, dataset.groups, dataset.classes
    seen, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    fitter = Fitter(samples, labels, groups, classes, settings, threat)
    with progress_bar("Training the grader", MEMBERS * settings.epochs, "epochs at most") as bar:
        fitted = [fitter.fit(seen, (seed, n), progress / f"member-{n}.safetensors", bar.update) for n in range(MEMBERS)]
    members = [each.member for each in fitted]
    card = ModelCard(classes, dataset.recipe, settings, None, describe_training(dataset), run)
    grader = Grader(card, members, fit_tile_scorer([samples[i] for i in seen], labels[seen], classes), None)

    logits = np.stack([for_each(member, samples, held_out.tolist()).double().numpy() for member in members])
    truth = labels[held_out]

    def calibrate(rows: Mask) -> tuple[float, GradeRule | None]:
        """The members were calibrated on slides that the encoder had learnt, which made them too sure."""
        if not rows.any():
            return 1.0, None
        (scale,), _ = fit_blend(np.log(_ensemble(logits[:, rows]) + 1e-300)[None], truth[rows], np.ones(1), 0.5)
        scale = max(float(scale), 0.05)
        return scale, fitter.grade_rule(_ensemble(scale * logits[:, rows]), seen)

    probabilities, predictions = np.zeros((len(samples), len(classes.names))), np.full(len(samples), -1)
    fold_of = assign_folds(truth, groups[held_out], _CALIBRATION_FOLDS, seed)
    for fold in np.unique(fold_of):
        (scale, rule), rows = calibrate(fold_of != fold), held_out[fold_of == fold]
        probabilities[rows] = _ensemble(scale * logits[:, fold_of == fold])
        predictions[rows] = decide(probabilities[rows], rule)
    scale, rule = calibrate(fold_of >= 0)
    for member in members:
        member.blend.mul_(scale)
    grader.card = replace(card, rule=rule)
    grader.safeguards = Safeguards.fit(samples, labels, groups, seen, held_out, probabilities[held_out])
    return (
        grader,
        HeldOut(fitted, probabilities, predictions),
        dict(zip(held_out.tolist(), fold_of.tolist(), strict=True)),
    )


def _ensemble(logits: Floats) -> Floats:
    return softmax(logits, axis=2).mean(axis=0)
