"""Progress bars on standard error. They show while the `histograph` logger lets INFO through."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

log = logging.getLogger("histograph")


_watcher: ContextVar[Callable[[float | None], None] | None] = ContextVar("watcher", default=None)


@contextmanager
def watched(on_progress: Callable[[float | None], None]) -> Iterator[None]:
    """Within the block, bars tell `on_progress` their share done and show nothing."""
    token = _watcher.set(on_progress)
    try:
        yield
    finally:
        _watcher.reset(token)


def still_working() -> None:
    """For long work that has no bar, so that whoever watches can interrupt it."""
    if watcher := _watcher.get():
        watcher(None)


class _Bar(tqdm):
    def update(self, n: float = 1) -> None:
        if watcher := _watcher.get():
            self.n += n
            watcher(min(self.n / (self.total or 1), 1))
        else:
            super().update(n)


def progress_bar(description: str, total: float, unit: str) -> tqdm:
    """A bar with the time left. Short work shows none, and a log file gets few lines."""
    return _Bar(
        desc=description,
        total=total,
        bar_format="{desc}: {percentage:3.0f}%|{bar:24}| {n:.0f}/{total:.0f} " + unit + ", {remaining} left{postfix}",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        smoothing=0.05,
        disable=_watcher.get() is not None or not log.isEnabledFor(logging.INFO),
    )


def seconds_of(call: Callable[[], object]) -> float:
    """Of the second call: the first pays for loading."""
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def spelt_duration(seconds: float) -> str:
    unit, size = next(
        (u, s) for u, s in (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 0)) if seconds >= 2 * s
    )
    return f"{max(round(seconds / (size or 1)), 2)} {unit}"
