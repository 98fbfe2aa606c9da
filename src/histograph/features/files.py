"""Histograph's feature file: HDF5 in TRIDENT's layout, with its recipe and source as attributes."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histograph.arrays import Floats
from histograph.errors import InputError, require_known_format
from histograph.features.bag import Bag
from histograph.features.recipe import Recipe
from histograph.features.source import Source
from histograph.features.texture import TEXTURE_WIDTH
from histograph.slides.slide import Box
from histograph.slides.tiling import Tiling
from histograph.storage import write_bytes

FORMAT_VERSION = 2
MPP_AT_1X = 10.0
"""The field's convention: 20× is 0.5 µm/px."""

_VERSION_KEY = "histograph_format_version"
_SOURCE_PREFIX = "source_"


@contextmanager
def new_hdf5(write: Callable[[bytes], object]) -> Iterator[h5py.File]:
    """Made in memory, because HDF5 crashes the process when a disk fills under it."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        yield file
    write(content.getvalue())


def write_features(
    path: Path,
    batches: Iterable[tuple[Floats, Floats]],
    tiling: Tiling,
    slide_size: tuple[int, int],
    recipe: Recipe,
    source: Source,
) -> None:
    """Batches hold features and texture. A row after the last tile is the whole-image vector."""
    count = len(tiling.coords)
    with new_hdf5(partial(write_bytes, path)) as file:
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
            trident_attributes(
                path.stem, tiling.tile_px, tiling.tile_level0_px, tiling.slide_mpp, recipe.mpp, slide_size
            )
        )
        file.attrs.update(own_attributes(recipe, source, tiling.slide_mpp, tiling.bounds))


def trident_attributes(
    name: str, tile_px: int, tile_level0_px: int, slide_mpp: float | None, mpp: float | None, size: tuple[int, int]
) -> dict[str, Any]:
    """Of `coords`. Of an unknown scale only the ratio is known, so both magnifications are 1."""
    return {
        "name": name,
        "patch_size": tile_px,
        "patch_size_level0": tile_level0_px,
        "level0_magnification": MPP_AT_1X / slide_mpp if slide_mpp else 1.0,
        "target_magnification": MPP_AT_1X / mpp if mpp else 1.0,
        "overlap": 0,
        "level0_width": size[0],
        "level0_height": size[1],
    }


def own_attributes(recipe: Recipe, source: Source, slide_mpp: float | None, bounds: Box) -> dict[str, Any]:
    described = {
        _VERSION_KEY: FORMAT_VERSION,
        "slide_mpp": slide_mpp,
        "bounds": list(bounds),
        **asdict(recipe),
        **{_SOURCE_PREFIX + key: value for key, value in asdict(source).items()},
    }
    return {key: value for key, value in described.items() if value is not None}


def rewrite_features(original: Bag, path: Path, datasets: dict[str, Floats | None]) -> None:
    """Write other values under the description of `original`, which may be another tool's file or a bare array."""
    with new_hdf5(path.write_bytes) as file:
        file.update({name: values for name, values in datasets.items() if values is not None})
        if "coords" in file and not original.tile_size_is_guessed:
            file["coords"].attrs["patch_size_level0"] = original.tile_level0_px
        if h5py.is_hdf5(original.path):
            with h5py.File(original.path, "r") as described:
                if "feats" in described:  # STAMP's layout, in µm
                    file.move("features", "feats")
                    if "coords" in file and (unit := original.slide_mpp or 1):
                        file["coords"][:] *= unit
                        file.attrs["tile_size_um"] = unit * (original.tile_level0_px or 1)
                for name in {"/", *file} & {"/", *described}:
                    file[name].attrs.update(described[name].attrs)


def read_description(file: h5py.File) -> tuple[Recipe, Source] | None:
    """How one of our files was made; None for another tool's."""
    found = {key: value.item() if isinstance(value, np.generic) else value for key, value in file.attrs.items()}
    if _VERSION_KEY not in found:
        return None
    require_known_format(file.filename, found[_VERSION_KEY], FORMAT_VERSION)
    if "hardened_on" in found:  # long, and the same in each of a cohort's files
        found["hardened_on"] = sys.intern(found["hardened_on"])
    return Recipe(**_pick(found, Recipe)), Source(**_pick(found, Source, _SOURCE_PREFIX))


def description_of(path: Path) -> tuple[Recipe, Source] | None:
    """None unless `path` is one of our feature files, and can be read."""
    with suppress(OSError, InputError), h5py.File(path, "r") as file:
        return read_description(file)
    return None


def recipes_of(files: Iterable[Path]) -> Iterator[Recipe]:
    """Of those that are our feature files, the newest first."""
    for path in sorted((file for file in files if file.suffix == ".h5"), key=lambda file: -file.lstat().st_mtime):
        if description := description_of(path):
            yield description[0]


def record_source(path: Path, source: Source) -> None:
    """Note where the slide of one of our files is now."""
    with h5py.File(content := io.BytesIO(path.read_bytes()), "r+") as file:
        file.attrs.update({f"{_SOURCE_PREFIX}path": source.path, f"{_SOURCE_PREFIX}stamp": source.stamp})
    write_bytes(path, content.getbuffer())


def _pick(attributes: dict[str, Any], record: type, prefix: str = "") -> dict[str, Any]:
    return {f.name: attributes[prefix + f.name] for f in fields(record) if prefix + f.name in attributes}
