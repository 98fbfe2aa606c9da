import itertools
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from making import cosines, downloading, encoder_folder, pretrained, stained
from PIL import Image
from torch.nn import functional

from histograph.encoders.encoder import find_encoder
from histograph.encoders.gradients import EncoderGradients
from histograph.encoders.networks import build_network
from histograph.encoders.resizing import before_resizing, undo_view, view
from histograph.encoders.resnet_gradient import TopClassGradient
from histograph.grading.batch import Batch, Sample
from histograph.grading.member import Member
from histograph.grading.settings import choose_settings
from histograph.graphs.tile_graph import TileGraph
from histograph.robustness import surrogate as surrogates
from histograph.robustness.attacks.edge_search import EdgeSearch
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.workshop import TransferNetwork


def grid_sample(tiles, label=0, seed=0, width=6):
    features = np.random.default_rng(seed).normal(size=(tiles, width)).astype(np.float32)
    features[: tiles // 3, 0] += 3 * label
    return Sample(features, np.stack(np.divmod(np.arange(tiles), 4), axis=1) * 256.0)


@given(st.tuples(*[st.integers(5, 40)] * 4), st.sampled_from(["bilinear", "bicubic"]))
def test_the_way_back_through_a_resize_is_its_transpose(sizes, interpolation):
    rng = np.random.default_rng(0)
    picture, gradient = (rng.normal(size=(h, w, 3)).astype(np.float32) for w, h in (sizes[:2], sizes[2:]))
    resample = Image.Resampling[interpolation.upper()]
    resized = np.stack([Image.fromarray(picture[..., c]).resize(sizes[2:], resample) for c in range(3)], axis=2)
    back = before_resizing(gradient, sizes[:2], interpolation)
    assert (picture * back).sum() == pytest.approx((resized * gradient).sum(), abs=1e-3)


@pytest.mark.parametrize("number", range(8))
def test_each_view_is_undone(number):
    tiles = np.arange(18).reshape(2, 3, 3)
    assert (undo_view(view(tiles, number), number) == tiles).all()


def test_encoder_gradients_match_autograd_through_the_whole_network(tiny):
    encoder, tiles = find_encoder(tiny), np.stack([stained(96, 96, seed=seed, contrast=25) for seed in range(2)])
    network, pixels = build_network(encoder), torch.tensor(tiles).float().requires_grad_()
    features = (network(pixels) + network(pixels.flip(2))) / 2
    weights = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
    (expected,) = torch.autograd.grad(features, pixels, weights)
    found = EncoderGradients(encoder, views=2, on_gpu=False).at_pixels(tiles, weights.numpy())
    assert cosines(found.reshape(2, -1), expected.numpy().reshape(2, -1)).min() > 0.9  # rounding moves some ReLUs


@pytest.mark.parametrize("runtime", ["reference", "openvino"])
def test_the_papers_gradient_matches_autograd_through_resnet50(runtime, caplog):
    import timm

    pretrained("resnet50")
    tile = stained(256, 256, contrast=25, grain=3)
    pixels = torch.tensor(tile).float().requires_grad_()
    standardised = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    logits = downloading(timm.create_model, "resnet50.a1_in1k", pretrained=True).eval()(
        standardised.permute(2, 0, 1)[None]
    )
    (expected,) = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(dim=1)), pixels)
    (found,) = TransferNetwork(runtime).gradients(lambda _: tile, [0])
    agreement = (np.sign(found) == np.sign(expected.numpy())).mean()
    assert agreement > 0.99
    assert "fails its check" not in caplog.text


def test_a_wrongly_compiled_gradient_gives_way_to_pytorch(monkeypatch, caplog):
    class Mirrored:
        concurrency, check_record = 2, None

        def __call__(self, tile):
            return expected[None, :, ::-1]

    pretrained("resnet50")
    tile = stained(256, 256, contrast=25, grain=3)
    (expected,) = TransferNetwork("reference").gradients(lambda _: tile, [0])
    monkeypatch.setattr("histograph.encoders.openvino_runtime.compile_once", lambda *_: Mirrored())
    (found,) = TransferNetwork("openvino").gradients(lambda _: tile, [0])
    assert np.array_equal(found, expected)
    assert "PyTorch's fp32 is used instead" in caplog.text


def test_where_values_tie_the_gradient_goes_where_autograd_sends_it(tmp_path):
    """Rounding makes ties. Here flat colour makes them in the pooling, and two equal classes at the top."""
    encoder = find_encoder(str(encoder_folder(tmp_path, architecture="resnet18")))
    network, written = build_network(encoder), TopClassGradient(encoder)
    written.weight[1], written.bias[:2] = written.weight[0], 5
    tiles = np.stack([stained(64, 64, contrast=25)])
    tiles[:, 16:] = 200
    pixels = torch.tensor(tiles).float().requires_grad_()
    logits = functional.linear(network(pixels), written.weight, written.bias)
    (expected,) = torch.autograd.grad(functional.cross_entropy(logits, logits.argmax(dim=1)), pixels)
    assert cosines(written(torch.from_numpy(tiles)).numpy().reshape(1, -1), expected.numpy().reshape(1, -1)) > 0.9999


