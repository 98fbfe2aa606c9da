"""Kernel ridge regression with landmarks (Nyström), and its exact leave-one-group-out predictions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from histograph.arrays import Integers
from histograph.regression.formulas import kernel_scores, similarity, unit_length
from histograph.regression.tensors import StoredTensors

_MOST_LANDMARKS = 1024


class KernelModel(StoredTensors):
    """exp(−γ‖z − landmarks‖²) W + b, where z is (x − centre) · scale at unit length."""

    centre: Tensor
    scale: Tensor
    landmarks: Tensor
    gamma: Tensor
    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return kernel_scores(x, self.centre, self.scale, self.landmarks, self.gamma, self.weight, self.bias)


class Solution(NamedTuple):
    model: KernelModel
    left_out: Tensor
    """Each row's prediction from a fit without its group."""


class KernelRidge:
    """Factorises once, so that further targets and ridges cost little. `x` is (rows, ...)."""

    def __init__(self, x: Tensor, scale: Tensor, gamma: float, groups: Integers) -> None:
        centre, width = x.mean(dim=0), torch.tensor(gamma)
        z = unit_length((x - centre) * scale).double()
        chosen = np.random.default_rng(0).permutation(len(x))[:_MOST_LANDMARKS]
        alike = similarity(z, z[chosen], width)
        self._kernel = {"centre": centre, "scale": scale, "landmarks": z[chosen], "gamma": width}
        self._mean_similarity = alike.mean(dim=0)

        values, vectors = torch.linalg.eigh(alike[chosen])
        whitening = vectors[:, values > 1e-5] / values[values > 1e-5].sqrt()
        features = (alike - self._mean_similarity) @ whitening
        variances, axes = torch.linalg.eigh(features.T @ features)
        self._variances, self._features, self._to_weight = (
            variances.clamp_min(0),
            features @ axes,
            whitening @ axes,
        )

        _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        order = np.argsort(group_of, kind="stable")
        self._groups_by_size = [
            torch.from_numpy(order[sizes[group_of[order]] == size].reshape(-1, size)) for size in np.unique(sizes)
        ]

    def best(self, targets: Tensor, ridges: Iterable[float]) -> KernelModel:
        """With the ridge that does best on the groups left out."""
        solutions = (self.solve(targets, ridge) for ridge in ridges)
        return min(solutions, key=lambda each: float((each.left_out - targets).square().sum())).model

    def solve(self, targets: Tensor, ridge: float) -> Solution:
        """`ridge` is in units of the kernel's variance.

        With hat matrix H, a group g that is left out has residuals (I − H_gg)⁻¹ (y − Hy)_g.
        """
        features, count, targets = self._features, len(targets), targets.double()
        inverse = 1 / (self._variances + ridge * (self._variances.sum() / count).clamp_min(1e-6))
        solution = inverse[:, None] * (features.T @ targets)
        residuals = targets - targets.mean(dim=0) - features @ solution
        left_out = targets.clone()
        for rows in self._groups_by_size:
            hat = (features[rows] * inverse) @ features[rows].mT + 1 / count
            left_out[rows] -= torch.linalg.solve(torch.eye(rows.shape[1]) - hat, residuals[rows])
        weight = self._to_weight @ solution
        bias = targets.mean(dim=0) - self._mean_similarity @ weight
        return Solution(KernelModel(weight=weight, bias=bias, **self._kernel), left_out.float())


def inverse_spread(x: Tensor) -> Tensor:
    """1 / each column's deviation. One that hardly varies must not explode when a new row moves it."""
    spread = x.std(dim=0)
    return 1 / spread.clamp_min((0.05 * spread.mean(dim=-1, keepdim=True)).clamp_min(1e-12))
