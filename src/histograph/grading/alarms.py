"""Two alarms: a slide is unlike the training data, or its pixels look tampered with.

Each scores a slide so that 1 is its threshold, which is set on clean slides of other patients.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histograph.arrays import Integers
from histograph.regression.ridge import inverse_spread
from histograph.regression.tensors import StoredTensors

TAMPER_FALSE_ALARMS, NOVELTY_FALSE_ALARMS = 0.05, 0.01
_MOST_REFERENCES, _MOST_CALIBRATING = 2048, 8192
_MOST_TILES_A_SLIDE = 64
_SLIDES_POOLED = 20
_FINE_COLOUR, _OTHERS = [1, 2], [0, 3, 4, 5, 6, 7, 8]  # columns of a texture
_PEAK_HANDICAP = 1.0  # deviations: most of the false alarms are left to the mean, which catches more attacks
_PARTS = 5


class NoveltyAlarm(StoredTensors):
    """The distance from a slide's mean features to the nearest training slide's (Sun et al. 2022)."""

    scale: Tensor
    references: Tensor

    @classmethod
    def fit(cls, bags: Sequence[Tensor], patients: Integers, known: Integers, held_out: Integers) -> Self:
        known = np.random.default_rng(0).permutation(known)[:_MOST_REFERENCES]
        held_out = np.random.default_rng(1).permutation(held_out)[:_MOST_CALIBRATING]
        references, others = (torch.stack([bags[row].mean(dim=0) for row in rows]) for rows in (known, held_out))
        scale = inverse_spread(references)
        distances = torch.cdist(others * scale, references * scale)
        nearest = distances.masked_fill(torch.from_numpy(patients[held_out, None] == patients[known]), math.inf).amin(
            dim=1
        )
        scale = scale / _threshold(nearest, NOVELTY_FALSE_ALARMS).clamp_min(1e-6)
        return cls(scale=scale, references=references * scale)

    def pooled(self) -> Self:
        """With the means of groups of neighbouring slides in place of the slides, and its threshold set again."""
        references, groups = self.references, max(len(self.references) // _SLIDES_POOLED, 1)
        group_of = torch.full((len(references),), groups - 1)
        for group in range(groups - 1):
            (left,) = torch.nonzero(group_of == groups - 1, as_tuple=True)
            outermost = left[(references[left] - references[left].mean(dim=0)).norm(dim=1).argmax()]
            group_of[left[(references[left] - references[outermost]).norm(dim=1).argsort()[:_SLIDES_POOLED]]] = group
        sizes = group_of.bincount()
        means = references.new_zeros(groups, references.shape[1]).index_add(0, group_of, references) / sizes[:, None]
        distances = torch.cdist(references, means)
        # As if each slide had been left out of its own group's mean.
        distances[torch.arange(len(references)), group_of] *= (sizes / (sizes - 1).clamp_min(1))[group_of]
        threshold = _threshold(distances.amin(dim=1), NOVELTY_FALSE_ALARMS).clamp_min(1e-6)
        return type(self)(scale=self.scale / threshold, references=means / threshold)

    @property
    def training_means(self) -> Tensor:
        return self.references / self.scale

    def forward(self, x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x.mean(dim=0) * self.scale - self.references, dim=1).amin()


class TamperAlarm(StoredTensors):
    """Finest colour detail beyond what a tile's brightness and coarser detail explain.

    Optics, stain and compression leave a scan little of it, and a gradient's signs add some everywhere.
    The slide's score is the higher of two: from its mean tile, and from its worst.
    """

    weights: Tensor
    centres: Tensor
    spreads: Tensor
    threshold: Tensor

    @classmethod
    def fit(cls, textures: Sequence[Tensor], patients: Integers) -> Self:
        part_of, pooled = np.unique(patients, return_inverse=True)[1] % _PARTS, torch.zeros(len(textures), 2)
        for part in np.unique(part_of):
            weights = _regression([texture for texture, own in zip(textures, part_of, strict=True) if own != part])
            for slide in np.flatnonzero(part_of == part).tolist():
                pooled[slide] = _pooled(_excess(textures[slide], weights))
        spreads = pooled.std(dim=0).clamp_min(1e-3)
        centres = pooled.mean(dim=0) + spreads * torch.tensor([0, _PEAK_HANDICAP])
        threshold = _threshold(((pooled - centres) / spreads).amax(dim=1), TAMPER_FALSE_ALARMS).clamp_min(1)
        return cls(weights=_regression(textures), centres=centres, spreads=spreads, threshold=threshold)

    def forward(self, texture: Tensor) -> Tensor:
        return ((_pooled(_excess(texture, self.weights)) - self.centres) / self.spreads).amax() / self.threshold

    def by_tile(self, texture: Tensor) -> Tensor:
        """0 for an ordinary tile, and 1 for one that would raise the alarm alone."""
        alone = self.centres[1] + self.threshold * self.spreads[1]
        return (_excess(texture, self.weights) - self.centres[0]) / (alone - self.centres[0])


def _regression(textures: Sequence[Tensor]) -> Tensor:
    rows = torch.cat([texture[:: math.ceil(len(texture) / _MOST_TILES_A_SLIDE)] for texture in textures]).double()
    x = functional.pad(rows[:, _OTHERS], (0, 1), value=1.0)
    return torch.linalg.solve(x.T @ x + 1e-3 * torch.eye(x.shape[1]), x.T @ rows[:, _FINE_COLOUR].mean(dim=1)).float()


def _excess(texture: Tensor, weights: Tensor) -> Tensor:
    return texture[:, _FINE_COLOUR].mean(dim=1) - texture[:, _OTHERS] @ weights[:-1] - weights[-1]


def _pooled(excess: Tensor) -> Tensor:
    return torch.stack([excess.mean(), excess.amax()])


def _threshold(scores: Tensor, false_alarms: float) -> Tensor:
    """What a new clean slide exceeds that rarely. With too few slides to tell, the highest score."""
    return scores.sort().values[min(math.ceil((len(scores) + 1) * (1 - false_alarms)), len(scores)) - 1]
