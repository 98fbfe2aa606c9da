"""Exact rewrites that spare a frozen network work whose result is never used."""

from typing import Any

from torch import Tensor, nn

from histograph.encoders.networks import TileNetwork
from histograph.encoders.truncation import Truncated


def take_shortcuts(network: TileNetwork) -> TileNetwork:
    """Rewrite `network` in place. Its features stay the same up to rounding."""
    from timm.layers import Attention, LayerScale
    from timm.models.vision_transformer import Block, VisionTransformer

    vit: Any = network.model
    if type(vit) is not VisionTransformer or any(
        type(block) is not Block or type(block.attn) is not Attention or getattr(block.attn, "gate", None)
        for block in vit.blocks
    ):
        return network
    for block in vit.blocks:
        for name, linear in (("ls1", block.attn.proj), ("ls2", block.mlp.fc2)):
            if isinstance(scale := getattr(block, name), LayerScale) and linear.bias is not None:
                linear.weight.mul_(scale.gamma[:, None])
                linear.bias.mul_(scale.gamma)
                setattr(block, name, nn.Identity())
    last = vit.blocks[-1]
    plain = all(isinstance(norm, nn.Identity) for norm in (last.attn.q_norm, last.attn.k_norm, last.attn.norm))
    backbone = network.backbone
    only_class = backbone.readout.pooling == "class" if isinstance(backbone, Truncated) else vit.global_pool == "token"
    if only_class and plain and last.attn.qkv.bias is not None:
        del vit.blocks[-1]
        vit.blocks.add_module("last", _ClassTokenBlock(last))
    return network


class _ClassTokenBlock(nn.Module):
    """A last transformer block that computes the class token alone.

    With one query, q·(Wₖx) = (Wₖᵀq)·x and Σa(Wᵥx) = Wᵥ(Σax), so no token needs its key or value.
    The key's bias is the same for every token, and softmax drops it.
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        heads = attention.num_heads
        to_query, to_key, to_value = attention.qkv.weight.unflatten(0, (3, heads, -1))
        query_bias, _, value_bias = attention.qkv.bias.unflatten(0, (3, heads, 1, -1))
        x = block.norm1(tokens)
        query = x[:, None, :1] @ to_query.transpose(-1, -2) + query_bias
        weights = ((query @ to_key).squeeze(2) @ x.transpose(-1, -2) * attention.scale).softmax(dim=-1)
        mixed = (weights @ x).unsqueeze(2) @ to_value.transpose(-1, -2) + value_bias
        token = tokens[:, :1] + block.ls1(attention.proj(mixed.flatten(1).unsqueeze(1)))
        return token + block.ls2(block.mlp(block.norm2(token)))
