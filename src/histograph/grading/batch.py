"""Slides as the networks see them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from histograph.arrays import Floats
from histograph.features.bag import Bag
from histograph.graphs.neighbours import tile_edges
from histograph.graphs.tile_graph import GraphUnion, TileGraph

_MOST_PADDED_TILES = 65_536
_NARROW = 16


class Sample:
    """One slide. Its edges are derived from its tiles when first needed; only attacks pass others in."""

    def __init__(
        self,
        features: Floats,
        coords: Floats | None = None,
        whole_image: Floats | None = None,
        texture: Floats | None = None,
        tile_level0_px: float | None = None,
    ) -> None:
        self.x, self.coords, self.tile_level0_px = torch.from_numpy(features), coords, tile_level0_px
        self.whole_image = None if whole_image is None else torch.from_numpy(whole_image)
        self.texture = None if texture is None else torch.from_numpy(texture)

    @classmethod
    def of(cls, bag: Bag) -> Sample:
        return cls(
            bag.features,
            bag.coords,
            bag.whole_image,
            bag.texture,
            None if bag.tile_size_is_guessed else bag.tile_level0_px,
        )

    @cached_property
    def graph(self) -> TileGraph:
        return TileGraph(torch.from_numpy(tile_edges(self.x.detach().numpy(), self.coords)), len(self.x))

    @property
    def vectors(self) -> Floats:
        """A copy of the tiles' features, followed by the whole-image vector if there is one."""
        return torch.cat([self.x] if self.whole_image is None else [self.x, self.whole_image[None]]).numpy()

    def with_vectors(self, vectors: Floats, texture: Floats | None = None) -> Sample:
        changed = Sample(vectors[: len(self.x)], self.coords, None if self.whole_image is None else vectors[-1])
        changed.texture = self.texture if texture is None else torch.from_numpy(texture)
        changed.tile_level0_px = self.tile_level0_px
        return changed if self.coords is None else changed.with_graph(self.graph)

    def with_tiles(self, features: Floats, coords: Floats | None) -> Sample:
        whole_image = None if self.whole_image is None else self.whole_image.numpy()
        return Sample(features, coords, whole_image, None, self.tile_level0_px)

    def with_graph(self, graph: TileGraph) -> Sample:
        changed = copy.copy(self)
        changed.graph = graph
        return changed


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
    def of(cls, samples: Sequence[Sample]) -> Batch:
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
        return values.new_full((shape[0] * shape[1], shape[2]), fill).index_copy_(0, self._places, values).view(shape)

    @cached_property
    def _places(self) -> Tensor:
        return self.is_tile.flatten().nonzero()[:, 0]

    def mean(self, values: Tensor) -> Tensor:
        return self.pooled(values, torch.sum) / self.sizes[:, None]

    def pooled(self, values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """(slides, channels). Wide values are not padded, which would copy them."""
        if values.shape[1] <= _NARROW and reduce is torch.sum:
            return self.padded(values).sum(dim=1)
        return torch.stack([reduce(part, 0) for part in values.split(self.sizes.tolist())])

    def with_features(self, x: Tensor, whole_image: Tensor) -> Batch:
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
