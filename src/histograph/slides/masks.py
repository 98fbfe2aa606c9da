"""The user's own tissue mask: a picture, or outlines in GeoJSON."""

from pathlib import Path

import numpy as np
import openslide
from PIL import Image

from histograph.arrays import Mask
from histograph.errors import InputError
from histograph.options import StrPath
from histograph.parallel.guard import guarded
from histograph.slides.image_slide import open_image
from histograph.slides.outlines import OUTLINE_SUFFIXES, fill_outlines, read_outlines
from histograph.slides.slide import Box, Slide

_SUFFIXES = (*OUTLINE_SUFFIXES, ".png", ".tif", ".tiff")


def find_mask(masks: Path, slide_id: str) -> Path:
    """`masks` itself if it is a file, else `<id>` or `<id>_mask` in that folder."""
    if not masks.is_dir():
        return masks
    names = [f"{slide_id}{ending}{suffix}" for ending in ("_mask", "") for suffix in _SUFFIXES]
    found = next((masks / name for name in names if (masks / name).is_file()), None)
    if found is None:
        raise InputError(
            masks,
            f"holds no mask for {slide_id}",
            f"Add {slide_id}.geojson or {slide_id}_mask.png, or run this slide without --mask",
        )
    return found


def mask_files(masks: StrPath | None) -> list[Path]:
    """All that `find_mask` might give."""
    if masks is None:
        return []
    return (
        [file for file in Path(masks).iterdir() if file.suffix in _SUFFIXES] if Path(masks).is_dir() else [Path(masks)]
    )


def read_mask(path: Path, slide: Slide, shape: tuple[int, int]) -> Mask:
    """The mask over the slide's scanned part, resampled to `shape` (rows, columns)."""
    size = (shape[1], shape[0])
    if path.suffix.lower() in OUTLINE_SUFFIXES:
        x, y, width, height = slide.bounds
        return fill_outlines(read_outlines(path), Box(x - slide.scanned.x, y - slide.scanned.y, width, height), size)
    try:
        return np.asarray(_fit_picture(path, slide, size)) > 127
    except (OSError, ValueError, openslide.OpenSlideError) as error:
        raise InputError(
            path,
            f"cannot be read as a mask ({error!r})",
            "Give GeoJSON polygons, or a PNG or TIFF that is zero outside the tissue",
        ) from error


def _fit_picture(path: Path, slide: Slide, size: tuple[int, int]) -> Image.Image:
    """Any value but zero is tissue, so label masks work. The picture spans the slide or its scanned part."""
    inside = guarded(_nonzero, path, size)
    for x, y, width, height in (Box(0, 0, *slide.size), slide.scanned):
        scale_x, scale_y = inside.width / width, inside.height / height
        if abs(scale_x - scale_y) <= 0.02 * scale_x + 1 / min(width, height):
            left, top = (slide.bounds.x - x) * scale_x, (slide.bounds.y - y) * scale_y
            right = min(left + slide.bounds.width * scale_x, inside.width)
            bottom = min(top + slide.bounds.height * scale_y, inside.height)
            return inside.resize(size, Image.Resampling.BOX, (left, top, right, bottom))
    raise InputError(
        path,
        f"is {inside.width} × {inside.height} px, another shape than {slide.path.name} "
        f"({slide.size[0]} × {slide.size[1]} px)",
        "Give a mask that covers the whole slide, at any resolution",
    )


def _nonzero(path: Path, size: tuple[int, int]) -> Image.Image:
    if openslide.OpenSlide.detect_format(path):
        with openslide.OpenSlide(path) as pyramid:
            level = pyramid.get_best_level_for_downsample(pyramid.dimensions[0] / size[0])
            image = pyramid.read_region((0, 0), level, pyramid.level_dimensions[level])
    else:
        image = open_image(path)
    with image:
        values = np.asarray(image).reshape(image.height, image.width, -1)
        if image.mode in ("RGBA", "LA"):
            inside = values[..., :-1].any(axis=2) & (values[..., -1] > 0)
        else:
            inside = np.asarray(values.any(axis=2))
    return Image.fromarray(inside).convert("L")
