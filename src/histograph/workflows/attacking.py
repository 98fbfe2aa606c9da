"""`attack`."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.classes import Classes
from histograph.cohort.diagnoses import find_diagnoses
from histograph.cohort.labels import Case, Labels, read_labels
from histograph.discovery import generated_folder
from histograph.encoders.hardened import encoder_folder
from histograph.errors import Failure, InputError, UsageError
from histograph.features.files import rewrite_features
from histograph.features.recipe import Declaration
from histograph.grading.batch import Sample
from histograph.grading.dataset import Dataset, load_slides
from histograph.grading.grader import Grader
from histograph.grading.metrics import NO_GRADE, accuracy_and_kappa
from histograph.grading.overlap import TrainingSet
from histograph.options import Budget, Inputs, Knowledge, RuntimeName, Stage, StrPath
from histograph.progress import log, progress_bar
from histograph.reports.tables import write_records
from histograph.reports.tampering import draw_tampering, write_flips
from histograph.retrieval.items import describe, is_image
from histograph.retrieval.metrics import average_precision, majority_vote
from histograph.retrieval.searching import Query, Searcher
from histograph.retrieval.store import RECORD_FILE, open_store
from histograph.robustness.budgets import Effort, Spread
from histograph.robustness.judge import Outcome, Subject, Tampered
from histograph.robustness.retraining import Retrainer
from histograph.robustness.search_victim import SearchVictim, archive_classes
from histograph.robustness.trials import Openings, Trial, read_budget, read_trials
from histograph.robustness.victims import Goal, GraderVictim, Verdict, Victim, verdict_of
from histograph.slides.slide import Box
from histograph.storage import hash_values, write_bytes
from histograph.workflows.arena import Arena, has_pixels, open_arena, spread_of
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.labelled import cases_to_test, table_for

_ATTACKED = "attacked"


@dataclass(frozen=True)
class AttackedSlide:
    slide_id: str
    label: str | None
    before: str
    after: str
    """Empty if nothing was left to grade. For a search, the commonest label among the hits."""
    success: bool
    changed: int
    """How many tiles, edges or nodes."""
    review: str | None
    """Why the attacked slide is referred for review, if it is."""
    vote: str | None
    probabilities_before: dict[str, float]
    probabilities_after: dict[str, float]
    changed_place: Box | None
    """One of the tiles whose pixels were changed."""


@dataclass(frozen=True)
class Attacked:
    """What `attack` did. After poisoning, `slides` are the held-out ones, graded by the two retrained models."""

    folder: Path
    attack: str
    slides: list[AttackedSlide]
    scores: dict[str, tuple[float | None, float | None]]
    """Before and after, on new slides with a label: accuracy and kappa, or a search's mAP and mMV."""
    failures: list[Failure]


