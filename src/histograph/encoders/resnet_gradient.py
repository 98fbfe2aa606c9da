"""The gradient of an ImageNet ResNet's loss at its own top class, written as a forward pass.

So written, it needs no autograd, and OpenVINO compiles it as it does an encoder. A compiler may round each
tensor differently, so no two are tested for equality.
"""

from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from histograph.encoders.encoder import Encoder
from histograph.encoders.networks import build_network


class _Reversible(nn.Module):
    """A convolution with its batch norm folded in, and its transpose.

    The transpose is an ordinary convolution with a kernel of its own. With AVX-512, OpenVINO 2026.5 gets
    `conv_transpose2d` wrong, in fp32 too, if it shares a kernel with a convolution that keeps the channel count.
    """

    def __init__(self, convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.ahead: Any = fuse_conv_bn_eval(convolution, norm)
        self._stride, size = convolution.stride[0], convolution.kernel_size[0]
        padding = int(convolution.padding[0])
        # It has one output for each place in a cell that the kernel reaches, and the kernel is padded with
        # zeros to a whole number of cells. A 1 × 1 kernel reaches only the corner of its stride × stride square.
        cell = self._cell = min(self._stride, size)
        before = -padding % cell
        self._reach = (padding + before) // cell
        kernel = functional.pad(self.ahead.weight, (before, -(size + before) % cell) * 2)
        cells = functional.pixel_unshuffle(kernel, cell).flip(2, 3).transpose(0, 1)
        self.turned = nn.Parameter(cells.contiguous())

    def back(self, gradient: Tensor) -> Tensor:
        padding = (self.turned.shape[2] - 1 - self._reach, self._reach) * 2
        spread = functional.conv2d(functional.pad(gradient, padding), self.turned)
        if self._stride == 1:
            return spread
        if self._cell > 1:
            return functional.pixel_shuffle(spread, self._cell)
        spread = functional.interpolate(spread, scale_factor=self._stride)
        is_corner = (torch.arange(spread.shape[2], device=spread.device) % self._stride == 0).float()
        return spread * torch.outer(is_corner, is_corner)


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
        narrow, back_along_rows = _max_pool(stem, 3)
        pooled, back_along_columns = _max_pool(narrow, 2)
        x, way_back = pooled, []
        for block in self.blocks:
            x, back = block.run(x)
            way_back.append(back)
        logits = functional.linear(x.mean(dim=(2, 3)), self.weight, self.bias)
        # The top class's p − 1 is minus the sum of the others, which does not round to zero.
        is_top = functional.one_hot(logits.argmax(dim=1), len(self.bias)).float()
        others = logits.softmax(dim=1) * (1 - is_top)
        gradient = ((others - is_top * others.sum(dim=1, keepdim=True)) @ self.weight)[..., None, None]
        for back in reversed(way_back):
            gradient = back(gradient)
        at_stem = back_along_rows(back_along_columns(gradient * (pooled > 0)))
        return (self.stem.back(at_stem) / self.std).permute(0, 2, 3, 1)


def _max_pool(x: Tensor, dim: int) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A max-pool of size 3 and stride 2 along `dim`, for x ≥ 0, and its way back. OpenVINO is slow to give winners.

    Each comparison sends the gradient one way or the other, so exactly one value of a window gets it however
    they are rounded. Of values that tie it is the first, as in PyTorch.
    """
    middle, last = x.unflatten(dim, (-1, 2)).unbind(dim + 1)
    length, other_dims = middle.shape[dim], (0, 0) * (x.ndim - 1 - dim)
    first = functional.pad(last.narrow(dim, 0, length - 1), (*other_dims, 1, 0))
    leader = torch.maximum(first, middle)

    def back(gradient: Tensor) -> Tensor:
        at_last, at_leader = _route(gradient, last > leader)
        at_middle, at_first = _route(at_leader, middle > first)
        at_last = at_last + functional.pad(at_first.narrow(dim, 1, length - 1), (*other_dims, 0, 1))
        return torch.stack([at_middle, at_last], dim + 1).flatten(dim, dim + 1)

    return torch.maximum(leader, last), back


def _route(gradient: Tensor, wins: Tensor) -> tuple[Tensor, Tensor]:
    """The shares of the winner and of its rival."""
    return gradient * wins, gradient * ~wins
