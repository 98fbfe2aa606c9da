"""Graph attention that has a gradient for its edges."""

from typing import Any

from torch import Tensor

from histograph.graphs.geometric_import import geometric


class WeightedAttention(geometric.nn.GATConv):
    """αᵢⱼ ∝ Aᵢⱼ exp(eᵢⱼ), with A passed as `edge_attr`. Weights of 0 and 1 give GAT on the edges of weight 1."""

    # PyG reads this signature, and cannot parse a union written with |.
    def edge_update(
        self, alpha_j: Tensor, alpha_i: Any, edge_attr: Any, index: Tensor, ptr: Any, dim_size: Any
    ) -> Tensor:
        attention = super().edge_update(alpha_j, alpha_i, None, index, ptr, dim_size)
        if edge_attr is None:
            return attention
        attention = attention * edge_attr[:, None]
        return attention / geometric.utils.scatter(attention, index, 0, dim_size)[index].clamp_min(1e-30)