def attack(
    model: StrPath,
    inputs: Inputs,
    *,
    out: StrPath,
    attack: str = "pgd",
    epsilon: Budget | None = None,
    target: str | None = None,
    stage: Stage = "evasion",
    knowledge: Knowledge = "white",
    steps: int = options.STEPS,
    restarts: int = options.RESTARTS,
    queries: int = options.QUERIES,
    tiles: int | None = None,
    seed: int = 0,
    k: int = options.HITS,
    labels: StrPath | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
) -> Attacked:
    """Tamper with copies of slides, and write them with `attacks.csv` and `pictures/` to `out`.

    Args:
        model: A model, or an archive whose queries are attacked.
        inputs: Slides or images. Feature files allow the graph-level attacks only.
        out: The folder for the results. The inputs are only read.
        attack: One of `list_attacks()`.
        epsilon: The budget, in the attack's own unit: a number, or text such as `2/255` or `5%`.
        target: The class to aim at, `benign` for any benign one, or `furthest` for the grade furthest off.
            By default any wrong class.
        stage: `poisoning` attacks four fifths of the slides, trains on them, and tests on the rest.
        knowledge: What the attacker has. An attack that needs more is refused.
        steps: Of an iterative attack, in each run.
        restarts: How many runs, in all.
        queries: The black box's budget.
        tiles: Change at most this many tiles: the most influential, where the attacker can tell.
        seed: Decides all that is random.
        k: How many hits of a search are scored.
        labels: True labels. Without them, the attacker moves each slide away from its clean grade.

    The remaining options are those of `evaluate`.
    """
    folder, home, effort = Path(out), Path(model), Effort(steps, restarts, queries, tiles, seed)
    trial, *others = read_trials(attack)
    if others:
        raise UsageError("`attack` takes one budget. For several, use `audit`.")
    trial = replace(
        trial, budget=trial.budget if epsilon is None else read_budget(epsilon), target=target or trial.target
    )
    trial.require_threat_model(stage, knowledge)
    if tiles is not None and trial.attack.unit.surface not in ("pixels", "features"):
        raise UsageError(f"--tiles limits changes to pixels or features, and {trial.attack.name} makes neither.")
    is_archive = (home / RECORD_FILE).exists()
    files, failures = gather(inputs, class_folders=is_archive and labels is None)
    if inside := [path for path in files.values() if path.resolve().is_relative_to((folder / _ATTACKED).resolve())]:
        raise InputError(inside[0], "would be overwritten by its attacked copy", "Give another --out")

    with ExitStack() as held:
        if is_archive:
            if stage != "evasion" or trial.attack.unit.surface != "pixels":
                raise UsageError("A search is attacked through the pixels of its query. Use evasion, with pgd for one.")
            searcher = Searcher(held.enter_context(open_store(home)), k)
            table = read_labels(Path(labels), label_column, patient_column, None, files) if labels else None
            recipe, target_of = searcher.recipe, _archive_target(searcher, files, table)
        else:
            if stage == "poisoning" and labels is None:
                raise UsageError("Poisoning trains a model again, which takes --labels.")
            grader = Grader.load(home)
            if stage == "poisoning" and encoder_folder(home, grader.card.recipe.weights_sha256 or "").exists():
                raise UsageError("Poisoning a hardened model would take hardening it again. Use one that `train` made.")
            table = table_for(grader.card, files, labels, label_column, patient_column) if labels else None
            recipe, target_of = grader.card.recipe, _grader_target(grader, files, table, failures)
        trial.require_possible(
            Openings(
                target_of.classes,
                has_pixels(files),
                target_of.reads_edges,
                not is_archive and grader.safeguards is not None,
            )
        )
        follower = RecipeFollower(recipe, home, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime)
        arena = held.enter_context(
            open_arena(follower, {name: files[name] for name in target_of.labels}, failures, folder)
        )
        if stage == "poisoning":
            outcomes = _poison(arena, grader, target_of, trial, effort, folder)
        else:
            outcomes = _evade(arena, target_of, trial, effort, folder)
        names = [*target_of.classes.names, ""]
        slides = [
            AttackedSlide(
                name,
                None if (label := target_of.labels[name]) is None else names[label],
                names[found.before.predicted],
                names[found.after.predicted],
                found.success,
                found.changed,
                "; ".join(review.reasons) if (review := found.after.review) else None,
                names[review.vote] if review else None,
                dict(zip(target_of.classes.names, found.before.probabilities, strict=True)),
                dict(zip(target_of.classes.names, found.after.probabilities, strict=True)),
                found.place,
            )
            for name, found in outcomes.items()
        ]
        write_records(folder / "attacks.csv", slides, until="probabilities_before")
        counted = outcomes if is_archive or stage == "poisoning" else _unseen(outcomes, arena, grader, target_of)
    return Attacked(folder, str(trial), slides, _scores(counted, target_of), arena.failures)


@dataclass(frozen=True)
class _Target:
    classes: Classes
    reads_edges: bool
    spread: Spread
    cases: dict[str, Case]
    labels: dict[str, int | None]
    victim_for: Callable[[Subject], Victim]

    def presumed_label(self, subject: Subject) -> int:
        return (
            verdict_of(self.victim_for(subject), subject.sample).predicted if subject.label is None else subject.label
        )


def _grader_target(grader: Grader, files: dict[str, Path], table: Labels | None, failures: list[Failure]) -> _Target:
    victim, cases, labels = GraderVictim.of(grader), {}, dict[str, int | None].fromkeys(files)
    if table is not None:
        matching, truth, mislabelled = cases_to_test(grader.card, files, table)
        cases, labels = matching.cases, dict(truth)
        failures += mislabelled
    return _Target(victim.classes, victim.reads_edges, spread_of(grader), cases, labels, lambda _: victim)


def _archive_target(searcher: Searcher, files: dict[str, Path], table: Labels | None) -> _Target:
    classes, width = archive_classes(searcher), searcher.recipe.width
    cases = find_diagnoses(files, table, classes.names)

    def victim_for(subject: Subject) -> Victim:
        bag = subject.bag
        query = Query(bag.id, describe(bag), cases[bag.id].patient, bag.fingerprints[-1])
        return SearchVictim(
            searcher, classes, query, searcher.level_for("region" if is_image(bag) else "slide", exactly=False)
        )

    labels = {name: classes.index(case.label) if case.label else None for name, case in cases.items()}
    return _Target(classes, False, Spread(np.zeros(width), np.zeros(width) + 1), cases, labels, victim_for)


def _evade(arena: Arena, target: _Target, trial: Trial, effort: Effort, folder: Path) -> dict[str, Outcome]:
    names = [*target.classes.names, "no grade"]

    def attack_slide(subject: Subject) -> Outcome:
        outcome, tampered = judge.evade(subject, trial, target.victim_for(subject))
        _keep(subject, tampered, trial, folder)
        grades, name = (names[outcome.before.predicted], names[outcome.after.predicted]), subject.bag.id
        picture = draw_tampering(subject.sample, tampered, f"{name}, {trial}", *grades)
        write_bytes(generated_folder(folder / "pictures") / f"{name}.png", picture)
        bar.update()
        return outcome

    judge = arena.judge(effort, target.spread, target.presumed_label, target.labels, len(target.classes.names))
    with judge, progress_bar("Attacking", len(arena.features), "slides") as bar:
        return dict(arena.each(attack_slide, target.labels))


