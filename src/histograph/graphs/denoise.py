"""The untrained-network denoiser (eq. 16–18 of the grading paper), as written and in closed form.

The generator is ReLU(HΘ)b of Rey et al. 2022: H is the normalised adjacency, Θ is (nodes, width) and
b = ±1/√width. Gradient descent on ½‖x − ReLU(HΘ)b‖² fits smooth signal before noise, so it is stopped
early. The stop is a fixed number of steps, and never looks at a clean signal.
"""

import math

import torch
from torch import Tensor

from histograph.graphs.sparse import SymmetricMatrix

STEPS = 10
RATE = 1.0
"""Safe on any graph: the kernel's largest eigenvalue is at most ½."""

_TWINS = 1e-6  # nodes whose neighbourhoods are closer than this to parallel count as identical
_SIGNAL_SIZE = 0.1  # small beside Θ, so that few ReLUs change side during the fit


def denoising_kernel(adjacency: SymmetricMatrix) -> SymmetricMatrix:
    """K = ½ (1 − arccos(ρ)/π) ⊙ G, with G = HHᵀ and ρᵢⱼ = Gᵢⱼ/√(GᵢᵢGⱼⱼ). It is as sparse as G."""
    gram = adjacency.squared()
    rows, columns = gram.rows, gram.columns.long()
    length = gram.values[rows == columns].sqrt()
    cosine = gram.values / (length[rows] * length[columns])
    # arccos has infinite slope at 1, on the diagonal and between twins; keep it out of the gradient.
    apart = cosine < 1 - _TWINS
    angle = torch.where(apart, torch.where(apart, cosine, 0).arccos(), 0)
    return gram.with_values(0.5 * (1 - angle / math.pi) * gram.values)


def denoise(x: Tensor, kernel: SymmetricMatrix, steps: int = STEPS) -> Tensor:
    """y = (I − (I − ηK)ᵗ) x: what the fit gives as the generator grows wide. `x` is (nodes, channels)."""
    step = kernel.with_values((kernel.rows == kernel.columns).to(x.dtype) - RATE * kernel.values)
    residual = x
    for _ in range(steps):
        residual = step @ residual
    return x - residual


def denoise_by_fitting(
    x: Tensor,
    adjacency: SymmetricMatrix,
    steps: int = STEPS,
    width: int = 512,
) -> Tensor:
    """Fit a fresh generator to each channel of `x` by gradient descent. Passes no gradient to `x`.

    Each column of Θ starts with a copy of opposite sign in b, so the output starts at zero.
    """
    adjacency = adjacency.with_values(adjacency.values.detach())
    generator = torch.Generator(x.device).manual_seed(0)
    signs = torch.tensor([1.0, -1.0], device=x.device).repeat_interleave(width // 2) / math.sqrt(width)
    scales = x.detach().square().mean(dim=0).sqrt().clamp_min(1e-12) / _SIGNAL_SIZE
    fitted = []
    for signal in (x.detach() / scales).T:
        theta = torch.randn(len(x), width // 2, generator=generator, device=x.device).repeat(1, 2)
        for _ in range(steps):
            with torch.enable_grad():
                theta.requires_grad_()
                loss = 0.5 * (signal - (adjacency @ theta).relu() @ signs).square().sum()
                (gradient,) = torch.autograd.grad(loss, theta)
            theta = theta.detach().sub_(gradient, alpha=RATE)
        fitted.append((adjacency @ theta).relu() @ signs)
    return torch.stack(fitted, dim=1) * scales
