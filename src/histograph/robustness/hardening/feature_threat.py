"""What an attack on pixels can do to the hardened encoder's features, as an ellipsoid around each tile.

A linear score w·f moves by ε‖Jᵀw‖₁, which is about κ√(wᵀΣw), with Σ the covariance of the features' response
to random signs. So the grader can be trained against an attacker who knows it, without running the encoder.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from histograph.grading.batch import Batch
from histograph.robustness.hardening.student import Student

_ATTACKED_BATCHES = 4
_CAUTION = 2.5  # the grader trains on slides that the encoder has learnt, whose margins are wider than new slides'


@dataclass(frozen=True)
class FeatureThreat:
    reach: Tensor
    """κΣ^½: a tile's features can move by u · reach, for any u of length 1."""

    @classmethod
    def measure(cls, student: Student, batches: Iterable[Tensor]) -> FeatureThreat:
        """κ is fitted to real one-step attacks on the differences between classes, and then enlarged."""
        network, classes = student.network, student.class_directions()
        generator, responses, aims, shifts = torch.Generator().manual_seed(0), [], [], []
        for number, pixels in enumerate(batches):
            attacked = number < _ATTACKED_BATCHES
            clean = network(pixels.requires_grad_(attacked))
            noise = student.strongest_step(torch.randn(pixels.shape, generator=generator).to(pixels.device))
            responses.append((network(pixels.detach() + noise) - clean).detach().cpu())
            if attacked:
                pairs = torch.rand(len(pixels), len(classes), generator=generator).argsort(dim=1)
                aim = classes[pairs[:, 0]] - classes[pairs[:, 1]]
                (gradient,) = torch.autograd.grad(clean, pixels, aim)
                moved = network(pixels.detach() + student.strongest_step(gradient)) - clean.detach()
                aims.append(aim.cpu())
                shifts.append((aim * moved).sum(dim=1).cpu())
        found = torch.cat(responses).double()
        variances, axes = torch.linalg.eigh(found.T @ found / len(found))
        # Directions that few responses happened to miss are not safe, so none counts as much below the usual.
        root = (axes * variances.clamp_min(0.25 * float(variances.median())).sqrt() @ axes.T).float()
        expected = torch.linalg.vector_norm(torch.cat(aims) @ root, dim=1).mean()
        return cls(_CAUTION * root * torch.cat(shifts).mean().clamp_min(0) / expected.clamp_min(1e-12))

    def __call__(self, batch: Batch, loss_of: Callable[[Batch], Tensor]) -> Batch:
        """The worst point of each tile's ellipsoid, to first order."""
        x = batch.x.detach().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(loss_of(batch.with_features(x, batch.whole_image)), x)
        return batch.with_features(
            batch.x + functional.normalize(gradient @ self.reach, eps=1e-30) @ self.reach, batch.whole_image
        )
