"""`export`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from histograph.discovery import FEATURE_SUFFIXES
from histograph.errors import Failure, InputError
from histograph.features.exporting import export_bag
from histograph.features.other_tools import clam_patches_of
from histograph.features.reading import read_bag, require_one_recipe
from histograph.features.recipe import Declaration
from histograph.options import ExportTarget, Inputs, StrPath, require_choice
from histograph.outputs import OutputFolder
from histograph.progress import progress_bar
from histograph.storage import exclusive_folder
from histograph.workflows.gathering import gather

if TYPE_CHECKING:
    from histograph.grading.sharing import Movement

_ENOUGH_TO_TELL = 16


@dataclass(frozen=True)
class Export:
    """What `export` wrote."""

    folder: Path
    files: list[Path]
    failures: list[Failure]
    moved: Movement | None = None
    """For a shareable model: how far its probabilities are from the original's."""


def export(
    features: Inputs,
    *,
    to: ExportTarget,
    out: StrPath,
    overwrite: bool = False,
    slide_mpp: float | None = None,
    encoder: str | None = None,
    mpp: float | None = None,
) -> Export:
    """Write feature files in another tool's layout, or a model in a form to share. Only earlier exports are replaced.

    Args:
        features: Feature files of any of the tools, or folders of them. For `shareable` it is a model, followed by
            any feature files on which to measure how far its probabilities move.
        to: `clam`, `trident`, `stamp` or `shareable`.
        out: The folder, which gets that tool's subfolders or the model.
        overwrite: For `shareable`, replace another model in `out`.
        slide_mpp: Declares the slides' pixel size, where their feature files do not record it.
        encoder: Declares the encoder of feature files that do not record it.
        mpp: Declares the scale of feature files that do not record it.
    """
    require_choice("--to", to, ExportTarget)
    if to == "shareable":
        from histograph.workflows.sharing import share_model  # which alone needs PyTorch

        return Export(Path(out), *share_model(features, out, overwrite, Declaration(encoder, mpp, slide_mpp)))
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
