"""A black-box attack on pixels: random search over squares, after Andriushchenko et al. 2020.

Their squares are of one colour, which a model that has seen many stains hardly notices. Here they hold
stripes of a random direction and spacing. A query changes few tiles, and only those are encoded again.
"""

import math

import numpy as np

from histograph.arrays import Floats
from histograph.robustness.job import Candidates, Job

_WHOLE_SLIDE_QUERIES = 0.05  # the share of queries that try one pattern everywhere
_FIRST_SHARE, _LAST_SHARE = 0.2, 0.02  # of the area that a later query changes
_SPACING = (1 / 100, 1 / 16)  # of a tile's side


def square(job: Job) -> Candidates:
    scene, queries = job.scene, job.effort.queries
    cells, best = job.any_places(len(scene.cells), scene.graded), -math.inf
    # A refused query is undone by painting these again, so the best slide so far is never held twice.
    history: dict[int, list[tuple[Floats, ...]]] = {cell: [] for cell in cells}
    for query in range(queries):
        everywhere = query <= _WHOLE_SLIDE_QUERIES * queries
        area = len(cells) * (1 if everywhere else _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** (query / queries))
        chosen = job.rng.choice(cells, max(round(area), 1), replace=False).tolist()
        stroke = _stroke(job, min(math.sqrt(area), 1))
        for cell in chosen:
            _paint(job, cell, [stroke], scene.change_of(cell))
        gain, won = job.oracle.ask(job.apply(None))
        if won:
            yield None
        for cell in chosen:
            if gain <= best:
                _paint(job, cell, history[cell], scene.change_of(cell))
            else:
                history[cell] = [stroke] if area >= 1 else [*history[cell], stroke]
        best = max(best, gain)
    yield None


def _stroke(job: Job, side: float) -> tuple[Floats, ...]:
    """A square's edges, the stripes' wave vector, and each channel's sign. Lengths are in tile sides."""
    corner, angle = job.rng.uniform(0, 1 - side, 2), job.rng.uniform(0, math.pi)
    wave = 2 * math.pi / math.exp(job.rng.uniform(*np.log(_SPACING))) * np.array([math.sin(angle), math.cos(angle)])
    return np.stack([corner, corner + side], axis=1), wave, job.signs((3,))


def _paint(job: Job, cell: int, strokes: list[tuple[Floats, ...]], change: Floats) -> None:
    for edges, wave, signs in strokes:
        rows, columns = (np.arange(*np.rint(pair * len(change)).astype(int)) for pair in edges)
        is_crest = np.sin(np.add.outer(rows * wave[0], columns * wave[1], dtype=np.float32) / len(change)) >= 0
        change[np.ix_(rows, columns)] = np.where(is_crest[..., None], signs, -signs) * job.scene.levels
    job.scene.set_change(cell, change)
