"""A slide beside its heatmap, under its grade."""

import math

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from histograph.arrays import Floats, Pixels
from histograph.features.bag import Bag
from histograph.reports.pictures import INK, PAPER, fit_within, font, look_at

_MARGIN, _HEADER, _FOOTER, _LEAST_WIDTH = 20, 76, 64, 640
_OPACITY = 150


def draw_heatmap(bag: Bag, heat: Floats, legend: str, caption: str) -> Image.Image:
    """Without the slide at hand the tiles stand alone; without positions they are laid out in file order."""
    coords, side = _positions(bag)
    tiled = np.concatenate([coords.min(axis=0), np.ptp(coords, axis=0) + side])
    longest = 1200 if bag.bounds and max(bag.bounds[2:]) > 1.6 * min(bag.bounds[2:]) else 640
    slide = look_at(bag.source, bag.bounds, longest)
    x, y, width, height = bag.bounds if slide and bag.bounds else tiled.tolist()
    panel = slide or Image.new("RGB", fit_within((width, height), 800), (240, 240, 240))
    overlay = Image.new("RGBA", panel.size)
    draw = ImageDraw.Draw(overlay)
    corners = np.rint((np.hstack([coords, coords + side]) - (x, y, x, y)) * max(panel.size) / max(width, height))
    for (x0, y0, x1, y1), colour in zip(corners.tolist(), _colours(heat).tolist(), strict=True):
        draw.rectangle((x0, y0, max(x1 - 1, x0), max(y1 - 1, y0)), (*colour, _OPACITY if slide else 255))
    shown = Image.alpha_composite(panel.convert("L").convert("RGBA"), overlay)
    note = "" if bag.coords is not None else " (no positions: tiles in file order)"
    panels = [slide, shown] if slide else [shown]
    return _page(panels, bag.id, caption, legend + note)


def _positions(bag: Bag) -> tuple[Floats, float]:
    if bag.coords is not None:
        return bag.coords, bag.tile_level0_px or 1.0
    rows, columns = np.divmod(np.arange(len(bag.features)), math.ceil(math.sqrt(len(bag.features))))
    return np.stack([columns, rows], axis=1).astype(float), 1.0


def _colours(values: Floats) -> Pixels:
    return colormaps["viridis"](np.clip(values, 0, 1).astype(float), bytes=True)[..., :3]


def _page(panels: list[Image.Image], title: str, caption: str, legend: str) -> Image.Image:
    width, height = panels[0].size
    step = (0, height + _MARGIN) if width > 1.6 * height else (width + _MARGIN, 0)
    width, height = width + step[0] * (len(panels) - 1), height + step[1] * (len(panels) - 1)
    text_width = max(font(20).getlength(title), font(15).getlength(caption), _LEAST_WIDTH)
    page = Image.new("RGB", (max(width, int(text_width)) + 2 * _MARGIN, _HEADER + height + _FOOTER), PAPER)
    for index, panel in enumerate(panels):
        page.paste(panel, (_MARGIN + index * step[0], _HEADER + index * step[1]))
    draw, top = ImageDraw.Draw(page), _HEADER + height + 14
    draw.text((_MARGIN, 14), title, INK, font(20))
    draw.text((_MARGIN, 44), caption, INK, font(15))
    page.paste(Image.fromarray(_colours(np.tile(np.linspace(0, 1, 200), (16, 1)))), (_MARGIN, top))
    draw.text((_MARGIN, top + 20), "0", INK, font(13))
    draw.text((_MARGIN + 200, top + 20), "1", INK, font(13), anchor="ra")
    draw.text((_MARGIN + 214, top - 1), legend, INK, font(15))
    return page
