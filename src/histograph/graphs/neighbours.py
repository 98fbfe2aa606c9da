"""k-nearest-neighbour graphs over tile positions or over features."""

import math

import numpy as np

from histograph.arrays import Floats, Integers

NEIGHBOURS = 8
_EXACT_UP_TO = 4096
_CELLS_SEARCHED = 8


def tile_edges(features: Floats, coords: Floats | None, k: int = NEIGHBOURS) -> Integers:
    """A slide's `edge_index` (2, edges), both ways round: over positions, or over features without them."""
    points = features if coords is None else coords
    # Ties, which a grid is full of, must not depend on the order in which tiles were stored.
    order = np.lexsort(points[:, :8].T)
    neighbours = nearest_neighbours(points[order], k)
    return order[undirected(neighbours, most_incoming=2 * k)]


def nearest_neighbours(points: Floats, k: int) -> Integers:
    """(points, k) indices, nearest first and never the point itself; -1 where there are too few.

    Exact, except for thousands of points in many dimensions, where an inverted-file index is used.
    """
    count, width = points.shape
    wanted = min(k + 1, count)
    if width <= 3:
        from scipy.spatial import KDTree

        found = KDTree(points).query(points, wanted)[1].reshape(count, wanted)
    else:
        found = _search_features(np.ascontiguousarray(points - points.mean(axis=0), np.float32), wanted)
    # Among identical points, a point need not come first in its own list, or be in it at all.
    self_last = np.argsort(found == np.arange(count)[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, self_last, axis=1)[:, : wanted - 1]


def _search_features(points: Floats, k: int) -> Integers:
    import faiss

    count, width = points.shape
    if count <= _EXACT_UP_TO:
        return faiss.knn(points, points, k)[1]
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, int(2 * math.sqrt(count)))
    index.cp.niter, index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 5, 1, 32
    index.train(points)
    index.add(points)
    index.nprobe = _CELLS_SEARCHED
    return index.search(points, k)[1]


def reciprocal_pairs(neighbours: Integers) -> Integers:
    """(2, pairs): the points that are among each other's `neighbours`, the lower index first."""
    own = np.arange(len(neighbours))[:, None]
    first, place = np.nonzero((neighbours > own) & (neighbours[neighbours] == own[..., None]).any(axis=2))
    return np.stack([first, neighbours[first, place]])


def undirected(neighbours: Integers, most_incoming: int | None = None) -> Integers:
    """The `edge_index` that joins each point to its neighbours, both ways round.

    A point keeps only the `most_incoming` links that rank it highest. In many dimensions a few hubs
    are everybody's neighbour, and would make the denoiser's two-hop kernel dense.
    """
    count, k = neighbours.shape
    source, target = np.tile(np.arange(count), k), neighbours.T.ravel()
    by_target = np.argsort(target, kind="stable")
    source, target = source[by_target], target[by_target]
    place = np.arange(len(target)) - np.searchsorted(target, target)
    keep = (target >= 0) & (place < (most_incoming or count))
    source, target = source[keep], target[keep]
    pairs = np.unique(np.concatenate([source * count + target, target * count + source]))
    return np.stack(np.divmod(pairs, count))
