"""Dropout for wide inputs, where drawing a random number for every value would cost more than the network."""

import functools

import torch
from torch import Tensor, nn

_MASKS = 1 << 16


class RowDropout(nn.Dropout):
    """Each row's mask is a window, at a random place, on one long strip of independent draws."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        windows = _strip(self.p, x.shape[1]).unfold(0, x.shape[1], 1)
        return windows.index_select(0, torch.randint(_MASKS, (len(x),))).mul_(x)


@functools.cache
def _strip(share: float, width: int) -> Tensor:
    return (torch.rand(_MASKS + width, generator=torch.Generator().manual_seed(0)) >= share) / (1 - share)
