import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from histograph.graphs.denoise import denoise, denoise_by_fitting, denoising_kernel
from histograph.graphs.geometric_import import geometric
from histograph.graphs.neighbours import nearest_neighbours, tile_edges
from histograph.graphs.sparse import SymmetricMatrix, normalised_adjacency

PATH = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])


def dense(matrix):
    return matrix @ torch.eye(matrix.size, dtype=matrix.values.dtype)


def grid(side):
    coords = np.indices((side, side)).reshape(2, -1).T.astype(float)
    return coords, normalised_adjacency(torch.from_numpy(tile_edges(coords, coords)), side**2)


def test_adjacency_of_a_path_by_hand():
    r = 1 / math.sqrt(6)
    assert torch.allclose(
        dense(normalised_adjacency(PATH, 3)), torch.tensor([[1 / 2, r, 0], [r, 1 / 3, r], [0, r, 1 / 2]])
    )


@given(st.integers(1, 40), st.sampled_from([2, 6]), st.integers(0, 99))
def test_matrices_agree_with_dense_algebra_and_pytorch_geometric(count, width, seed):
    points = np.random.default_rng(seed).normal(size=(count, width))
    edges = torch.from_numpy(tile_edges(points, None, k=3))
    adjacency = normalised_adjacency(edges, count)
    matrix = dense(adjacency)
    index, weight = geometric.nn.conv.gcn_conv.gcn_norm(edges, num_nodes=count)
    assert torch.allclose(matrix, torch.zeros(count, count).index_put(tuple(index), weight), atol=1e-6)
    assert torch.equal(matrix, matrix.T)
    assert torch.allclose(dense(adjacency.squared()), matrix @ matrix, atol=1e-6)
    assert torch.equal(dense(SymmetricMatrix.block_diagonal([adjacency] * 2)), torch.block_diag(matrix, matrix))
    assert torch.linalg.eigvalsh(dense(denoising_kernel(adjacency))).max() <= 0.5 + 1e-4
    assert np.array_equal(nearest_neighbours(points, 3), cdist(points, points).argsort(axis=1)[:, 1:4])


def test_an_inner_tile_is_joined_to_the_eight_around_it_whatever_the_order():
    coords, _ = grid(9)
    shuffled = np.random.default_rng(0).permutation(81)
    edges = tile_edges(coords, coords)
    assert sorted(edges[1, edges[0] == 40]) == [30, 31, 32, 39, 41, 48, 49, 50]
    again = shuffled[tile_edges(coords[shuffled], coords[shuffled])]
    assert set(zip(*again, strict=True)) == set(zip(*edges, strict=True))


@pytest.mark.parametrize("identical", [False, True])
def test_no_tile_becomes_a_hub(identical):
    points = np.random.default_rng(0).normal(size=(5000, 64)) * (not identical)
    points[0] = 0
    edges = tile_edges(points, None)
    assert np.bincount(edges[0]).max() <= 24
    assert (edges[0] != edges[1]).all()


def test_kernel_of_a_path_by_hand():
    g = dense(normalised_adjacency(PATH, 3).squared())
    ends = 0.5 * (1 - math.acos((1 / 6) / (5 / 12)) / math.pi) / 6
    kernel = dense(denoising_kernel(normalised_adjacency(PATH, 3)))
    assert kernel[0, 2].item() == pytest.approx(ends)
    assert torch.allclose(kernel.diagonal(), g.diagonal() / 2)


@pytest.mark.parametrize(("steps", "width"), [(10, 512), (40, 512), (3, 2048)])
def test_the_closed_form_agrees_with_the_literal_fit_and_both_remove_noise(steps, width):
    coords, adjacency = grid(14)
    rng = np.random.default_rng(0)
    clean = torch.tensor(30 * np.sin(coords @ rng.normal(0, 0.2, (2, 4))), dtype=torch.float32)
    noisy = clean + torch.tensor(rng.normal(0, 15, clean.shape), dtype=torch.float32)
    closed, fitted = (
        denoise(noisy, denoising_kernel(adjacency), steps),
        denoise_by_fitting(noisy, adjacency, steps, width=width),
    )
    assert 0 < (closed - fitted).norm() / fitted.norm() < 0.05
    assert (closed - clean).norm() < 0.7 * (noisy - clean).norm()


def test_gradients_to_features_and_edges_match_finite_differences():
    torch.manual_seed(0)
    pairs = torch.tensor([[0, 1, 2, 3, 0], [1, 2, 3, 4, 2]])

    def denoised(x, weight):
        adjacency = normalised_adjacency(torch.cat([pairs, pairs.flip(0)], dim=1), 5, weight.repeat(2))
        return denoise(x, denoising_kernel(adjacency))

    inputs = torch.randn(5, 2).double().requires_grad_(), (0.3 + torch.rand(5)).double().requires_grad_()
    assert torch.autograd.gradcheck(denoised, inputs)


def test_candidate_edges_of_weight_zero_have_the_gradient_of_finite_differences():
    pairs = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 0, 3, 1], [1, 2, 3, 4, 5, 6, 3, 6, 6, 5]])
    x = torch.randn(7, 2, generator=torch.Generator().manual_seed(0)).double()

    def denoised(weight):
        adjacency = normalised_adjacency(torch.cat([pairs, pairs.flip(0)], dim=1), 7, weight.repeat(2))
        return adjacency @ denoise(x, denoising_kernel(adjacency))

    assert torch.autograd.gradcheck(denoised, (torch.arange(10) < 6).double().requires_grad_())


def test_twin_nodes_have_the_central_differences_gradient():
    def total(weight):
        adjacency = normalised_adjacency(torch.tensor([[0, 1], [1, 0]]), 2, weight.repeat(2))
        return denoise(torch.tensor([[1.0], [-2.0]]).double(), denoising_kernel(adjacency), steps=3).sum()

    weight = torch.ones(1).double().requires_grad_()
    central = (total(weight + 1e-4) - total(weight - 1e-4)).item() / 2e-4
    assert torch.autograd.grad(total(weight), weight)[0].item() == pytest.approx(central, abs=1e-3)
