"""Scanner formats, through OpenSlide."""

from pathlib import Path

import openslide
from PIL import Image, ImageColor

from histograph.slides.slide import Box, Slide, on_background

_MICRONS_PER_UNIT = {"centimeter": 10_000, "inch": 25_400}


class OpenSlideSlide(Slide):
    def __init__(self, path: Path) -> None:
        self.path = path
        self._handle = openslide.OpenSlide(path)
        self.properties = dict(self._handle.properties)
        self.kind = self.properties["openslide.vendor"]
        self.size = self._handle.dimensions
        self.downsamples, self.level_sizes = self._handle.level_downsamples, self._handle.level_dimensions
        self.bounds = Box(
            *(
                int(self.properties.get(f"openslide.bounds-{name}", default))
                for name, default in zip(Box._fields, (0, 0, *self.size), strict=True)
            )
        )
        self.source_tile_px = int(self.properties.get("openslide.level[0].tile-height", self.source_tile_px))
        self.recorded_mpp = self._recorded_mpp()
        self.objective_power = float(self.properties.get("openslide.objective-power", 0)) or None
        red, green, blue, *_ = ImageColor.getrgb("#" + self.properties.get("openslide.background-color", "fff"))
        self._background = (red, green, blue)

    def _recorded_mpp(self) -> tuple[float, float] | None:
        found = self.properties
        if "openslide.mpp-x" in found:
            across = found["openslide.mpp-x"]
            return float(across), float(found.get("openslide.mpp-y", across))
        microns = _MICRONS_PER_UNIT.get(found.get("tiff.ResolutionUnit", ""))
        per_unit_x, per_unit_y = (float(found.get(f"tiff.{axis}Resolution", 0)) for axis in "XY")
        return (microns / per_unit_x, microns / per_unit_y) if microns and per_unit_x and per_unit_y else None

    def _read_level(self, level: int, x: int, y: int, width: int, height: int) -> Image.Image:
        scale = self.downsamples[level]
        region = self._handle.read_region((round(x * scale), round(y * scale)), level, (width, height))
        return on_background(region, self._background)

    def _set_cache(self, size_bytes: int) -> None:
        self._handle.set_cache(openslide.OpenSlideCache(size_bytes))

    def close(self) -> None:
        self._handle.close()
