"""`audit`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histograph import options
from histograph.cohort.patients import Patients
from histograph.cohort.seen import not_counted
from histograph.discovery import named_paths
from histograph.errors import Failure, HistographError, InputError
from histograph.features.recipe import Declaration
from histograph.grading.overlap import Candidate, Overlap, find_overlap
from histograph.grading.stored import StoredGrader
from histograph.options import Budget, Inputs, RuntimeName, Scheduler, StrPath, listed
from histograph.outputs import OutputFolder
from histograph.progress import log, progress_bar, seconds_of
from histograph.reports.audits import AUDIT_FILES, write_audit
from histograph.reports.pages import Exhibit
from histograph.robustness.auditing import Logbook, is_unbounded, plan_audit
from histograph.robustness.budgets import Effort
from histograph.robustness.findings import Check, Findings, Row
from histograph.robustness.forecast import Forecast, announce
from histograph.robustness.judge import Outcome, Subject
from histograph.robustness.trials import Openings, Trial, read_budget
from histograph.robustness.victims import GraderVictim, verdict_of
from histograph.slides.masks import mask_files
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
    duplicates: StrPath | None = None,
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
    table = table_for(grader.card, files, labels, label_column, patient_column)
    matching, truth = cases_to_test(grader.card, files, table, duplicates)
    output = OutputFolder.of(
        folder, "audit", [*files.values(), *named_paths(labels), duplicates, *mask_files(mask), weights]
    )
    output.check(*AUDIT_FILES)
    files, whole = {name: files[name] for name in truth}, GraderVictim.of(grader)
    epsilons = [read_budget(each) for each in listed(epsilon)]
    openings = Openings(whole.classes, has_pixels(files), whole.reads_edges, whole.safeguards is not None)
    plan_audit(listed(attack), epsilons, openings)  # to refuse a wrong call before any slide is read
    follower = RecipeFollower(grader.card.recipe, home, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime)

    with open_arena(follower, files, failures, folder, scheduler) as arena:
        found = dict(
            arena.each(lambda s: (Candidate.of(s.bag, matching.cases[s.bag.id]), s.bag.coords is not None), truth)
        )
        overlap = find_overlap(grader, [candidate for candidate, _ in found.values()])
        folds = _folds(arena, overlap, list(found))
        seen = sum(fold is not None for fold in folds.values())  # the safeguards know them all, so are left out
        openings = replace(
            openings, safeguards=openings.safeguards and not seen, two_classes=len({truth[n] for n in folds}) > 1
        )
        trials = plan_audit(listed(attack), epsilons, openings)
        cohort = hash_values([(name, truth[name], found[name][0].identity.fingerprints) for name in folds])
        logbook = Logbook(output.working("outcomes"), hash_values(stored.card_sha256, bool(seen)), cohort, effort)
        extractor = arena.workshop.settle() if has_pixels(files) else None
        work = SlideAudit(stored, not seen, arena.follower, extractor, None, arena.workshop.scratch, trials, logbook)
        outcomes, exhibits = _run(arena, work, folds, {name: truth[name] for name in folds})

        ids = list(outcomes)
        patients = overlap.patients_of(ids)
        by_trial = {trial: [outcomes[name][index] for name in ids] for index, trial in enumerate(trials)}
        findings = Findings(
            home.resolve().name,
            whole.classes,
            ids,
            np.array([truth[n] for n in ids]),
            patients.groups,
            by_trial,
            all(found[name][1] for name in folds),
        )
        write_audit(output, findings, exhibits, _notes(patients, seen, effort, has_pixels(files)))
    for check in findings.checks:
        if not check.holds:
            log.warning("A check fails, so the figures of this attack may flatter. %s", check.claim)
    return Audit(folder, findings.rows, findings.checks, seen, arena.failures)


def _folds(arena: Arena, overlap: Overlap, names: list[str]) -> dict[str, int | None]:
    """A new slide is graded by the whole model, and one that it was trained on by the member that held it out."""
    for name, cause in overlap.seen.items():
        if name not in overlap.fold_of:
            arena.fail(name, not_counted(arena.inputs[name], cause))
    if not (
        folds := {name: overlap.fold_of.get(name) for name in names if overlap.is_new(name) or name in overlap.fold_of}
    ):
        raise HistographError("None of the slides can be used: they look like duplicates of training slides.")
    return folds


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
            with suppress(InputError):  # the slide fails again below, and is reported there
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


def _notes(patients: Patients, seen: int, effort: Effort, pixels: bool) -> str:
    notes = [f"{len(patients.groups)} slides. Intervals are 95%, over {patients.unit}."]
    notes += [f"Iterative attacks take up to {effort.restarts} runs of {effort.steps} steps."]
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
