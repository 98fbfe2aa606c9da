"""A Python process beside this one that runs our functions, each call on a thread of its own.

`multiprocessing` would import the user's main script again, or fork a process that has threads.
This one is reached through its own pipes alone, and ends when they close.
"""

import atexit
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, cast


class HelperLost(Exception):
    """The process died, or was stopped for not answering. The text says which."""


class Helper:
    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **(environment or {})},
        )
        self._requests, self._answers = (cast(IO[bytes], pipe) for pipe in (self._process.stdin, self._process.stdout))
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._waiting: dict[int, Future[bytes]] = {}
        self.is_alive = True
        threading.Thread(target=self._listen, daemon=True).start()
        atexit.register(self.stop)

    @property
    def calls_waiting(self) -> int:
        return len(self._waiting)

    def send(self, function: Callable[..., object], *arguments: object) -> Future[bytes]:
        """Start a call without waiting for it."""
        answer, request = Future[bytes](), pickle.dumps((function, arguments))
        with self._lock:
            if not self.is_alive:
                answer.set_exception(HelperLost("crashed"))
                return answer
            self._waiting[number := next(self._numbers)] = answer
            with suppress(OSError):  # it has just died, which the listener reports
                pickle.dump((number, request), self._requests)
                self._requests.flush()
        return answer

    def call[T](self, function: Callable[..., T], *arguments: object, patience_s: float | None = None) -> T:
        """The function's result or exception. Thread-safe."""
        try:
            result, error = pickle.loads(self.send(function, *arguments).result(patience_s))
        except TimeoutError:
            self.stop()
            raise HelperLost(f"gave no answer for {patience_s:g} s") from None
        if error is not None:
            raise error
        return result

    def stop(self) -> None:
        self.is_alive = False
        self._process.kill()

    def _listen(self) -> None:
        with suppress(EOFError, pickle.UnpicklingError), self._answers:
            while True:
                number, answer = pickle.load(self._answers)
                self._waiting.pop(number).set_result(answer)
        self.stop()
        with self._lock, suppress(OSError), self._requests:
            for waiting in self._waiting.values():
                waiting.set_exception(HelperLost("crashed"))
        self._process.wait()
        atexit.unregister(self.stop)


def serve() -> None:
    """The helper's side."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this
    answers, turn = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # what libraries print must not get among the answers
    threading.excepthook = lambda _: os._exit(1)  # or a call that cannot be answered would be awaited for ever

    def answer(number: int, request: bytes) -> None:
        outcome: Any
        try:
            function, arguments = pickle.loads(request)
            outcome = function(*arguments), None
        except Exception as error:
            outcome = None, error
        packed = pickle.dumps(outcome, pickle.HIGHEST_PROTOCOL)
        with turn:
            pickle.dump((number, packed), answers)
            answers.flush()

    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            threading.Thread(target=answer, args=pickle.load(sys.stdin.buffer), daemon=True).start()
    os._exit(0)
