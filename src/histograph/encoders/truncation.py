"""A network cut off after the last block that its readout uses."""

import inspect
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from histograph.encoders.readout import Pooling, Readout

_STAGES = 4


class CannotBeRead(Exception):
    """The network has no such block or token. The message continues a sentence about it."""


class Pooled(NamedTuple):
    """One block's output, each part (batch, width)."""

    class_token: Tensor | None
    mean: Tensor

    def kept(self, pooling: Pooling) -> list[Tensor]:
        class_token = [] if pooling == "mean" or self.class_token is None else [self.class_token]
        return class_token + [self.mean] * (pooling != "class")


class Truncated(nn.Module):
    """Normalised pixels to the pooled outputs of the blocks that are read, joined in their order."""

    def __init__(self, model: nn.Module, readout: Readout, blocks: int, has_class_token: bool) -> None:
        super().__init__()
        if readout.depth > blocks:
            raise CannotBeRead(f"can be read after block or stage 1 to {blocks}, not after {readout.depth}")
        if readout.pooling == "class" and not has_class_token:
            raise CannotBeRead("has no class token")
        self.model: Any = model
        self.readout, self.blocks_when_whole, self.has_class_token = readout, blocks, has_class_token

    def pooled(self, x: Tensor) -> list[Pooled]:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part for block in self.pooled(x) for part in block.kept(self.readout.pooling)], dim=1)


class _TimmBlocks(Truncated):
    """Every block's tokens pass through the final layer norm, which gives them all one scale."""

    def __init__(self, model: Any, readout: Readout) -> None:
        super().__init__(model, readout, count_blocks(model), getattr(model, "cls_token", None) is not None)
        self._indices = model.prune_intermediate_layers([block - 1 for block in readout.blocks])

    def pooled(self, x: Tensor) -> list[Pooled]:
        outputs = self.model.forward_intermediates(
            x,
            self._indices,
            return_prefix_tokens=self.has_class_token,
            norm=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        if not self.has_class_token:
            return [Pooled(None, patches.mean(dim=1)) for patches in outputs]
        return [Pooled(prefix[:, 0], patches.mean(dim=1)) for patches, prefix in outputs]


class _TimmStages(Truncated):
    def __init__(self, model: Any, readout: Readout) -> None:
        super().__init__(model, readout, count_blocks(model), has_class_token=False)
        # Counted from the end, since timm numbers the stem of some networks too.
        self._indices = model.prune_intermediate_layers([stage - _STAGES - 1 for stage in readout.blocks])

    def pooled(self, x: Tensor) -> list[Pooled]:
        maps = self.model.forward_intermediates(x, self._indices, stop_early=True, intermediates_only=True)
        return [Pooled(None, each.mean(dim=(2, 3))) for each in maps]


class _TransformersBlocks(Truncated):
    """Hooks take the outputs, because `hidden_states` holds the last one normalised in some models and not in others.

    So it must not be called from two threads at once.
    """

    def __init__(self, model: Any, readout: Readout) -> None:
        super().__init__(model, readout, count_blocks(model), has_class_token(model))
        del _blocks_of(model)[readout.depth :]

    def pooled(self, x: Tensor) -> list[Pooled]:
        outputs: list[Tensor] = []
        with ExitStack() as hooks:
            for number in self.readout.blocks:
                block = _blocks_of(self.model)[number - 1]
                hooks.enter_context(block.register_forward_hook(lambda _, __, output: outputs.append(output)))
            self.model(pixel_values=x)
        if outputs[0].ndim == 4:
            return [Pooled(None, each.mean(dim=(2, 3))) for each in outputs]
        norms = [getattr(self.model, name, None) for name in ("layernorm", "post_layernorm", "norm")]
        norm, patches = next(filter(None, norms), nn.Identity()), (x.shape[2] // self.model.config.patch_size) ** 2
        return [
            Pooled(tokens[:, 0] if self.has_class_token else None, tokens[:, -patches:].mean(dim=1))
            for tokens in map(norm, outputs)
        ]


def truncate(model: nn.Module, readout: Readout) -> Truncated:
    """`model` is timm's or transformers', and loses its later blocks."""
    if not count_blocks(model):
        raise CannotBeRead("cannot be read before its end")
    if hasattr(model, "config"):
        return _TransformersBlocks(model, readout)
    return _TimmBlocks(model, readout) if _has_tokens(model) else _TimmStages(model, readout)


def count_blocks(model: Any) -> int:
    """How many places a whole network can be read at; 0 if only at its end."""
    if config := getattr(model, "config", None):
        if config.model_type == "resnet":
            return len(config.depths)
        return config.num_hidden_layers if hasattr(config, "patch_size") and not hasattr(config, "depths") else 0
    if not hasattr(model, "prune_intermediate_layers"):
        return 0
    return len(model.blocks) if _has_tokens(model) else _STAGES * (len(model.feature_info) >= _STAGES)


def has_class_token(model: nn.Module) -> bool:
    """Of a transformers model."""
    return any(name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters())


def _has_tokens(model: Any) -> bool:
    return "return_prefix_tokens" in inspect.signature(model.forward_intermediates).parameters


def _blocks_of(model: nn.Module) -> nn.ModuleList:
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))
