"""What stands beside a grade: its conformal set, the reasons to refer it for review, and its certificate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from histograph import options
from histograph.arrays import Floats, Integers, under
from histograph.errors import UsageError
from histograph.grading.alarms import NoveltyAlarm, TamperAlarm
from histograph.grading.batch import Sample
from histograph.grading.certificate import Voter, fit_voter
from histograph.regression.ridge import KernelModel

Reason = Literal["uncertain", "unlike the training data", "looks tampered with"]


@dataclass(frozen=True)
class Review:
    """Classes are indices. An alarm is raised by a score above 1."""

    grade_set: list[int]
    novelty: float
    tamper: float | None
    """None if the slide's features, or the model's, were stored without their texture."""
    vote: int
    certified_tiles: int

    @property
    def looks_tampered(self) -> bool:
        return self.tamper is not None and self.tamper > 1

    @property
    def reasons(self) -> list[Reason]:
        raised: dict[Reason, bool] = {
            "looks tampered with": self.looks_tampered,
            "unlike the training data": self.novelty > 1,
            "uncertain": len(self.grade_set) > 1,
        }
        return [reason for reason, is_raised in raised.items() if is_raised]


class Safeguards(nn.Module):
    held_out_truths: Tensor
    """The probability that each held-out slide gave its true class, in rising order."""

    def __init__(
        self, held_out_truths: Tensor, novelty: NoveltyAlarm, tamper: TamperAlarm | None, voter: Voter
    ) -> None:
        super().__init__()
        self.novelty, self.tamper, self.voter = novelty, tamper, voter
        self.register_buffer("held_out_truths", held_out_truths)

    @classmethod
    def fit(
        cls,
        samples: Sequence[Sample],
        labels: Integers,
        patients: Integers,
        known: Integers,
        held_out: Integers,
        probabilities: Floats,
    ) -> Self:
        """The grader learnt from the slides `known`. Those `held_out` got `probabilities` as new patients."""
        textures = [sample.texture for sample in samples if sample.texture is not None]
        return cls(
            torch.from_numpy(np.sort(probabilities[np.arange(len(held_out)), labels[held_out]])),
            NoveltyAlarm.fit([sample.x for sample in samples], patients, known, held_out),
            TamperAlarm.fit(textures, patients) if len(textures) == len(samples) else None,
            fit_voter([samples[i] for i in known], labels[known], patients[known], probabilities.shape[1]),
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        tamper, voter = (
            under(tensors, "tamper"),
            Voter(KernelModel(**under(tensors, "voter.regression")), tensors["voter.lattice"]),
        )
        return cls(
            tensors["held_out_truths"],
            NoveltyAlarm(**under(tensors, "novelty")),
            TamperAlarm(**tamper) if tamper else None,
            voter,
        )

    @torch.no_grad()
    def review(
        self, sample: Sample, predicted: int, probabilities: Floats, coverage: float = options.COVERAGE
    ) -> Review:
        """The set: the prediction, and each class as probable as the truth was for `coverage` of held-out slides."""
        rank = math.floor((len(self.held_out_truths) + 1) * (1 - coverage) + 1e-9)
        least = float(self.held_out_truths[rank - 1]) if rank else 0.0
        grade_set = sorted({predicted, *np.flatnonzero(probabilities >= least).tolist()})
        tamper = None if self.tamper is None or sample.texture is None else float(self.tamper(sample.texture))
        return Review(grade_set, float(self.novelty(sample.x)), tamper, *self.voter.vote(sample))


def require_coverage(coverage: float) -> None:
    if not 0.5 <= coverage < 1:
        raise UsageError(f"--coverage is {coverage}. Give a share from 0.5 to below 1, such as {options.COVERAGE}.")
