"""A fast path compares itself with fp32 on a few of the user's tiles, and gives way to fp32 if they differ."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Pixels
from histograph.progress import log

TileFunction = Callable[[Pixels], Floats]

CHECKED_TILES = 4


def a_few_of(count: int) -> slice:
    """The tiles to check on, spread over `count`."""
    return slice(None, None, max(-(-count // CHECKED_TILES), 1))


def feature_error(fast: TileFunction, exact: TileFunction, tiles: Pixels) -> float:
    """The worst tile's distance from its fp32 features, over the root mean square spread of those.

    A cosine would be near 1 for any features that share a large mean. A grey tile counts towards the spread, so
    that there is some even among tiles that are all alike.
    """
    shown = np.concatenate([tiles, np.full_like(tiles[:1], 128)])
    found, expected = fast(shown).astype(float), exact(shown).astype(float)
    return float(np.linalg.norm((found - expected)[:-1], axis=1).max() / np.sqrt(expected.var(axis=0).sum()))


def gain_lost(fast: TileFunction, exact: TileFunction, tiles: Pixels) -> float:
    """The share of the first-order gain that a step loses by following the signs of `fast`, on the mean tile."""
    found, expected = (gradient(tiles).reshape(len(tiles), -1).astype(float) for gradient in (fast, exact))
    if not np.isfinite(found).all():  # the sign of an infinity would pass
        return np.nan
    return float(1 - np.mean((np.sign(found) * expected).sum(axis=1) / np.abs(expected).sum(axis=1)))


@dataclass(frozen=True)
class Tolerance:
    error: Callable[[TileFunction, TileFunction, Pixels], float]
    limit: float


# benchmarks/precision.py measures what healthy and broken paths score.
HALF_FEATURES = Tolerance(feature_error, 0.3)
INT8_FEATURES = Tolerance(feature_error, 0.75)
ATTACK_GRADIENT = Tolerance(gain_lost, 0.01)
TRAINING_GRADIENT = Tolerance(gain_lost, 0.3)


class SelfChecking:
    """A function of tiles that is `fast` if that passes its check, and fp32 if not. Thread-safe.

    The first verdict stands, so all results come from one of the two. A pass is noted in the file `record`, if
    one is given, which spares later runs the loading of fp32.
    """

    def __init__(
        self,
        name: str,
        fast: TileFunction,
        load_fp32: Callable[[], TileFunction],
        tolerance: Tolerance,
        record: Path | None = None,
        fp32_name: str = "fp32",
    ) -> None:
        self._name, self._fast, self._load_fp32 = name, fast, load_fp32
        self._tolerance, self._record, self._fp32_name = tolerance, record, fp32_name
        self._chosen: TileFunction | None = None
        self._lock = threading.Lock()

    def __call__(self, tiles: Pixels) -> Floats:
        return self._choose(lambda: tiles[a_few_of(len(tiles))], afresh=False)(tiles)

    def passes(self, read: Callable[[], Pixels], afresh: bool = False) -> bool:
        """Check on the tiles that `read` gives, unless there is a verdict. `afresh` ignores an earlier run's."""
        return self._choose(read, afresh) is self._fast

    def _choose(self, read: Callable[[], Pixels], afresh: bool) -> TileFunction:
        with self._lock:
            if self._chosen is None:
                has_passed = not afresh and self._record is not None and self._record.exists()
                self._chosen = self._fast if has_passed else self._compare(read())
            return self._chosen

    def _compare(self, tiles: Pixels) -> TileFunction:
        exact, limit = self._load_fp32(), self._tolerance.limit
        with np.errstate(all="ignore"):
            error = self._tolerance.error(self._fast, exact, tiles)
        agrees = error <= limit  # false for NaN
        if self._record is not None:
            with suppress(OSError):  # with a cache that cannot be written, every run checks
                if agrees:
                    self._record.touch()
                else:
                    self._record.unlink()
        if agrees:
            log.debug("%s agrees with fp32 on your tiles (error %.3g, limit %g)", self._name, error, limit)
            return self._fast
        found = f"error {error:.3g}, limit {limit:g}" if np.isfinite(error) else "NaN or infinite values"
        log.warning("%s fails its check on your tiles (%s), so %s is used instead.", self._name, found, self._fp32_name)
        return exact
