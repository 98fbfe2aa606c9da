"""`encoders compare`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histograph import options
from histograph.cohort.labels import checked_classes, read_labels
from histograph.cohort.patients import group_patients
from histograph.discovery import SLIDE_SUFFIXES, named_paths
from histograph.encoders.depths import shared_passes
from histograph.encoders.encoder import find_encoder
from histograph.encoders.runtime import precisions_here
from histograph.errors import Failure, HistographError, UsageError
from histograph.features.extractor import Extractor
from histograph.features.sampling import sample_slides
from histograph.features.tiler import Tiler
from histograph.grading.encoder_choice import EncoderScore, draw_slides, recommend, require_enough, score_depths
from histograph.options import Inputs, RuntimeName, StrPath, listed
from histograph.outputs import OutputFile
from histograph.progress import log
from histograph.reports.tables import write_records
from histograph.slides.masks import mask_files
from histograph.slides.tiling import TilingSettings
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import optional_path
from histograph.workflows.labelled import cases_to_train_on


@dataclass(frozen=True)
class EncoderComparison:
    scores: list[EncoderScore]
    recommended: str
    """A name for `extract`'s `encoder`."""
    slides: int
    """How many were scored. The hours are for all of the `cohort_size`."""
    cohort_size: int
    intervals_over: str
    failures: list[Failure]


def compare_encoders(
    inputs: Inputs,
    *,
    labels: Inputs,
    encoder: Sequence[str] = (),
    sample: int = options.SAMPLED_SLIDES,
    tiles: int = options.SAMPLED_TILES,
    seed: int = 0,
    out: StrPath | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    class_order: Sequence[str] | None = None,
    without_benign: bool = False,
    duplicates: StrPath | None = None,
    weights: StrPath | None = None,
    mpp: float = options.MPP,
    tile: int = options.TILE_PX,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    runtime: RuntimeName = "auto",
) -> EncoderComparison:
    """Score encoders at each depth on a sample of the cohort, estimate their time for all of it, and recommend one.

    Args:
        inputs: Slides, plain images, or folders of them. Leave out those of your final test.
        labels: A table with one label for each slide.
        encoder: The encoders to compare; left out, the default one. `NAME@6` is scored at that depth alone.
        sample: How many slides to draw, evenly over classes and patients.
        tiles: How many tiles to draw from each.
        seed: Decides the sample and the folds.
        out: Write the table as a CSV file.

    The remaining options are those of `train` and `extract`.
    """
    if min(sample, tiles) < 1 or seed < 0:
        raise UsageError("Give 1 or more for --sample and --tiles, and a --seed of 0 or more.")
    tiler = Tiler(TilingSettings(mpp, tile, slide_mpp=slide_mpp), optional_path(mask))
    files, failures = gather(inputs, SLIDE_SUFFIXES)
    table = read_labels(labels, label_column, patient_column, None, files)
    read = [*files.values(), *named_paths(labels), duplicates, *mask_files(mask), weights]
    listing = None if out is None else OutputFile.of(out, "encoders-compare", read)
    (matching := table.match(files)).log_leftovers()
    cases = cases_to_train_on(table, matching, class_order, without_benign, duplicates)
    classes = checked_classes([case.label for case in cases.values()], table, class_order)
    truth = {name: classes.index(case.label) for name, case in cases.items()}
    drawn = draw_slides(
        [case.identity(name) for name, case in cases.items()], np.array([*truth.values()]), sample, seed
    )
    require_enough(np.array([truth[n] for n in drawn]), group_patients([cases[n].identity(n) for n in drawn]), classes)

    encoders = [find_encoder(name, optional_path(weights)) for name in listed(encoder) or [options.ENCODER]]
    if hardened := [each.entry.name for each in encoders if each.hardened_on]:
        raise UsageError(f"{hardened[0]} is hardened, on slides that might now test it. Score it with `evaluate`.")
    passes, precision = shared_passes(encoders), precisions_here(runtime, "auto")[0]
    extractors = [Extractor(each.encoder, tiler, runtime, precision) for each in passes]
    log.info("Encoding up to %d tiles of each of %d slides", tiles, len(drawn))
    samples, failed = sample_slides({name: files[name] for name in drawn}, extractors, tiles, seed)
    if len(failed) > len(samples):
        raise HistographError(f"{len(failed)} of {len(drawn)} slides cannot be used. The first: {failed[0]}")

    identities = [cases[name].identity(name, [each.fingerprint]) for name, each in samples.items()]
    means = np.stack([each.features[0].mean(axis=0)[passes[0].depths[0].columns] for each in samples.values()])
    patients, known = group_patients(identities, means), np.array([truth[name] for name in samples])
    require_enough(known, patients, classes)
    scores = score_depths(passes, extractors, [*samples.values()], known, patients, classes, len(files), seed)
    if listing:
        with listing.writing() as path:
            write_records(path, scores)
    return EncoderComparison(
        scores, recommend(scores).encoder, len(samples), len(files), patients.unit, failures + failed
    )
