"""`audit`."""

import json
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
from histograph.grading.grader import CARD_FILE, Grader
from histograph.grading.overlap import TrainingSet
from histograph.options import Budget, Inputs, RuntimeName, StrPath, listed
from histograph.progress import log, progress_bar
from histograph.reports.audits import write_audit
from histograph.reports.pages import Exhibit
from histograph.reports.tampering import draw_tampering
from histograph.robustness.auditing import Logbook, is_unbounded, plan_audit
from histograph.robustness.budgets import Effort
from histograph.robustness.findings import Check, Findings, Row
from histograph.robustness.forecast import Forecast, announce, seconds_of
from histograph.robustness.judge import Outcome, Subject, Tampered
from histograph.robustness.trials import Openings, Trial, read_budget
from histograph.robustness.victims import GraderVictim, verdict_of
from histograph.storage import hash_file, hash_values, write_bytes
from histograph.workflows.arena import Arena, has_pixels, open_arena, spread_of
from histograph.workflows.gathering import gather
from histograph.workflows.inputs import RecipeFollower
from histograph.workflows.labelled import cases_to_test, table_for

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
    labels: StrPath,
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

    `steps` to `seed` are those of `attack`, and the rest those of `evaluate`.
    """
    folder, home, effort = Path(out), Path(model), Effort(steps, restarts, queries, tiles, seed)
    grader = Grader.load(home)
    files, failures = gather(inputs)
    matching, truth, mislabelled = cases_to_test(
        grader.card, files, table_for(grader.card, files, labels, label_column, patient_column)
    )
    files, whole = {name: files[name] for name in truth}, GraderVictim.of(grader)
    epsilons = [read_budget(each) for each in listed(epsilon)]
    openings = Openings(whole.classes, has_pixels(files), whole.reads_edges, whole.safeguards is not None)
    plan_audit(listed(attack), epsilons, openings)  # to refuse a wrong call before any slide is read
    follower = RecipeFollower(grader.card.recipe, home, Declaration(encoder, mpp), slide_mpp, mask, weights, runtime)

    with open_arena(follower, files, failures + mislabelled, folder) as arena:
        fair = _FairVictims(grader, home, matching.cases)
        found = dict(
            arena.each(
                lambda s: (fair.victim_for(s, str(files[s.bag.id])), s.bag.fingerprints, s.bag.coords is not None),
                truth,
            )
        )
        victims = {name: victim for name, (victim, _, _) in found.items()}
        if seen := sum(victim is not fair.whole for victim in victims.values()):  # the safeguards know them all
            victims = {name: replace(victim, safeguards=None) for name, victim in victims.items()}
        openings = replace(
            openings, safeguards=openings.safeguards and not seen, two_classes=len({truth[n] for n in found}) > 1
        )
        trials = plan_audit(listed(attack), epsilons, openings)
        cohort = hash_values([(name, truth[name], prints) for name, (_, prints, _) in found.items()])
        logbook = Logbook(
            generated_folder(folder / ".outcomes"), hash_values(hash_file(home / CARD_FILE), bool(seen)), cohort, effort
        )
        outcomes, exhibits = _run(arena, grader, victims, truth, trials, logbook)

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


class _FairVictims:
    """The whole model for a new slide and, for one that it was trained on, the member that held it out."""

    def __init__(self, grader: Grader, home: Path, cases: dict[str, Case]) -> None:
        self.whole, self._grader, self._cases = GraderVictim.of(grader), grader, cases
        self._training, self._fingerprints = (
            TrainingSet(grader.card.trained_on),
            set(grader.card.trained_on.fingerprints),
        )
        self._fold_of: dict[str, int] = {}
        with suppress(OSError, ValueError, KeyError):
            self._fold_of = json.loads((home / "metrics.json").read_bytes())["split"]["fold_of"]

    def victim_for(self, subject: Subject, source: str) -> GraderVictim:
        name, fingerprints, card = subject.bag.id, subject.bag.fingerprints, self._grader.card
        try:
            self._training.refuse_if_seen(source, name, self._cases[name].patient, fingerprints)
        except InputError:
            if name not in self._fold_of or self._fingerprints.isdisjoint(fingerprints):
                raise
            return GraderVictim.of_member(self._grader.member(self._fold_of[name]), card.classes, card.rule)
        return self.whole


def _run(
    arena: Arena,
    grader: Grader,
    victims: dict[str, GraderVictim],
    truth: dict[str, int],
    trials: list[Trial],
    logbook: Logbook,
) -> tuple[dict[str, list[Outcome]], list[Exhibit]]:
    first = arena.subject(next(iter(victims)), None)
    forecast = Forecast(
        arena.workshop, logbook.effort, seconds_of(lambda: verdict_of(victims[first.bag.id], first.sample))
    )
    pending = [work for _, work in arena.each(lambda s: (logbook.pending(s, trials), len(s.bag.features)), truth)]
    if count := sum(len(left) for left, _ in pending):
        least, most = np.sum([forecast.seconds(*work) for work in pending], axis=0)
        announce(f"{count} attacks on {len(pending)} slides", least, most, "the longer the better the model holds")

    names = [*grader.card.classes.names, "no grade"]
    drawn = list(victims)[len(victims) // (2 * _SLIDES_DRAWN) :: max(len(victims) // _SLIDES_DRAWN, 1)][:_SLIDES_DRAWN]
    nearest_usual = sorted(trials, key=lambda trial: -abs(trial.budget - trial.attack.budget))
    shown = {trial.name: trial for trial in nearest_usual if not is_unbounded(trial)}.values()
    pictures: dict[Trial, list[tuple[bool, Path]]] = {trial: [] for trial in trials if trial in shown}

    def attack_slide(subject: Subject) -> list[Outcome]:
        files = {t: logbook.file(subject, f"-{logbook.key(t)}.png") for t in pictures if subject.bag.id in drawn}

        def draw(trial: Trial, outcome: Outcome, tampered: Tampered) -> None:
            if trial in files and tampered.changed:
                grades = names[outcome.before.predicted], names[outcome.after.predicted]
                write_bytes(files[trial], draw_tampering(subject.sample, tampered, subject.bag.id, *grades))
            bar.update()

        outcomes = logbook.complete(subject, trials, victims[subject.bag.id], judge, draw)
        for trial, outcome in zip(trials, outcomes, strict=True):
            if trial in files and files[trial].exists():
                pictures[trial].append((outcome.after.predicted != outcome.before.predicted, files[trial]))
        return outcomes

    judge = arena.judge(logbook.effort, spread_of(grader), lambda s: truth[s.bag.id], truth, len(names) - 1)
    with judge, progress_bar("Auditing", count, "attacks") as bar:
        outcomes = dict(arena.each(attack_slide, truth))
    exhibits = [
        Exhibit(max(found)[1].read_bytes(), f"{t.name} at {t.spelt_budget}") for t, found in pictures.items() if found
    ]
    return outcomes, exhibits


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
