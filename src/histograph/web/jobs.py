"""Long work on a thread of its own, so that pages keep answering."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from histograph.errors import HistographError
from histograph.progress import log, watched


@dataclass(frozen=True)
class Progress:
    current: str | None
    """The key of what is being worked on."""
    share: float
    """Of that, how much is done."""
    waiting: int
    finished: int
    """Since the queue was last empty."""


class Worker:
    def __init__(self) -> None:
        self._queue: OrderedDict[str, tuple[Callable[[], object], Callable[[str], object]]] = OrderedDict()
        self._lock, self._share, self._finished = threading.Lock(), 0.0, 0
        self._current: str | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def submit(
        self, key: str, work: Callable[[], object], on_error: Callable[[str], object], first: bool = False
    ) -> None:
        with self._lock:
            if key != self._current:
                self._queue[key] = work, on_error
                self._queue.move_to_end(key, last=not first)
            if self._thread is None:
                self._finished, self._thread = 0, threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def has(self, key: str) -> bool:
        return key == self._current or key in self._queue

    def drop_waiting(self) -> None:
        with self._lock:
            self._queue.clear()

    def interrupt(self) -> None:
        """What is being worked on ends at its next sign of progress."""
        self.drop_waiting()
        self._closed = True

    def wait(self) -> None:
        if thread := self._thread:
            thread.join()

    @property
    def progress(self) -> Progress:
        with self._lock:
            return Progress(self._current, self._share, len(self._queue), self._finished)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._finished += self._current is not None
                if not self._queue:
                    self._current = self._thread = None
                    return
                (self._current, (work, on_error)), self._share = self._queue.popitem(last=False), 0.0
            try:
                with watched(self._on_progress):
                    work()
            except (HistographError, OSError) as error:
                on_error(str(error))
            except Exception as error:  # one slide's surprise must not stop the queue
                log.exception("Work in the background failed")
                on_error(f"Histograph failed unexpectedly ({type(error).__name__}). The terminal has the details.")

    def _on_progress(self, share: float | None) -> None:
        if self._closed:
            raise HistographError("The viewer was stopped.")
        self._share = share or self._share
