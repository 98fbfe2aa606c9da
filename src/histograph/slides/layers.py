"""Pictures too large for memory, as working arrays."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

_MOST_BYTES_IN_MEMORY = 64 << 20
_CHUNK_PX = 256


class Picture(Protocol):
    """(height, width, 3), read with two slices as an array is."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, where: tuple[slice, slice], /) -> Any: ...


@contextmanager
def blank_layer(height: int, width: int, dtype: type, folder: Path) -> Iterator[Any]:
    """A writable `Picture` of zeros. A large one lies in `folder`, where only what is written takes space."""
    shape = (height, width, 3)
    if math.prod(shape) * np.dtype(dtype).itemsize <= _MOST_BYTES_IN_MEMORY:
        yield np.zeros(shape, dtype)
        return
    with tempfile.TemporaryFile(dir=folder) as file, h5py.File(file, "w", rdcc_nbytes=16 << 20) as store:
        yield store.create_dataset("layer", shape, dtype, chunks=(min(height, _CHUNK_PX), min(width, _CHUNK_PX), 3))
