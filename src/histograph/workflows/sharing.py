"""`export --to shareable`."""

from pathlib import Path

from histograph.arrays import Floats
from histograph.discovery import FEATURE_SUFFIXES, named_paths
from histograph.errors import Failure, InputError, UsageError
from histograph.features.bag import Bag
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.model_folder import ModelFolder
from histograph.grading.sharing import (
    Movement,
    estimate_movement,
    grade_with_both,
    movement_of,
    parts_needed,
    shareable_copy,
)
from histograph.grading.stored import StoredGrader
from histograph.options import Inputs, StrPath
from histograph.reports.training_files import copy_figures
from histograph.storage import hash_values
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower


def share_model(
    inputs: Inputs, out: StrPath, overwrite: bool, declared: Declaration
) -> tuple[list[Path], list[Failure], Movement]:
    if not (named := named_paths(inputs)):
        raise UsageError("Name the model to export.")
    home, *features = named
    stored = StoredGrader.open(home)
    grader, run = stored.grader, hash_values("shareable", stored.card_sha256)[:32]
    if grader.card.shareable:
        raise InputError(home, "is a shareable model already", "Copy its folder as it is")
    if Path(out).resolve().is_relative_to(home.resolve()):
        raise InputError(out, "is the model, or lies in it", "Give another --out")
    files, failures = gather(features, FEATURE_SUFFIXES) if features else ({}, [])
    folder = ModelFolder.of(out, None, overwrite, files.values())
    if folder.model.holds_other_results():
        raise InputError(out, "holds results that name slides, and must not be shared", "Give a new folder as --out")
    with folder.locked():
        folder.require_free(run)
        shared = shareable_copy(grader, run)

        def compare(bag: Bag) -> Floats:
            return grade_with_both(grader, shared, Sample.of(bag))

        follower = RecipeFollower(grader.card.recipe, home, declared, declared.slide_mpp)
        pairs, failed = follower.apply(compare, files, Path(out), "Comparing")
        moved = movement_of(grader, pairs, "the slides given") if pairs else estimate_movement(grader, shared)
        written = folder.write_model(shared, parts_needed(grader, home)) + copy_figures(home, folder, moved)
    return [Path(out) / name for name in written], failures + failed, moved
