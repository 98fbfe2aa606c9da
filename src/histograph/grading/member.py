"""One fold's trained model: standardisation, network, summary head and calibration."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from histograph.arrays import under
from histograph.grading.batch import Batch, Sample, within_memory
from histograph.grading.models import NETWORKS
from histograph.grading.settings import Settings
from histograph.grading.summary_head import SummaryHead, summarise
from histograph.regression.ridge import KernelModel
from histograph.regression.whitening import Whitening


class Member(nn.Module):
    """Features as extracted in, calibrated logits out. Differentiable throughout."""

    centres: Tensor
    """(2, width): of the tiles, and of the whole-image vectors."""
    spreads: Tensor
    blend: Tensor
    """The weights of the network's and the summary head's logits."""

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__()
        self.network = NETWORKS[settings.model](features, classes, settings)
        self.summary_head: SummaryHead | None = None
        self.register_buffer("centres", torch.zeros(2, features))
        self.register_buffer("spreads", torch.ones(2, features))
        self.register_buffer("blend", torch.tensor([1.0, 0.0]))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], classes: int, settings: Settings) -> Self:
        with torch.random.fork_rng(devices=[]):
            member = cls(tensors["centres"].shape[1], classes, settings)
        if settings.summary_head:
            whitening, regression = (under(tensors, f"summary_head.{part}") for part in ("whitening", "regression"))
            member.summary_head = SummaryHead(Whitening(**whitening), KernelModel(**regression))
        member.load_state_dict(tensors)
        return member.eval().requires_grad_(False)

    def standardise(self, batch: Batch) -> Batch:
        """A slide without a whole-image vector has the mean of its tiles stand in."""
        x = torch.addcmul(-self.centres[0] / self.spreads[0], batch.x, 1 / self.spreads[0])
        whole_image = (batch.whole_image - self.centres[1]) / self.spreads[1]
        return batch.with_features(x, torch.where(batch.has_whole_image[:, None], whole_image, batch.mean(x)))

    def forward(self, batch: Batch) -> Tensor:
        batch = self.standardise(batch)
        logits = self.blend[0] * self.network(batch).logits
        if self.summary_head is not None:
            logits = logits + self.blend[1] * self.summary_head(summarise(batch))
        return logits


def for_each(function: Callable[[Batch], Tensor], samples: Sequence[Sample], indices: Sequence[int]) -> Tensor:
    """One row of `function` for each of the chosen samples, computed in batches without gradients."""
    with torch.no_grad():
        return torch.cat([function(Batch.of([samples[i] for i in run])) for run in within_memory(samples, indices)])
