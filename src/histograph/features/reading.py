"""Reading a bag from our feature files, other tools' HDF5, and bare `.pt` and `.npy` arrays."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histograph.arrays import Floats
from histograph.discovery import slide_id
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.files import MPP_AT_1X, read_description
from histograph.features.recipe import Declaration, Recipe
from histograph.features.texture import TEXTURE_WIDTH
from histograph.slides.slide import Box

_AGAIN = "Extract its features again"


def read_bag(path: Path, declared: Declaration | None = None) -> Bag:
    """Nothing is unpickled. Raises `InputError` for a file that is damaged, empty or not finite."""
    try:
        bag = _read_hdf5(path) if path.suffix.lower() == ".h5" else _bare(path, _read_array(path))
    except InputError:
        raise
    except Exception as error:  # h5py, NumPy and PyTorch each have their own
        detail = str(error).strip().partition("\n")[0][:200]
        raise InputError(path, f"cannot be read as features ({detail})", _AGAIN) from error
    if bag.coords is not None and bag.coords.shape != (len(bag.features), 2):
        raise InputError(path, f"has {len(bag.features)} tiles but coords of shape {bag.coords.shape}", _AGAIN)
    if bag.texture is not None and bag.texture.shape != (len(bag.features), TEXTURE_WIDTH):
        raise InputError(path, f"has {len(bag.features)} tiles but a texture of shape {bag.texture.shape}", _AGAIN)
    if not all(
        np.isfinite(part).all() for part in (bag.features, bag.coords, bag.whole_image, bag.texture) if part is not None
    ):
        raise InputError(path, "holds NaN or infinite values", _AGAIN)
    return replace(bag, recipe=declared.complete(bag.recipe)) if declared else bag


def _read_array(path: Path) -> Any:
    if path.suffix.lower() == ".npy":
        return np.load(path, allow_pickle=False)
    import torch

    stored = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(stored, torch.Tensor):
        raise InputError(path, f"holds a {type(stored).__name__}", "Save one tensor of tiles × width")
    return stored.detach().float().numpy()


def _bare(path: Path, values: Any) -> Bag:
    features = np.asarray(values, np.float32)
    if features.size == 0:
        raise InputError(path, "holds no tiles", "Check the slide's tissue, or leave it out")
    if features.ndim == 1 or features.shape[:-2] == (1,):
        features = features.reshape(-1, features.shape[-1])
    if features.ndim != 2:
        raise InputError(path, f"holds an array of shape {features.shape}", "Save one array of tiles × width")
    return Bag(slide_id(path.name), path, features, Recipe(features.shape[1]))


def _read_hdf5(path: Path) -> Bag:
    with h5py.File(path, "r") as file:
        if "features" not in file:
            raise InputError(
                path,
                f"has no dataset `features`, only: {', '.join(file)}",
                "Give the file that holds the features",
            )
        bag = _bare(path, file["features"])
        tiling = dict(file["coords"].attrs) if "coords" in file else {}
        if "coords" in file:
            coords = np.asarray(file["coords"], np.float64)
            side = tiling.get("patch_size_level0")
            bag = replace(
                bag, coords=coords, tile_level0_px=side or usual_stride(coords), tile_size_is_guessed=not side
            )
        if description := read_description(file):
            whole_image, texture = (np.asarray(file[n]) if n in file else None for n in ("whole_image", "texture"))
            bag = replace(bag, whole_image=whole_image, texture=texture)
            size = (0, 0, tiling["level0_width"], tiling["level0_height"])
            bounds = Box(*map(int, file.attrs.get("bounds", size)))
            return replace(bag, recipe=description[0], source=description[1], bounds=bounds)
        encoder, power = file["features"].attrs.get("encoder"), tiling.get("target_magnification")
        recipe = Recipe(
            bag.recipe.width,
            f"trident:{encoder}" if encoder else None,  # TRIDENT's names are not ours: its ctranspath is CHIEF's
            mpp=MPP_AT_1X / float(power) if power else None,
            tile_px=int(tiling["patch_size"]) if power and "patch_size" in tiling else None,
        )
        return replace(bag, recipe=recipe)


def usual_stride(coords: Floats) -> float:
    """The usual step between neighbouring tiles, for a file that does not give their size."""
    if coords.ndim != 2 or len(coords) < 2:
        return 1.0
    from scipy.spatial import KDTree

    return float(np.median(KDTree(coords).query(coords, 2, p=np.inf)[0][:, 1])) or 1.0
