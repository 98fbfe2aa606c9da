"""The gradient of an ImageNet ResNet's loss at its own top class, written as a forward pass.

So written, it needs no autograd, and OpenVINO compiles it as it does an encoder.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from histograph.encoders.encoder import Encoder
from histograph.encoders.networks import build_network


class _Reversible(nn.Module):
    """A convolution with its batch norm folded in, and its transpose."""

    def __init__(self, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.ahead: Any = fuse_conv_bn_eval(convolution, norm)
        self._stride, size = convolution.stride[0], convolution.kernel_size[0]
        padding = int(convolution.padding[0])
        # The transpose is an ordinary convolution, which every runtime does best, with one output for each
        # place in a stride × stride cell. The kernel is padded with zeros to a whole number of cells.
        before = self._stride - 1 - (padding + self._stride - 1) % self._stride
        self._reach = (padding + before) // self._stride
        kernel = functional.pad(self.ahead.weight, (before, -(size + before) % self._stride) * 2)
        cells = functional.pixel_unshuffle(kernel, self._stride).flip(2, 3).transpose(0, 1)
        self.turned = nn.Parameter(cells.contiguous())

    def back(self, gradient: Tensor) -> Tensor:
        if self._stride > 1 and self.ahead.in_channels > 3:  # there the zeros would cost more than they save
            return functional.conv_transpose2d(gradient, self.ahead.weight, None, 2, self.ahead.padding, 1)
        padding = (self.turned.shape[2] - 1 - self._reach, self._reach) * 2
        spread = functional.conv2d(functional.pad(gradient, padding), self.turned)
        return functional.pixel_shuffle(spread, self._stride) if self._stride > 1 else spread


class _Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        numbers = [number for number in (1, 2, 3) if hasattr(block, f"conv{number}")]
        self.path: Any = nn.ModuleList(
            _Reversible(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in numbers
        )
        self.skip = block.downsample and _Reversible(*block.downsample)

    def run(self, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The output, and the map from a gradient at it to the gradient at `x`."""
        outputs = [x]
        for layer in self.path[:-1]:
            outputs.append(layer.ahead(outputs[-1]).relu())
        outputs.append((self.path[-1].ahead(outputs[-1]) + (self.skip.ahead(x) if self.skip else x)).relu())

        def back(gradient: Tensor) -> Tensor:
            at_sum = gradient = gradient * (outputs[-1] > 0)
            for index in range(len(self.path) - 1, 0, -1):
                gradient = self.path[index].back(gradient) * (outputs[index] > 0)
            return self.path[0].back(gradient) + (self.skip.back(at_sum) if self.skip else at_sum)

        return outputs[-1], back


class TopClassGradient(nn.Module):
    """Tiles (batch, side, side, 3), valued 0–255, to ∇ₓ cross-entropy(f(x), argmax f(x)). 32 divides the side."""

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        network, weights = build_network(encoder), safetensors.torch.load_file(encoder.weights)
        resnet: Any = network.backbone
        self.register_buffer("mean", network.mean)
        self.register_buffer("std", network.std)
        self.stem = _Reversible(resnet.conv1, resnet.bn1)
        layers = (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4)
        self.blocks: Any = nn.ModuleList(_Block(block) for layer in layers for block in layer)
        self.weight, self.bias = nn.Parameter(weights["fc.weight"]), nn.Parameter(weights["fc.bias"])
        self.eval().requires_grad_(False)

    def forward(self, tiles: Tensor) -> Tensor:
        stem = self.stem.ahead((tiles.permute(0, 3, 1, 2).float() - self.mean) / self.std).relu()
        x = pooled = functional.max_pool2d(stem, 3, 2, 1)
        way_back = []
        for block in self.blocks:
            x, back = block.run(x)
            way_back.append(back)
        logits = functional.linear(x.mean(dim=(2, 3)), self.weight, self.bias)
        # The top class's p − 1 is minus the sum of the others, which does not round to zero.
        is_top = (logits == logits.amax(dim=1, keepdim=True)).float()
        others = logits.softmax(dim=1) * (1 - is_top)
        gradient = ((others - is_top * others.sum(dim=1, keepdim=True)) @ self.weight)[..., None, None]
        for back in reversed(way_back):
            gradient = back(gradient)
        at_stem = _before_pooling(gradient * (pooled > 0), pooled, stem)
        return (self.stem.back(at_stem) / self.std).permute(0, 2, 3, 1)


def _before_pooling(gradient: Tensor, pooled: Tensor, x: Tensor) -> Tensor:
    """Back through a 3 × 3 max-pool of stride 2, by finding its winners again: OpenVINO is slow to give them.

    Row r lies in windows ⌊r/2⌋ and ⌈r/2⌉, so an even one is counted twice. Values that tie each get the gradient.
    """
    side = x.shape[2]
    gradient, pooled = (
        functional.interpolate(functional.pad(t, (0, 1, 0, 1)), scale_factor=2) for t in (gradient, pooled)
    )
    windows = [np.s_[..., i : i + side, j : j + side] for i, j in itertools.product((0, 1), repeat=2)]
    once = (torch.arange(side, device=x.device) % 2 + 1) / 2
    return sum(gradient[each] * (pooled[each] == x) for each in windows) * torch.outer(once, once)
