"""An attack's only view of its victim. It gives what the threat model allows, and counts the queries."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from histograph.arrays import Floats
from histograph.grading.batch import Sample
from histograph.grading.certificate import Voter
from histograph.progress import still_working
from histograph.robustness.budgets import BrokenRule
from histograph.robustness.victims import Goal, GraderVictim, Verdict, Victim

_INPUTS = ("x", "whole_image", "texture")


class Reading(NamedTuple):
    gain: float
    won: bool
    gradient: Floats
    """Of the gain, shaped like the sample's `vectors`."""
    at_texture: Tensor | None


class Oracle:
    def __init__(self, victim: Victim, goal: Goal, clean: Verdict, most_queries: int | None) -> None:
        """`most_queries` makes it a black box. Without it, gradients are given too."""
        self._victim, self._goal, self._clean, self._most_queries = victim, goal, clean, most_queries
        self.queries = 0

    def ask(self, sample: Sample) -> tuple[float, bool]:
        """The gain, and whether the goal is met."""
        still_working()
        self.queries += 1
        if self._most_queries is not None and self.queries > self._most_queries:
            raise BrokenRule(f"more than {self._most_queries} queries were made")
        with torch.no_grad():
            gain, verdict = self._victim.assess(sample, self._goal)
        return float(gain), self._goal.is_met(verdict)

    def look(self, sample: Sample, restart: int = 0) -> Reading:
        """Each restart after the first aims at one wanted class, the likeliest first."""
        probe = sample.with_graph(sample.graph) if self._victim.reads_edges else copy.copy(sample)
        leaves = {
            name: part.detach().requires_grad_() for name in _INPUTS if (part := getattr(sample, name)) is not None
        }
        vars(probe).update(leaves)
        gain, won = self.differentiable_gain(probe, restart)
        found = dict(zip(leaves, torch.autograd.grad(gain, list(leaves.values()), materialize_grads=True), strict=True))
        at_texture = found.pop("texture", torch.zeros(0))
        return Reading(
            gain.item(), won, torch.vstack(list(found.values())).numpy(), at_texture if at_texture.any() else None
        )

    def differentiable_gain(self, sample: Sample, restart: int = 0) -> tuple[Tensor, bool]:
        still_working()
        self._require_white_box("a gradient")
        with torch.enable_grad():
            gain, verdict = self._victim.assess(
                sample, self._goal.narrowed(self._clean, restart - 1) if restart else self._goal
            )
        return gain, self._goal.is_met(verdict)

    @property
    def voter(self) -> Voter:
        self._require_white_box("the voter")
        assert isinstance(self._victim, GraderVictim) and self._victim.safeguards  # else the trial was refused
        return self._victim.safeguards.voter

    def _require_white_box(self, wanted: str) -> None:
        if self._most_queries is not None:
            raise BrokenRule(f"a black-box attack asked for {wanted}")
