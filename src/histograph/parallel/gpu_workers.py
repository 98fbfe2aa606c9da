"""One helper process for each of this machine's GPUs."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

from histograph.errors import InputError
from histograph.parallel.helper import Helper, HelperLost
from histograph.parallel.workers import Workers, pack, run_packed, worker_lost

T = TypeVar("T")
R = TypeVar("R")
_ATTEMPTS = 2


class GpuWorkers(Workers):
    are_elsewhere = True

    def __init__(self, gpus: Sequence[str], beacon: Path) -> None:
        self._beacon, self._is_closed = beacon, False
        self._helpers = {gpu: _helper_on(gpu) for gpu in gpus}

    def ask_each(self, question: Callable[[], R]) -> list[R]:
        with ThreadPoolExecutor(len(self._helpers)) as pool:
            return list(pool.map(lambda helper: helper.call(question), self._helpers.values()))

    def each(self, work: Callable[[T], R], items: Mapping[str, T]) -> Iterator[tuple[str, R | InputError]]:
        packed, idle = pack(work, self._beacon), SimpleQueue[str]()
        for gpu in self._helpers:
            idle.put(gpu)

        def run(name: str) -> tuple[str, R | InputError]:
            gpu = idle.get()
            try:
                for _ in range(_ATTEMPTS):
                    if not (self._helpers[gpu].is_alive or self._is_closed):
                        self._helpers[gpu] = _helper_on(gpu)
                    with suppress(HelperLost):
                        return name, self._helpers[gpu].call(run_packed, packed, pickle.dumps(items[name]))
                return name, worker_lost(name)
            finally:
                idle.put(gpu)

        pool = ThreadPoolExecutor(len(self._helpers))
        try:
            yield from (done.result() for done in as_completed([pool.submit(run, name) for name in items]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._is_closed = True
        for helper in self._helpers.values():
            helper.stop()


def _helper_on(gpu: str) -> Helper:
    return Helper({"CUDA_VISIBLE_DEVICES": gpu})
