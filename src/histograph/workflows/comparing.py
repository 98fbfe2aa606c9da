"""`compare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.labels import checked_classes, read_labels
from histograph.discovery import named_paths
from histograph.errors import Failure, HistographError, UsageError
from histograph.features.recipe import Declaration
from histograph.grading.batch import Batch, Sample, within_memory
from histograph.grading.dataset import load_slides
from histograph.grading.member import Member
from histograph.grading.models import NETWORKS
from histograph.grading.settings import Settings
from histograph.options import Budget, Contender, Inputs, Precision, Preset, RuntimeName, StrPath, listed
from histograph.outputs import OutputFolder
from histograph.progress import progress_bar, seconds_of
from histograph.reports.audits import COMPARISON_FILES, write_comparison
from histograph.robustness.attacks.table import ATTACKS, EPSILON
from histograph.robustness.budgets import Effort
from histograph.robustness.comparison import Cell, Experiment, contender_settings, over_seeds
from histograph.robustness.forecast import Forecast, announce
from histograph.robustness.judge import Judge, Subject
from histograph.robustness.retraining import FOLDS, Retrainer
from histograph.robustness.trials import Openings, Trial, read_budget, read_trials
from histograph.slides.masks import mask_files
from histograph.storage import hash_values, write_bytes
from histograph.workflows.arena import Arena, has_pixels, open_arena
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower, planned_recipe
from histograph.workflows.labelled import cases_to_train_on, load_dataset

_FEWEST_EPOCHS = 0.3  # of the most, with early stopping


@dataclass(frozen=True)
class Comparison:
    """What `compare` found."""

    folder: Path
    cells: list[Cell]
    failures: list[Failure]


def compare(
    inputs: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    model: Sequence[Contender] = options.CONTENDERS,
    attack: Sequence[str] = (),
    epsilon: Budget | None = None,
    share: Sequence[Budget] = options.SHARES,
    seeds: int = options.SEEDS,
    preset: Preset = "default",
    epochs: int | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    class_order: Sequence[str] | None = None,
    without_benign: bool = False,
    duplicates: StrPath | None = None,
    encoder: str | None = None,
    weights: StrPath | None = None,
    mpp: float | None = None,
    tile: int | None = None,
    views: int = 1,
    whole_image_only: bool = False,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    precision: Precision = "auto",
    runtime: RuntimeName = "auto",
) -> Comparison:
    """Train models on cohorts of which a share is attacked, and write `compare.csv`, `runs.csv` and `compare.html`.

    Features, attacked features and finished runs are kept in `out`, so a second call does only what is new.

    Args:
        inputs: Slides or images. Feature files allow the graph-level attacks only.
        labels: The table of true labels.
        out: The folder for the results.
        model: The models to compare. `default` is what `train` makes, with its summary head.
        attack: Each is `NAME[@BUDGET,...]`. By default the paper's two, and white-box `edges` beside them.
        epsilon: The budget of the attacks on pixels.
        share: The shares of slides that are attacked.
        seeds: How many runs. Each tests on another fifth of the patients or, above 5, on a smaller part.

    The remaining options are those of `train` and `extract`.
    """
    folder, effort = Path(out), Effort()
    models: dict[str, Settings] = {name: contender_settings(name, preset, epochs) for name in listed(model)}
    shares = sorted({read_budget(each) for each in listed(share)})
    files, failures = gather(inputs)
    table = read_labels(labels, label_column, patient_column, None, files)
    matching = table.match(files)
    matching.log_leftovers()
    cases = cases_to_train_on(table, matching, class_order, without_benign, duplicates)
    output = OutputFolder.of(
        folder, "compare", [*files.values(), *named_paths(labels), duplicates, *mask_files(mask), weights]
    )
    output.check(*COMPARISON_FILES)
    files, attacked = {name: files[name] for name in cases}, output.working("attacked")

    reads_edges = any(NETWORKS[settings.model].reads_edges for settings in models.values())
    named = listed(attack) or ["meta-gradient", "edges"] * reads_edges + ["resnet-fgsm"] * has_pixels(files)
    usual = {name: [read_budget(epsilon)] for name, each in ATTACKS.items() if epsilon and each.unit is EPSILON}
    trials = list(dict.fromkeys(trial for written in named for trial in read_trials(written, usual)))
    if not trials or not models:
        raise UsageError("There is nothing to compare. Name a --model, and an --attack that it is open to.")
    classes = checked_classes([case.label for case in cases.values()], table, class_order)
    for trial in trials:
        trial.require_possible(Openings(classes, has_pixels(files), reads_edges))

    plan = planned_recipe(files, encoder, mpp, tile, views, whole_image_only)
    declared = Declaration(encoder, mpp)
    follower = RecipeFollower(
        plan, folder, declared, slide_mpp, mask, weights, runtime, precision=precision, binding=False
    )
    with open_arena(follower, files, failures, folder) as arena:
        declared = Declaration(encoder) if has_pixels(files) else declared
        dataset, unreadable = load_dataset(arena.features, cases, table, class_order, declared, arena.workshop.scratch)
        ids = [slide.id for slide in dataset.slides]
        retrainer = Retrainer(dataset, output.working("runs"), max(FOLDS, seeds))
        experiment = Experiment(
            retrainer,
            models,
            trials,
            shares,
            seeds,
            effort,
            arena.workshop,
            lambda row, label: arena.subject(ids[row], label),
        )
        pending = list(experiment.pending())
        shared = {
            trial
            for _, trial, _ in pending
            if trial and trial.attack.unit.surface == "pixels" and not trial.attack.is_adaptive
        }
        _announce(experiment, pending, {trial: _missing(experiment, trial, attacked) for trial in shared})
        stored = {trial: _attacked_once(arena, experiment, trial, attacked) for trial in shared}
        with progress_bar("Comparing", len(pending), "models and attacks") as bar:
            runs = experiment.run(stored, bar.update)
        cells = over_seeds(runs)
        notes = (
            f"{len(ids)} slides, {preset} preset. Each cell is accuracy / kappa: the mean and standard deviation of "
            f"{seeds} seed(s), each tested on another of {retrainer.folds} folds of the {dataset.patients.unit}. "
            "The paper's attacks get no labels "
            "for test slides. For white-box attacks on pixels, audit a trained model."
        )
        write_comparison(output, runs, cells, trials, notes)
    return Comparison(folder, cells, arena.failures + unreadable)


def _feature_files(experiment: Experiment, trial: Trial, folder: Path) -> dict[str, Path]:
    """Where the features of each attacked slide are kept."""
    slides = [experiment.retrainer.dataset.slides[row] for row in experiment.attacked_rows(max(experiment.shares))]
    attack = experiment.describe(trial)
    return {s.id: folder / hash_values(attack, s.fingerprints)[:32] / f"{s.id}.h5" for s in slides}


def _missing(experiment: Experiment, trial: Trial, folder: Path) -> list[str]:
    return [name for name, path in _feature_files(experiment, trial, folder).items() if not path.exists()]


def _attacked_once(arena: Arena, experiment: Experiment, trial: Trial, folder: Path) -> dict[int, Sample]:
    """An attack on pixels that consults no model serves every model, share and seed."""
    files, slides = _feature_files(experiment, trial, folder), experiment.retrainer.dataset.slides
    missing = dict.fromkeys(_missing(experiment, trial, folder))

    def keep(subject: Subject) -> None:
        features = judge.tamper(subject, trial).features
        if features is None:
            arena.failures.append(
                Failure(str(subject.slide), f"{trial} left no tissue, so it counts as clean", "Lower the budget")
            )
        else:
            write_bytes(files[subject.bag.id], features.read_bytes())

    judge = Judge(arena.workshop, experiment.effort, experiment.retrainer.spread(0))
    with judge, progress_bar(f"Attacking with {trial}", len(missing), "slides") as bar:
        for _ in arena.each(keep, missing):
            bar.update()
    cases = {slide.id: slide.case for slide in slides if slide.id in files and files[slide.id].exists()}
    if not cases:
        raise HistographError(f"{trial} could be applied to no slide. The last: {arena.failures[-1]}")
    attacked = {slide.id: slide.sample for slide in load_slides(files, cases, Declaration(), arena.workshop.scratch)[0]}
    return {row: attacked[slide.id] for row, slide in enumerate(slides) if slide.id in attacked}


def _announce(
    experiment: Experiment, pending: list[tuple[int, Trial | None, str]], missing: dict[Trial, list[str]]
) -> None:
    if not pending:
        return
    dataset = experiment.retrainer.dataset
    samples, slides = dataset.samples, len(dataset.slides)
    batch = Batch.of([samples[row] for row in next(within_memory(samples, range(slides), 8))])
    tiles = round(np.mean([len(sample.x) for sample in dataset.samples]))
    seconds_a_slide = {}
    for name, settings in experiment.models.items():
        member = Member(dataset.recipe.width, len(dataset.classes.names), replace(settings, summary_head=False))
        seconds = seconds_of(lambda member=member: member(batch).sum().backward())  # type: ignore[misc]
        seconds_a_slide[name] = seconds / len(batch.x) * tiles
    forecast = Forecast(experiment.workshop, experiment.effort, max(seconds_a_slide.values()) * len(batch.sizes) / 4)
    total = sum((len(names) * np.array(forecast.seconds([t], tiles)) for t, names in missing.items()), np.zeros(2))
    attacked, trainings = len(experiment.attacked_rows(max(experiment.shares))), 0
    for _, trial, name in pending:
        settings = experiment.models[name]
        count = 1 if trial is None else 0 if trial.attack.is_adaptive else len(experiment.shares)
        epochs = settings.epochs * np.array([_FEWEST_EPOCHS if settings.patience else 1, 1])
        total, trainings = total + count * epochs * 0.8 * slides * seconds_a_slide[name], trainings + count
        if trial is not None and trial not in missing:  # on test slides alone, or once for all models
            total += attacked / 5 * np.array(forecast.seconds([trial], tiles))
    announce(f"The attacks and {trainings} trainings", total[0], total[1], "as training stops early or late")
