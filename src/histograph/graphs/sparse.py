"""A symmetric sparse matrix whose products pass gradients to both factors."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class SymmetricMatrix:
    """Compressed rows. Being symmetric, it needs no transpose on the way back."""

    row_starts: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def from_entries(cls, indices: Tensor, values: Tensor, size: int) -> SymmetricMatrix:
        """`indices` (2, entries) holds both (i, j) and (j, i). Repeated entries are summed."""
        keys, place = torch.unique(indices[0].long() * size + indices[1], return_inverse=True)
        row_starts = torch.searchsorted(keys, torch.arange(size + 1, device=keys.device) * size)
        summed = values.new_zeros(len(keys)).index_add(0, place, values)
        return cls(row_starts.int(), (keys % size).int(), summed)

    @classmethod
    def block_diagonal(cls, blocks: Sequence[SymmetricMatrix]) -> SymmetricMatrix:
        row_starts, columns, nodes, entries = [blocks[0].row_starts[:1]], [], 0, 0
        for block in blocks:
            row_starts.append(block.row_starts[1:] + entries)
            columns.append(block.columns + nodes)
            nodes, entries = nodes + block.size, entries + len(block.columns)
        return cls(torch.cat(row_starts), torch.cat(columns), torch.cat([block.values for block in blocks]))

    @property
    def size(self) -> int:
        return len(self.row_starts) - 1

    @property
    def rows(self) -> Tensor:
        return torch.repeat_interleave(self.row_starts.diff()).long()

    def with_values(self, values: Tensor) -> SymmetricMatrix:
        return replace(self, values=values)

    def squared(self) -> SymmetricMatrix:
        """M·M, with an entry for every two-step path that has a value or a gradient: one step may weigh zero."""
        return SymmetricMatrix(*_Square.apply(self.values, self))

    def as_scipy(self) -> Any:
        parts = (self.values.detach().double(), self.columns, self.row_starts)
        return sparse.csr_array(tuple(part.cpu().numpy() for part in parts), (self.size, self.size))

    @cached_property
    def _compressed(self) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls its CSR support beta
            shape = (self.size, self.size)
            return torch.sparse_csr_tensor(
                self.row_starts, self.columns, self.values.detach(), shape, check_invariants=False
            )

    @cached_property
    def _without_zeros(self) -> Tensor:
        """Most entries of a graph under attack are only candidates, which products can skip."""
        if not self.values.requires_grad:
            return self._compressed
        kept = self.values != 0
        row_starts = functional.pad(kept.cumsum(0, dtype=self.row_starts.dtype), (1, 0))[self.row_starts]
        return SymmetricMatrix(row_starts, self.columns[kept], self.values.detach()[kept])._compressed

    def __matmul__(self, x: Tensor) -> Tensor:
        return _Product.apply(self.values, x, self)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, x: Tensor, matrix: SymmetricMatrix) -> Tensor:
        ctx.matrix = matrix
        if values.requires_grad:
            ctx.save_for_backward(x)
        product = x.new_zeros(x.shape)  # `@` would also copy the result
        return torch.addmm(product, matrix._without_zeros, x.contiguous(), beta=0, out=product)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        matrix, of_values = ctx.matrix, None
        if ctx.needs_input_grad[0]:
            factors = gradient.contiguous(), ctx.saved_tensors[0].contiguous().T
            of_values = torch.sparse.sampled_addmm(matrix._compressed, *factors, beta=0).values()
        return of_values, matrix @ gradient if ctx.needs_input_grad[1] else None, None


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: SymmetricMatrix) -> tuple[Tensor, Tensor, Tensor]:
        factor = matrix.as_scipy()
        # SciPy drops products that are zero. With this stand-in, only those of two such weights are.
        factor.data = np.where(factor.data == 0, 1e-200, factor.data)
        product = factor @ factor
        product.sort_indices()
        ctx.matrix, ctx.product = matrix, product
        starts, columns = (torch.from_numpy(part).to(matrix.columns) for part in (product.indptr, product.indices))
        return starts, columns, torch.from_numpy(product.data).to(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        matrix, factor, outer = ctx.matrix, ctx.matrix.as_scipy().copy(), ctx.product.copy()
        columns = factor.indices.copy()
        factor.eliminate_zeros()
        outer.data = gradients[2].double().cpu().numpy()
        entries = (outer @ factor + factor @ outer)[matrix.rows.cpu().numpy().copy(), columns]
        return torch.from_numpy(entries).to(matrix.values), None


def normalised_adjacency(edge_index: Tensor, size: int, edge_weight: Tensor | None = None) -> SymmetricMatrix:
    """Â = D̃^-½ (A + I) D̃^-½, eq. 1 of the grading paper. `edge_index` holds each edge both ways."""
    weight = torch.ones(edge_index.shape[1], device=edge_index.device) if edge_weight is None else edge_weight
    loops = torch.arange(size, device=edge_index.device).expand(2, size)
    indices, weight = torch.cat([edge_index, loops], dim=1), torch.cat([weight, weight.new_ones(size)])
    scale = weight.new_zeros(size).index_add(0, indices[0], weight).rsqrt()
    return SymmetricMatrix.from_entries(indices, scale[indices[0]] * weight * scale[indices[1]], size)
