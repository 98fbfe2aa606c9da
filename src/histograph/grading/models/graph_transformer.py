"""The grading paper's model: GCN → denoiser → MinCut pooling → transformer → MLP."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.grading.batch import Batch
from histograph.grading.models.network import Network, Output
from histograph.grading.settings import Settings
from histograph.graphs.denoise import denoise, denoise_by_fitting
from histograph.graphs.sparse import SymmetricMatrix


class GraphTransformer(Network):
    """ŷ = MLP(Transformer([CLS; pool(denoise(σ(ÂXW)))])), eq. 1 and 8–18.

    With `settings.residual` the GCN layer is σ(ÂXW + XW′), so a tile is not lost among its neighbours.
    """

    reads_edges = True

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__(features, classes, settings)
        width, self.settings = settings.width, settings
        self.convolution = nn.Linear(features, width, bias=False)
        self.own = nn.Linear(features, width) if settings.residual else None
        self.assign = nn.Linear(width, settings.clusters)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, settings.heads, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(settings.blocks)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, classes))

    def grade_tiles(self, batch: Batch) -> Output:
        x = self.dropout(batch.x)
        if self.own is None:
            hidden = batch.graph.adjacency @ self.convolution(x)
        else:  # one product reads the wide features once
            shared, own = functional.linear(x, torch.cat([self.convolution.weight, self.own.weight])).chunk(2, dim=1)
            hidden = batch.graph.adjacency @ shared + own + self.own.bias
        hidden = self._denoise(hidden.relu(), batch)
        assignment = self.assign(hidden).softmax(dim=1)
        clusters, penalty = mincut_pool(hidden, assignment, batch.graph.adjacency, batch)
        if self.settings.residual:
            clusters = clusters / (batch.pooled(assignment, torch.sum)[..., None] + 1e-3)
        tokens = torch.cat([self.class_token.expand(len(clusters), 1, -1), clusters], dim=1)
        return Output(self.head(_class_token_after(self.blocks[-1], self.blocks[:-1](tokens))), penalty)

    def _denoise(self, hidden: Tensor, batch: Batch) -> Tensor:
        if self.settings.denoiser == "none":
            return hidden
        closed_form = denoise(hidden, batch.graph.kernel)
        if self.settings.denoiser == "closed-form":
            return closed_form
        # Each slide is fitted alone, so its grade does not depend on its batch. The fit has no
        # usable gradient, so the closed form lends its own.
        slides = zip(hidden.split(batch.sizes.tolist()), batch.graph.parts, strict=True)
        fitted = torch.cat([denoise_by_fitting(x, graph.adjacency) for x, graph in slides])
        return closed_form + (fitted - closed_form).detach()


def _class_token_after(block: Any, tokens: Tensor) -> Tensor:
    """`block(tokens)[:, 0]`, without working out the tokens that nothing reads."""
    normed = block.norm1(tokens)
    token = tokens[:, 0] + block.self_attn(normed[:, :1], normed, normed, need_weights=False)[0][:, 0]
    return token + block.linear2(block.activation(block.linear1(block.norm2(token))))


def mincut_pool(x: Tensor, assignment: Tensor, adjacency: SymmetricMatrix, batch: Batch) -> tuple[Tensor, Tensor]:
    """Clusters SᵀX (slides, clusters, width), and each slide's cut plus orthogonality loss.

    The losses are −tr(SᵀÂS)/tr(SᵀDS) and ‖SᵀS/‖SᵀS‖ − I/√C‖ (Bianchi et al. 2020), with Â sparse.
    """
    degree = adjacency @ x.new_ones(len(x), 1)
    kept = batch.mean((assignment * (adjacency @ assignment)).sum(dim=1, keepdim=True))
    volume = batch.mean(degree * assignment.square().sum(dim=1, keepdim=True))
    s = batch.padded(assignment)
    overlap = s.mT @ s
    ideal = torch.eye(s.shape[2], device=x.device) / math.sqrt(s.shape[2])
    orthogonality = torch.linalg.matrix_norm(overlap / torch.linalg.matrix_norm(overlap, keepdim=True) - ideal)
    return s.mT @ batch.padded(x), orthogonality - (kept / volume)[:, 0]
