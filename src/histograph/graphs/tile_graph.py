"""The graph of one slide or of several side by side, with the matrices derived from it."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from histograph.arrays import Integers
from histograph.graphs.denoise import denoising_kernel
from histograph.graphs.sparse import SymmetricMatrix, normalised_adjacency


class TileGraph:
    """`edge_index` holds each edge both ways. Gradients reach `edge_weight`, if it is given."""

    def __init__(self, edge_index: Tensor, size: int, edge_weight: Tensor | None = None) -> None:
        self.adjacency = normalised_adjacency(edge_index, size, edge_weight)

    @classmethod
    def of_pairs(cls, pairs: Integers, size: int, weight: Tensor | None = None) -> TileGraph:
        """`pairs` names each edge once, as `pairs` below does."""
        ends = torch.from_numpy(np.stack(np.divmod(pairs, size)))
        return cls(torch.cat([ends, ends.flip(0)], dim=1), size, None if weight is None else weight.repeat(2))

    @property
    def pairs(self) -> Integers:
        """Each edge (i, j) with i < j as the number i · size + j, in rising order."""
        rows, columns = self.adjacency.rows, self.adjacency.columns
        return (rows * self.adjacency.size + columns)[rows < columns].numpy()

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
        return self._entries[:, self._entries[0] != self._entries[1]]

    @cached_property
    def edge_weight(self) -> Tensor | None:
        """Aᵢⱼ = Âᵢⱼ/√(ÂᵢᵢÂⱼⱼ) for each of `edge_index`. None unless a gradient is wanted: they are then all 1."""
        values, on_diagonal = self.adjacency.values, self._entries[0] == self._entries[1]
        if not values.requires_grad:
            return None
        return values[~on_diagonal] / values[on_diagonal][self.edge_index].prod(dim=0).sqrt()

    @cached_property
    def _entries(self) -> Tensor:
        return torch.stack([self.adjacency.rows, self.adjacency.columns.long()])
