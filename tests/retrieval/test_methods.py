from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score
from sklearn.neighbors import kneighbors_graph

from histograph import UsageError
from histograph.graphs.geometric_import import geometric
from histograph.graphs.neighbours import nearest_neighbours, reciprocal_pairs
from histograph.regression.whitening import Whitening
from histograph.retrieval import autoencoder_training
from histograph.retrieval.autoencoder_training import Objective, kl_divergence, train_autoencoder
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.evaluation import SearchProtocol, _splits, run_protocol
from histograph.retrieval.fitting import Examples, _along_edges, fit_embedding
from histograph.retrieval.layers import Attention, Convolution, TransformerLayer
from histograph.retrieval.methods import METHODS, Architecture, find_method
from histograph.retrieval.metrics import average_precision, majority_vote
from histograph.retrieval.selection import choose_method, label_numbers, validated

NEIGHBOURS = (torch.arange(7)[:, None] + torch.tensor([1, 3, 4])) % 7
EDGES = torch.stack([NEIGHBOURS.flatten(), torch.arange(7).repeat_interleave(3)])


def examples(count=60, seed=0):
    """The class is in feature 0. Features 1 to 5 move together, within images as much as between them."""
    rng = np.random.default_rng(seed)
    labels, nuisance = np.arange(count) // 3 % 2, np.r_[0, np.ones(5), np.zeros(2)]
    x = rng.normal(0, 0.5, (count, 2, 8)) + 6 * rng.normal(size=(count, 1, 1)) * nuisance
    x[:, :, 0] += 1.5 * labels[:, None]
    variation = torch.tensor(rng.normal(0, 0.1, (count, 8)) + 6 * rng.normal(size=(count, 1)) * nuisance).float()
    return Examples(
        x.astype(np.float32),
        ["ab"[n] for n in labels],
        np.arange(count) // 3,
        variation,
        np.arange(count),
        np.arange(count),
    )


def quick(name):
    method = find_method(name)
    return replace(
        method, autoencoder=method.autoencoder and replace(method.autoencoder, epochs=2, hidden=16, latent=8)
    )


def test_metrics_by_hand():
    hits = np.array([[1, 0, 1, 0, 0], [0, 0, 0, 0, 0], [2, 1, 1, 2, 0], [1, 2, 2, 1, 0]])
    assert average_precision(np.ones(4), hits) == pytest.approx([(1 + 2 / 3) / 2, 0, (1 / 2 + 2 / 3) / 2, 0.75])
    assert majority_vote(np.ones(4), hits).tolist() == [0, 0, 0, 1]


@given(st.lists(st.booleans(), min_size=1, max_size=8).filter(any))
def test_average_precision_equals_scikit_learns(relevant):
    expected = average_precision_score(relevant, -np.arange(len(relevant)))
    assert average_precision(np.array([True]), np.array([relevant]))[0] == pytest.approx(expected)


def test_layers_equal_pytorch_geometrics():
    x = torch.randn(7, 5)
    convolution, gcn = Convolution(5, 6), geometric.nn.GCNConv(5, 6)
    gcn.lin.weight = convolution.linear.weight
    attention, gat = Attention(5, 6), geometric.nn.GATConv(5, 3, heads=2)
    gat.lin.weight, gat.att_src.data, gat.att_dst.data = (
        attention.linear.weight,
        attention.as_source[None],
        attention.as_target[None],
    )
    transformer, theirs = TransformerLayer(5, 6), geometric.nn.TransformerConv(5, 3, heads=2)
    theirs.lin_query, theirs.lin_key, theirs.lin_value, theirs.lin_skip = transformer.children()
    for ours, reference in ((convolution, gcn), (attention, gat), (transformer, theirs)):
        assert torch.allclose(ours(x, x, NEIGHBOURS), reference(x, EDGES), atol=1e-5)


