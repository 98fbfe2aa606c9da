"""Choosing which edges to flip, without ever looking at all pairs of a large graph.

Pairs are numbered as `TileGraph.pairs` numbers them. No node is left isolated, and no flip is undone.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from histograph.arrays import Floats, Integers
from histograph.graphs.tile_graph import TileGraph
from histograph.robustness.budgets import count_of

_FEWEST_CANDIDATES, _MOST_CANDIDATES = 1024, 8192
_PROMISING = 24  # candidates whose ends are paired with each other and with random nodes in the next block


class EdgeSearch:
    def __init__(self, graph: TileGraph, share: float, rng: np.random.Generator) -> None:
        self._size, self._clean, self._rng = graph.adjacency.size, graph.pairs, rng
        self._allowed = count_of(share, len(self._clean))
        self._block = min(max(len(self._clean), _FEWEST_CANDIDATES), _MOST_CANDIDATES)
        self.flips: Integers = np.zeros(0, np.int64)
        self._ranked: Integers = self.flips

    def greedily(self, gain_of: Callable[[TileGraph], Tensor], rounds: int) -> Iterator[Integers]:
        """Flip the best few, score again, and so on. Yields all flips so far after each round."""
        if self._allowed and math.comb(self._size, 2) > self._block:
            self._scores(gain_of)  # only to find where the next block should look
        for rounds_left in range(rounds, 0, -1):
            if count := math.ceil((self._allowed - len(self.flips)) / rounds_left):
                self._flip(*self._scores(gain_of), count)
                yield self.flips

    def at_random(self) -> Integers:
        """As many deletions as additions, on average."""
        absent = self._rng.permutation(self._candidates(self._clean))[: len(self._clean)]
        pairs = np.concatenate([self._clean, absent])
        self._flip(pairs, 1 + self._rng.random(len(pairs)), self._allowed)
        return self.flips

    def _scores(self, gain_of: Callable[[TileGraph], Tensor]) -> tuple[Integers, Floats]:
        """∇ gain × (1 − 2A), for the present edges and a block of absent ones."""
        present = np.setxor1d(self._clean, self.flips, assume_unique=True)
        absent = self._candidates(present)
        pairs = np.concatenate([present, absent])
        weight = (torch.arange(len(pairs)) < len(present)).float().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(gain_of(TileGraph.of_pairs(pairs, self._size, weight)), weight)
        scores = (gradient * (1 - 2 * weight.detach())).numpy()
        self._ranked = absent[np.argsort(-scores[len(present) :], kind="stable")]
        return pairs, scores

    def _candidates(self, present: Integers) -> Integers:
        size, quarter = self._size, self._block // 4
        if math.comb(size, 2) <= self._block:
            ends = np.stack(np.triu_indices(size, 1))
        else:
            ends = self._rng.integers(size, size=(2, 3 * quarter))
            if len(self._ranked):
                promising = np.concatenate(np.divmod(self._ranked[:_PROMISING], size))
                ends[0, : 2 * quarter] = self._rng.choice(promising, 2 * quarter)
                ends[1, :quarter] = self._rng.choice(np.concatenate(np.divmod(self._ranked[:quarter], size)), quarter)
            ends = np.sort(ends[:, ends[0] != ends[1]], axis=0)
        pairs = np.concatenate([ends[0] * size + ends[1], self._ranked[:quarter]])
        return np.setdiff1d(pairs, np.concatenate([present, self.flips]))

    def _flip(self, pairs: Integers, scores: Floats, count: int) -> None:
        present = np.setxor1d(self._clean, self.flips, assume_unique=True)
        degree = np.bincount(np.concatenate(np.divmod(present, self._size)), minlength=self._size)
        order = np.argsort(-scores, kind="stable")
        useful = pairs[order[(scores[order] > 0) & ~np.isin(pairs[order], self.flips)]]
        chosen: list[int] = []
        for pair, deletes in zip(useful.tolist(), np.isin(useful, present).tolist(), strict=True):
            if len(chosen) == count:
                break
            ends = list(divmod(pair, self._size))
            if not deletes or degree[ends].min() > 1:
                degree[ends] += -1 if deletes else 1
                chosen.append(pair)
        self.flips = np.concatenate([self.flips, np.array(chosen, np.int64)])
