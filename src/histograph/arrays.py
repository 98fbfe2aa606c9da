"""Names for the arrays that pass between packages."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, channels last: one picture or a batch of them."""
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


def library_of(array: Any) -> Any:
    """NumPy or PyTorch, for a formula that serves both."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def under[T](tensors: dict[str, T], name: str) -> dict[str, T]:
    """The part of a state dictionary whose keys start with `name`, without it."""
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
