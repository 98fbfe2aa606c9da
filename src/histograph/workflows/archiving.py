"""`index add`, `index remove`, `index refit` and `index info`."""

import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from histograph.cohort.diagnoses import find_diagnoses
from histograph.cohort.known_duplicates import with_known_duplicates
from histograph.cohort.labels import read_labels
from histograph.cohort.patients import group_patients
from histograph.discovery import is_feature_file, slide_id
from histograph.errors import Failure, InputError, UsageError, name_a_few
from histograph.features.bag import Bag
from histograph.features.calibration import find_calibration, keep_calibration
from histograph.features.recipe import Declaration, Recipe, shared_recipe
from histograph.features.source import Source
from histograph.options import Inputs, Precision, RuntimeName, StrPath
from histograph.progress import log
from histograph.retrieval.editing import Editor, edit_archive
from histograph.retrieval.items import LEVELS
from histograph.retrieval.levels import Level
from histograph.retrieval.methods import DEFAULT, Choice, find_method
from histograph.retrieval.store import StoredCase, open_store
from histograph.slides.masks import find_mask
from histograph.slides.outlines import OUTLINE_SUFFIXES
from histograph.storage import OWN_FOLDER
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower, planned_recipe

_INCOMING = f"{OWN_FOLDER}/incoming"


@dataclass
class Changes:
    """What happened to each case, by id."""

    archive: Path
    added: list[str] = field(default_factory=list)
    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class LevelInfo:
    items: int
    fitted_on: int
    choice: Choice
    exact: bool


@dataclass(frozen=True)
class ArchiveInfo:
    archive: Path
    cases: int
    patients: int
    labels: dict[str, int]
    columns: list[str]
    recipe: Recipe | None
    levels: dict[str, LevelInfo]


def index_add(
    archive: StrPath,
    inputs: Inputs,
    *,
    labels: Inputs | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    duplicates: StrPath | None = None,
    annotations: StrPath | None = None,
    method: str | None = None,
    encoder: str | None = None,
    weights: StrPath | None = None,
    mpp: float | None = None,
    tile: int | None = None,
    views: int | None = None,
    whole_image_only: bool | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    precision: Precision = "auto",
    runtime: RuntimeName = "auto",
) -> Changes:
    """Add slides, images or feature files to an archive, creating it if need be.

    The first call fixes how features are made, with `extract`'s options and defaults, and fits the search.
    Later calls follow it and do not retrain. A file that is there already only has its label and metadata
    brought up to date.

    Args:
        archive: The archive's folder.
        inputs: Slides, plain images, feature files, or folders of them.
        labels: A table whose other columns become metadata. Without one, class folders or BreakHis names tell.
        duplicates: A table of pairs of slides that are of the same tissue. Each pair counts as one patient.
        annotations: QuPath GeoJSON, or a folder of `<id>.geojson`, whose classes label tiles and regions.
        method: Refit with this method, rather than with the default.
        encoder: For slides, the encoder to use; for feature files that record none, the one that was used.
    """
    folder = Path(archive)
    _check_method(method)
    files, failures = gather(inputs, class_folders=labels is None)
    table = read_labels(labels, label_column, patient_column, None, files) if labels is not None else None
    outlines = _match_annotations(Path(annotations), list(files)) if annotations is not None else {}
    result = Changes(folder, failures=failures)
    asked = {"mpp": mpp, "tile_px": tile, "views": views, "whole_image_only": whole_image_only}

    with edit_archive(folder) as editor:
        stored = editor.store.recipe
        for name, value in asked.items():
            if stored and value is not None and getattr(stored, name) not in (None, value):
                raise UsageError(f"{folder} has {name} {getattr(stored, name)}, not {value}. Leave that option out.")
        follower = RecipeFollower(
            stored or planned_recipe(files, encoder, mpp, tile, views or 1, bool(whole_image_only)),
            folder,
            Declaration(encoder, mpp),
            slide_mpp,
            mask,
            weights,
            runtime,
            precision=precision,
            binding=bool(stored),
        )
        archived = [case.entry for case in editor.store.cases()] if table is None or duplicates else []
        cases = find_diagnoses(files, table, {entry.label for entry in archived} - {""} if table is None else ())
        cases = with_known_duplicates(cases, duplicates, [entry.id for entry in archived])

        recipes = {}

        def add(bag: Bag) -> None:
            recipes[str(files[bag.id])] = bag.recipe
            if (calibration := bag.recipe.calibration) and editor.store.recipe is None:
                keep_calibration(find_calibration(calibration, [bag.path.parent]), folder)
            getattr(result, editor.add(bag, cases[bag.id], outlines.get(bag.id))).append(bag.id)

        new = {}
        for name, path in files.items():
            try:
                if not is_feature_file(path) and (known := _archived(editor, name, path, follower)):
                    outcome = editor.revise(known, name, cases[name], outlines.get(name), path)
                    getattr(result, outcome).append(name)
                else:
                    new[name] = path
            except InputError as error:
                result.failures.append(error.as_failure())
        result.failures += follower.apply(add, new, folder / _INCOMING, "Archiving")[1]
        if stored is None and (given := {path: each for path, each in recipes.items() if is_feature_file(Path(path))}):
            shared_recipe(given)  # the first file has set the recipe, and may be the odd one; raising undoes it all
        if method is not None and method != editor.store.setting("method"):
            log.info("Fitting the search with the method %s", method)
            editor.refit(method)
    shutil.rmtree(folder / _INCOMING, ignore_errors=True)
    return result


