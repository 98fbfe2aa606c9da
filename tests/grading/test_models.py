from dataclasses import replace

import numpy as np
import pytest
import torch

from histograph.grading.batch import Batch, Sample, within_memory
from histograph.grading.models import NETWORKS
from histograph.grading.models.dropout import RowDropout
from histograph.grading.models.graph_transformer import _class_token_after, mincut_pool
from histograph.grading.settings import PAPER, Settings, choose_settings
from histograph.graphs.geometric_import import geometric


def sample(tiles, seed=0, positions=True):
    features = np.random.default_rng(seed).normal(size=(tiles, 6)).astype(np.float32)
    return Sample(features, np.stack(np.divmod(np.arange(tiles), 5), 1) * 1.0 if positions else None)


def network(settings):
    torch.manual_seed(0)
    built = NETWORKS[settings.model](6, 3, settings).eval()
    for parameter in built.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return built


@pytest.mark.parametrize("settings", [*(Settings(model=name) for name in NETWORKS), PAPER], ids=[*NETWORKS, "paper"])
def test_a_slides_logits_depend_on_neither_its_batch_nor_its_tile_order(settings):
    model, samples = network(settings), [sample(1), sample(23, 1), sample(9, 2, positions=False)]
    together = model(Batch.of(samples)).logits
    assert torch.allclose(together, torch.cat([model(Batch.of([each])).logits for each in samples]), atol=1e-5)
    order = np.random.default_rng(0).permutation(23)
    shuffled = Sample(samples[1].x.numpy()[order], samples[1].coords[order])
    assert torch.allclose(model(Batch.of([shuffled])).logits[0], together[1], atol=1e-5)
    assert not torch.allclose(together[0], together[1], atol=1e-4)


def test_sparse_mincut_equals_pytorch_geometrics_dense_one():
    batch = Batch.of([sample(20)])
    scores, adjacency = torch.randn(20, 4), batch.graph.adjacency
    pooled, penalty = mincut_pool(batch.x, scores.softmax(dim=1), adjacency, batch)
    expected, _, cut, orthogonality = geometric.nn.dense_mincut_pool(batch.x, adjacency @ torch.eye(20), scores)
    assert torch.allclose(pooled, expected, atol=1e-5)
    assert penalty.item() == pytest.approx((cut + orthogonality).item(), abs=1e-5)


def test_a_transformer_block_is_equations_8_to_15():
    block, t = network(PAPER).blocks[0], torch.randn(1, 5, 64)
    attention = block.self_attn
    projected = block.norm1(t)[0] @ attention.in_proj_weight.T + attention.in_proj_bias
    q, k, v = projected.view(5, 3, 8, 8).permute(1, 2, 0, 3)
    heads = torch.cat(list((q @ k.mT / 8**0.5).softmax(dim=-1) @ v), dim=1)
    halfway = attention.out_proj(heads) + t
    expected = block.linear2(torch.nn.functional.gelu(block.linear1(block.norm2(halfway)))) + halfway
    assert torch.allclose(block(t), expected, atol=1e-5)


def test_pooling_sees_the_denoiser_that_was_chosen():
    seen = {}
    for name in ("closed-form", "fit", "none"):
        model = network(replace(PAPER, width=16, denoiser=name))
        model.assign.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs[0]}))
        model(Batch.of([sample(60)]))
    closed, fitted, raw = seen.values()
    assert 0 < (closed - fitted).norm() < 0.05 * fitted.norm() < (closed - raw).norm() / 2


def test_the_paper_preset_is_the_published_recipe():
    paper = choose_settings("graph-transformer", "paper")
    assert (paper.learning_rate, paper.weight_decay, paper.epochs, paper.patience) == (1e-3, 5e-5, 60, None)
    assert (paper.clusters, paper.blocks, paper.width, paper.heads, paper.summary_head) == (100, 3, 64, 8, False)


def test_a_huge_slide_is_batched_alone():
    assert list(within_memory([sample(3), sample(3), sample(70_000), sample(3)], range(4))) == [[0, 1], [2], [3]]


def test_the_last_block_gives_the_class_token_that_pytorchs_own_does():
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(16, 4, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    tokens = torch.randn(3, 7, 16)
    assert torch.allclose(_class_token_after(block, tokens), block(tokens)[:, 0], atol=1e-5)


def test_dropout_drops_its_share_of_each_column_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, ones = RowDropout(0.25), torch.ones(4000, 32)
    dropped = dropout(ones)
    assert dropped.unique().tolist() == [0, pytest.approx(4 / 3)]
    assert (dropped.mean(dim=0) - 1).abs().max() < 0.05
    assert (dropped.T.corrcoef() - torch.eye(32)).abs().max() < 0.08
    assert dropout.eval()(ones) is ones
