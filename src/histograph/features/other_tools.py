"""What CLAM, TRIDENT and STAMP say of their tiles: where they are, in which unit, and how they were made."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histograph.arrays import Floats
from histograph.discovery import slide_id
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.files import MPP_AT_1X
from histograph.features.recipe import Recipe

_FIRST_STAMP_PX, _FIRST_STAMP_UM = 224, 256.0  # its early releases did not record them


def placed(bag: Bag, coords: Floats, side: float | None) -> Bag:
    return replace(bag, coords=coords, tile_level0_px=side or usual_stride(coords), tile_size_is_guessed=not side)


def usual_stride(coords: Floats) -> float:
    """The usual step between neighbouring tiles, for a file that does not give their size."""
    if coords.ndim != 2 or len(coords) < 2:
        return 1.0
    from scipy.spatial import KDTree

    return float(np.median(KDTree(coords).query(coords, 2, p=np.inf)[0][:, 1])) or 1.0


def from_trident(bag: Bag, file: h5py.File, slide_mpp: float | None) -> Bag:
    """Its magnifications are nominal, so a pixel size that the user gives is the better one."""
    tiling, encoder = file["coords"].attrs if "coords" in file else {}, _text(file["features"].attrs.get("encoder"))
    power, level0_power = tiling.get("target_magnification"), tiling.get("level0_magnification")
    recipe = Recipe(
        bag.recipe.width,
        encoder and f"trident:{encoder}",
        mpp=MPP_AT_1X / float(power) if power else None,
        tile_px=int(tiling["patch_size"]) if power and "patch_size" in tiling else None,
    )
    return replace(
        bag, recipe=recipe, slide_mpp=slide_mpp or (MPP_AT_1X / float(level0_power) if level0_power else None)
    )


def from_stamp(bag: Bag, file: h5py.File, slide_mpp: float | None) -> Bag:
    """Its positions are in micrometres, and stay so unless the slide's pixel size is known."""
    found, coords, extractor = file.attrs, bag.coords, _text(file.attrs.get("extractor"))
    side_um = found.get("tile_size_um") or (found.get("tile_size") if _text(found.get("unit")) == "um" else None)
    side_px = found.get("tile_size_px", _FIRST_STAMP_PX)
    if coords is not None and not side_um:
        if len(coords) > 1 and round(usual_stride(coords)) != _FIRST_STAMP_PX:
            raise InputError(bag.path, "does not say in which unit its coords are", "Extract it with a current STAMP")
        coords, side_um = coords * _FIRST_STAMP_UM / _FIRST_STAMP_PX, _FIRST_STAMP_UM
    mpp = float(side_um / side_px) if side_um else None
    recipe = Recipe(bag.recipe.width, extractor and f"stamp:{extractor}", mpp=mpp, tile_px=int(side_px))
    bag = replace(bag, recipe=recipe, slide_mpp=slide_mpp)
    if coords is None or not side_um:
        return bag
    unit = slide_mpp or 1.0
    return replace(placed(bag, *_on_exact_grid(coords / unit, float(side_um) / unit)), in_microns=slide_mpp is None)


def _on_exact_grid(coords: Floats, side: float) -> tuple[Floats, float]:
    """Undo float32's rounding, which would decide between equally near neighbours and so change the graph."""
    origin, exact_side = coords.min(axis=0), round(side * 1024) / 1024
    cells = (coords - origin) / side
    if np.abs(cells - cells.round()).max() > 0.01:
        return (coords * 8).round() / 8, exact_side
    return (origin * 8).round() / 8 + cells.round() * exact_side, exact_side


def clam_patches_of(path: Path) -> Path | None:
    """The file in which CLAM keeps the size of the tiles whose features are at `path`."""
    folder = path.absolute().parent
    patches = folder.parent / "patches" / f"{slide_id(path.name)}.h5"
    return patches if folder.name == "h5_files" and patches.is_file() else None


def from_clam(bag: Bag) -> Bag:
    """Patches that are damaged, or not these features' own as after tiling again, are passed over."""
    if bag.coords is not None and (patches := clam_patches_of(bag.path)):
        with suppress(OSError, KeyError), h5py.File(patches, "r") as file:
            if np.array_equal(file["coords"], bag.coords):
                tiling = file["coords"].attrs
                return placed(bag, bag.coords, round(tiling["patch_size"] * np.ravel(tiling.get("downsample", 1))[0]))
    return bag


def _text(value: Any) -> str | None:
    return value.decode() if isinstance(value, bytes) else value
