"""An attack's only view of its victim. It gives what the threat model allows, and counts the queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from histograph.arrays import Floats
from histograph.grading.batch import Batch, Sample
from histograph.robustness.budgets import BrokenRule
from histograph.robustness.victims import Goal, Verdict, Victim


class Reading(NamedTuple):
    gain: float
    won: bool
    gradient: Floats
    """Of the gain, shaped like the sample's `vectors`."""


class Oracle:
    def __init__(self, victim: Victim, goal: Goal, clean: Verdict, most_queries: int | None) -> None:
        """`most_queries` makes it a black box. Without it, gradients are given too."""
        self._victim, self._goal, self._clean, self._most_queries = victim, goal, clean, most_queries
        self.queries = 0

    def ask(self, sample: Sample) -> tuple[float, bool]:
        """The gain, and whether the goal is met."""
        self.queries += 1
        if self._most_queries is not None and self.queries > self._most_queries:
            raise BrokenRule(f"more than {self._most_queries} queries were made")
        with torch.no_grad():
            gain, verdict = self._victim.assess(Batch.of([sample]), self._goal)
        return float(gain), self._goal.is_met(verdict)

    def look(self, sample: Sample, restart: int = 0) -> Reading:
        """Each restart after the first aims at one wanted class, the likeliest first."""
        batch = Batch.of([sample])
        inputs = batch.x.requires_grad_(), batch.whole_image.requires_grad_()
        gain, won = self.differentiable_gain(batch, restart)
        at_tiles, at_whole_image = torch.autograd.grad(gain, inputs, materialize_grads=True)
        return Reading(gain.item(), won, torch.cat([at_tiles, at_whole_image[batch.has_whole_image]]).numpy())

    def differentiable_gain(self, batch: Batch, restart: int = 0) -> tuple[Tensor, bool]:
        if self._most_queries is not None:
            raise BrokenRule("a black-box attack asked for a gradient")
        with torch.enable_grad():
            gain, verdict = self._victim.assess(
                batch, self._goal.narrowed(self._clean, restart - 1) if restart else self._goal
            )
        return gain, self._goal.is_met(verdict)
