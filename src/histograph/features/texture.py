"""How much fine detail a tile has, in brightness and in colour. The tamper flag reads this."""

from typing import Any

import numpy as np

from histograph.arrays import library_of

_SCALES = 3
TEXTURE_WIDTH = 3 * _SCALES
_AXES = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32).T / np.sqrt([3, 2, 6], dtype=np.float32)
_ROUNDING = 0.1  # about the variance that 8 bits add


def texture_of(tiles: Any) -> Any:
    """(batch, 9): at 1, 2 and 4 px, the mean log-energy of the diagonal Haar wavelet in grey and two colour axes.

    The logarithm lets the quietest places count most. `tiles` may be a tensor, for a gradient.
    """
    library = library_of(tiles)
    x, energies = library.moveaxis(tiles @ library.asarray(_AXES), 3, 1), []
    for _ in range(_SCALES):
        side = x.shape[2] // 2 * 2
        upper, lower = x[:, :, 0:side:2, :side], x[:, :, 1:side:2, :side]
        steps, sums = upper - lower, upper + lower
        energies.append(library.log((steps[..., ::2] - steps[..., 1::2]) ** 2 / 4 + _ROUNDING).mean((2, 3)))
        x = (sums[..., ::2] + sums[..., 1::2]) / 4
    return library.concatenate(energies, 1)
