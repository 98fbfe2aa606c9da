"""The workers of a Dask cluster that the user has started."""

import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from pathlib import Path

import distributed

from histograph.errors import HistographError, InputError, UsageError, briefly
from histograph.options import Scheduler
from histograph.parallel.workers import WorkerLost, Workers, pack, run_packed
from histograph.progress import log

_ROUNDS = 3


class DaskWorkers(Workers):
    are_elsewhere = True

    def __init__(self, scheduler: Scheduler, beacon: Path) -> None:
        self._beacon, self._client = beacon, _connect(scheduler)

    def ask_each[R](self, question: Callable[[], R]) -> list[R]:
        for _ in range(_ROUNDS):
            if not self._client.nthreads():
                log.info("Waiting for the cluster's first worker")
                self._client.wait_for_workers(1)
            answers = list(self._client.run(question, on_error="return").values())
            errors = [answer for answer in answers if isinstance(answer, Exception)]
            # A worker that has just died gives a broken connection, and has no say.
            if len(errors) < len(answers) and all(isinstance(error, OSError) for error in errors):
                return [answer for answer in answers if not isinstance(answer, Exception)]
            if ours := next((error for error in errors if isinstance(error, HistographError)), None):
                raise ours
        cause = briefly(errors[0]) if errors else "they keep leaving"
        raise HistographError(f"The workers cannot run Histograph ({cause}). Start them in this environment.")

    def each[T, R](self, work: Callable[[T], R], items: Mapping[str, T]) -> Iterator[tuple[str, R | InputError]]:
        """Dask gives the item of a worker that dies to another."""
        packed = self._client.submit(bytes, pack(work, self._beacon), pure=False)
        tasks = self._client.map(run_packed, [packed] * len(items), list(map(pickle.dumps, items.values())), pure=False)
        names = dict(zip(tasks, items, strict=True))
        for task in distributed.as_completed(tasks, loop=self._client.loop):
            try:
                result = task.result()
            except distributed.KilledWorker:
                result = WorkerLost.on(names[task])
            except CancelledError as error:
                raise HistographError("The Dask scheduler was lost. Run the same command again to carry on.") from error
            task.release()
            yield names[task], result

    def close(self) -> None:
        self._client.close()


def _connect(scheduler: Scheduler) -> distributed.Client:
    try:
        if isinstance(scheduler, os.PathLike) or str(scheduler).endswith(".json"):
            if not Path(str(scheduler)).is_file():  # Dask would wait for it for ever
                raise InputError(str(scheduler), "there is no such scheduler file", "Start the scheduler first")
            return distributed.Client(scheduler_file=str(scheduler), set_as_default=False)
        return distributed.Client(scheduler, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"--scheduler {scheduler} cannot be used ({error}). Give tcp://HOST:PORT, a scheduler file, "
            "or tls://HOST:PORT with the certificates in Dask's configuration."
        ) from error
    except (OSError, RuntimeError) as error:
        remedy = "Check the address, that the scheduler is running, and that both sides use TLS or neither"
        raise InputError(str(scheduler), f"no Dask scheduler answers there ({error})", remedy) from error
