"""What all pictures share."""

import functools
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageFont

from histograph.errors import InputError
from histograph.features.source import Source
from histograph.slides.opening import open_slide
from histograph.slides.slide import Box
from histograph.storage import atomic_path

INK, PAPER = (32, 33, 36), (255, 255, 255)


def fit_within(size: tuple[float, float], longest: int) -> tuple[int, int]:
    scale = longest / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def look_at(source: Source | None, box: Box | None, longest: int) -> Image.Image | None:
    """A slide, or `box` of it, if the slide is still where it was."""
    with suppress(InputError):
        if source and source.is_still_there():
            with open_slide(Path(source.path)) as slide:
                slide.bounds = box or slide.bounds
                size = slide.bounds.width, slide.bounds.height
                return Image.fromarray(slide.overview(max(max(size) / longest, 1))).resize(fit_within(size, longest))
    return None


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which has the letters that Pillow's own font lacks."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def save_picture(image: Image.Image, path: Path) -> None:
    with atomic_path(path) as partial:
        image.save(partial, "JPEG" if path.suffix.lower() in (".jpg", ".jpeg") else "PNG", quality=88, compress_level=1)
