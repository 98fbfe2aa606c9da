"""Kernel ridge regression on each slide's pooled features: the skip path around the network.

On a few hundred slides it is ahead of every network. Its settings are chosen, and its scores calibrated,
by leaving out one training patient at a time.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.arrays import Floats, Integers
from histograph.grading.batch import Batch
from histograph.regression.calibration import fit_blend
from histograph.regression.ridge import KernelModel, KernelRidge, Solution, inverse_spread
from histograph.regression.whitening import Whitening

_EXTREMES = (0.0, 1.0)  # the weight of each feature's maximum and minimum, beside its mean
_WHOLE_IMAGE_SHARE = 0.25
_GAMMAS = (0.1, 0.5)
_RIDGES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


def summarise(batch: Batch) -> Tensor:
    """(slides, 4, width): the mean, maximum and minimum over tiles, and the whole-image vector."""
    highest, lowest = batch.pooled(batch.x, torch.amax), batch.pooled(batch.x, torch.amin)
    return torch.stack([batch.mean(batch.x), highest, lowest, batch.whole_image], dim=1)


class SummaryHead(nn.Module):
    """Summaries to logits."""

    def __init__(self, whitening: Whitening, regression: KernelModel) -> None:
        super().__init__()
        self.whitening, self.regression = whitening, regression

    def forward(self, summaries: Tensor) -> Tensor:
        return self.regression(_whitened(summaries, self.whitening))


def fit_summary_head(
    summaries: Tensor,
    variation: Tensor,
    labels: Integers,
    groups: Integers,
    classes: int,
    ordinal: bool,
    whole_image: bool,
) -> tuple[SummaryHead, Floats]:
    """The head, and the logits that each slide gets when its own group is left out."""
    targets = functional.one_hot(torch.from_numpy(labels), classes).float()
    grades = torch.arange(classes) - float(labels.mean())
    judged = grades[:, None] if ordinal else torch.eye(classes)
    # Whitening helps where a slide is alike throughout, and hurts where the tumour is a small part of it.
    whitening, (head, left_out) = min(
        (
            (whitening, solution)
            for whitening in (Whitening.none(variation.shape[1]), Whitening.against(variation))
            for solution in _candidates(_whitened(summaries, whitening), targets, groups, whole_image)
        ),
        key=lambda candidate: float(((candidate[1].left_out - targets) @ judged).square().sum()),
    )
    # Scores become logits through each class's own score and, for grades, through the estimated grade.
    by_grade = torch.outer(grades, grades) / max(float(labels.var()), 0.25)
    maps = torch.stack([torch.eye(classes), by_grade] if ordinal else [torch.eye(classes)])
    amounts, offsets = fit_blend((left_out @ maps).numpy(), labels, np.zeros(len(maps)), spread=5, bias_spread=2)
    to_logits, bias = torch.tensordot(torch.tensor(amounts).float(), maps, 1), torch.tensor(offsets).float()
    head.weight, head.bias = head.weight @ to_logits, head.bias @ to_logits + bias
    return SummaryHead(whitening, head), (left_out @ to_logits + bias).numpy()


def _whitened(summaries: Tensor, whitening: Whitening) -> Tensor:
    mean, highest, lowest, whole_image = summaries.unbind(dim=1)
    return torch.stack([whitening(mean), highest, lowest, whitening(whole_image)], dim=1)


def _candidates(summaries: Tensor, targets: Tensor, groups: Integers, whole_image: bool) -> Iterator[Solution]:
    for extremes in _EXTREMES:
        of_whole = whole_image * (1 + 2 * extremes) * _WHOLE_IMAGE_SHARE / (1 - _WHOLE_IMAGE_SHARE)
        scale = torch.tensor([1, extremes, extremes, of_whole]).sqrt()[:, None] * inverse_spread(summaries)
        for gamma in _GAMMAS:
            regression = KernelRidge(summaries, scale, gamma, groups)
            yield from (regression.solve(targets, ridge) for ridge in _RIDGES)
