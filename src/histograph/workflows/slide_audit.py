"""The part of an audit that takes one slide at a time, here or on a worker."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from histograph.features.extractor import Extractor
from histograph.grading.metrics import grade_name
from histograph.grading.stored import StoredGrader
from histograph.parallel.workers import Portable
from histograph.reports.tampering import draw_tampering
from histograph.robustness.auditing import Logbook
from histograph.robustness.judge import Judge, Outcome, Tampered
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.trials import Trial
from histograph.robustness.victims import GraderVictim
from histograph.robustness.workshop import Workshop
from histograph.storage import write_bytes
from histograph.workflows.arena import read_subject, spread_of
from histograph.workflows.inputs import RecipeFollower


class Assignment(NamedTuple):
    name: str
    features: Path
    given: Path
    label: int
    fold: int | None
    """The member that held it out, if the model was trained on it."""
    drawn: list[Trial]
    """The trials to make a picture of."""


@dataclass(frozen=True)
class SlideAudit(Portable):
    model: StoredGrader
    with_safeguards: bool
    follower: RecipeFollower
    extractor: Extractor | None
    surrogate: Surrogate | None
    scratch: Path
    trials: list[Trial]
    logbook: Logbook
    on_trial: Callable[[], object] | None = None

    @cached_property
    def workshop(self) -> Workshop:
        return Workshop(lambda: _given(self.extractor), self.scratch)

    def victim(self, fold: int | None) -> GraderVictim:
        grader = self.model.grader
        if fold is not None:
            return GraderVictim.of_member(grader.member(fold), grader.card.classes, grader.card.rule)
        return replace(GraderVictim.of(grader), safeguards=grader.safeguards if self.with_safeguards else None)

    def __call__(self, slide: Assignment) -> tuple[list[Outcome], dict[Trial, Path]]:
        """Each trial's outcome, and the pictures that there are."""
        grader, logbook = self.model.grader, self.logbook
        subject = read_subject(self.follower, slide.name, slide.features, slide.given, slide.label)
        name_of = partial(grade_name, grader.card.classes.names, otherwise="no grade")
        files = {trial: logbook.file(subject, f"-{logbook.key(trial)}.png") for trial in slide.drawn}

        def draw(trial: Trial, outcome: Outcome, tampered: Tampered) -> None:
            if trial in files and tampered.changed:
                grades = name_of(outcome.before.predicted), name_of(outcome.after.predicted)
                write_bytes(files[trial], draw_tampering(subject.sample, tampered, slide.name, *grades))
            if self.on_trial:
                self.on_trial()

        with Judge(self.workshop, logbook.effort, spread_of(grader), lambda: _given(self.surrogate)) as judge:
            outcomes = logbook.complete(subject, self.trials, self.victim(slide.fold), judge, draw)
        return outcomes, {trial: file for trial, file in files.items() if file.exists()}


def _given[T](part: T | None) -> T:
    assert part is not None  # the audit makes whatever its trials need
    return part
