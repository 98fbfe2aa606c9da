"""`harden`."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from histograph import options
from histograph.arrays import Mask
from histograph.cohort.classes import Classes
from histograph.cohort.labels import Case, checked_classes, read_labels
from histograph.cohort.patients import Identity, group_patients
from histograph.cohort.seen import HARDENED, Seen
from histograph.cohort.splits import assign_folds
from histograph.discovery import FEATURE_SUFFIXES, SLIDE_SUFFIXES, named_paths
from histograph.encoders.encoder import Encoder, find_encoder
from histograph.encoders.hardened import CONFIG_FILE, RECORD_KEY, WEIGHTS_FILE, encoder_folder, hardened_config
from histograph.encoders.networks import build_network
from histograph.encoders.runtime import offered_precisions, settle_runtime
from histograph.errors import Failure, HistographError, InputError, UsageError, name_a_few
from histograph.features.extraction import extract_slides
from histograph.features.extractor import settle_extractor
from histograph.features.local_encoders import is_path
from histograph.features.reading import read_bag
from histograph.features.recipe import Declaration
from histograph.features.source import Source
from histograph.features.tiler import Tiler
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.metrics import Metrics, measure
from histograph.grading.model_folder import ModelFolder
from histograph.grading.optimisation import seed_torch
from histograph.grading.settings import choose_settings
from histograph.options import Budget, Inputs, ModelName, RuntimeName, StrPath
from histograph.outputs import OutputFolder
from histograph.progress import log
from histograph.reports.training_files import write_cohort, write_figures, write_held_out
from histograph.robustness.attacks.table import ATTACKS
from histograph.robustness.hardening.bank import Bank, Teacher, no_teacher, stored_teacher, timed_teacher
from histograph.robustness.hardening.clock import Clock
from histograph.robustness.hardening.grader import train_hardened_grader
from histograph.robustness.hardening.lessons import Lessons
from histograph.robustness.hardening.schedule import fill_bank, train_in_time
from histograph.robustness.hardening.student import Student
from histograph.robustness.trials import Trial, read_budget
from histograph.slides.masks import mask_files
from histograph.slides.tiling import TilingSettings
from histograph.storage import hash_values
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import optional_path
from histograph.workflows.labelled import cases_to_train_on

_CPU_ENCODER = "resnet18-short"
_HELD_OUT_ONE_IN = 6
_TEACHER_SHARE = 0.2  # of the time


@dataclass(frozen=True)
class Hardening:
    """What `harden` did. Its figures are from clean slides that neither trained nor calibrated what graded them."""

    folder: Path
    results: Path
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
    results: StrPath | None = None,
    overwrite: bool = False,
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
        encoder: The encoder to start from: by default `resnet18-short`, or `dinov2-small-short` on a GPU.
        teacher: A stronger encoder to learn from, a folder of its features for these slides, or `none`.
        model: The grader's network.
        seed: Decides which patients are held out, and the order of training.

    The remaining options are those of `train` and `extract`.
    """
    started, levels = time.monotonic(), Trial(ATTACKS["pgd"], read_budget(epsilon)).levels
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
    if base.hardened_on:
        raise UsageError(
            f"{weights or encoder} is hardened already, on slides that might now test it. Start from a published one."
        )

    folder = ModelFolder.of(
        out, results, overwrite, [*files.values(), *named_paths(labels), duplicates, *mask_files(mask)]
    )
    with folder.locked(), ExitStack() as held:
        sources = _sources({name: files[name] for name in cases}, tiler, failures)
        identities = {name: cases[name].identity(name, [source.sha256]) for name, source in sources.items()}
        described = [(cases[name].label, identities[name].keys, s.mask_sha256) for name, s in sources.items()]
        choices = class_order, base.identity, str(teacher), asdict(tiler.settings), levels, minutes, seed, model
        run = hash_values(described, *choices)[:32]
        work = held.enter_context(folder.training(run)) / run
        if work.exists():
            log.info("Resuming an interrupted run")
        clock = Clock(60 * minutes, work / "seconds", started)
        classes = checked_classes([cases[name].label for name in sources], table, class_order)
        seen = _not_held_out(cases, identities, classes, seed)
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
        hardened = _store(student, base, Seen.of(HARDENED, [identities[name] for name in tiles]), folder.model)
        slides = {name: files[name] for name in sources if name in tiles or name not in seen}
        extraction = extract_slides(
            slides, work / "features", settle_extractor(hardened, tiler, slides, work / "features", "auto", runtime)
        )
        ready = {name: extraction.file(name) for name in sorted(extraction.extracted + extraction.unchanged)}
        loaded, recipe, unreadable = load_slides(ready, {name: cases[name] for name in ready}, Declaration(), work)
        failures += extraction.failures + unreadable
        dataset = Dataset(loaded, classes, recipe, (table.column, table.patient_column))
        is_held_out = _still_held_out(dataset, np.array([slide.id in tiles for slide in loaded]), failures)
        clock.keep()
        grading = work / hash_values(dataset.content_hash, asdict(settings))[:16]
        grader, tested, fold_of = train_hardened_grader(dataset, is_held_out, settings, threat, seed, run, grading)
        graded = dataset.labels[is_held_out], tested.predictions[is_held_out], tested.probabilities[is_held_out]
        metrics = measure(*graded, dataset.patients[is_held_out], classes)
        count, origin = sum(len(each.pixels) for each in tiles.values()), base.entry.name
        record = {
            "levels": levels,
            "from": None if is_path(origin) else origin,
            "tiles": count,
            "steps": progress.steps,
        }
        split = {"method": "held out from the encoder, the grader and their own calibration"}
        folder.save(grader, {})
        write_figures(folder, dataset, tested, metrics, split=split, hardening=record)
        write_held_out(folder, "held_out.csv", dataset, tested, fold_of)
        write_cohort(folder, dataset, matching.without_label, failures)
    places = folder.model.path, folder.results.path
    return Hardening(*places, classes, metrics, count, progress.tiles / count, clock.spent / 60, failures)


