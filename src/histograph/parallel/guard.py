"""Keeping a decoder that crashes or hangs on one file from taking a cohort with it."""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path

from histograph.errors import InputError
from histograph.parallel.helper import Helper, HelperLost

PATIENCE_S = 120.0
_lock = threading.Lock()


def shared_readers(at_least: int = 1) -> list[Helper]:
    """Started on first use, and again after they are lost."""
    with _lock:
        readers = _readers_of(os.getpid())
        alive = [reader for reader in readers if reader.is_alive]
        missing = max(at_least, len(readers)) - len(alive)
        readers[:] = alive + [Helper({"OPENBLAS_NUM_THREADS": "1"}) for _ in range(missing)]
        return list(readers)


@functools.cache
def _readers_of(process_id: int) -> list[Helper]:
    """A forked process must not share its parent's."""
    return []


class Guard:
    """Runs the calls that read one file in another process.

    Files share these. When one is lost, each file that it was reading gets its own, so only the culprit fails.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._usual: Helper | None = None
        self._own: Helper | None = None
        self._fault: InputError | None = None

    def call[T](self, function: Callable[..., T], *arguments: object, anywhere: bool = False) -> T:
        """Calls go to one reader, which has the file open, unless they may go `anywhere`: to the least busy."""
        if self._own is None:
            try:
                return self._reader(anywhere).call(function, *arguments, patience_s=PATIENCE_S)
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

    def _reader(self, anywhere: bool) -> Helper:
        readers = shared_readers()
        least_busy = min(readers, key=lambda reader: reader.calls_waiting)
        if self._usual is None or self._usual not in readers:
            self._usual = least_busy
        return least_busy if anywhere else self._usual

    def close(self) -> None:
        self._fault = self._fault or InputError(self._path, "was closed while being read", "Run this again")
        if self._own is not None:
            self._own.stop()


def guarded[T](read: Callable[..., T], path: Path, *arguments: object) -> T:
    """`read(path, *arguments)` under a guard of its own."""
    guard = Guard(path)
    try:
        return guard.call(read, path.absolute(), *arguments)
    finally:
        guard.close()
