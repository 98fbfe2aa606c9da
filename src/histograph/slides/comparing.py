"""An attacked copy of a slide, shown in its source's place."""

import numpy as np
from PIL import Image

from histograph.arrays import Pixels
from histograph.slides.slide import Box, Slide


def magnified_difference(clean: Pixels, attacked: Pixels, gain: int) -> Pixels:
    """Grey where nothing changed."""
    return (128 + gain * (attacked.astype(np.int16) - clean)).clip(0, 255).astype(np.uint8)


class AttackedView(Slide):
    """The copy holds only the scanned part. With a `gain`, this shows its difference from the source, magnified."""

    downsamples = (1.0,)  # the source's other levels were compressed apart, and would differ everywhere

    def __init__(self, source: Slide, copy: Slide, gain: int | None) -> None:
        self.path, self.size, self.bounds = copy.path, source.size, source.bounds
        self._source, self._copy, self._gain = source, copy, gain

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        pixels = self._copy.read(Box(x - self.bounds.x, y - self.bounds.y, width, height), (width, height))
        if self._gain is not None:
            pixels = magnified_difference(
                self._source.read(Box(x, y, width, height), (width, height)), pixels, self._gain
            )
        return Image.fromarray(pixels)

    def _set_cache(self, size_bytes: int) -> None:
        """Each of the two has its own."""

    def close(self) -> None:
        self._source.close()
        self._copy.close()