def _sources(files: dict[str, Path], tiler: Tiler, failures: list[Failure]) -> dict[str, Source]:
    sources = {}
    for name, path in files.items():
        try:
            sources[name] = Source.of(path, mask=tiler.mask_for(name))
        except InputError as error:
            failures.append(error.as_failure())
    return sources


def _not_held_out(cases: dict[str, Case], slides: dict[str, Identity], classes: Classes, seed: int) -> list[str]:
    patients = group_patients(list(slides.values()))
    if patients.count < _HELD_OUT_ONE_IN:
        raise UsageError(f"{patients} are too few to hold out one in {_HELD_OUT_ONE_IN}. Add slides.")
    if anonymous := np.count_nonzero(~patients.is_named):
        log.warning("%d slides have no patient id, so each counts as a patient of its own", anonymous)
    labels = np.array([classes.index(cases[name].label) for name in slides])
    folds = assign_folds(labels, patients.groups, _HELD_OUT_ONE_IN, seed)
    return [name for name, fold in zip(slides, folds, strict=True) if fold]


def _still_held_out(dataset: Dataset, is_learnt: Mask, failures: list[Failure]) -> Mask:
    """Likely duplicates show only now that there are features. One of a slide that was learnt tests nothing."""
    is_held_out = ~np.isin(dataset.groups, dataset.groups[is_learnt])
    if alike := [dataset.slides[row].id for row in np.flatnonzero(~is_held_out & ~is_learnt)]:
        log.warning("Not held out after all, as they look like duplicates of training slides: %s", name_a_few(alike))
    if not is_held_out.any():
        why = "Give patient ids, or another --seed." if alike else f"The last: {failures[-1]}"
        raise HistographError(f"None of the held-out slides can be used. {why}")
    return is_held_out


def find_teacher(name: str, tiler: Tiler, runtime: RuntimeName, clock: Clock, slides: int, work: Path) -> Teacher:
    if name.casefold() == "none":
        return no_teacher
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        stored, _ = gather(name, FEATURE_SUFFIXES)
        return stored_teacher(lambda slide: read_bag(stored[slide]) if slide in stored else None)
    extractor = settle_extractor(find_encoder(name), tiler, {}, work, "auto", runtime)
    return timed_teacher(extractor, _TEACHER_SHARE * clock.budget / slides)


def _store(student: Student, base: Encoder, saw: Seen, model: OutputFolder) -> Encoder:
    weights = safetensors.torch.save(student.network.weights(), {RECORD_KEY: saw.as_json()})
    name = encoder_folder(Path(), hashlib.sha256(weights).hexdigest())
    model.write(f"{name}/{WEIGHTS_FILE}", weights)
    model.write(f"{name}/{CONFIG_FILE}", json.dumps(hardened_config(base.entry), indent=1).encode())
    return find_encoder(str(model.path / name))
