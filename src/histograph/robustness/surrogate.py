"""The meta-gradient attack's stand-in for a grader: a linearised two-layer GCN, averaged over the slide.

    logits = (1ᵀÂ²X / n) W + b

As in Zügner and Günnemann 2019 it has no ReLU. It keeps the weights of every training step.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from histograph.errors import UsageError
from histograph.grading.batch import Sample
from histograph.graphs.tile_graph import TileGraph
from histograph.regression.ridge import inverse_spread

STEPS, RATE, MOMENTUM = 100, 0.5, 0.9


def tile_weights(graph: TileGraph) -> Tensor:
    """1ᵀÂ²/n: all that the surrogate takes from the edges."""
    size = graph.adjacency.size
    return (graph.adjacency @ (graph.adjacency @ torch.full((size, 1), 1 / size)))[:, 0]


@dataclass(frozen=True)
class Surrogate:
    centre: Tensor
    scale: Tensor
    weights: Tensor
    """(steps, width + 1, classes). The last row is the bias."""

    @classmethod
    def train(cls, labelled: Iterable[tuple[Sample, int]], classes: int) -> Self:
        """Gradient descent with momentum from zero. Each slide is read once, so the cohort need not fit in memory."""
        pooled, totals, labels = [], [], []
        for sample, label in labelled:
            weights = tile_weights(sample.graph)
            pooled.append(weights @ sample.x)
            totals.append(weights.sum())
            labels.append(label)
        if len(set(labels)) < 2:
            raise UsageError(
                "The meta-gradient attack trains a surrogate on the slides. Give some of two or more classes."
            )
        x, total = torch.stack(pooled), torch.stack(totals)[:, None]
        centre, scale = (x / total).mean(dim=0), inverse_spread(x / total) / x.shape[1] ** 0.5
        x = functional.pad((x - total * centre) * scale, (0, 1), value=1.0)
        targets = functional.one_hot(torch.tensor(labels), classes)
        steps, velocity = [torch.zeros(x.shape[1], classes)], torch.zeros(())
        for _ in range(STEPS):
            velocity = MOMENTUM * velocity + x.T @ ((x @ steps[-1]).softmax(dim=1) - targets) / len(x)
            steps.append(steps[-1] - RATE * velocity)
        return cls(centre, scale, torch.stack(steps[1:]))

    def logits(self, x: Tensor, graph: TileGraph) -> Tensor:
        """(steps, classes)."""
        weights = tile_weights(graph)
        return (
            functional.pad((weights @ x - weights.sum() * self.centre) * self.scale, (0, 1), value=1.0) @ self.weights
        )

    def loss(self, x: Tensor, graph: TileGraph, label: int, over_all_steps: bool) -> Tensor:
        """Cross-entropy, summed over the training steps (the paper's heuristic) or at their end (its eq. 7)."""
        logits = self.logits(x, graph)[0 if over_all_steps else -1 :].double()
        return functional.cross_entropy(logits, torch.full((len(logits),), label), reduction="sum")
