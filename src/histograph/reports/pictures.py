"""What all pictures share."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageFont

from histograph.errors import InputError
from histograph.features.source import Source
from histograph.slides.isolated import IsolatedSlide
from histograph.slides.slide import Box, Slide

INK, PAPER = (32, 33, 36), (255, 255, 255)
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#777777")
"""Okabe and Ito's, which colour-blind readers can tell apart."""


def fit_within(size: tuple[float, float], longest: int) -> tuple[int, int]:
    scale = longest / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def picture_of(slide: Slide, longest: int) -> Image.Image:
    """All within the slide's bounds."""
    size = slide.bounds.width, slide.bounds.height
    return Image.fromarray(slide.overview(max(max(size) / longest, 1))).resize(fit_within(size, longest))


def look_at_parts(source: Source | None, boxes: Sequence[Box | None], longest: int) -> list[Image.Image]:
    """Each box of a slide, or all of it for None. Nothing if the slide is no longer where it was."""
    pictures = []
    with suppress(InputError):
        if source and source.is_still_there():
            with IsolatedSlide(Path(source.path)) as slide:
                whole = slide.bounds
                for box in boxes:
                    slide.bounds = box or whole
                    pictures.append(picture_of(slide, longest))
    return pictures


def look_at(source: Source | None, box: Box | None, longest: int) -> Image.Image | None:
    return next(iter(look_at_parts(source, [box], longest)), None)


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which has the letters that Pillow's own font lacks."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def save_picture(image: Image.Image, path: Path, jpeg: bool = False) -> None:
    image.save(path, "JPEG" if jpeg else "PNG", quality=88, compress_level=1)
