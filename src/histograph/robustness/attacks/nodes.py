"""Attacks on a graph's nodes: changing their features, injecting some and removing some. Each has a random control."""

import math

import numpy as np

from histograph.grading.certificate import group_of
from histograph.robustness.attacks.ascent import ascend
from histograph.robustness.budgets import ANY_CHANGE, PLAUSIBLE_DEVIATIONS, count_of, removable
from histograph.robustness.job import Candidates, Job
from histograph.robustness.oracle import Reading

_LARGEST_STEP = 0.5  # deviations


def change_features(job: Job) -> Candidates:
    shape = job.sample.vectors.shape
    return ascend(job, _Vectors(job, shape, job.budget, job.most_influential(shape[0], len(job.sample.x))))


def outvote(job: Job) -> Candidates:
    """Rewrite one tile in each of the groups that vote for the winner least firmly, to outweigh the others."""
    voter, sample = job.oracle.voter, job.sample
    _, first_tiles, sizes = np.unique(group_of(sample, int(voter.lattice)), return_index=True, return_counts=True)
    winner, scores = voter.vote(sample)[0], voter(sample).numpy()
    weakest_first = np.lexsort((scores[:, winner], scores.argmax(axis=1) != winner))
    rows = first_tiles[weakest_first[: int(job.budget)]].tolist()
    return ascend(job, _Vectors(job, sample.vectors.shape, ANY_CHANGE, rows, reach=int(sizes.max())))


def feature_noise(job: Job) -> Candidates:
    shift = np.zeros_like(job.sample.vectors)
    rows = job.any_places(len(shift), len(job.sample.x))
    shift[rows] = job.budget * job.signs(shift[rows].shape)
    yield shift


def inject(job: Job) -> Candidates:
    shape = _injected_shape(job)
    if not shape[0]:
        return inject_at_random(job)
    return ascend(job, _Vectors(job, shape, PLAUSIBLE_DEVIATIONS, list(range(shape[0])), len(job.sample.x)))


def inject_at_random(job: Job) -> Candidates:
    yield job.rng.standard_normal(_injected_shape(job))


def remove(job: Job) -> Candidates:
    """Greedily. A node's worth is what would be gained, to first order, if it were the mean of the others."""
    kept, removed = np.arange(len(job.sample.x)), np.zeros(0, np.int64)
    allowed = removable(job.sample, job.budget)
    while len(removed) < allowed:
        sample = job.apply(removed)
        reading, x = job.oracle.look(sample), sample.x.numpy()
        if reading.won:
            yield removed
        worth = (reading.gradient[: len(x)] * (x.mean(axis=0) - x)).sum(axis=1)
        best = np.argsort(-worth)[: min(math.ceil(allowed / job.effort.steps), allowed - len(removed))]
        kept, removed = np.delete(kept, best), np.concatenate([removed, kept[best]])
    yield removed


def remove_at_random(job: Job) -> Candidates:
    yield job.rng.permutation(len(job.sample.x))[: removable(job.sample, job.budget)]


def _injected_shape(job: Job) -> tuple[int, int]:
    return count_of(job.budget, len(job.sample.x)), job.sample.x.shape[1]


class _Vectors:
    """`rows` of a change, in deviations. Row 0 of it is row `offset` of the changed sample."""

    def __init__(
        self, job: Job, shape: tuple[int, ...], most: float, rows: list[int], offset: int = 0, reach: float = 1
    ) -> None:
        self._first_step = min(most / 2, _LARGEST_STEP * reach)
        self._rng, self._most, self._rows, self._offset = job.rng, most, rows, offset
        self.change = np.zeros(shape, np.float32)

    def start(self, restart: int) -> None:
        if restart:
            self.change[self._rows] = self._rng.uniform(-1, 1, self.change[self._rows].shape) * min(self._most, 1)

    def move(self, reading: Reading, size: float) -> None:
        step = size * self._first_step * np.sign(reading.gradient[self._offset :][self._rows])
        self.change[self._rows] = (self.change[self._rows] + step).clip(-self._most, self._most)
