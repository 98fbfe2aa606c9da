"""Histograph's feature file: HDF5 in TRIDENT's layout, with its recipe and source as attributes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histograph.arrays import Floats
from histograph.errors import InputError
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.features.texture import TEXTURE_WIDTH
from histograph.slides.tiling import Tiling
from histograph.storage import atomic_path

FORMAT_VERSION = 1
MPP_AT_1X = 10.0
"""The field's convention: 20× is 0.5 µm/px."""

_VERSION_KEY = "histograph_format_version"
_SOURCE_PREFIX = "source_"


def write_features(
    path: Path,
    batches: Iterable[tuple[Floats, Floats]],
    tiling: Tiling,
    slide_size: tuple[int, int],
    recipe: Recipe,
    source: Source,
) -> None:
    """Write batches of features and texture as they arrive. A row after the last tile is the whole-image vector."""
    count = len(tiling.coords)
    with atomic_path(path) as partial, h5py.File(partial, "w") as file:
        features = file.create_dataset("features", (count, recipe.width), np.float32)
        textures = file.create_dataset("texture", (count, TEXTURE_WIDTH), np.float32)
        row = 0
        for batch, texture in batches:
            if row == count:
                file["whole_image"] = batch[0]
            else:
                features[row : row + len(batch)], textures[row : row + len(batch)] = batch, texture
                row += len(batch)
        features.attrs.update(name=path.stem, encoder=recipe.encoder)
        file.create_dataset("coords", data=tiling.coords).attrs.update(
            name=path.stem,
            patch_size=tiling.tile_px,
            patch_size_level0=tiling.tile_level0_px,
            # Of an unknown scale only the ratio is known.
            level0_magnification=MPP_AT_1X / tiling.slide_mpp if tiling.slide_mpp else 1.0,
            target_magnification=MPP_AT_1X / recipe.mpp if recipe.mpp else 1.0,
            overlap=0,
            level0_width=slide_size[0],
            level0_height=slide_size[1],
        )
        described = {
            _VERSION_KEY: FORMAT_VERSION,
            "slide_mpp": tiling.slide_mpp,
            "bounds": list(tiling.bounds),
            **asdict(recipe),
            **{_SOURCE_PREFIX + key: value for key, value in asdict(source).items()},
        }
        file.attrs.update({key: value for key, value in described.items() if value is not None})


def rewrite_features(original: Path, path: Path, datasets: dict[str, Floats | None]) -> None:
    """Write other values under the description of `original`, which may be another tool's file or a bare array."""
    with atomic_path(path) as partial, h5py.File(partial, "w") as file:
        file.update({name: values for name, values in datasets.items() if values is not None})
        if h5py.is_hdf5(original):
            with h5py.File(original, "r") as described:
                for name in {"/", *file} & {"/", *described}:
                    file[name].attrs.update(described[name].attrs)


def read_description(file: h5py.File) -> tuple[Recipe, Source] | None:
    """How one of our files was made; None for another tool's."""
    found = {key: value.item() if isinstance(value, np.generic) else value for key, value in file.attrs.items()}
    if _VERSION_KEY not in found:
        return None
    if found[_VERSION_KEY] > FORMAT_VERSION:
        raise InputError(file.filename, "was written by a newer Histograph", "Upgrade Histograph")
    return Recipe(**_pick(found, Recipe)), Source(**_pick(found, Source, _SOURCE_PREFIX))


def source_path_of(path: Path) -> Path | None:
    """The slide that `path` was made from, if it is one of our feature files."""
    with suppress(OSError, InputError), h5py.File(path, "r") as file:
        if description := read_description(file):
            return Path(description[1].path).resolve()
    return None


def _pick(attributes: dict[str, Any], record: type, prefix: str = "") -> dict[str, Any]:
    return {f.name: attributes[prefix + f.name] for f in fields(record) if prefix + f.name in attributes}
