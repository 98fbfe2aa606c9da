"""Telling stained tissue from glass and pen ink in a brightfield overview.

Colours are judged as optical density against the slide's own glass, so tinted glass is not tissue
and pale tissue is; fine texture counts where colour fails.
No threshold is fitted to the histogram: an image may be all tissue.
"""

import numpy as np
from scipy import ndimage

from histograph.arrays import Floats, Mask, Pixels

DETECTION_MPP = 8.0
"""Tissue is always sought at this scale, whatever the scale of the tiles."""

_FAINTEST_STAIN = 0.035  # spread of optical density between channels
_FAINTEST_DETAIL = 0.012  # optical density against the neighbouring pixels
_ROWS_AT_ONCE = 512
_REACH_PX = 16  # how far all the filters together look
_SAMPLE_PX = 1_000_000


def find_tissue(overview: Pixels) -> Mask:
    """True where `overview` shows tissue."""
    glass = _glass_colour(overview)
    grey = _is_greyscale(overview)
    found = np.empty(overview.shape[:2], bool)
    for top in range(0, len(overview), _ROWS_AT_ONCE):
        start = max(top - _REACH_PX, 0)
        strip = _find_in_strip(overview[start : top + _ROWS_AT_ONCE + _REACH_PX], glass, grey)
        found[top : top + _ROWS_AT_ONCE] = strip[top - start :][:_ROWS_AT_ONCE]
    return found


def _find_in_strip(strip: Pixels, glass: Floats, grey: bool) -> Mask:
    density = np.log(glass[:, None, None] / (np.moveaxis(strip, 2, 0).astype(np.float32, "C") + 1))
    textured = _is_textured(density[1])
    stained = (density[1] > 0.15) & (density[1] < 2.5) if grey else _is_stained(density)
    # A pen stroke is broad and has a faint fringe; a few red cells or dark nuclei are not a stroke.
    strokes = _grow(_shrink(_is_ink(density, textured), 2), 8)
    with_lumens = _shrink(_grow((stained | textured) & ~strokes, 5), 5)
    return _grow(_shrink(with_lumens, 3), 3) & ~strokes


def is_dark_field(overview: Pixels) -> bool:
    """Whether this is fluorescence or a label mask rather than a brightfield picture."""
    return bool(np.percentile(_sample(overview).min(axis=2), 98) < 30)


def _is_stained(density: Floats) -> Mask:
    """Coloured, unlike dust, shadows and black ink, which absorb all channels alike."""
    most, least = density.max(axis=0), density.min(axis=0)
    return (most > 0.05) & (most - least > _FAINTEST_STAIN + 0.15 * np.maximum(least, 0)) & (least < 2.2)


def _is_textured(density: Floats) -> Mask:
    """Full of fine detail, as fat and faded tissue are, and glass, shadows and ink are not."""
    detail = np.abs(density - ndimage.uniform_filter(density, 3)) > _FAINTEST_DETAIL
    return (ndimage.uniform_filter(detail.astype(np.float32), 9) > 0.35) & (density < 2.2)


def _is_ink(density: Floats, textured: Mask) -> Mask:
    """Haematoxylin and eosin both absorb green most. Blue and green pens absorb red; red pens, blue too."""
    red, green, blue = density
    faint = (red > 1.35 * green + 0.03) & (red > 0.04) & (~textured | (red > green + 0.25))
    blue_or_green = faint | (red > 1.0) & (red > 1.05 * green)
    red_pen = (green > 1.2) & (blue > 0.7 * green) & (red < 0.3 * green)
    black = (density.min(axis=0) > 1.4) & (np.ptp(density, axis=0) < 0.3)
    return blue_or_green | red_pen | black


def _glass_colour(overview: Pixels) -> Floats:
    """The brightest smooth, nearly neutral colour (plus 1, for the logarithm); white if there is none."""
    sample = _sample(overview).astype(np.int16)
    red, green, blue = sample.transpose(2, 0, 1)
    smooth = ndimage.maximum_filter(green, 5) - ndimage.minimum_filter(green, 5) <= 6
    darkest = sample.min(axis=2)
    glass = smooth & (darkest > 150) & (sample.max(axis=2) - darkest < 40) & (red + blue - 2 * green <= 28)
    scanned = glass & (darkest < 254)  # scanners fill what they skipped with pure white
    if scanned.mean() > 0.02:
        glass = scanned
    if glass.mean() < 0.01:
        return np.full(3, 256, np.float32)
    brightest = glass & (green >= np.percentile(green[glass], 90) - 8)
    return np.median(sample[brightest], axis=0).astype(np.float32) + 1


def _is_greyscale(overview: Pixels) -> bool:
    return bool(np.ptp(_sample(overview), axis=2).max() == 0)


def _sample(overview: Pixels) -> Pixels:
    step = max(int((overview.size / 3 / _SAMPLE_PX) ** 0.5), 1)
    return overview[::step, ::step]


def _grow(mask: Mask, size: int) -> Mask:
    return ndimage.maximum_filter(mask, size)


def _shrink(mask: Mask, size: int) -> Mask:
    return ndimage.minimum_filter(mask, size)
