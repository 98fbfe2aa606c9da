"""`harden`."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from histograph import options
from histograph.arrays import Mask
from histograph.cohort.classes import Classes
from histograph.cohort.labels import Case, checked_classes, read_labels
from histograph.cohort.names import patient_keys
from histograph.cohort.splits import assign_folds, group_by_shared_keys
from histograph.discovery import FEATURE_SUFFIXES, SLIDE_SUFFIXES, generated_folder
from histograph.encoders.encoder import Encoder, find_encoder
from histograph.encoders.hardened import HardenedOn, encoder_folder, encoder_folders, hardened_on, write_hardened
from histograph.encoders.networks import build_network
from histograph.encoders.runtime import offered_precisions, settle_runtime
from histograph.errors import Failure, HistographError, InputError, UsageError
from histograph.features.extraction import extract_slides
from histograph.features.extractor import settle_extractor
from histograph.features.reading import read_bag
from histograph.features.recipe import Declaration
from histograph.features.source import Source
from histograph.features.tiler import Tiler
from histograph.grading.crossvalidation import HeldOut
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.grader import Grader
from histograph.grading.metrics import Metrics, measure
from histograph.grading.optimisation import seed_torch
from histograph.grading.settings import choose_settings
from histograph.options import Budget, Inputs, ModelName, RuntimeName, StrPath
from histograph.progress import log
from histograph.reports.grades import write_metrics
from histograph.reports.tables import write_json
from histograph.reports.training_page import TRAINING_PAGE, write_training_page
from histograph.robustness.attacks.table import ATTACKS
from histograph.robustness.hardening.bank import Bank, Teacher, no_teacher, stored_teacher, timed_teacher
from histograph.robustness.hardening.clock import Clock
from histograph.robustness.hardening.grader import train_hardened_grader
from histograph.robustness.hardening.lessons import Lessons
from histograph.robustness.hardening.schedule import fill_bank, train_in_time
from histograph.robustness.hardening.student import Student
from histograph.robustness.trials import Trial, read_budget
from histograph.slides.tiling import TilingSettings
from histograph.storage import exclusive_folder, hash_values
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import optional_path
from histograph.workflows.labelled import cases_to_train_on

_CPU_ENCODER = "resnet18-short"
_HELD_OUT_ONE_IN = 6
_TEACHER_SHARE = 0.2  # of the time


@dataclass(frozen=True)
class Hardening:
    """What `harden` did. Its figures are from clean slides that neither the encoder nor the grader has seen."""

    folder: Path
    classes: Classes
    metrics: Metrics
    tiles: int
    epochs: float
    minutes: float
    failures: list[Failure]


def harden(
    inputs: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    minutes: float = options.HARDENING_MINUTES,
    epsilon: Budget = "2/255",
    encoder: str | None = None,
    teacher: StrPath = options.ENCODER,
    model: ModelName = options.MODEL,
    seed: int = 0,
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
) -> Hardening:
    """Train an encoder, and then a grader, against attacks on pixels. The result is an ordinary model.

    A sixth of the patients is held out to test and calibrate it. If it is interrupted, calling it again carries on.

    Args:
        inputs: Slides, plain images, or folders of them.
        labels: A table with one label for each slide.
        out: The model folder.
        minutes: The time for all of it.
        epsilon: The largest change of a pixel in [0, 1] to train against.
        encoder: The encoder to start from: by default `resnet18-short`, or `dinov2-small` on a GPU.
        teacher: A stronger encoder to learn from, a folder of its features for these slides, or `none`.
        model: The grader's network.
        seed: Decides which patients are held out, and the order of training.

    The remaining options are those of `train` and `extract`.
    """
    started, folder, levels = time.monotonic(), Path(out), Trial(ATTACKS["pgd"], read_budget(epsilon)).levels
    if not 0 < minutes < 1e6 or seed < 0:
        raise UsageError(f"--minutes is {minutes} and --seed is {seed}. Give a time above 0, and a seed of 0 or more.")
    # The summary head and the whole-image vector cannot be trained against the attacker, who would go through them.
    settings = replace(choose_settings(model, "default", summary_head=False), whole_image=False)
    tiler, runtime = (
        Tiler(TilingSettings(mpp, tile, slide_mpp=slide_mpp), optional_path(mask)),
        settle_runtime(runtime, "auto"),
    )
    files, failures = gather(inputs, SLIDE_SUFFIXES)
    table = read_labels(labels, label_column, patient_column, None, files)
    matching = table.match(files)
    matching.log_leftovers()
    cases = cases_to_train_on(table, matching, class_order, without_benign, duplicates)
    base = find_encoder(encoder or (options.ENCODER if runtime == "cuda" else _CPU_ENCODER), optional_path(weights))
    if hardened_on(base.entry.repository, base.weights_hash).slides:
        raise UsageError(
            f"{encoder} is hardened already, on slides that might now test it. Start from a published encoder."
        )

    with exclusive_folder(folder):
        sources = _sources({name: files[name] for name in cases}, tiler, failures)
        described = [
            (name, cases[name].label, cases[name].keys(name), s.sha256, s.mask_sha256) for name, s in sources.items()
        ]
        run = hash_values(
            described, class_order, base.identity, str(teacher), asdict(tiler.settings), levels, minutes, seed
        )
        work = generated_folder(folder / ".progress") / run[:16]
        if work.exists():
            log.info("Resuming an interrupted run")
        clock = Clock(60 * minutes, work / "seconds", started)
        classes = checked_classes([cases[name].label for name in sources], table, class_order)
        seen = _not_held_out(cases, sources, classes, seed)
        bank = Bank(
            tiler,
            base.entry.preprocessing,
            find_teacher(str(teacher), tiler, runtime, clock, len(seen), work),
            len(seen),
            work / "tiles",
        )
        tiles = fill_bank(bank, {name: files[name] for name in seen}, clock, failures, work)
        lessons = Lessons.of(
            list(tiles.values()), np.array([classes.index(cases[name].label) for name in tiles]), classes
        )

        with torch.random.fork_rng(devices=[]):
            seed_torch(seed)
            half = offered_precisions(runtime)[0] == "bf16"
            student = Student(
                build_network(base), len(classes.names), tile, levels, "cuda" if runtime == "cuda" else "cpu", half
            )
            progress, threat = train_in_time(student, lessons, len(sources), clock, seed, work)
        saw = HardenedOn(
            list(tiles),
            sorted({key for name in tiles for key in patient_keys(name, cases[name].patient)}),
            [sources[name].sha256 for name in tiles],
        )
        hardened = _store(student, base, saw, folder)

        slides = {name: files[name] for name in sources if name in tiles or name not in seen}
        extraction = extract_slides(
            slides, work / "features", settle_extractor(hardened, tiler, slides, work / "features", "auto", runtime)
        )
        ready = {name: extraction.file(name) for name in sorted(extraction.extracted + extraction.unchanged)}
        loaded, recipe, unreadable = load_slides(ready, {name: cases[name] for name in ready}, Declaration(), folder)
        failures += extraction.failures + unreadable
        dataset = Dataset(loaded, classes, recipe, (table.column, table.patient_column))
        is_held_out = np.array([slide.id not in tiles for slide in loaded])
        if not is_held_out.any():
            raise HistographError(f"None of the held-out slides can be read. The last: {failures[-1]}")
        clock.keep()
        grading = work / hash_values(dataset.identity, asdict(settings))[:16]
        grader, tested = train_hardened_grader(dataset, is_held_out, settings, threat, seed, grading)
        count = sum(len(each.pixels) for each in tiles.values())
        record = {"levels": levels, "from": base.entry.name, "tiles": count, "steps": progress.steps}
        metrics = _write(grader, tested, dataset, is_held_out, record, folder)
        for stale in {work.parent, *encoder_folders(folder)} - {encoder_folder(folder, hardened.weights_hash)}:
            shutil.rmtree(stale)
    return Hardening(folder, classes, metrics, count, progress.tiles / count, clock.spent / 60, failures)


def _sources(files: dict[str, Path], tiler: Tiler, failures: list[Failure]) -> dict[str, Source]:
    sources = {}
    for name, path in files.items():
        try:
            sources[name] = Source.of(path, mask=tiler.mask_for(name))
        except InputError as error:
            failures.append(error.as_failure())
    return sources


def _not_held_out(cases: dict[str, Case], sources: dict[str, Source], classes: Classes, seed: int) -> list[str]:
    groups = group_by_shared_keys([[s.sha256, *cases[name].keys(name)] for name, s in sources.items()])
    if len(set(groups)) < _HELD_OUT_ONE_IN:
        raise UsageError(f"{len(set(groups))} patients are too few to hold out one in {_HELD_OUT_ONE_IN}. Add slides.")
    if anonymous := sum(cases[name].patient is None for name in sources):
        log.warning("%d slides have no patient id, so each counts as a patient of its own", anonymous)
    folds = assign_folds(
        np.array([classes.index(cases[name].label) for name in sources]), groups, _HELD_OUT_ONE_IN, seed
    )
    return [name for name, fold in zip(sources, folds, strict=True) if fold]


def find_teacher(name: str, tiler: Tiler, runtime: RuntimeName, clock: Clock, slides: int, work: Path) -> Teacher:
    if name.casefold() == "none":
        return no_teacher
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        stored, _ = gather(name, FEATURE_SUFFIXES)
        return stored_teacher(lambda slide: read_bag(stored[slide]) if slide in stored else None)
    extractor = settle_extractor(find_encoder(name), tiler, {}, work, "auto", runtime)
    return timed_teacher(extractor, _TEACHER_SHARE * clock.budget / slides)


def _store(student: Student, base: Encoder, saw: HardenedOn, folder: Path) -> Encoder:
    weights = safetensors.torch.save(student.network.weights())
    place = encoder_folder(folder, hashlib.sha256(weights).hexdigest())
    write_hardened(place, base.entry, weights, saw)
    return find_encoder(str(place))


def _write(
    grader: Grader, tested: HeldOut, dataset: Dataset, is_held_out: Mask, record: object, folder: Path
) -> Metrics:
    labels, groups, classes = dataset.labels[is_held_out], dataset.groups[is_held_out], dataset.classes
    metrics = measure(labels, tested.predictions, tested.probabilities, groups, classes.ordered)
    grader.save(folder)
    held_out = [dataset.slides[row].id for row in np.flatnonzero(is_held_out)]
    split = {"method": "patients held out from the encoder and the grader", "held_out": held_out}
    write_metrics(folder / "metrics.json", metrics, classes, split=split, hardening=record)
    write_json(folder / "curves.json", [each.curve for each in tested.fitted])
    write_training_page(folder, folder / TRAINING_PAGE)
    (folder / "cross_validation.csv").unlink(missing_ok=True)  # of a model that `train` once wrote here
    return metrics
