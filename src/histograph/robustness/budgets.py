"""What an attack may spend, and the only ways to apply a change to a graph. Each keeps to the budget."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from histograph import options
from histograph.arrays import Floats, Integers
from histograph.errors import UsageError
from histograph.features.other_tools import usual_stride
from histograph.grading.batch import Sample
from histograph.graphs.tile_graph import TileGraph

ANY_CHANGE = 1e6
PLAUSIBLE_DEVIATIONS = 3.0
"""An injected node's features lie this close to the training mean."""


class BrokenRule(RuntimeError):
    """An attack went past its budget or its knowledge: a fault in that attack, never in the input."""


@dataclass(frozen=True)
class Effort:
    steps: int = options.STEPS
    restarts: int = options.RESTARTS
    """Runs in all: the first from the clean slide, each other from a random start towards one class."""
    queries: int = options.QUERIES
    tiles: int | None = None
    """At most this many tiles' pixels or features may change."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and value < (least := int(name != "seed")):
                raise UsageError(f"--{name} is {value}. Give {least} or more.")


@dataclass(frozen=True)
class Spread:
    """Each feature's mean and deviation over training tiles."""

    centre: Floats
    deviation: Floats


def count_of(share: float, total: int) -> int:
    return math.floor(share * total + 1e-9)


def shift_features(sample: Sample, shift: Floats, most: float, spread: Spread, tiles: int | None) -> Sample:
    """`shift` is shaped like `sample.vectors`, in deviations."""
    if tiles is not None and np.count_nonzero(shift.any(axis=1)) > tiles:
        raise BrokenRule(f"more than {tiles} tiles were changed")
    return sample.with_vectors((sample.vectors + shift.clip(-most, most) * spread.deviation).astype(np.float32))


def flip_edges(sample: Sample, flips: Integers, share: float) -> Sample:
    clean, size = sample.graph.pairs, len(sample.x)
    pairs = np.setxor1d(clean, flips)
    if len(flips) > count_of(share, len(clean)) or (flips // size >= flips % size).any():
        raise BrokenRule(f"{len(flips)} flips are not {share:.0%} of {len(clean)} edges")
    if len(np.unique(np.divmod(pairs, size))) < len(np.unique(np.divmod(clean, size))):
        raise BrokenRule("a node was left isolated")
    return sample.with_graph(TileGraph.of_pairs(pairs, size))


def inject_nodes(sample: Sample, nodes: Floats, share: float, spread: Spread) -> Sample:
    """`nodes` are in deviations from the mean. They take free places beside the tissue."""
    if len(nodes) > count_of(share, len(sample.x)):
        raise BrokenRule(f"{len(nodes)} nodes are over {share:.0%} of {len(sample.x)}")
    features = spread.centre + nodes.clip(-PLAUSIBLE_DEVIATIONS, PLAUSIBLE_DEVIATIONS) * spread.deviation
    coords = None if sample.coords is None else _grown(sample.coords, len(nodes))
    return sample.with_tiles(np.concatenate([sample.x.numpy(), features], dtype=np.float32), coords)


def remove_nodes(sample: Sample, rows: Integers, share: float) -> Sample:
    if len(rows) > removable(sample, share):
        raise BrokenRule(f"{len(rows)} nodes are over {share:.0%} of {len(sample.x)}")
    coords = None if sample.coords is None else np.delete(sample.coords, rows, axis=0)
    return sample.with_tiles(np.delete(sample.x.numpy(), rows, axis=0), coords)


def removable(sample: Sample, share: float) -> int:
    return min(count_of(share, len(sample.x)), len(sample.x) - 1)


def _grown(coords: Floats, count: int) -> Floats:
    stride, total = usual_stride(coords), len(coords) + count
    while len(coords) < total:
        beside = np.unique(
            (coords[:, None] + stride * np.array([(1, 0), (0, 1), (-1, 0), (0, -1)])).reshape(-1, 2), axis=0
        )
        coords = np.concatenate([coords, beside[KDTree(coords).query(beside, p=np.inf)[0] > stride / 2]])
    return coords[:total]
