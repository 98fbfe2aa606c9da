"""Reading a bag from our feature files, other tools' HDF5, and bare `.pt` and `.npy` arrays."""

import statistics
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histograph.arrays import Floats
from histograph.discovery import slide_id
from histograph.errors import InputError, briefly, require_utf8
from histograph.features.bag import Bag
from histograph.features.files import read_description
from histograph.features.other_tools import from_clam, from_stamp, from_trident, placed
from histograph.features.recipe import Declaration, Recipe, shared_recipe
from histograph.features.texture import TEXTURE_WIDTH
from histograph.slides.slide import Box

_AGAIN = "Extract its features again"
_LARGEST = 1e12  # sums of the squares of larger values overflow, and one such slide would spoil a whole training


def read_bag(path: Path, declared: Declaration | None = None) -> Bag:
    """Nothing is unpickled. Raises `InputError` for a file that is damaged, empty or not finite."""
    require_utf8(path.name, path)
    declared = declared or Declaration()
    try:
        bag = _read_hdf5(path, declared.slide_mpp) if path.suffix.lower() == ".h5" else _bare(path, _read_array(path))
    except InputError:
        raise
    except Exception as error:  # h5py, NumPy and PyTorch each have their own
        raise InputError(path, f"cannot be read as features ({briefly(error)})", _AGAIN) from error
    if bag.texture is not None and bag.texture.shape != (len(bag.features), TEXTURE_WIDTH):
        raise InputError(path, f"has {len(bag.features)} tiles but a texture of shape {bag.texture.shape}", _AGAIN)
    _require_finite(path, bag.features, bag.whole_image, bag.texture)
    return replace(bag, recipe=declared.complete(bag.recipe), slide_mpp=bag.slide_mpp or declared.slide_mpp)


def require_one_recipe(paths: Iterable[Path], declared: Declaration) -> float | None:
    """Refuse a mixed cohort before any of it is used. A file that cannot be read is left for its use to report.

    Returns the usual tile size among the files that record none.
    """
    recipes, guesses = {}, []
    for path in paths:
        with suppress(InputError):
            recipes[str(path)] = (bag := read_bag(path, declared)).recipe
            if bag.tile_size_is_guessed and bag.tile_level0_px:
                guesses.append(bag.tile_level0_px)
    if recipes:
        shared_recipe(recipes)
    return statistics.mode(guesses) if guesses else None


def _require_finite(path: Path, *parts: Floats | None) -> None:
    if not all(part.min() >= -_LARGEST and part.max() <= _LARGEST for part in parts if part is not None):
        raise InputError(path, f"holds NaN or infinite values, or values beyond {_LARGEST:.0e}", _AGAIN)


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


def _read_hdf5(path: Path, slide_mpp: float | None) -> Bag:
    with h5py.File(path, "r") as file:
        name = next((name for name in ("features", "feats") if name in file), None)
        if name is None:
            cause = f"has no dataset `features` or `feats`, only: {', '.join(file)}"
            raise InputError(path, cause, "Give the file that holds the features, such as one in CLAM's h5_files")
        bag, tiling = _bare(path, file[name]), dict(file["coords"].attrs) if "coords" in file else {}
        if "coords" in file:
            coords = np.asarray(file["coords"], np.float64)
            if coords.shape != (len(bag.features), 2):
                raise InputError(path, f"has {len(bag.features)} tiles but coords of shape {coords.shape}", _AGAIN)
            _require_finite(path, coords)
            bag = placed(bag, coords, tiling.get("patch_size_level0"))
        if "level0_width" in tiling and "level0_height" in tiling:
            bag = replace(bag, slide_size=(int(tiling["level0_width"]), int(tiling["level0_height"])))
        if name == "feats":
            bag = from_stamp(bag, file, file.attrs.get("slide_mpp", slide_mpp))
        else:
            bag = from_trident(from_clam(bag), file, slide_mpp)
        if (description := read_description(file)) is None:
            return bag
        whole_image, texture = (np.asarray(file[n]) if n in file else None for n in ("whole_image", "texture"))
        return replace(
            bag,
            recipe=description[0],
            source=description[1],
            whole_image=whole_image,
            texture=texture,
            slide_mpp=file.attrs.get("slide_mpp"),
            bounds=Box(*map(int, file.attrs.get("bounds", (0, 0, *(bag.slide_size or ()))))),
        )
