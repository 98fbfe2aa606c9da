"""Making haematoxylin and eosin stronger or weaker."""

import torch
from torch import Tensor
from torch.nn import functional

_ABSORPTION = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11))  # of red, green and blue; Ruifrok and Johnston 2001


def restain(tiles: Tensor, strengths: Tensor) -> Tensor:
    """`tiles` is (batch, height, width, 3), valued 0–255. `strengths` (batch, 2) multiplies each stain's density."""
    stains = functional.normalize(torch.tensor(_ABSORPTION, device=tiles.device))
    mixing = torch.eye(3, device=tiles.device) + torch.linalg.pinv(stains) @ ((strengths[..., None] - 1) * stains)
    density = ((tiles.float() + 1) / 256).log().flatten(1, 2)
    return (256 * (density @ mixing).exp() - 1).clamp(0, 255).view(tiles.shape)