@pytest.mark.parametrize("count", [7, 700])
def test_losses_equal_pytorch_geometrics(count):
    z, log_deviation = 0.5 * torch.randn(2, count, 4)
    neighbours, strangers = torch.randint(count, (2, count, 3))
    pairs = [
        torch.stack([table.flatten(), torch.arange(count).repeat_interleave(3)]) for table in (neighbours, strangers)
    ]
    reference = geometric.nn.VGAE(torch.nn.Identity())
    assert torch.allclose(
        Objective(5, Architecture(latent=4)).links(z, neighbours, strangers), reference.recon_loss(z, *pairs)
    )
    assert torch.allclose(kl_divergence(z, log_deviation), reference.kl_loss(z, log_deviation))


def test_the_published_recipe_and_its_five_discriminator_steps(monkeypatch):
    paper = METHODS["a-arvgae"].autoencoder
    assert (paper.layer, paper.dropout, paper.learning_rate, paper.epochs) == ("attention", 0.2, 1e-4, 250)
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: (steps.append(id(self)), step(self)))
    train_autoencoder(torch.randn(20, 4), replace(paper, epochs=2), 0)
    assert sorted(map(steps.count, set(steps))) == [2, 10]


@pytest.mark.parametrize("name", ["gae", "a-arvgae"])
def test_training_learns_the_graph_and_new_nodes_get_the_same_embedding(name):
    torch.manual_seed(0)
    x, untrained = torch.randn(80, 6), replace(METHODS[name].autoencoder, neighbours=4, hidden=32, latent=8, epochs=0)
    losses = []
    for architecture in (untrained, replace(untrained, epochs=60, learning_rate=1e-2)):
        encoder = train_autoencoder(x, architecture, 0)
        neighbours = encoder.neighbours_among(x, x)
        assert torch.allclose(encoder(x), encoder.encode_graph(x, neighbours)[0], atol=1e-5)
        losses.append(Objective(6, architecture).links(encoder(x), neighbours, (neighbours + 40) % 80))
    assert losses[1] < losses[0] - 0.1


def test_a_large_cohort_is_trained_in_blocks(monkeypatch):
    monkeypatch.setattr(autoencoder_training, "BLOCK", 30)
    assert len(train_autoencoder(torch.randn(100, 4), Architecture(epochs=1), 0).anchors) == 25


@pytest.mark.parametrize("name", [*METHODS, "a-arvgae+transformer+mlp-decoder+ensemble"])
def test_every_method_embeds_alone_as_in_a_batch_and_survives_storage(name):
    embedding, queries = fit_embedding(examples(), quick(name)), examples(6, seed=1).descriptors
    together = embedding.embed(queries)
    assert np.allclose(np.concatenate([embedding.embed(query[None]) for query in queries]), together, atol=1e-4)
    assert np.allclose(embedding.in_torch()(torch.from_numpy(queries)), together, atol=1e-4)
    stored = Embedding.from_bytes(embedding.to_bytes(), embedding.method, embedding.classes)
    assert np.array_equal(stored.embed(queries), together)
    assert np.array_equal(fit_embedding(examples(), quick(name)).embed(queries), together)
    assert stored.embed(queries[:, :1]).shape == together.shape


@pytest.mark.parametrize("name", ["faiss", "nearest+ensemble", "gae+magic"])
def test_unknown_methods_are_refused(name):
    with pytest.raises(UsageError, match="a-arvgae"):
        find_method(name)


def test_whitening_is_the_inverse_root_of_the_covariance():
    variation = torch.randn(50, 4) * torch.tensor([5, 1, 1, 0.1])
    covariance = variation.T @ variation
    matrix = Whitening.against(variation)(torch.eye(4))
    expected = torch.eye(4) + covariance / (0.1 * covariance.trace() / 4)
    assert torch.allclose(matrix @ expected @ matrix, torch.eye(4), atol=1e-3)


