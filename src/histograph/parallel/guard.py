"""Keeping a decoder that crashes or hangs on one file from taking a cohort with it."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from histograph.errors import InputError
from histograph.parallel.helper import Helper, HelperLost

T = TypeVar("T")
PATIENCE_S = 120.0
_lock = threading.Lock()


def shared_reader() -> Helper:
    """Started on first use, and again after it is lost."""
    with _lock:
        if not _reader_of(os.getpid()).is_alive:
            _reader_of.cache_clear()
        return _reader_of(os.getpid())


@functools.cache
def _reader_of(process_id: int) -> Helper:
    """A forked process must not share its parent's."""
    return Helper({"OPENBLAS_NUM_THREADS": "1"})


class Guard:
    """Runs the calls that read one file in another process.

    Files share one. When it is lost, each file that it was reading gets its own, so only the culprit fails.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._own: Helper | None = None
        self._fault: InputError | None = None

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        if self._own is None:
            try:
                return shared_reader().call(function, *arguments, patience_s=PATIENCE_S)
            except HelperLost:
                pass
        with self._lock:
            if self._fault:
                raise self._fault
            self._own = self._own or Helper()
        try:
            return self._own.call(function, *arguments, patience_s=PATIENCE_S)
        except HelperLost as loss:
            remedy = "Check that the file is complete and its disk answers, or export it again"
            self._fault = self._fault or InputError(self._path, f"its reader {loss}, twice", remedy)
            raise self._fault from None

    def close(self) -> None:
        self._fault = self._fault or InputError(self._path, "was closed while being read", "Run this again")
        if self._own is not None:
            self._own.stop()


def guarded(read: Callable[..., T], path: Path, *arguments: object) -> T:
    """`read(path, *arguments)` under a guard of its own."""
    guard = Guard(path)
    try:
        return guard.call(read, path.absolute(), *arguments)
    finally:
        guard.close()