def index_remove(archive: StrPath, ids: str | Iterable[str]) -> Changes:
    """Remove cases by id or file name, without retraining. `index_refit` also clears them from the embedding."""
    result = Changes(_existing(archive))
    with edit_archive(result.archive) as editor:
        for name in dict.fromkeys([ids] if isinstance(ids, str) else ids):
            if case := editor.store.case_called(name) or editor.store.case_called(slide_id(Path(name).name)):
                editor.remove(case)
                result.removed.append(case.entry.id)
            else:
                result.failures.append(Failure(name, f"{archive} has no such case", "Give its id as hits show it"))
    return result


def index_refit(archive: StrPath, *, method: str | None = None) -> ArchiveInfo:
    """Choose and train the embeddings again on all that the archive now holds.

    Args:
        method: A method's name, or `default`. Left out, it stays as it was.
    """
    _check_method(method)
    with edit_archive(_existing(archive)) as editor:
        editor.refit(method)
    return index_info(archive)


def index_info(archive: StrPath) -> ArchiveInfo:
    """What an archive holds, and which method each level uses and why."""
    with open_store(Path(archive)) as store:
        entries = [case.entry for case in store.cases()]
        levels: dict[str, LevelInfo] = {
            name: LevelInfo(store.count_items(name), level.card.fitted_on, level.card.choice, level.index.is_exact)
            for name in reversed(LEVELS)
            if (level := Level.load(store, name))
        }
        patients = group_patients([entry.identity for entry in entries])
        return ArchiveInfo(
            Path(archive),
            len(entries),
            patients[patients.is_named].count,
            dict(sorted(Counter(entry.label for entry in entries).items())),
            sorted({name for entry in entries for name in entry.metadata}),
            store.recipe,
            levels,
        )


def _existing(archive: StrPath) -> Path:
    with open_store(Path(archive)) as store:
        return store.folder


def _check_method(method: str | None) -> None:
    if method not in (None, DEFAULT):
        find_method(str(method))


def _archived(editor: Editor, name: str, path: Path, follower: RecipeFollower) -> StoredCase | None:
    """The case that a slide already is, found without encoding it."""
    namesake = editor.store.case_called(name)
    mask = find_mask(Path(follower.mask), name) if follower.mask else None
    source = Source.of(path, follower.slide_mpp, mask, known=namesake.entry.source if namesake else None)
    return editor.find(name, path, source.sha256, source)


def _match_annotations(annotations: Path, names: list[str]) -> dict[str, Path]:
    if annotations.is_file() and len(names) == 1:
        return {names[0]: annotations}
    if not annotations.is_dir():
        raise UsageError(f"--annotations {annotations} must be a folder of <id>.geojson files, or one slide's file.")
    files = {
        slide_id(f.stem).casefold(): f for f in sorted(annotations.iterdir()) if f.suffix.lower() in OUTLINE_SUFFIXES
    }
    matched = {name: files.pop(name.casefold()) for name in names if name.casefold() in files}
    if files:
        log.warning("%d annotation files match no input: %s", len(files), name_a_few([f.name for f in files.values()]))
    return matched
