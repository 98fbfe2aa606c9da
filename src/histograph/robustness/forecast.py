"""Roughly how long attacks and training will take, from a few timed calls on this machine."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from histograph.progress import log, spelt_duration
from histograph.robustness.attacks.table import EPSILON
from histograph.robustness.budgets import Effort
from histograph.robustness.trials import Trial
from histograph.robustness.workshop import Workshop

_PASSES_A_STEP = 3.5  # encoding, then encoding again with the gradient
_HANDLING_SECONDS = 0.01  # reading, changing and storing one tile
_TILES_A_QUERY = 0.15


@dataclass
class Forecast:
    workshop: Workshop
    effort: Effort
    seconds_a_grade: float

    def seconds(self, trials: Iterable[Trial], tiles: int) -> tuple[float, float]:
        """The least and the most for one slide: an attack ends as soon as it succeeds."""
        effort, total = self.effort, np.zeros(2)
        for trial in trials:
            attack, grade = trial.attack, self.seconds_a_grade
            encode = min(tiles, effort.tiles or tiles) * self._seconds_a_tile if attack.unit.surface == "pixels" else 0
            step = _PASSES_A_STEP * (encode + grade)
            if attack.is_iterative:
                total += step * np.array([1, effort.steps * (effort.restarts if attack.unit is EPSILON else 2)])
            elif attack.uses == "scores":
                total += encode + np.array([0, effort.queries * (_TILES_A_QUERY * encode + grade)])
            else:
                total += {"gradients": step, "cohort": effort.steps * grade / 2}.get(attack.uses, encode + grade)
        if any(trial.attack.name == "resnet-fgsm" for trial in trials):
            total += tiles * self._seconds_a_transfer
        return total[0], total[1]

    @cached_property
    def _seconds_a_tile(self) -> float:
        return self.workshop.extractor.seconds_a_tile() + _HANDLING_SECONDS

    @cached_property
    def _seconds_a_transfer(self) -> float:
        return self.workshop.transfer.seconds_a_tile()


def announce(work: str, least: float, most: float, because: str) -> None:
    shortest, longest = spelt_duration(least), spelt_duration(most)
    span = shortest if shortest == longest else f"{shortest} to {longest}, {because}"
    log.info("%s should take about %s. If interrupted, the same command carries on.", work, span)
