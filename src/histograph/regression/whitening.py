"""Turning down the directions in which tiles of one image differ from each other.

Such differences say where in the image a tile lies, not which image it is, and they make up much of
the noise in an image's mean. No labels are needed to find them.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from histograph.regression.formulas import whiten
from histograph.regression.tensors import StoredTensors

_MOST_AXES = 1024
_MOST_ROWS = 32_768


class Whitening(StoredTensors):
    """x (I + S/floor)^-½, with S the covariance of the variation. With no axes it changes nothing."""

    axes: Tensor
    shrinkage: Tensor

    @classmethod
    def none(cls, width: int) -> Whitening:
        return cls(axes=torch.zeros(width, 0), shrinkage=torch.zeros(0))

    @classmethod
    def against(cls, variation: Tensor, floor: float = 0.1) -> Whitening:
        """`variation` is (rows, width), in the units of what will be whitened.

        Variances below `floor` times their mean are left alone.
        """
        if not variation.any():
            return cls.none(variation.shape[1])
        variances, axes = torch.linalg.eigh((variation.T @ variation).double())
        kept = (1 + variances.clamp_min(0) / (floor * variances.mean())).rsqrt()
        return cls(axes=axes[:, -_MOST_AXES:], shrinkage=1 - kept[-_MOST_AXES:])

    def forward(self, x: Tensor) -> Tensor:
        return whiten(x, self.axes, self.shrinkage)


def tile_variation(bags: Iterable[Tensor], count: int, width: int) -> Tensor:
    """Differences between successive tiles, which are mostly neighbours, from each of `count` bags."""
    each = max(_MOST_ROWS // max(count, 1), 1)
    steps = [torch.zeros(0, width)]
    for bag in bags:
        rows = torch.linspace(1, len(bag) - 1, min(each, len(bag) - 1)).long()
        steps.append(bag[rows] - bag[rows - 1])
    return torch.cat(steps)
