"""Slides as the networks see them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from histograph.arrays import Floats
from histograph.graphs.neighbours import tile_edges
from histograph.graphs.tile_graph import GraphUnion, TileGraph

_MOST_PADDED_TILES = 65_536


class Sample:
    """One slide. Its edges are derived from its tiles when first needed, and never stored."""

    def __init__(self, features: Floats, coords: Floats | None = None, whole_image: Floats | None = None) -> None:
        self.x, self.coords = torch.from_numpy(features), coords
        self.whole_image = None if whole_image is None else torch.from_numpy(whole_image)

    @cached_property
    def graph(self) -> TileGraph:
        return TileGraph(torch.from_numpy(tile_edges(self.x.numpy(), self.coords)), len(self.x))


@dataclass(frozen=True)
class Batch:
    x: Tensor
    """(tiles, width): all slides' tiles, one slide after another."""
    sizes: Tensor
    whole_image: Tensor
    """(slides, width); zero where `has_whole_image` is false."""
    has_whole_image: Tensor
    graph: GraphUnion

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> "Batch":
        wholes = [torch.zeros(s.x.shape[1]) if s.whole_image is None else s.whole_image for s in samples]
        return cls(
            torch.cat([sample.x for sample in samples]),
            torch.tensor([len(sample.x) for sample in samples]),
            torch.stack(wholes),
            torch.tensor([sample.whole_image is not None for sample in samples]),
            GraphUnion(sample.graph for sample in samples),
        )

    @cached_property
    def is_tile(self) -> Tensor:
        """(slides, most tiles): which places of a padded tensor hold a tile."""
        return torch.arange(int(self.sizes.max())) < self.sizes[:, None]

    def padded(self, values: Tensor, fill: float = 0.0) -> Tensor:
        """Per-tile `values` (tiles, channels) as (slides, most tiles, channels)."""
        shape = (*self.is_tile.shape, values.shape[1])
        if shape[0] * shape[1] == len(values):
            return values.view(shape)
        places = self.is_tile.flatten().nonzero()[:, 0]
        return values.new_full((shape[0] * shape[1], shape[2]), fill).index_copy(0, places, values).view(shape)

    def mean(self, values: Tensor) -> Tensor:
        return self.padded(values).sum(dim=1) / self.sizes[:, None]

    def with_features(self, x: Tensor, whole_image: Tensor) -> "Batch":
        return replace(self, x=x, whole_image=whole_image)


def within_memory(samples: Sequence[Sample], indices: Sequence[int], most: int = 64) -> Iterator[list[int]]:
    """Cut `indices` into runs that stay small when padded, so that one huge slide goes alone."""
    run: list[int] = []
    largest = 0
    for index in indices:
        size = len(samples[index].x)
        if run and (len(run) == most or (len(run) + 1) * max(largest, size) > _MOST_PADDED_TILES):
            yield run
            run, largest = [], 0
        run.append(index)
        largest = max(largest, size)
    if run:
        yield run