def test_the_default_follows_the_labels_and_is_scored_beside_nearest():
    choice = validated(choose_method(examples(), "default"), examples(), "whitened")
    assert (choice.method, list(choice.scores)) == ("labelled-lightly", ["nearest", "whitened", "labelled-lightly"])
    assert choice.scores[choice.method].overall > choice.scores["nearest"].overall + 0.1
    assert choice.scores["whitened"].overall > choice.scores["nearest"].overall + 0.1
    unlabelled = replace(examples(), labels=[None] * 60)
    choice = validated(choose_method(unlabelled, "default"), unlabelled, "whitened")
    assert (choice.method, choice.scores) == ("whitened", {})


@given(st.integers(0, 99), st.integers(2, 30), st.integers(1, 5))
def test_reciprocal_pairs_equal_those_of_scikit_learns_graph(seed, count, k):
    points = np.random.default_rng(seed).normal(size=(count, 5)).astype(np.float32)
    graph = kneighbors_graph(points, min(k, count - 1)).toarray()
    found = reciprocal_pairs(nearest_neighbours(points, k))
    assert sorted(found.T.tolist()) == np.argwhere(np.triu(graph * graph.T)).tolist()


@pytest.mark.parametrize("are_images", [True, False])
def test_what_differs_between_a_patients_images_is_turned_down_but_not_between_a_slides_regions(are_images):
    x = np.random.default_rng(0).normal(size=(30, 1, 16)).repeat(2, axis=0).astype(np.float32)
    x[:, 0, 0], groups = np.tile([-1, 1], 30), np.arange(60) // 2
    hits = np.arange(60) if are_images else groups
    cohort = Examples(x, [None] * 60, groups, torch.zeros(0, 16), np.zeros(0, int), hits)
    along = _along_edges(torch.from_numpy(x), cohort, k=0)[:, 0]
    assert along.square().sum(dim=0).tolist() == [60 * are_images] + [0] * 15


def test_the_graph_turns_down_a_direction_that_tiles_do_not_show():
    """Each patient's images differ in a way that those of one image's tiles do not."""
    cohort = replace(examples(240), variation=torch.zeros(240, 8))
    labels, found = label_numbers(cohort.labels), {}
    for name in ("whitened", "reciprocal"):
        outcome = run_protocol(cohort, name, SearchProtocol())
        fitted = outcome.first_embedding.embed(cohort.descriptors)[:, :8]
        found[name] = fitted[:, 0].var() / fitted[:, 1:6].sum(axis=1).var()
        assert majority_vote(labels[outcome.queries], labels[outcome.hits]).mean() > 0.85
    assert found["reciprocal"] > 1.3 * found["whitened"]


def test_splits_keep_patients_apart_unless_asked_not_to():
    cohort = examples(120)
    for protocol in (SearchProtocol(), SearchProtocol(folds=None), SearchProtocol("image")):
        for seen, tested in _splits(cohort, protocol):
            assert bool(set(cohort.groups[tested]) & set(cohort.groups[seen])) == (protocol.split == "image")
            assert (len(seen), len(tested)) == (96 if protocol.folds else 84, 24)


@pytest.mark.parametrize("transductive", [False, True])
def test_a_querys_label_never_helps_it(transductive):
    rng = np.random.default_rng(0)
    noise = replace(examples(200), descriptors=rng.normal(size=(200, 2, 8)).astype(np.float32))
    outcome = run_protocol(noise, "labelled", SearchProtocol(transductive=transductive))
    labels = label_numbers(noise.labels)
    assert majority_vote(labels[outcome.queries], labels[outcome.hits]).mean() < 0.62
    assert sorted(outcome.queries) == list(range(200))
    seen_everything = np.allclose(outcome.first_embedding.arrays["centre"], noise.descriptors.mean(axis=0), atol=1e-6)
    assert seen_everything == transductive


def test_a_common_class_does_not_attract_uninformative_queries():
    noise = np.random.default_rng(0).normal(size=(400, 2, 8)).astype(np.float32)
    cohort = replace(examples(200), descriptors=noise[:200], labels=["a"] * 170 + ["b"] * 30)
    scores = fit_embedding(cohort, METHODS["labelled"]).embed(noise[200:])[:, -2:]
    assert scores.mean(axis=0) == pytest.approx([0.5, 0.5], abs=0.05)
