"""Graph layers for a k-nearest-neighbour graph, where every node hears from the same number of others.

Neighbours are then a plain (nodes, k) table, and a layer is a gather and a weighted sum. Each layer
takes the nodes to update apart from the nodes that they listen to, so a new image can be embedded
from its neighbourhood without changing anything else.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

HEADS = 2


def _weighted_sum(values: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(neighbours, values, per_sample_weights=weights, mode="sum")


class Convolution(nn.Module):
    """A GCN layer. With equal in-degrees, its normalisation is the mean over a node and its neighbours."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.xavier_uniform_(self.linear.weight)

    def forward(self, x: Tensor, others: Tensor, neighbours: Tensor) -> Tensor:
        own = self.linear(x)
        heard = functional.embedding_bag(neighbours, own if others is x else self.linear(others), mode="sum")
        return (own + heard) / (neighbours.shape[1] + 1) + self.bias


class Attention(Convolution):
    """Two-head graph attention (Veličković et al. 2018) over a node and its neighbours."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.as_source, self.as_target = (
            nn.Parameter(nn.init.xavier_uniform_(torch.empty(HEADS, outputs // HEADS))) for _ in range(2)
        )

    def forward(self, x: Tensor, others: Tensor, neighbours: Tensor) -> Tensor:
        own = self.linear(x).unflatten(1, (HEADS, -1))
        theirs = own if others is x else self.linear(others).unflatten(1, (HEADS, -1))
        sources = torch.cat([(own * self.as_source).sum(2)[:, None], (theirs * self.as_source).sum(2)[neighbours]], 1)
        weights = functional.leaky_relu(sources + (own * self.as_target).sum(2)[:, None], 0.2).softmax(dim=1)
        heard = [_weighted_sum(theirs[:, head], neighbours, weights[:, 1:, head]) for head in range(HEADS)]
        return (own * weights[:, 0, :, None]).flatten(1) + torch.cat(heard, dim=1) + self.bias


class TransformerLayer(nn.Module):
    """Two-head dot-product attention over the neighbours, plus the node's own projection (Shi et al. 2021)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.own = (nn.Linear(inputs, outputs) for _ in range(4))

    def forward(self, x: Tensor, others: Tensor, neighbours: Tensor) -> Tensor:
        query, key, value = (t.unflatten(1, (HEADS, -1)) for t in (self.query(x), self.key(others), self.value(others)))
        weights = ((key[neighbours] * query[:, None]).sum(3) / math.sqrt(query.shape[2])).softmax(dim=1)
        heard = [_weighted_sum(value[:, head], neighbours, weights[:, :, head]) for head in range(HEADS)]
        return self.own(x) + torch.cat(heard, dim=1)