def _poison(
    arena: Arena, grader: Grader, target: _Target, trial: Trial, effort: Effort, folder: Path
) -> dict[str, Outcome]:
    """The given model is the attacker's replica. Two more are trained as it was: on clean slides, and on poisoned."""
    scratch, declared = arena.workshop.scratch, Declaration()
    cases = {name: target.cases[name] for name, _ in arena.each(lambda _: None, target.labels)}
    slides = load_slides(arena.features, cases, declared, scratch)[0]
    retrainer = Retrainer(Dataset(slides, target.classes, grader.card.recipe), scratch)
    seen, tested = retrainer.split(effort.seed)
    row_of = {slides[row].id: row for row in seen.tolist()}
    labels = {name: target.labels[name] for name in row_of}

    def poison(subject: Subject) -> Sample | None:
        tampered = judge.tamper(subject, trial, target.victim_for(subject))
        _keep(subject, tampered, trial, folder)
        bar.update()
        return tampered.sample

    judge = arena.judge(effort, target.spread, target.presumed_label, labels, len(target.classes.names))
    with judge, progress_bar("Poisoning", len(labels), "slides") as bar:
        altered = {row_of[name]: sample for name, sample in arena.each(poison, labels) if sample is not None}
    clean, poisoned = (
        retrainer.train(grader.card.settings, effort.seed, each, hash_values(str(trial))) for each in ({}, altered)
    )
    outcomes = {}
    for slide in (slides[row] for row in tested):
        goal = Goal.of(target.classes, target.labels[slide.id] or 0, trial.target)
        before, after = verdict_of(clean, slide.sample), verdict_of(poisoned, slide.sample)
        outcomes[slide.id] = Outcome(before, after, goal is not None and goal.is_met(after), 0.0, 0)
    return outcomes


def _keep(subject: Subject, tampered: Tampered, trial: Trial, folder: Path) -> None:
    """One file for each slide, in place of any that an earlier attack left."""
    place, name, sample = generated_folder(folder / _ATTACKED), subject.bag.id, tampered.sample or subject.sample
    if tampered.slide is not None:
        kept = tampered.slide.replace(place / tampered.slide.name)
    elif trial.attack.unit.surface == "edges":
        write_flips(kept := place / f"{name}.csv", subject.sample, sample)
    else:
        arrays = {"features": sample.x, "whole_image": sample.whole_image, "texture": sample.texture}
        datasets = {name: values.numpy() for name, values in arrays.items() if values is not None}
        rewrite_features(subject.bag.path, kept := place / f"{name}.h5", datasets | {"coords": sample.coords})
    for suffix in {".tiff", ".png", ".csv", ".h5"} - {kept.suffix}:
        (place / f"{name}{suffix}").unlink(missing_ok=True)


def _unseen(outcomes: dict[str, Outcome], arena: Arena, grader: Grader, target: _Target) -> dict[str, Outcome]:
    training, unseen = TrainingSet(grader.card.trained_on), {}
    for name in outcomes.keys() & target.cases.keys():
        with suppress(InputError):
            training.refuse_if_seen(name, name, target.cases[name].patient, arena.subject(name, None).bag.fingerprints)
            unseen[name] = outcomes[name]
    if target.cases and len(unseen) < len(outcomes):
        log.warning(
            "%d slides are left out of the figures, as the model was trained on them", len(outcomes) - len(unseen)
        )
    return unseen


def _scores(outcomes: dict[str, Outcome], target: _Target) -> dict[str, tuple[float | None, float | None]]:
    known = {name: label for name in outcomes if (label := target.labels[name]) is not None}
    if not known:
        return {}
    truth, classes = np.array(list(known.values())), target.classes

    def figures(verdicts: list[Verdict]) -> dict[str, float | None]:
        if verdicts[0].hits is None:
            predictions = np.array([verdict.predicted for verdict in verdicts])
            return dict(
                zip(
                    ("accuracy", "kappa"),
                    accuracy_and_kappa(truth, predictions, len(classes.names), classes.ordered),
                    strict=True,
                )
            )
        hits = [np.array([verdict.hits or [NO_GRADE]]) for verdict in verdicts]
        return {
            name: float(np.mean([score(label[None], found) for label, found in zip(truth, hits, strict=True)]))
            for name, score in (("mAP", average_precision), ("mMV", majority_vote))
        }

    before, after = (
        figures([outcomes[name].before for name in known]),
        figures([outcomes[name].after for name in known]),
    )
    return {name: (before[name], after[name]) for name in before}
