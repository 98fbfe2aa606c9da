"""A copy of a model that holds no vector of any one slide or tile, and how far that moves its answers."""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from histograph.arrays import Floats
from histograph.cohort.seen import Seen
from histograph.encoders import hardened
from histograph.features.calibration import find_calibration
from histograph.grading.batch import Sample
from histograph.grading.decision import decide
from histograph.grading.grader import Grader
from histograph.regression.distillation import distil, stand_ins
from histograph.regression.formulas import similarity
from histograph.regression.ridge import KernelModel

_STAND_INS = 200


@dataclass(frozen=True)
class Movement:
    measured_on: str
    slides: int
    mean: float
    """Over slides, of the largest change in a class's probability."""
    largest: float
    grades_changed: int


def shareable_copy(grader: Grader, run: str) -> Grader:
    shared, card = copy.deepcopy(grader), grader.card
    for member in map(shared.member, range(len(shared.members))):
        if member.summary_head is not None:
            member.summary_head.regression = distil(member.summary_head.regression)
    shared.tile_scorer = distil(shared.tile_scorer)
    if safeguards := shared.safeguards:
        safeguards.voter.regression, safeguards.novelty = (
            distil(safeguards.voter.regression),
            safeguards.novelty.pooled(),
        )
    trained_on = replace(card.trained_on, seen=[record.hashed() for record in card.trained_on.seen], fold_of={})
    shared.card = replace(card, trained_on=trained_on, run=run, shareable=True)
    return shared


def parts_needed(grader: Grader, home: Path) -> dict[str, bytes]:
    """By name: its int8 calibration and its hardened encoder, if it has them."""
    recipe, parts = grader.card.recipe, {}
    if recipe.calibration:
        found = find_calibration(recipe.calibration, [home])
        parts[found.name] = found.read_bytes()
    name = hardened.encoder_folder(Path(), recipe.weights_sha256 or "")
    for folder in (home / name, Path(recipe.encoder or name)):
        weights = folder / hardened.WEIGHTS_FILE
        if weights.is_file() and (record := hardened.record_in(weights, str(recipe.weights_sha256))):
            config = json.loads((folder / hardened.CONFIG_FILE).read_bytes())
            config = hardened.without_origin(config, Seen.of_encoder(record).hashed().as_json())
            files = {hardened.WEIGHTS_FILE: weights.read_bytes(), hardened.CONFIG_FILE: json.dumps(config).encode()}
            return parts | {f"{name}/{file}": content for file, content in files.items()}
    return parts


def grade_with_both(grader: Grader, shared: Grader, sample: Sample) -> Floats:
    """(2, classes)."""
    return np.stack([model.grade(sample)[1] for model in (grader, shared)])


def movement_of(grader: Grader, pairs: Sequence[Floats], measured_on: str) -> Movement:
    before, after = np.stack(pairs, axis=1)
    moved, rule = np.abs(after - before).max(axis=1), grader.card.rule
    changed = int(np.count_nonzero(decide(before, rule) != decide(after, rule)))
    return Movement(measured_on, len(moved), float(moved.mean()), float(moved.max()), changed)


def estimate_movement(grader: Grader, shared: Grader) -> Movement:
    """Without slides: by the first member's summary head, which is all that the copy changes in a probability."""
    member, copied = grader.member(0), shared.member(0)
    if member.summary_head is None or copied.summary_head is None:
        return Movement("no slides, as a model without a summary head keeps its probabilities", 0, 0.0, 0.0, 0)
    original, distilled = member.summary_head.regression, copied.summary_head.regression
    summaries = stand_ins(original.landmarks.double(), _STAND_INS, seed=1).float()

    def probabilities(head: KernelModel) -> Floats:
        logits = similarity(summaries, head.landmarks, head.gamma) @ head.weight + head.bias
        return torch.softmax(member.blend[1] * logits, dim=1).numpy()

    pairs = np.stack([probabilities(original), probabilities(distilled)], axis=1)
    return movement_of(
        grader, list(pairs), "synthetic slides; name feature files after the model to measure it on real ones"
    )
