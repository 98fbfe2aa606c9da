"""One helper process for each of this machine's GPUs."""

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from queue import SimpleQueue

from histograph.errors import HistographError, InputError, briefly
from histograph.parallel.helper import Helper, HelperLost
from histograph.parallel.workers import WorkerLost, Workers, pack, run_packed
from histograph.progress import log

_ATTEMPTS = 2


class GpuWorkers(Workers):
    are_elsewhere = True

    def __init__(self, gpus: Sequence[str], beacon: Path) -> None:
        self._beacon, self._is_closed, self._lock = beacon, False, threading.Lock()
        self._helpers = {gpu: _helper_on(gpu) for gpu in gpus}

    def ask_each[R](self, question: Callable[[], R]) -> list[R]:
        try:
            with ThreadPoolExecutor(len(self._helpers)) as pool:
                return list(pool.map(lambda gpu: self._helper(gpu).call(question), self._helpers))
        except HelperLost as loss:
            raise HistographError("A GPU's process crashed. Choose sound GPUs with CUDA_VISIBLE_DEVICES.") from loss

    def each[T, R](self, work: Callable[[T], R], items: Mapping[str, T]) -> Iterator[tuple[str, R | InputError]]:
        packed, idle = pack(work, self._beacon), SimpleQueue[str]()
        for gpu in self._helpers:
            idle.put(gpu)

        def run(name: str) -> tuple[str, R | InputError]:
            losses = 0
            while losses < _ATTEMPTS:
                gpu = idle.get()
                try:
                    return name, self._helper(gpu).call(run_packed, packed, pickle.dumps(items[name]))
                except HelperLost:
                    losses += 1
                except RuntimeError as error:
                    if not ("CUDA" in str(error) and self._retire(gpu, error)):
                        raise
                finally:
                    if gpu in self._helpers:
                        idle.put(gpu)
            return name, WorkerLost.on(name)

        pool = ThreadPoolExecutor(len(self._helpers))
        try:
            yield from (done.result() for done in as_completed([pool.submit(run, name) for name in items]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._is_closed = True
        for helper in list(self._helpers.values()):
            helper.stop()

    def _helper(self, gpu: str) -> Helper:
        if not (self._helpers[gpu].is_alive or self._is_closed):
            self._helpers[gpu] = _helper_on(gpu)
        return self._helpers[gpu]

    def _retire(self, gpu: str, error: Exception) -> bool:
        """Go on without a GPU that fails, as one that is full with another job does, unless it is the last."""
        with self._lock:
            if len(self._helpers) == 1:
                return False
            self._helpers.pop(gpu).stop()
        log.warning("GPU %s is left out: %s", gpu, briefly(error))
        return True


def _helper_on(gpu: str) -> Helper:
    return Helper({"CUDA_VISIBLE_DEVICES": gpu})
