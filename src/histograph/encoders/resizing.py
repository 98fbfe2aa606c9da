"""From a tile to what a network is shown, and the way back for gradients."""

import functools
from typing import Any

import numpy as np
from PIL import Image

from histograph.arrays import Floats, Pixels
from histograph.encoders.table import Interpolation, Preprocessing


def network_input(tile: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Pillow's resize is PyTorch's antialiased one, rounded to 8 bits, and far cheaper."""
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(Image.fromarray(tile).resize((preprocessing.size_px,) * 2, resample))[None]


def view(tiles: Any, number: int) -> Any:
    """The square's eight symmetries: as it is, mirrored, upside down, both, and those four transposed."""
    flipped = tiles[:, :: -1 if number & 2 else 1, :: -1 if number & 1 else 1]
    return flipped.swapaxes(1, 2) if number & 4 else flipped


def undo_view(tiles: Any, number: int) -> Any:
    return view(view(tiles, number & 4), number & 3)


def before_resizing(gradient: Floats, size: tuple[int, int], interpolation: Interpolation) -> Floats:
    """The gradient at a picture of `size` (width, height), given that at its resized copy (height, width, 3)."""
    for length in size:
        gradient = gradient.swapaxes(0, 1)
        if len(gradient) != length:
            spread = _transposed_resize(length, len(gradient), interpolation) @ gradient.reshape(len(gradient), -1)
            gradient = spread.reshape(length, -1, 3)
    return gradient


def resize_matrix(before: int, after: int, interpolation: Interpolation) -> Floats:
    """(after, before). Resizing is linear, so resizing the identity gives its matrix."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.array(identity.resize((before, after), Image.Resampling[interpolation.upper()]))


@functools.lru_cache(16)
def _transposed_resize(before: int, after: int, interpolation: Interpolation) -> Any:
    from scipy import sparse

    return sparse.csr_array(resize_matrix(before, after, interpolation).T)
