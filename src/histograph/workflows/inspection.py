"""`inspect`."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.classes import find_classes
from histograph.cohort.known_duplicates import read_known_duplicates
from histograph.cohort.labels import Labels, checked_classes, read_labels
from histograph.cohort.patients import Identity, duplicate_groups, group_patients
from histograph.discovery import is_feature_file, named_paths
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import precisions_here
from histograph.errors import Failure, InputError, UsageError
from histograph.features.extractor import Extractor
from histograph.features.recipe import Declaration, shared_recipe
from histograph.features.source import Source
from histograph.features.survey import READERS, Survey, Surveyed, extraction_seconds, survey_features, survey_slide
from histograph.features.texture import TEXTURE_WIDTH
from histograph.features.tiler import Tiler
from histograph.options import Inputs, RuntimeName, StrPath
from histograph.outputs import OutputFile
from histograph.progress import log, progress_bar
from histograph.reports.tables import write_records
from histograph.slides.masks import mask_files
from histograph.slides.tiling import TilingSettings
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import optional_path

_OVERHEAD_BYTES = 100_000  # a slide's preview, and its file's own structure


@dataclass(frozen=True)
class Expectation:
    """Of extracting the slides on this machine."""

    tiles: int
    seconds: float
    disk_bytes: int


@dataclass(frozen=True)
class Labelling:
    column: str
    counts: dict[str, int]
    patients: int
    without_patient: int
    without_label: list[str]
    without_file: list[str]
    duplicates_that_disagree: list[list[str]]


@dataclass
class Inspection:
    """What `inspect` found. Files that `extract` or `train` would refuse are among the `failures`."""

    files: list[Survey]
    duplicates: list[list[str]]
    """Groups of ids: copies, slides listed as duplicates, and slides that look like duplicates."""
    labelling: Labelling | None = None
    expected: Expectation | None = None
    failures: list[Failure] = field(default_factory=list)


def inspect(
    inputs: Inputs,
    *,
    labels: Inputs | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    duplicates: StrPath | None = None,
    sample: int = options.INSPECTED,
    out: StrPath | None = None,
    encoder: str | None = None,
    weights: StrPath | None = None,
    mpp: float | None = None,
    tile: int = options.TILE_PX,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    runtime: RuntimeName = "auto",
) -> Inspection:
    """Report on a cohort without extracting it: formats, pixel sizes, tissue, duplicates, labels, time and disk.

    Args:
        inputs: Slides, plain images, feature files, or folders of them.
        sample: Every file is opened, but tissue is sought in only this many slides, drawn at random.
        out: Write a CSV file with one row for each usable file.

    The remaining options are those of `train` and `extract`.
    """
    if sample < 1:
        raise UsageError(f"--sample is {sample}. Give 1 or more.")
    tiler = Tiler(TilingSettings(mpp or options.MPP, tile, slide_mpp=slide_mpp), optional_path(mask))
    files, failures = gather(inputs)
    table = read_labels(labels, label_column, patient_column, None, files) if labels else None
    read = [*files.values(), *named_paths(labels or []), duplicates, *mask_files(mask), weights]
    listing = None if out is None else OutputFile.of(out, "inspect", read)
    named = [*files, *(table.cases if table else ())]
    listed = {} if duplicates is None else read_known_duplicates(Path(duplicates), named)
    found = _survey(files, tiler, Declaration(encoder, mpp, slide_mpp), sample, failures)
    result = Inspection([each.survey for each in found], _duplicates(found, listed), failures=failures)
    try:
        if recipes := {str(each.survey.path): each.recipe for each in found if each.recipe}:
            shared_recipe(recipes)
    except InputError as error:
        failures.append(error.as_failure())
    try:
        if table is not None:
            result.labelling = _labelling(table, list(files), result.duplicates)
    except InputError as error:
        failures.append(error.as_failure())
    if slides := [each for each in found if each.recipe is None]:
        try:
            chosen = find_encoder(encoder or options.ENCODER, optional_path(weights))
            result.expected = _expect(slides, Extractor(chosen, tiler, runtime, precisions_here(runtime, "auto")[0]))
        except InputError as error:
            log.warning("Time and disk are not estimated. %s", error)
    if listing and result.files:
        with listing.writing() as path:
            write_records(path, result.files)
    return result


def _survey(
    files: dict[str, Path], tiler: Tiler, declared: Declaration, sample: int, failures: list[Failure]
) -> list[Surveyed]:
    slides = [name for name, path in files.items() if not is_feature_file(path)]
    drawn = {slides[index] for index in np.random.default_rng(0).permutation(len(slides))[:sample]}

    def look(name: str) -> Surveyed | Failure:
        try:
            if is_feature_file(files[name]):
                return survey_features(name, files[name], declared)
            return survey_slide(name, files[name], tiler, name in drawn)
        except InputError as error:
            return error.as_failure()

    found: list[Surveyed] = []
    with ThreadPoolExecutor(READERS) as pool, progress_bar("Inspecting", len(files), "files") as bar:
        for each in pool.map(look, files):
            if isinstance(each, Failure):
                failures.append(each)
            else:
                found.append(each)
            bar.update()
    return found


def _duplicates(found: list[Surveyed], listed: dict[str, list[str]]) -> list[list[str]]:
    """Whoever their patients are, since a duplicate under two patients is a fault in the table."""
    sizes, slides = Counter(each.survey.size_bytes for each in found if each.recipe is None), []
    for each in found:
        fingerprints = list(each.fingerprints)
        if (
            each.recipe is None and sizes[each.survey.size_bytes] > 1
        ):  # only these can be copies, so only these are read
            with suppress(InputError):
                fingerprints.append(Source.of(each.survey.path).sha256)
        slides.append(Identity(each.survey.id, None, fingerprints, listed.get(each.survey.id.casefold(), ())))
    return duplicate_groups(slides, [each.likeness for each in found])


def _labelling(table: Labels, ids: list[str], duplicates: list[list[str]]) -> Labelling:
    matching = table.match(ids)
    cases = matching.cases
    classes = find_classes((case.label for case in cases.values()), None, table.zero_is_benign)
    try:
        checked_classes([case.label for case in cases.values()], table, None)
    except InputError as error:  # no failure: the cohort may be meant for an archive or a test
        log.warning("`train` would refuse these labels. %s", error)
    class_of = {name: classes.index(case.label) for name, case in cases.items()}
    counts, patients = Counter(class_of.values()), group_patients([case.identity(name) for name, case in cases.items()])
    return Labelling(
        table.column,
        {name: counts[index] for index, name in enumerate(classes.names)},
        patients[patients.is_named].count,
        sum(case.patient is None for case in cases.values()),
        list(matching.without_label),
        matching.without_file,
        [group for group in duplicates if len({class_of[name] for name in group if name in class_of}) > 1],
    )


def _expect(slides: list[Surveyed], extractor: Extractor) -> Expectation | None:
    """Scaled up from the slides whose tissue was sought."""
    if not (tiled := [each for each in slides if each.survey.tiles]):
        return None
    scale = len(slides) / len(tiled)
    tiles = scale * sum(each.survey.tiles or 0 for each in tiled)
    vectors = tiles + sum(each.is_plain for each in slides)
    reading = scale * sum(each.reading_seconds for each in tiled)
    seconds = extraction_seconds(reading, vectors * extractor.seconds_a_tile(), extractor)
    disk = vectors * 4 * (extractor.runtime.width + TEXTURE_WIDTH + 4) + len(slides) * _OVERHEAD_BYTES
    return Expectation(round(tiles), seconds, round(disk))
