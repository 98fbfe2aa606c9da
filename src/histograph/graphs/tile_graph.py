"""The graph of one slide or of several side by side, with the matrices derived from it."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from histograph.graphs.denoise import denoising_kernel
from histograph.graphs.sparse import SymmetricMatrix, normalised_adjacency


class TileGraph:
    """`edge_index` holds each edge both ways. Gradients reach `edge_weight`, if it is given."""

    def __init__(self, edge_index: Tensor, size: int, edge_weight: Tensor | None = None) -> None:
        self.adjacency = normalised_adjacency(edge_index, size, edge_weight)

    @cached_property
    def kernel(self) -> SymmetricMatrix:
        return denoising_kernel(self.adjacency)


class GraphUnion:
    """Several graphs as one, with no edges between them. Each part computes its matrices once."""

    def __init__(self, parts: Iterable[TileGraph]) -> None:
        self._unread = parts

    @cached_property
    def parts(self) -> list[TileGraph]:
        """Read late, so that a model without a graph never pays for one."""
        return list(self._unread)

    @cached_property
    def adjacency(self) -> SymmetricMatrix:
        return SymmetricMatrix.block_diagonal([part.adjacency for part in self.parts])

    @cached_property
    def kernel(self) -> SymmetricMatrix:
        return SymmetricMatrix.block_diagonal([part.kernel for part in self.parts])

    @cached_property
    def edge_index(self) -> Tensor:
        """Without self-loops."""
        entries = torch.stack([self.adjacency.rows, self.adjacency.columns.long()])
        return entries[:, entries[0] != entries[1]]
