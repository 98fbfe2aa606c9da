"""Where slide-by-slide work runs. The work itself is the same object everywhere."""

import functools
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from histograph.errors import HistographError, InputError
from histograph.progress import watched

_lock = threading.Lock()


class Portable:
    """A dataclass that travels to a worker as its fields alone. What it has loaded, it loads there again, once."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]


class Workers:
    """This process alone. Subclasses send the work elsewhere."""

    are_elsewhere = False

    def ask_each[R](self, question: Callable[[], R]) -> list[R]:
        """One answer from each worker that is there now."""
        return [question()]

    def each[T, R](self, work: Callable[[T], R], items: Mapping[str, T]) -> Iterator[tuple[str, R | InputError]]:
        """Each item's name with its result, or with why it has none, as they finish."""
        for name, item in items.items():
            yield name, _attempt(work, item)

    def __reduce__(self) -> tuple[type[Workers], tuple[()]]:
        return Workers, ()  # a worker does its share itself


THIS_PROCESS = Workers()


class WorkerLost(InputError):
    @classmethod
    def on(cls, name: str) -> Self:
        return cls(name, "each worker that took it up died", "Give the workers more memory, and run this again")


def pack[T, R](work: Callable[[T], R], beacon: Path) -> bytes:
    """Work for `run_packed`. The file `beacon` lasts as long as the run."""
    return pickle.dumps((uuid.uuid4(), _release(), Path.cwd(), beacon.absolute(), pickle.dumps(work)))


def run_packed(packed: bytes, item: bytes) -> Any:
    """On a worker: one item at a time, however many threads it has, since one keeps its processor busy."""
    run, release, folder, beacon, work = pickle.loads(packed)
    if release != _release():
        raise HistographError(f"This is Histograph {release}, and a worker has {_release()}. Start it with the same.")

    def require_beacon(_: object = None) -> None:
        """Also at each step of progress, so that the work of an interrupted run stops writing."""
        if not beacon.exists():
            remedy = "Put the inputs and --out on a file system that all workers share"
            raise HistographError(f"A worker cannot see {beacon.parent}. {remedy}.")

    with _lock, chdir(folder) if folder.is_dir() else nullcontext(), watched(require_beacon):
        require_beacon()
        return _attempt(_unpack(run, work), pickle.loads(item))


@functools.cache
def _release() -> str:
    import importlib.metadata

    return importlib.metadata.version("histograph")


@functools.lru_cache(1)
def _unpack(run: uuid.UUID, work: bytes) -> Any:
    return pickle.loads(work)


def _attempt[T, R](work: Callable[[T], R], item: T) -> R | InputError:
    try:
        return work(item)
    except InputError as error:
        return error
