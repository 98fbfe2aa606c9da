"""The paper's rivals, and the two usual multiple-instance baselines."""

import math

import torch
from torch import nn

from histograph.grading.batch import Batch
from histograph.grading.models.network import Network, Output
from histograph.grading.settings import Settings


class _GraphClassifier(Network):
    """Two graph layers, the mean over tiles, and a linear classifier."""

    reads_edges = True

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__(features, classes, settings)
        self.layers = nn.ModuleList(self.layer(inputs, settings) for inputs in (features, settings.width))
        self.head = nn.Linear(settings.width, classes)

    def layer(self, inputs: int, settings: Settings) -> nn.Module:
        raise NotImplementedError

    def grade_tiles(self, batch: Batch) -> Output:
        x = batch.x
        for layer in self.layers:
            x = layer(self.dropout(x), batch.graph.edge_index, batch.graph.edge_weight).relu()
        return Output(self.head(batch.mean(x)))


class ChebNet(_GraphClassifier):
    """Chebyshev filters of order 2 (Defferrard et al. 2016)."""

    def layer(self, inputs: int, settings: Settings) -> nn.Module:
        from histograph.graphs.geometric_import import geometric

        return geometric.nn.ChebConv(inputs, settings.width, K=3)


class GraphAttention(_GraphClassifier):
    """Multi-head graph attention (Veličković et al. 2018)."""

    def layer(self, inputs: int, settings: Settings) -> nn.Module:
        from histograph.grading.models.attention import WeightedAttention

        return WeightedAttention(inputs, settings.width // settings.heads, settings.heads, fill_value=1.0)


class TileClassifier(Network):
    """Each tile learns its slide's label, and the tiles' probabilities are averaged (Ghaffari Laleh et al. 2022).

    The ViT is the encoder, which stays frozen; only the head on its class token is trained.
    """

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__(features, classes, settings)
        width = 2 * settings.width
        self.head = nn.Sequential(nn.Linear(features, width), nn.GELU(), self.dropout, nn.Linear(width, classes))

    def grade_tiles(self, batch: Batch) -> Output:
        tile_logits = self.head(self.dropout(batch.x))
        return Output(batch.mean(tile_logits.softmax(dim=1)).clamp_min(1e-12).log(), tile_logits=tile_logits)


class AttentionPooling(Network):
    """Gated attention over tiles (Ilse et al. 2018)."""

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__(features, classes, settings)
        width = 2 * settings.width
        self.embed = nn.Sequential(nn.Linear(features, width), nn.ReLU(), self.dropout)
        self.content, self.gate = nn.Linear(width, settings.width), nn.Linear(width, settings.width)
        self.score, self.head = nn.Linear(settings.width, 1), nn.Linear(width, classes)

    def grade_tiles(self, batch: Batch) -> Output:
        x = self.embed(self.dropout(batch.x))
        scores = self.score(torch.tanh(self.content(x)) * torch.sigmoid(self.gate(x)))
        attention = batch.padded(scores, fill=-math.inf).softmax(dim=1)
        return Output(self.head((attention * batch.padded(x)).sum(dim=1)))


class MeanPooling(Network):
    """A linear classifier on the mean of the tiles."""

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__(features, classes, settings)
        self.head = nn.Linear(features, classes)
        nn.init.zeros_(self.head.weight)

    def grade_tiles(self, batch: Batch) -> Output:
        return Output(self.head(self.dropout(batch.mean(batch.x))))
