"""`audit`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.labels import Case
from histograph.cohort.names import patient_keys
from histograph.cohort.splits import group_by_shared_keys
from histograph.discovery import generated_folder
from histograph.errors import Failure, InputError
from histograph.features.recipe import Declaration
from histograph.grading.grader import Grader
from histograph.grading.overlap import TrainingSet
from histograph.grading.stored import StoredGrader
from histograph.options import Budget, Inputs, RuntimeName, Scheduler, StrPath, listed
from histograph.progress import log, progress_bar, seconds_of
from histograph.reports.audits import write_audit
from histograph.reports.pages import Exhibit
from histograph.robustness.auditing import Logbook, is_unbounded, plan_audit
from histograph.robustness.budgets import Effort
from histograph.robustness.findings import Check, Findings, Row
from histograph.robustness.forecast import Forecast, announce
from histograph.robustness.judge import Outcome, Subject
from histograph.robustness.trials import Openings, Trial, read_budget
from histograph.robustness.victims import GraderVictim, verdict_of
from histograph.storage import hash_values
from histograph.workflows.arena import Arena, has_pixels, open_arena
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.labelled import cases_to_test, table_for
from histograph.workflows.slide_audit import Assignment, SlideAudit

_SLIDES_DRAWN = 3


@dataclass(frozen=True)
class Audit:
    """What `audit` found."""

    folder: Path
    rows: list[Row]
    checks: list[Check]
    cross_validated: int
    """How many slides were in training, and were graded by the one member that never saw them."""
    failures: list[Failure]


def audit(
    model: StrPath,
    inputs: Inputs,
    *,
    labels: Inputs,
    out: StrPath,
    attack: Sequence[str] = (),
    epsilon: Sequence[Budget] = (),
    steps: int = options.STEPS,
    restarts: int = options.RESTARTS,
    queries: int = options.QUERIES,
    tiles: int | None = None,
    seed: int = 0,
    label_column: str | None = None,
    patient_column: str | None = None,
    slide_mpp: float | None = None,
    mask: StrPath | None = None,
    weights: StrPath | None = None,
    runtime: RuntimeName = "auto",
    encoder: str | None = None,
    mpp: float | None = None,
    scheduler: Scheduler | None = None,
) -> Audit:
    """Measure a model under attack, and write `audit.csv`, `worst-cases.csv` and `audit.html` to `out`.

    Outcomes are kept in `out`, so a second call runs only what is new or was interrupted.

    Args:
        model: The folder that `train` or `harden` wrote.
        inputs: Slides or images. Feature files allow the graph-level attacks only.
        labels: The table of true labels.
        out: The folder for the results.
        attack: In place of all that are possible. Each is `NAME[:TARGET][@BUDGET,...]`, as in `pgd:benign@2/255`.
        epsilon: The budgets of the attacks on pixels.
        scheduler: As for `extract`.

    `steps` to `seed` are those of `attack`, and the rest those of `evaluate`.
    """
    folder, home, effort = Path(out), Path(model), Effort(steps, restarts, queries, tiles, seed)
    stored = StoredGrader.open(home)
    grader = stored.grader
    files, failures = gather(inputs)
    matching, truth, mislabelled = cases_to_test(
        grader.card, files, table_for(grader.card, files, labels, label_column, patient_column)
    )
    files, whole = {name: files[name] for name in truth}, GraderVictim.of(grader)
    epsilons = [read_budget(each) for each in listed(epsilon)]
    openings = Openings(whole.classes, has_pixels(files), whole.reads_edges, whole.safeguards is not None)
    plan_audit(listed(attack), epsilons, openings)  # to refuse a wrong call before any slide is read
    follower = RecipeFollower(grader.card.recipe, home, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime)

    with open_arena(follower, files, failures + mislabelled, folder, scheduler) as arena:
        fair = _HeldOutFolds(grader, home, matching.cases)
        found = dict(
            arena.each(
                lambda s: (fair.fold_for(s, str(files[s.bag.id])), s.bag.fingerprints, s.bag.coords is not None),
                truth,
            )
        )
        folds = {name: fold for name, (fold, _, _) in found.items()}
        seen = sum(fold is not None for fold in folds.values())  # the safeguards know them all, so are left out
        openings = replace(
            openings, safeguards=openings.safeguards and not seen, two_classes=len({truth[n] for n in found}) > 1
        )
        trials = plan_audit(listed(attack), epsilons, openings)
        cohort = hash_values([(name, truth[name], prints) for name, (_, prints, _) in found.items()])
        logbook = Logbook(
            generated_folder(folder / ".outcomes"), hash_values(stored.card_sha256, bool(seen)), cohort, effort
        )
        extractor = arena.workshop.settle() if has_pixels(files) else None
        work = SlideAudit(stored, not seen, arena.follower, extractor, None, arena.workshop.scratch, trials, logbook)
        outcomes, exhibits = _run(arena, work, folds, truth)

        ids = list(outcomes)
        groups = group_by_shared_keys(
            [found[name][1] + patient_keys(name, matching.cases[name].patient) for name in ids]
        )
        by_trial = {trial: [outcomes[name][index] for name in ids] for index, trial in enumerate(trials)}
        findings = Findings(
            home.resolve().name,
            whole.classes,
            ids,
            np.array([truth[n] for n in ids]),
            groups,
            by_trial,
            all(placed for _, _, placed in found.values()),
        )
        write_audit(folder, findings, exhibits, _notes(len(ids), seen, effort, has_pixels(files)))
    for check in findings.checks:
        if not check.holds:
            log.warning("A check fails, so the figures of this attack may flatter. %s", check.claim)
    return Audit(folder, findings.rows, findings.checks, seen, arena.failures)


class _HeldOutFolds:
    """A new slide is graded by the whole model, and one that it was trained on by the member that held it out."""

    def __init__(self, grader: Grader, home: Path, cases: dict[str, Case]) -> None:
        self._cases, self._training = cases, TrainingSet(grader.card.trained_on)
        self._fingerprints = set(grader.card.trained_on.fingerprints)
        self._fold_of: dict[str, int] = {}
        with suppress(OSError, ValueError, KeyError):
            self._fold_of = json.loads((home / "metrics.json").read_bytes())["split"]["fold_of"]

    def fold_for(self, subject: Subject, source: str) -> int | None:
        name, fingerprints = subject.bag.id, subject.bag.fingerprints
        try:
            self._training.refuse_if_seen(source, name, self._cases[name].patient, fingerprints)
        except InputError:
            if name not in self._fold_of or self._fingerprints.isdisjoint(fingerprints):
                raise
            return self._fold_of[name]
        return None


def _run(
    arena: Arena, work: SlideAudit, folds: dict[str, int | None], truth: dict[str, int]
) -> tuple[dict[str, list[Outcome]], list[Exhibit]]:
    trials, workers = work.trials, arena.follower.workers
    pending = dict(arena.each(lambda s: (work.logbook.pending(s, trials), len(s.bag.features)), truth))
    if any(trial.attack.uses == "cohort" for left, _ in pending.values() for trial in left):
        classes = len(work.model.grader.card.classes.names)
        work = replace(work, surrogate=arena.surrogate(lambda s: truth[s.bag.id], truth, classes))

    names = list(pending)
    drawn = names[len(names) // (2 * _SLIDES_DRAWN) :: max(len(names) // _SLIDES_DRAWN, 1)][:_SLIDES_DRAWN]
    nearest_usual = sorted(trials, key=lambda trial: -abs(trial.budget - trial.attack.budget))
    shown = list({trial.name: trial for trial in nearest_usual if not is_unbounded(trial)}.values())
    slides = {
        name: Assignment(
            name, arena.features[name], arena.inputs[name], truth[name], folds[name], shown * (name in drawn)
        )
        for name in names
    }
    outcomes, pictures = {}, defaultdict(list)
    with progress_bar("Auditing", sum(len(left) for left, _ in pending.values()), "attacks") as bar:
        if not workers.are_elsewhere:
            work = replace(work, on_trial=bar.update)
            _announce(work, arena.subject(names[0], None), folds[names[0]], list(pending.values()))
        for name, result in workers.each(work, slides):
            if isinstance(result, InputError):
                arena.fail(name, result)
                continue
            outcomes[name], files = result
            for trial, file in files.items():
                outcome = outcomes[name][trials.index(trial)]
                pictures[trial].append((outcome.after.predicted != outcome.before.predicted, file))
            bar.update(len(pending[name][0]) * workers.are_elsewhere)
    exhibits = [
        Exhibit(max(pictures[t])[1].read_bytes(), f"{t.name} at {t.spelt_budget}") for t in trials if t in pictures
    ]
    return {name: outcomes[name] for name in names if name in outcomes}, exhibits


def _announce(work: SlideAudit, first: Subject, fold: int | None, pending: list[tuple[list[Trial], int]]) -> None:
    if count := sum(len(left) for left, _ in pending):
        victim = work.victim(fold)
        forecast = Forecast(work.workshop, work.logbook.effort, seconds_of(lambda: verdict_of(victim, first.sample)))
        least, most = np.sum([forecast.seconds(*each) for each in pending], axis=0)
        announce(f"{count} attacks on {len(pending)} slides", least, most, "the longer the better the model holds")


def _notes(slides: int, seen: int, effort: Effort, pixels: bool) -> str:
    notes = [f"{slides} slides. Iterative attacks take up to {effort.restarts} runs of {effort.steps} steps."]
    notes += [f"At most {effort.tiles} tiles of a slide may change."] * bool(effort.tiles)
    notes += [
        f"{seen} slides were in training; each is graded by the one member that never saw it, without the safeguards."
    ] * bool(seen)
    notes.append(
        f"The black box has {effort.queries} queries. Attacked pixels are graded after being stored and read back."
        if pixels
        else "The inputs are feature files, so pixels were not attacked."
    )
    return " ".join([*notes, "A stronger attack than these may exist."])
