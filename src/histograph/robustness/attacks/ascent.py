"""Projected gradient ascent on the attacker's gain, whatever is being changed."""

import math
from typing import Any, Protocol

from histograph.robustness.job import Candidates, Job
from histograph.robustness.oracle import Reading

_LAST_STEP = 0.25  # of the first


class Space(Protocol):
    change: Any

    def start(self, restart: int) -> None:
        """The first run starts from the clean slide, and the others at random."""

    def move(self, reading: Reading, size: float) -> None:
        """Step along the sign of the gradient. `size` is a share of the first step."""


def ascend(job: Job, space: Space) -> Candidates:
    steps = job.effort.steps
    for restart in range(job.effort.restarts):
        space.start(restart)
        for step in range(steps):
            reading = job.oracle.look(job.apply(space.change), restart)
            if reading.won:
                yield space.change
            space.move(reading, _LAST_STEP + (1 - _LAST_STEP) * (1 + math.cos(math.pi * step / steps)) / 2)
        yield space.change
