"""The interface that every grading network shares."""

from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from histograph.grading.batch import Batch
from histograph.grading.models.dropout import RowDropout
from histograph.grading.settings import Settings


class Output(NamedTuple):
    logits: Tensor
    """(slides, classes)."""
    penalty: Tensor | float = 0.0
    """Added to each slide's loss."""
    tile_logits: Tensor | None = None
    """(tiles, classes), from a network that is trained tile by tile on the slide's label."""


class Network(nn.Module):
    """Subclasses write `grade_tiles`. All of them get the whole-image vector in the same way."""

    reads_edges: ClassVar[bool] = False

    def __init__(self, features: int, classes: int, settings: Settings) -> None:
        super().__init__()
        self.dropout = RowDropout(settings.dropout)
        self.from_whole_image = nn.Linear(features, classes, bias=False) if settings.whole_image else None
        if self.from_whole_image is not None:
            nn.init.zeros_(self.from_whole_image.weight)

    def grade_tiles(self, batch: Batch) -> Output:
        raise NotImplementedError

    def forward(self, batch: Batch) -> Output:
        output = self.grade_tiles(batch)
        if self.from_whole_image is None:
            return output
        return output._replace(logits=output.logits + self.from_whole_image(self.dropout(batch.whole_image)))
