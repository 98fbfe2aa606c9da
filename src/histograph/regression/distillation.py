"""A kernel model's function on synthetic landmarks, in place of those that are rows of its training data."""

import torch
from torch import Tensor

from histograph.regression.formulas import similarity, unit_length
from histograph.regression.ridge import KernelModel

_PROBES, _NEIGHBOURS = 6000, 8
_MOST_AXES_A_CLASS = 32
_ROWS_AN_AXIS = 4  # with about as many axes as rows, the rows could be solved for
_CROWD = 5


def distil(model: KernelModel) -> KernelModel:
    """Σᵢ wᵢ exp(2γ z·lᵢ) is nearly quadratic in z, so the new landmarks are the directions of those two orders.

    For each class they are Σᵢ wᵢlᵢ and the main axes of Σᵢ wᵢlᵢlᵢᵀ, both ways. Their weights are then fitted to
    the model's own scores at points around its rows.
    """
    rows, weight = model.landmarks.double(), model.weight.double()
    count = min(len(rows) // (_ROWS_AN_AXIS * weight.shape[1]), _MOST_AXES_A_CLASS)
    left, sizes, basis = torch.linalg.svd(rows, full_matrices=False)
    directions, in_basis = [unit_length(weight.T @ rows)], left * sizes
    for of_class in weight.T:
        values, axes = torch.linalg.eigh(in_basis.T @ (in_basis * of_class[:, None]))
        directions.append(axes[:, values.abs().argsort(descending=True)[:count]].T @ basis)
    landmarks = torch.cat([*directions, *(-each for each in directions)])
    landmarks = landmarks[~_singles_out_a_row(landmarks, rows)]
    probes = stand_ins(rows, _PROBES, seed=0)
    alike, scores = similarity(probes, landmarks, model.gamma), similarity(probes, rows, model.gamma) @ weight
    centred = alike - alike.mean(dim=0)
    gram = centred.T @ centred
    ridge = (1e-6 * gram.trace() / max(len(gram), 1)).clamp_min(1e-12) * torch.eye(len(gram))
    fitted = torch.linalg.solve(gram + ridge, centred.T @ scores)
    bias = model.bias + scores.mean(dim=0) - alike.mean(dim=0) @ fitted
    return KernelModel(
        centre=model.centre, scale=model.scale, landmarks=landmarks, gamma=model.gamma, weight=fitted, bias=bias
    )


def _singles_out_a_row(landmarks: Tensor, rows: Tensor) -> Tensor:
    """Whether each, or its opposite, is less than half as far from its nearest row as from its fifth nearest."""
    nearest = (landmarks @ rows.T).abs().topk(min(_CROWD, len(rows)), dim=1).values
    distances = (2 - 2 * nearest).clamp_min(0).sqrt()
    return (distances[:, 0] < distances[:, -1] / 2) | (distances[:, 0] < 0.05)


def stand_ins(rows: Tensor, count: int, seed: int) -> Tensor:
    """Points like new slides: between neighbouring rows, with noise of the rows' own covariance.

    A new slide lies partly outside the rows' span, where no landmark sees it, so they are shortened by that much.
    """
    generator = torch.Generator().manual_seed(seed)
    neighbours = (rows @ rows.T).topk(min(_NEIGHBOURS + 1, len(rows)), dim=1).indices
    first = torch.randint(len(rows), (count,), generator=generator)
    second = neighbours[first, torch.randint(neighbours.shape[1], (count,), generator=generator)]
    between, strength = torch.rand(2, count, 1, generator=generator).to(rows)
    noise = torch.randn(count, len(rows), generator=generator).to(rows) @ (rows - rows.mean(dim=0)) / len(rows) ** 0.5
    # Each row's squared distance from the span of the others is 1 / (G⁻¹)ᵢᵢ, for their Gram matrix G.
    outside = 1 / torch.linalg.inv(rows @ rows.T + 1e-4 * torch.eye(len(rows))).diagonal()
    return (
        unit_length(rows[first].lerp(rows[second], between) + strength * noise)
        * (1 - outside[first, None]).clamp_min(0).sqrt()
    )
