"""Finding slides that are probably sections or scans of one piece of tissue."""

import numpy as np

from histograph.arrays import Floats
from histograph.graphs.neighbours import nearest_neighbours

_FEWEST_SLIDES = 12  # among fewer, a whole class could pass for duplicates
_MOST_ALIKE = 3
_BY_CHANCE = 0.03
_LOOSEST = 0.8
_MOST_AXES, _MOST_ROWS = 128, 8192


def likely_duplicates(vectors: Floats) -> list[tuple[int, int]]:
    """Pairs of rows that lie far nearer to each other than either does to its fourth neighbour.

    `vectors` describe one slide each. Being alike is not enough, as slides of one grade are: a pair must stand out.
    """
    if len(vectors) < _FEWEST_SLIDES:
        return []
    points = _levelled(vectors)
    neighbours = nearest_neighbours(points, 2 * (_MOST_ALIKE + 1))
    distances = np.stack([np.linalg.norm(points - points[column], axis=1) for column in neighbours.T], axis=1)
    distances[(neighbours < 0).any(axis=1)] = 0
    usual, nearest = distances[:, _MOST_ALIKE], neighbours[:, :_MOST_ALIKE]
    limit = _chance_ratio(usual, distances[:, -1]) * np.minimum(usual[:, None], usual[nearest])
    slides, ranks = np.nonzero(distances[:, :_MOST_ALIKE] < limit)
    pairs = np.sort(np.stack([slides, nearest[slides, ranks]], axis=1), axis=1)
    return sorted({(first, second) for first, second in pairs.tolist()})


def _chance_ratio(fourth: Floats, eighth: Floats) -> float:
    """How much nearer than its fourth neighbour chance puts another slide for 3 slides in 100.

    In D dimensions each of the three nearer ones is within a ratio r with probability rᴰ. D follows from how
    distances grow: the mean of log(eighth/fourth) is (1/4 + … + 1/7)/D (Levina and Bickel 2004).
    """
    growth = float(np.median(np.log((eighth + 1e-12) / (fourth + 1e-12))))
    return min((_BY_CHANCE / _MOST_ALIKE) ** (growth / sum(1 / rank for rank in range(4, 8))), _LOOSEST)


def _levelled(vectors: Floats) -> Floats:
    """Principal components, with the large ones turned down: they tell stain and grade, and not which tissue."""
    rows = vectors[:: -(-len(vectors) // _MOST_ROWS)].astype(np.float64)
    centre, spread = rows.mean(axis=0), rows.std(axis=0)
    spread = np.maximum(spread, 0.05 * spread.mean() + 1e-12)
    _, sizes, axes = np.linalg.svd((rows - centre) / spread, full_matrices=False)
    sizes, axes = sizes[:_MOST_AXES], axes[:_MOST_AXES]
    projection = axes.T / np.sqrt(sizes**2 + np.mean(sizes**2) + 1e-12) / spread[:, None]
    return vectors @ projection.astype(np.float32) - (centre @ projection).astype(np.float32)
