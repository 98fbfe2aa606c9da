"""How a cohort's slides are cut up and shown to the encoder."""

from dataclasses import dataclass
from pathlib import Path

from histograph import options
from histograph.errors import UsageError
from histograph.slides.masks import find_mask
from histograph.slides.tiling import TilingSettings


@dataclass(frozen=True)
class Tiler:
    settings: TilingSettings
    masks: Path | None = None
    """One mask, or a folder of them named by slide."""
    views: int = 1
    whole_image_only: bool = False

    def __post_init__(self) -> None:
        if self.views not in options.VIEWS:
            raise UsageError(f"--views is {self.views}. Choose from {', '.join(map(str, options.VIEWS))}.")

    def mask_for(self, slide_id: str) -> Path | None:
        return find_mask(self.masks, slide_id) if self.masks else None
