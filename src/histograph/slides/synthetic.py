"""Drawing synthetic biopsies that look a little like H&E. They exercise the pipeline and prove nothing."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from histograph.arrays import Floats, Pixels

GRADES = ("benign", "low grade", "high grade")
MPP = 0.5

_GLASS, _STROMA, _CYTOPLASM, _NUCLEUS = (243, 242, 244), (232, 160, 196), (200, 140, 200), (84, 48, 134)


def draw_biopsy(grade: int, seed: int) -> Pixels:
    """A curved needle core at `MPP`. Above grade 0, a stretch of it is tumour."""
    rng = np.random.default_rng(seed)
    width, height = size = 3200, 1280
    fibres = _smooth_noise(rng, size, (40, 6))[..., None] * np.array([9, 20, 14])
    stroma = np.clip(np.add(_STROMA, rng.normal(0, 4, 3)) + fibres, 0, 255).astype(np.uint8)
    image = Image.fromarray(stroma)
    draw = ImageDraw.Draw(image)
    _nuclei(draw, rng, rng.uniform(0, size, (width * height // 2500, 2)), radius=3)

    start = rng.uniform(0.1, 0.45) * width
    end = start + rng.uniform(0.35, 0.45) * width if grade else start
    for x, y in _scattered(rng, size, spacing=270):
        if not start - 60 < x < end + 60 or not grade:
            _gland(draw, rng, x, y, radius=rng.uniform(65, 105))
    if grade == 1:
        for x, y in _scattered(rng, size, spacing=80):
            if start < x < end:
                _gland(draw, rng, x, y, radius=rng.uniform(24, 36))
    elif grade == 2:
        cells = rng.uniform((start, 0), (end, height), (int((end - start) * height / 330), 2))
        for x, y in cells:
            draw.ellipse((x - 16, y - 16, x + 16, y + 16), _CYTOPLASM)
        _nuclei(draw, rng, cells, radius=7)

    along = np.linspace(-1, 1, width)
    centre = height * (0.5 + 0.12 * np.sin(rng.uniform(1.5, 3) * along + rng.uniform(0, 6)))
    half_width = 0.24 * height * np.sqrt(np.clip(1 - (along / 0.94) ** 8, 0, 1)) - 20
    edge = 9 * _smooth_noise(rng, size, (90, 90))
    core = Image.fromarray(np.abs(np.arange(height)[:, None] - centre) + edge < half_width)
    slide = Image.composite(image, Image.new("RGB", size, _GLASS), core)
    return np.asarray(slide.filter(ImageFilter.BoxBlur(1)))


def _smooth_noise(rng: np.random.Generator, size: tuple[int, int], grain: tuple[int, int]) -> Floats:
    coarse = rng.standard_normal((size[1] // grain[1] + 2, size[0] // grain[0] + 2), np.float32)
    return np.asarray(Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR))


def _scattered(rng: np.random.Generator, size: tuple[int, int], spacing: int) -> Floats:
    grid = np.mgrid[0 : size[0] : spacing, 0 : size[1] : spacing].reshape(2, -1).T
    return grid + rng.uniform(0, 0.4 * spacing, grid.shape)


def _gland(draw: ImageDraw.ImageDraw, rng: np.random.Generator, x: float, y: float, radius: float) -> None:
    angles = np.linspace(0, 2 * np.pi, int(radius / 2), endpoint=False)
    wobble = 1 + 0.12 * np.sin(rng.integers(2, 5) * angles + rng.uniform(0, 6))
    outline = radius * wobble[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    for share, colour in ((1, _CYTOPLASM), (1 - 18 / radius, _GLASS)):
        draw.polygon(np.add((x, y), share * outline).ravel().tolist(), colour)
    _nuclei(draw, rng, np.add((x, y), (1 - 5 / radius) * outline), radius=4.5)


def _nuclei(draw: ImageDraw.ImageDraw, rng: np.random.Generator, centres: Floats, radius: float) -> None:
    radii = radius * rng.uniform(0.7, 1.3, centres.shape)
    boxes = np.hstack([centres - radii, centres + radii]).tolist()
    for box, shade in zip(boxes, rng.integers(-20, 30, len(centres)).tolist(), strict=True):
        draw.ellipse(box, tuple(channel + shade for channel in _NUCLEUS))
