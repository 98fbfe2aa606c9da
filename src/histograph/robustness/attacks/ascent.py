"""Projected gradient ascent on the attacker's gain, whatever is being changed."""

import math
from typing import Any, Protocol

from histograph.arrays import Floats
from histograph.robustness.job import Candidates, Job

_LAST_STEP = 0.25  # of the first


class Space(Protocol):
    change: Any

    def start(self, at_random: bool) -> None: ...

    def move(self, gradient: Floats, size: float) -> None:
        """Step along the sign of a gradient at the sample's vectors. `size` is a share of the first step."""


def ascend(job: Job, space: Space) -> Candidates:
    steps = job.effort.steps
    for restart in range(job.effort.restarts):
        space.start(at_random=restart > 0)
        for step in range(steps):
            reading = job.oracle.look(job.apply(space.change), restart)
            if reading.won:
                yield space.change
            space.move(reading.gradient, _LAST_STEP + (1 - _LAST_STEP) * (1 + math.cos(math.pi * step / steps)) / 2)
        yield space.change