@pytest.mark.parametrize("model", ["graph-transformer", "chebnet", "gat"])
def test_edge_gradients_match_finite_differences_and_absent_edges_change_nothing(model):
    torch.manual_seed(0)
    sample = grid_sample(14)
    member = Member(6, 2, choose_settings(model, "default", summary_head=False)).eval()
    present = sample.graph.pairs
    pairs = np.append(present, [13, 14 + 12])
    assert not np.isin(pairs[-2:], present).any()

    def score(weight):
        return member(Batch.of([sample.with_graph(TileGraph.of_pairs(pairs, 14, weight))]))[0, 0]

    weight = (torch.arange(len(pairs)) < len(present)).float().requires_grad_()
    assert score(weight).item() == pytest.approx(member(Batch.of([sample]))[0, 0].item(), abs=1e-5)
    (gradient,) = torch.autograd.grad(score(weight), weight)
    step = functional.one_hot(torch.tensor(len(pairs) - 1)) * 0.02
    assert gradient[-1].item() == pytest.approx((score(weight + step) - score(weight)).item() / 0.02, rel=0.2, abs=1e-4)


def exact_meta_gradient(slides, trained, attacked, label):
    """Eq. 6 with dense matrices: the gradient passes through every training step."""
    adjacency = [(torch.tensor(s.graph.adjacency.as_scipy().toarray()) > 0).float() for s, _ in slides]
    change = torch.zeros_like(adjacency[attacked], requires_grad=True)
    adjacency[attacked] = adjacency[attacked] + change + change.T
    surrogate = Surrogate.train(slides[:trained], 2)
    normalised = [a / torch.outer(a.sum(dim=1), a.sum(dim=1)).sqrt() for a in adjacency]
    pooled = [(a @ a @ (s.x - surrogate.centre)).mean(dim=0) for a, (s, _) in zip(normalised, slides, strict=True)]
    x = functional.pad(torch.stack(pooled) * surrogate.scale, (0, 1), value=1.0)
    weights, velocity = torch.zeros(x.shape[1], 2, requires_grad=True), 0
    for _ in range(surrogates.STEPS):
        loss = functional.cross_entropy(x[:trained] @ weights, torch.tensor([y for _, y in slides[:trained]]))
        velocity = surrogates.MOMENTUM * velocity + torch.autograd.grad(loss, weights, create_graph=True)[0]
        weights = weights - surrogates.RATE * velocity
    (gradient,) = torch.autograd.grad(functional.cross_entropy(x[attacked] @ weights, torch.tensor(label)), change)
    return surrogate, gradient[np.triu_indices(len(gradient), 1)].numpy()


@pytest.mark.parametrize(
    ("attacked", "over_all_steps", "least"), [(24, False, 0.9999), (24, True, 0.9), (3, False, 0.9), (3, True, 0.8)]
)
def test_both_approximations_follow_the_exact_meta_gradient(attacked, over_all_steps, least):
    """For a held-out slide (24), eq. 7 is exact."""
    slides = [(grid_sample(12, number % 2, number), number % 2) for number in range(25)]
    sample, label = slides[attacked]
    surrogate, exact = exact_meta_gradient(slides, 24, attacked, label)
    pairs = np.array([i * 12 + j for i, j in itertools.combinations(range(12), 2)])
    weight = torch.tensor(np.isin(pairs, sample.graph.pairs)).float().requires_grad_()
    loss = surrogate.loss(sample.x, TileGraph.of_pairs(pairs, 12, weight), label, over_all_steps)
    assert cosines(torch.autograd.grad(loss, weight)[0].numpy()[None], exact[None])[0] > least


def test_batches_of_sampled_flips_nearly_match_one_at_a_time_over_all_pairs():
    slides = [(grid_sample(100, number % 2, number), number % 2) for number in range(12)]
    sample, every = slides[1][0], np.array([i * 100 + j for i, j in itertools.combinations(range(100), 2)])
    loss = partial(Surrogate.train(slides, 2).loss, sample.x, label=1, over_all_steps=True)
    *_, flips = EdgeSearch(sample.graph, 0.05, np.random.default_rng(0)).greedily(loss, 8)
    weight = torch.tensor(np.isin(every, sample.graph.pairs)).float()
    for _ in flips:
        (gradient,) = torch.autograd.grad(loss(TileGraph.of_pairs(every, 100, weight.requires_grad_())), weight)
        weight = weight.detach()
        best = (gradient * (1 - 2 * weight)).argmax()
        weight[best] = 1 - weight[best]
    clean, greedy = loss(sample.graph), loss(TileGraph.of_pairs(every[weight > 0], 100))
    ours = loss(TileGraph.of_pairs(np.setxor1d(sample.graph.pairs, flips), 100))
    assert len(flips) == len(sample.graph.pairs) // 20
    assert ours - clean > 0.9 * (greedy - clean) > 0


@given(st.integers(1, 60), st.floats(0.01, 1), st.integers(0, 99))
def test_flips_keep_to_the_budget_and_isolate_no_node(tiles, share, seed):
    graph = grid_sample(tiles).graph
    search = EdgeSearch(graph, share, np.random.default_rng(seed))
    ends_cut = search.greedily(lambda g: g.adjacency.values[g.adjacency.rows == g.adjacency.columns].sum(), 3)
    for flips in [*ends_cut, EdgeSearch(graph, share, np.random.default_rng(seed)).at_random()]:
        assert len(set(flips)) == len(flips) <= share * len(graph.pairs) + 1e-9
        assert len(np.unique(np.divmod(np.setxor1d(graph.pairs, flips), tiles))) == tiles * (tiles > 1)
