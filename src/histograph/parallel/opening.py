"""Choosing the workers of a run."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from histograph.errors import require_extra
from histograph.options import Scheduler
from histograph.parallel.workers import THIS_PROCESS, Workers
from histograph.progress import log
from histograph.storage import beacon_in


@contextmanager
def open_workers(scheduler: Scheduler | None, gpus: Sequence[str], folder: Path) -> Iterator[Workers]:
    """The cluster's if one is named, else one for each of several GPUs, else this process. They write to `folder`."""
    if scheduler is not None:
        require_extra("distributed", "cluster", "--scheduler")
        from histograph.parallel.dask_workers import DaskWorkers

        with beacon_in(folder) as beacon, closing(DaskWorkers(scheduler, beacon)) as cluster:
            yield cluster
    elif len(gpus) > 1:
        from histograph.parallel.gpu_workers import GpuWorkers

        log.info("Using %d GPUs", len(gpus))
        with beacon_in(folder) as beacon, closing(GpuWorkers(gpus, beacon)) as helpers:
            yield helpers
    else:
        yield THIS_PROCESS
