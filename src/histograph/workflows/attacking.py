"""`attack`."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from histograph import options
from histograph.cohort.labels import read_labels
from histograph.discovery import named_paths
from histograph.encoders.hardened import encoder_folder
from histograph.errors import Failure, InputError, UsageError
from histograph.features.recipe import Declaration
from histograph.grading.grader import Grader
from histograph.grading.metrics import grade_name
from histograph.options import Budget, Inputs, Knowledge, RuntimeName, Stage, StrPath
from histograph.outputs import OutputFolder
from histograph.reports.tables import write_records
from histograph.retrieval.searching import Searcher
from histograph.retrieval.store import RECORD_FILE, open_store
from histograph.robustness.budgets import Effort
from histograph.robustness.judge import Outcome
from histograph.robustness.trials import Openings, read_budget, read_trials
from histograph.slides.masks import mask_files
from histograph.slides.slide import Box
from histograph.workflows.arena import has_pixels, open_arena
from histograph.workflows.attack_stages import ATTACKED, PICTURES, evade, poison_and_retrain
from histograph.workflows.attack_targets import Target, archive_target, grader_target, scores_of, unseen_by
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.labelled import table_for

_TABLE = "attacks.csv"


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
    labels: Inputs | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    duplicates: StrPath | None = None,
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
    if inside := [path for path in files.values() if path.resolve().is_relative_to((folder / ATTACKED).resolve())]:
        raise InputError(inside[0], "would be overwritten by its attacked copy", "Give another --out")

    read = [*files.values(), *named_paths(labels or []), duplicates, *mask_files(mask), weights]
    (output := OutputFolder.of(folder, "attack", read)).check(_TABLE)
    output.check_generated(ATTACKED, PICTURES)
    with ExitStack() as held:
        if is_archive:
            if stage != "evasion" or trial.attack.unit.surface != "pixels":
                raise UsageError("A search is attacked through the pixels of its query. Use evasion, with pgd for one.")
            searcher = Searcher(held.enter_context(open_store(home)), k)
            table = read_labels(labels, label_column, patient_column, None, files) if labels else None
            recipe, aim = searcher.recipe, archive_target(searcher, files, table, duplicates)
        else:
            if stage == "poisoning" and labels is None:
                raise UsageError("Poisoning trains a model again, which takes --labels.")
            grader = Grader.load(home)
            if stage == "poisoning" and encoder_folder(home, grader.card.recipe.weights_sha256 or "").exists():
                raise UsageError("Poisoning a hardened model would take hardening it again. Use one that `train` made.")
            table = table_for(grader.card, files, labels, label_column, patient_column) if labels else None
            recipe, aim = grader.card.recipe, grader_target(grader, files, table, duplicates)
        has_safeguards = not is_archive and grader.safeguards is not None
        trial.require_possible(Openings(aim.classes, has_pixels(files), aim.reads_edges, has_safeguards))
        follower = RecipeFollower(recipe, home, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime)
        arena = held.enter_context(open_arena(follower, {name: files[name] for name in aim.labels}, failures, folder))
        if stage == "poisoning":
            outcomes = poison_and_retrain(arena, grader, aim, trial, effort, output)
        else:
            outcomes = evade(arena, aim, trial, effort, output)
        slides = [_describe(name, outcome, aim) for name, outcome in outcomes.items()]
        with output.file(_TABLE) as path:
            write_records(path, slides, until="probabilities_before")
        counted = outcomes if is_archive or stage == "poisoning" else unseen_by(outcomes, arena, grader, aim)
    return Attacked(folder, str(trial), slides, scores_of(counted, aim), arena.failures)


def _describe(name: str, outcome: Outcome, aim: Target) -> AttackedSlide:
    name_of, label, review = partial(grade_name, aim.classes.names), aim.labels[name], outcome.after.review
    before, after = (
        dict(zip(aim.classes.names, v.probabilities, strict=True)) for v in (outcome.before, outcome.after)
    )
    return AttackedSlide(
        name,
        None if label is None else name_of(label),
        name_of(outcome.before.predicted),
        name_of(outcome.after.predicted),
        outcome.success,
        outcome.changed,
        "; ".join(review.reasons) if review else None,
        name_of(review.vote) if review else None,
        before,
        after,
        outcome.place,
    )
