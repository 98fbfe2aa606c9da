"""Writing a bag in the layout of CLAM, TRIDENT or STAMP. Our own record goes along, so it reads back as ours."""

import io
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from histograph.arrays import Floats
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.files import MPP_AT_1X, new_hdf5, own_attributes, trident_attributes
from histograph.options import Layout
from histograph.outputs import OutputFolder
from histograph.storage import hash_values

_MARK = "exported_by"
_NEEDS_SCALE = "Give the slide's pixel size with --slide-mpp"


class _Scale(NamedTuple):
    slide_mpp: float
    mpp: float
    tile_px: int


def export_bag(bag: Bag, layout: Layout, output: OutputFolder) -> Path:
    """Returns the file with the features."""
    writers: dict[Layout, Callable[[Bag, OutputFolder], str]] = {"clam": _clam, "trident": _trident, "stamp": _stamp}
    return output.path / writers[layout](bag, output)


def _clam(bag: Bag, output: OutputFolder) -> str:
    import torch

    features, tensor = f"h5_files/{bag.id}.h5", f"pt_files/{bag.id}.pt"
    output.check(tensor)
    places: dict[str, tuple[Any, Any]] = {} if bag.coords is None else {"coords": (_level0(bag), {})}
    files = {features: {"features": (bag.features, {}), **places}}
    if places:
        size = {"patch_size": round(bag.tile_level0_px or 1), "patch_level": 0, "downsample": [1.0, 1.0]}
        files[f"patches/{bag.id}.h5"] = {"coords": (_level0(bag), {"name": bag.id, **size})}
    _write(bag, output, files)
    torch.save(torch.from_numpy(bag.features), packed := io.BytesIO())
    output.write(tensor, packed.getvalue())
    return features


def _trident(bag: Bag, output: OutputFolder) -> str:
    coords, scale, encoder = _level0(bag), _scale(bag), _encoder_name(bag, "trident")
    side = round(bag.tile_level0_px or 1)
    width, height = bag.slide_size or (coords.max(axis=0) + side).tolist()
    tiling = trident_attributes(bag.id, scale.tile_px, side, scale.slide_mpp, scale.mpp, (width, height))
    place = f"{MPP_AT_1X / scale.mpp:.4g}x_{scale.tile_px}px_0px_overlap"
    named = {"name": bag.id} | ({"encoder": encoder} if bag.recipe.encoder else {})
    features = f"{place}/features_{encoder}/{bag.id}.h5"
    _write(
        bag,
        output,
        {
            features: {"features": (bag.features, named), "coords": (coords, tiling)},
            f"{place}/patches/{bag.id}_patches.h5": {"coords": (coords, tiling)},
        },
    )
    return features


def _stamp(bag: Bag, output: OutputFolder) -> str:
    coords, scale, encoder = _positions(bag), _scale(bag), _encoder_name(bag, "stamp")
    if np.abs(bag.features).max() > np.finfo(np.float16).max:
        raise InputError(bag.path, "holds values too large for STAMP's float16", "Export to another layout")
    made = {
        key: value
        for key, value in asdict(bag.recipe).items()
        if key not in ("precision", "weights_file", "hardened_on")
    }
    features = f"{encoder}-{hash_values(made)[:8]}/{bag.id}.h5"
    # A tile is a whole number of pixels, so its size in µm is the slide's own, within half a pixel of the nominal.
    side_um = (bag.tile_level0_px or 1) * scale.slide_mpp
    described = {"unit": "um", "tile_size_um": side_um, "tile_size_px": scale.tile_px, "feat_type": "tile"}
    datasets = {"feats": bag.features.astype(np.float16), "coords": (coords * scale.slide_mpp).astype(np.float32)}
    described |= {"extractor": encoder} if bag.recipe.encoder else {}
    _write(bag, output, {features: {name: (values, {}) for name, values in datasets.items()}}, described)
    return features


def _write(
    bag: Bag, output: OutputFolder, files: dict[str, dict[str, tuple[Any, Any]]], more: dict[str, Any] | None = None
) -> None:
    """Each file's datasets with their attributes. The first file also gets what only we read."""
    output.check(*files)
    for number, (path, datasets) in enumerate(files.items()):
        with new_hdf5(partial(output.write, path)) as file:
            file.attrs.update({_MARK: "histograph", **(more or {})})
            for name, (values, attributes) in datasets.items():
                file.create_dataset(name, data=values).attrs.update(attributes)
            if number == 0 and bag.source and bag.bounds:
                file.attrs.update(own_attributes(bag.recipe, bag.source, bag.slide_mpp, bag.bounds))
                extras = {"whole_image": bag.whole_image, "texture": bag.texture}
                file.update({name: values for name, values in extras.items() if values is not None})


def _positions(bag: Bag) -> Floats:
    if bag.coords is None:
        raise InputError(bag.path, "has no tile positions, which this layout needs", "Export it to clam")
    if bag.in_microns:
        raise InputError(bag.path, "has positions in µm, and no pixel size", _NEEDS_SCALE)
    return bag.coords


def _level0(bag: Bag) -> Any:
    return np.rint(_positions(bag)).astype(np.int64)


def _scale(bag: Bag) -> _Scale:
    """A tile of unknown size was cut from level 0 as it is, unless --mpp says otherwise."""
    if bag.slide_mpp is None:
        raise InputError(bag.path, "records no pixel size, which this layout needs", _NEEDS_SCALE)
    side_um, recipe = (bag.tile_level0_px or 1) * bag.slide_mpp, bag.recipe
    tile_px = recipe.tile_px or round(side_um / (recipe.mpp or bag.slide_mpp))
    return _Scale(bag.slide_mpp, recipe.mpp or side_um / tile_px, tile_px)


def _encoder_name(bag: Bag, tool: Layout) -> str:
    """Another tool's name keeps its prefix: the same name may mean other weights here."""
    name = (bag.recipe.encoder or "unknown").removeprefix(f"{tool}:")
    return re.sub(r"[^\w.-]+", "_", Path(name).name)
