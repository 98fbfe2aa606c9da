"""A slide as a pyramid of JPEG tiles, each level half the size of the last."""

import io
import itertools
import math

from PIL import Image

from histograph.errors import InputError
from histograph.slides.jpeg_levels import JpegLevels
from histograph.slides.slide import WHITE, Box, Slide, damaged

_SIDE = 256
_QUALITY = 85
_MOST_JPEG_POWER = 3  # libjpeg reduces by up to 8
_MOST_READ_FACTOR = 4.1


class ZoomTiles:
    """Tile (power, column, row) shows a square of `side` · 2^power level-0 pixels. Thread-safe."""

    def __init__(self, slide: Slide) -> None:
        self.slide = slide
        try:
            self._levels = JpegLevels.of(slide)
        except OSError, ValueError, InputError:  # a damaged tile there must not hide the rest of the slide
            self._levels = None
        self.side = self._levels.side if self._levels else _SIDE
        self.top_power = max(math.ceil(math.log2(max(slide.size) / self.side)), 0)

    def has(self, power: int, column: int, row: int) -> bool:
        if not 0 <= power <= self.top_power:
            return False
        return all(
            0 <= index * (self.side << power) < length
            for index, length in zip((column, row), self.slide.size, strict=True)
        )

    def jpeg(self, power: int, column: int, row: int) -> bytes:
        try:
            stored = self._levels.stored(power, column, row) if self._levels else None
            return stored or as_jpeg(self.picture(power, column, row))
        except OSError as error:
            raise damaged(self.slide.path, error) from error

    def picture(self, power: int, column: int, row: int) -> Image.Image:
        slide, span = self.slide, self.side << power
        stored = max(each for each in self._levels.powers if each <= power) if self._levels else 0
        downsample = slide.downsamples[slide.best_level(2**power)]
        if self._levels and power - stored <= _MOST_JPEG_POWER and downsample < 2**stored * 1.5:
            return self._levels.reduced(stored, column, row, 1 << (power - stored))
        if (factor := 2**power / downsample) <= _MOST_READ_FACTOR:
            whole = max(round(factor), 1)  # averaging squares of pixels is far cheaper than resampling
            box = Box(column * span, row * span, span, span)
            picture = slide.read_image(box, (self.side * whole,) * 2)
            return picture.reduce(whole) if whole > 1 else picture
        quarters = Image.new("RGB", (2 * self.side,) * 2, WHITE)  # no level is near, so read it in parts
        for x, y in itertools.product((0, 1), repeat=2):
            if self.has(*(part := (power - 1, 2 * column + x, 2 * row + y))):
                quarters.paste(self.picture(*part), (x * self.side, y * self.side))
        return quarters.reduce(2)

    def close(self) -> None:
        if self._levels:
            self._levels.close()
        self.slide.close()


def as_jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return file.getvalue()
