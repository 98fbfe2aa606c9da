"""The picture of which parts of a slide were taken as tissue, and tiled."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from histograph.reports.pictures import fit_within, save_picture
from histograph.slides.tiling import Tiling

_LEFT_OUT, _TILE_OUTLINE = (110, 120, 130), (0, 90, 50)


def write_preview(tiling: Tiling, path: Path) -> None:
    """What is not tissue is greyed out, and each tile is outlined."""
    overview, bounds = Image.fromarray(tiling.overview), tiling.bounds
    size = fit_within(overview.size, int(np.clip(max(overview.size), 512, 1600)))
    picture = overview.resize(size, Image.Resampling.BILINEAR, reducing_gap=2)
    left_out = Image.fromarray(np.where(tiling.tissue, np.uint8(0), np.uint8(110)))
    picture.paste(_LEFT_OUT, mask=left_out.resize(size, Image.Resampling.BOX))
    scale = size[0] / bounds.width
    side, draw = tiling.tile_level0_px * scale, ImageDraw.Draw(picture)
    for x, y in ((tiling.coords - (bounds.x, bounds.y)) * scale).tolist():
        draw.rectangle((x, y, x + side, y + side), outline=_TILE_OUTLINE)
    save_picture(picture, path, jpeg=True)
