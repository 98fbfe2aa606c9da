"""What the judge hands to an attack."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from histograph.arrays import Floats, Integers
from histograph.grading.batch import Sample
from histograph.robustness.budgets import BrokenRule, Effort, Spread
from histograph.robustness.oracle import Oracle
from histograph.robustness.scene import Scene
from histograph.robustness.surrogate import Surrogate

Candidates = Iterator[Any]
"""Changes for the judge to try, until one succeeds. An attack on pixels yields None, and its scene holds the change."""


@dataclass(frozen=True)
class Job:
    sample: Sample
    """The clean slide."""
    label: int | None
    """Its class, if the attacker knows it."""
    budget: float
    effort: Effort
    rng: np.random.Generator
    spread: Spread
    apply: Callable[[Any], Sample]
    """The slide after a change, within the budget."""
    granted: dict[type, Any]

    @property
    def oracle(self) -> Oracle:
        return self._take(Oracle)

    @property
    def scene(self) -> Scene:
        return self._take(Scene)

    @property
    def surrogate(self) -> Surrogate:
        return self._take(Surrogate)

    def most_influential(self, count: int, tiles: int) -> list[int]:
        """Of `count` places, whose first `tiles` are the sample's tiles, those that may change."""
        if self.effort.tiles is None or self.effort.tiles >= count:
            return list(range(count))
        gradient, x = self.oracle.look(self.sample).gradient[:tiles], self.sample.x[:tiles].numpy()
        # What is gained by making a tile average, and then moving it one deviation further.
        worth = (gradient * (self.spread.centre - x)).sum(axis=1) + np.linalg.norm(
            gradient * self.spread.deviation, axis=1
        )
        return _first(np.concatenate([np.argsort(-worth, kind="stable"), np.arange(tiles, count)]), self.effort.tiles)

    def any_places(self, count: int, tiles: int) -> list[int]:
        """As `most_influential`, for an attacker who cannot tell which those are."""
        order = np.random.default_rng(self.effort.seed).permutation(tiles)
        return _first(np.concatenate([order, np.arange(tiles, count)]), self.effort.tiles)

    def signs(self, shape: tuple[int, ...]) -> Floats:
        return self.rng.integers(2, size=shape, dtype=np.int8) * np.float32(2) - 1

    def _take(self, kind: type) -> Any:
        if kind not in self.granted:
            raise BrokenRule(f"the attack's declaration does not grant it the {kind.__name__.lower()}")
        return self.granted[kind]


def _first(order: Integers, count: int | None) -> list[int]:
    return sorted(order[:count].tolist())
