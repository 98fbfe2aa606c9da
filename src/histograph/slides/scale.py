"""Deciding a slide's pixel size, and refusing one that cannot be right."""

from histograph.errors import InputError
from histograph.slides.slide import Slide

_FINEST_MPP = 0.08  # a 100× objective gives about 0.1
_MOST_UPSAMPLING = 2.0
_REMEDY = "Give the true size in µm/px with --slide-mpp"


def pixel_size(slide: Slide, target_mpp: float, declared_mpp: float | None) -> float | None:
    """Microns per level-0 pixel, or None for a plain image of unknown scale.

    `declared_mpp` beats whatever the file says.
    """
    mpp = declared_mpp or _recorded(slide)
    if mpp is not None and mpp > target_mpp * _MOST_UPSAMPLING:
        raise InputError(
            slide.path,
            f"its pixels are {mpp:.4g} µm, too coarse for tiles at {target_mpp:g} µm/px",
            "Use a finer scan or a larger --mpp; if that size is wrong, give the true one with --slide-mpp",
        )
    return mpp


def _recorded(slide: Slide) -> float | None:
    if slide.recorded_mpp is None:
        if slide.is_plain:
            return None
        raise InputError(slide.path, "records no pixel size", _REMEDY)
    across, down = slide.recorded_mpp
    if not across >= _FINEST_MPP:
        raise InputError(slide.path, f"records an implausible pixel size, {across:.4g} µm", _REMEDY)
    if abs(across - down) > 0.05 * across:
        raise InputError(slide.path, f"records pixels that are not square, {across:.4g} × {down:.4g} µm", _REMEDY)
    # Scanners give about 10 µm / objective power; a slip of the decimal point is far outside this.
    if slide.objective_power and not 2 <= across * slide.objective_power <= 45:
        raise InputError(
            slide.path,
            f"records {across:.4g} µm/px, which is implausible for its {slide.objective_power:g}× objective",
            _REMEDY,
        )
    return across
