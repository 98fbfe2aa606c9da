"""What all pictures share."""

import functools
from pathlib import Path

from PIL import Image, ImageFont

from histograph.storage import atomic_path

INK, PAPER = (32, 33, 36), (255, 255, 255)


def fit_within(size: tuple[float, float], longest: int) -> tuple[int, int]:
    scale = longest / max(size)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """DejaVu Sans, which has the letters that Pillow's own font lacks."""
    import matplotlib

    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def save_picture(image: Image.Image, path: Path) -> None:
    with atomic_path(path) as partial:
        image.save(partial, "PNG" if path.suffix == ".png" else "JPEG", quality=88, compress_level=1)
