"""Training the grader on a hardened encoder's features, and calibrating it on slides that neither has seen."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from histograph.arrays import Mask
from histograph.grading.crossvalidation import HeldOut
from histograph.grading.dataset import Dataset
from histograph.grading.decision import decide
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


def train_hardened_grader(
    dataset: Dataset, is_held_out: Mask, settings: Settings, threat: FeatureThreat, seed: int, progress: Path
) -> tuple[Grader, HeldOut]:
    """Also how it grades the held-out slides."""
    samples, labels, groups, classes = dataset.samples, dataset.labels, dataset.groups, dataset.classes
    seen, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    fitter = Fitter(samples, labels, groups, classes, settings, threat)
    with progress_bar("Training the grader", MEMBERS * settings.epochs, "epochs at most") as bar:
        fitted = [fitter.fit(seen, (seed, n), progress / f"member-{n}.safetensors", bar.update) for n in range(MEMBERS)]
    members = [each.member for each in fitted]
    card = ModelCard(classes, dataset.recipe, settings, None, describe_training(dataset))
    grader = Grader(card, members, fit_tile_scorer([samples[i] for i in seen], labels[seen], classes), None)

    # The members were calibrated on slides that the encoder had learnt, which made them too sure.
    (temperature,), _ = fit_blend(
        for_each(grader, samples, held_out.tolist()).numpy()[None], labels[held_out], np.ones(1), 0.5
    )
    for member in members:
        member.blend.mul_(max(float(temperature), 0.05))
    probabilities = torch.softmax(for_each(grader, samples, held_out.tolist()).double(), dim=1).numpy()
    grader.card = replace(card, rule=fitter.grade_rule(probabilities, seen))
    grader.safeguards = Safeguards.fit(samples, labels, groups, seen, held_out, probabilities)
    return grader, HeldOut(fitted, probabilities, decide(probabilities, grader.card.rule))
