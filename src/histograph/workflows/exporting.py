"""`export`."""

from dataclasses import dataclass, replace
from pathlib import Path

from histograph.discovery import FEATURE_SUFFIXES
from histograph.errors import Failure, InputError
from histograph.features.exporting import export_bag
from histograph.features.other_tools import clam_patches_of
from histograph.features.reading import read_bag, require_one_recipe
from histograph.features.recipe import Declaration
from histograph.options import Inputs, Layout, StrPath, require_choice
from histograph.outputs import OutputFolder
from histograph.progress import progress_bar
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather

_ENOUGH_TO_TELL = 16


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    folder: Path
    files: list[Path]
    failures: list[Failure]


def export(
    features: Inputs,
    *,
    to: Layout,
    out: StrPath,
    slide_mpp: float | None = None,
    encoder: str | None = None,
    mpp: float | None = None,
) -> Export:
    """Write feature files in another tool's layout. Only earlier exports are ever replaced.

    Args:
        features: Feature files of any of the tools, or folders of them.
        to: `clam`, `trident` or `stamp`.
        out: The folder, which gets that tool's subfolders.
        slide_mpp: Declares the slides' pixel size, where their feature files do not record it.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
    """
    require_choice("--to", to, Layout)
    declared, (files, failures) = Declaration(encoder, mpp, slide_mpp), gather(features, FEATURE_SUFFIXES)
    usual_side = require_one_recipe(files.values(), declared)
    output = OutputFolder.of(out, "export", [*files.values(), *map(clam_patches_of, files.values())])
    result = Export(Path(out), [], failures)
    with exclusive_folder(result.folder), progress_bar("Exporting", len(files), "slides") as bar:
        for path in files.values():
            try:
                bag = read_bag(path, declared)
                # The step between a few scattered tiles does not tell their size.
                if bag.tile_size_is_guessed and len(bag.features) < _ENOUGH_TO_TELL:
                    bag = replace(bag, tile_level0_px=usual_side)
                result.files.append(export_bag(bag, to, output))
            except InputError as error:
                failures.append(error.as_failure())
            bar.update()
    return result
