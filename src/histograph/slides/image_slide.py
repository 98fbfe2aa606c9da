"""Plain PNG, JPEG and TIFF images, held whole in memory."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from histograph.errors import InputError
from histograph.slides.slide import WHITE, Box, Slide, on_background

MICRONS_PER_INCH = 25_400
_MICROSCOPE_MPP = (0.08, 4.0)  # outside this, a resolution tag describes paper or a screen


class ImageSlide(Slide):
    is_plain = True
    downsamples = (1.0,)

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_image(path) as image:
            self.kind = f"plain {image.format}"
            dots_x, dots_y = (float(dots) for dots in image.info.get("dpi", (0, 0)))
            self._image = _as_rgb(ImageOps.exif_transpose(image))
        self.size = self._image.size
        self.bounds = Box(0, 0, *self.size)
        finest, coarsest = _MICROSCOPE_MPP
        if dots_x > 0 and dots_y > 0 and finest <= MICRONS_PER_INCH / dots_x <= coarsest:
            self.recorded_mpp = (MICRONS_PER_INCH / dots_x, MICRONS_PER_INCH / dots_y)

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        region = Image.new("RGB", (width, height), WHITE)
        region.paste(self._image, (-x, -y))
        return region

    def _set_cache(self, size_bytes: int) -> None:
        """The image is decoded once, when it is opened."""

    def close(self) -> None:
        self._image.close()


def open_image(path: Path) -> Image.Image:
    """Open without decoding, and refuse what would not fit in memory."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=("PNG", "JPEG", "TIFF"))
    except Image.DecompressionBombError as error:
        raise InputError(
            path, "has more than 178 million pixels and no tiles", "Save it as a tiled, pyramidal TIFF"
        ) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey rather than scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return on_background(image)
