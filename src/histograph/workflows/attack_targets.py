"""What `attack` is aimed at, a model or an archive, and how each is scored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.cohort.classes import Classes
from histograph.cohort.diagnoses import find_diagnoses
from histograph.cohort.known_duplicates import with_known_duplicates
from histograph.cohort.labels import Case, Labels
from histograph.errors import name_a_few
from histograph.grading.grader import Grader
from histograph.grading.metrics import NO_GRADE, accuracy_and_kappa
from histograph.grading.overlap import Candidate, find_overlap
from histograph.options import StrPath
from histograph.progress import log
from histograph.retrieval.items import is_image
from histograph.retrieval.metrics import average_precision, majority_vote
from histograph.retrieval.queries import Query
from histograph.retrieval.searching import Searcher
from histograph.robustness.budgets import Spread
from histograph.robustness.judge import Outcome, Subject
from histograph.robustness.search_victim import SearchVictim, archive_classes
from histograph.robustness.victims import GraderVictim, Verdict, Victim, verdict_of
from histograph.workflows.arena import Arena, spread_of
from histograph.workflows.labelled import cases_to_test


@dataclass(frozen=True)
class Target:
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


def grader_target(grader: Grader, files: dict[str, Path], table: Labels | None, duplicates: StrPath | None) -> Target:
    victim, cases, labels = GraderVictim.of(grader), {}, dict[str, int | None].fromkeys(files)
    if table is not None:
        matching, truth = cases_to_test(grader.card, files, table, duplicates)
        cases, labels = matching.cases, dict(truth)
    return Target(victim.classes, victim.reads_edges, spread_of(grader), cases, labels, lambda _: victim)


def archive_target(
    searcher: Searcher, files: dict[str, Path], table: Labels | None, duplicates: StrPath | None
) -> Target:
    classes, width = archive_classes(searcher), searcher.recipe.width
    archived = [case.entry.id for case in searcher.store.cases()]
    cases = with_known_duplicates(find_diagnoses(files, table, classes.names), duplicates, archived)

    def victim_for(subject: Subject) -> Victim:
        bag = subject.bag
        query = Query.of(bag, cases[bag.id].patient, cases[bag.id].duplicates)
        return SearchVictim(
            searcher, classes, query, searcher.level_for("region" if is_image(bag) else "slide", exactly=False)
        )

    labels = {name: classes.index(case.label) if case.label else None for name, case in cases.items()}
    return Target(classes, False, Spread(np.zeros(width), np.ones(width)), cases, labels, victim_for)


def unseen_by(outcomes: dict[str, Outcome], arena: Arena, grader: Grader, target: Target) -> dict[str, Outcome]:
    labelled = [name for name in outcomes if name in target.cases]
    overlap = find_overlap(
        grader, [Candidate.of(arena.subject(name, None).bag, target.cases[name]) for name in labelled]
    )
    if overlap.seen:
        log.warning("Left out of the figures, as the model was trained on them: %s", name_a_few(list(overlap.seen)))
    return {name: outcomes[name] for name in labelled if overlap.is_new(name)}


def scores_of(outcomes: dict[str, Outcome], target: Target) -> dict[str, tuple[float | None, float | None]]:
    known = {name: label for name in outcomes if (label := target.labels[name]) is not None}
    if not known:
        return {}
    truth, classes = np.array(list(known.values())), target.classes

    def figures(verdicts: list[Verdict]) -> dict[str, float | None]:
        if verdicts[0].hits is None:
            predictions = np.array([verdict.predicted for verdict in verdicts])
            accuracy, kappa = accuracy_and_kappa(truth, predictions, len(classes.names), classes.ordered)
            return {"accuracy": accuracy, "kappa": kappa}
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
