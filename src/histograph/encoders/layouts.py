"""Renaming published weights to the keys that timm uses today."""

import math
import re

import torch
from torch import Tensor
from torch.nn import functional

Weights = dict[str, Tensor]

_DINOV2_NAMES = (
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
)
_DINOV2_PATCH_PX = 14


def dinov2_to_timm(published: Weights, size_px: int) -> Weights:
    """From the transformers layout or the authors' own, with positions resampled for `size_px`."""
    weights = {}
    for key, value in published.items():
        for pattern, replacement in _DINOV2_NAMES:
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    weights.pop("mask_token", None)
    for query in [key for key in weights if "attention.attention.query" in key]:
        parts = [weights.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        weights[query.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)

    class_position, grid = weights["pos_embed"][:, :1], weights["pos_embed"][:, 1:]
    side = math.isqrt(grid.shape[1])
    grid = functional.interpolate(grid.mT.unflatten(2, (side, side)), size_px // _DINOV2_PATCH_PX, mode="bicubic")
    weights["pos_embed"] = torch.cat([class_position, grid.flatten(2).mT], dim=1)
    return weights


def early_swin_to_timm(published: Weights) -> Weights:
    """timm 0.5 merged patches at the end of a stage; today it does so at the start of the next.

    A file that is converted already has no `layers.0.downsample`, and must not be shifted again.
    """
    shift = int(any(key.startswith("layers.0.downsample") for key in published))
    return {
        re.sub(r"^layers\.(\d+)\.downsample", lambda m: f"layers.{int(m[1]) + shift}.downsample", key): value
        for key, value in published.items()
        if not key.endswith(("attn_mask", "relative_position_index"))
    }
