"""A grade by vote, and how many tiles could be changed at will without changing it.

Tiles are dealt into groups by position alone, and each group votes on its own features. A tile that is
replaced, removed or added therefore changes at most one vote (Levine and Feizi 2020).
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.arrays import Integers
from histograph.grading.batch import Sample
from histograph.regression.ridge import KernelModel, KernelRidge, inverse_spread

_LATTICE = (4, 16)  # the fewest and the most groups along each side
_TILES_A_GROUP = 8
_MOST_ROWS = 16_384
_GAMMA = 0.5
_RIDGES = (0.3, 1.0, 3.0, 10.0)


def group_of(sample: Sample, lattice: int) -> Integers:
    """Every `lattice`-th tile across and down shares a group, so each group samples the whole slide."""
    if sample.coords is None:
        return np.arange(len(sample.x)) % lattice**2
    if sample.tile_level0_px is None:  # a size guessed from the other tiles would change with them
        return np.array([zlib.crc32(place.tobytes()) for place in sample.coords.astype("<f8")]) % lattice**2
    column, row = np.floor(sample.coords / sample.tile_level0_px + 0.25).astype(np.int64).T % lattice
    return row * lattice + column


def group_means(sample: Sample, lattice: int) -> Tensor:
    """One row for each group that has a tile, in the order of the groups."""
    _, place, sizes = map(
        torch.from_numpy, np.unique(group_of(sample, lattice), return_inverse=True, return_counts=True)
    )
    return sample.x.new_zeros(len(sizes), sample.x.shape[1]).index_add(0, place, sample.x) / sizes[:, None]


def certify(votes: Integers) -> tuple[int, int]:
    """The class with most votes, the first if tied, and how many votes may change while it still wins."""
    winner, classes = int(votes.argmax()), np.arange(len(votes))
    return winner, int(((votes[winner] - votes - (classes < winner))[classes != winner] // 2).min())


class Voter(nn.Module):
    lattice: Tensor

    def __init__(self, regression: KernelModel, lattice: Tensor) -> None:
        super().__init__()
        self.regression = regression
        self.register_buffer("lattice", lattice)

    def forward(self, sample: Sample) -> Tensor:
        """Each group's score for each class."""
        return self.regression(group_means(sample, int(self.lattice)))

    def vote(self, sample: Sample) -> tuple[int, int]:
        scores = self(sample)
        return certify(scores.argmax(dim=1).bincount(minlength=scores.shape[1]).numpy())


def fit_voter(samples: Sequence[Sample], labels: Integers, patients: Integers, classes: int) -> Voter:
    """Each group learns its slide's label. The lattice is the model's: a slide's own size could be tampered with."""
    usual = np.median([len(sample.x) for sample in samples])
    lattice, rng = int(np.clip(math.isqrt(int(usual / _TILES_A_GROUP)), *_LATTICE)), np.random.default_rng(0)
    each = max(_MOST_ROWS // len(samples), 4)
    slides = rng.permutation(len(samples))[: _MOST_ROWS // each]
    means = [(found := group_means(samples[i], lattice))[rng.permutation(len(found))[:each]] for i in slides]
    slide_of, x = np.repeat(slides, [len(part) for part in means]), torch.cat(means)
    regression = KernelRidge(x, inverse_spread(x), _GAMMA, patients[slide_of])
    targets = functional.one_hot(torch.from_numpy(labels[slide_of]), classes).float()
    return Voter(regression.best(targets, _RIDGES), torch.tensor(lattice))
