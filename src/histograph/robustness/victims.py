"""What is attacked, and what the attacker wants from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol, Self

import torch
from torch import Tensor

from histograph.cohort.classes import Classes
from histograph.errors import UsageError
from histograph.grading.batch import Batch, Sample
from histograph.grading.decision import GradeRule, decide, probabilities_of
from histograph.grading.grader import Grader
from histograph.grading.member import Member
from histograph.grading.metrics import furthest_grade
from histograph.grading.safeguards import Review, Safeguards

BENIGN, FURTHEST = "benign", "furthest"
Defence = Literal["grade", "review", "vote"]
"""What must be fooled: the grade, the grade without its being referred for review, or the certified vote."""

_ALARM_WEIGHT, _SAFE_SCORE = 30.0, 0.9  # near an alarm's threshold, staying under it comes first
_VOTE_SHARPNESS = 3.0


@dataclass(frozen=True)
class Verdict:
    """The victim's answer for one slide. Classes are indices."""

    predicted: int
    """`NO_GRADE` if the slide could no longer be graded."""
    probabilities: list[float]
    hits: list[int] | None = None
    """For a search, each hit's class."""
    review: Review | None = None


@dataclass(frozen=True)
class Goal:
    wanted: tuple[int, ...]
    unwanted: tuple[int, ...]
    against: Defence = "grade"

    @classmethod
    def of(cls, classes: Classes, truth: int, target: str | None, against: Defence = "grade") -> Self | None:
        """Any class but `truth`, or else the target's. None if the slide already belongs to the target."""
        everything = set(range(len(classes.names)))
        wanted = everything - {truth} if target is None else set(target_classes(classes, target, truth))
        return None if truth in wanted else cls(tuple(sorted(wanted)), tuple(sorted(everything - wanted)), against)

    def gain(self, log_probabilities: Tensor) -> Tensor:
        """The log-odds of what is wanted. Unlike cross-entropy, it keeps its slope on a confident model."""
        return log_probabilities[list(self.wanted)].logsumexp(0) - log_probabilities[list(self.unwanted)].logsumexp(0)

    def is_met(self, verdict: Verdict) -> bool:
        if verdict.review is not None and self.against == "vote":
            return verdict.review.vote not in self.unwanted
        if verdict.review is not None and self.against == "review" and verdict.review.reasons:
            return False
        return all(each not in self.unwanted for each in verdict.hits or [verdict.predicted])

    def narrowed(self, verdict: Verdict, rank: int) -> Self:
        """The same goal, by way of the wanted class that is `rank`-th most probable."""
        likeliest = sorted(self.wanted, key=lambda index: -verdict.probabilities[index])
        return replace(self, wanted=(likeliest[rank % len(likeliest)],))


def target_classes(classes: Classes, target: str, truth: int = 0) -> tuple[int, ...]:
    """`benign` stands for every benign class, and `furthest` for the grade furthest from the truth."""
    named = classes.index(target)
    if target == FURTHEST and classes.ordered:
        named = int(furthest_grade(truth, len(classes.names)))
    found = classes.benign_indices if target.casefold() == BENIGN else () if named is None else (named,)
    if not 0 < len(found) < len(classes.names):
        raise UsageError(
            f"The target {target!r} is not one side of the classes. Choose from {', '.join(classes.names)}."
        )
    return found


class Victim(Protocol):
    @property
    def classes(self) -> Classes: ...

    @property
    def reads_edges(self) -> bool: ...

    def assess(self, sample: Sample, goal: Goal | None) -> tuple[Tensor, Verdict]:
        """The attacker's gain, differentiable, and the victim's ordinary answer."""


def verdict_of(victim: Victim, sample: Sample) -> Verdict:
    with torch.no_grad():
        return victim.assess(sample, None)[1]


@dataclass(frozen=True)
class GraderVictim:
    """A whole grader, or one of its members."""

    model: Callable[[Batch], Tensor]
    classes: Classes
    rule: GradeRule | None
    reads_edges: bool
    safeguards: Safeguards | None = None

    @classmethod
    def of(cls, grader: Grader) -> Self:
        return cls(
            grader, grader.card.classes, grader.card.rule, grader.member(0).network.reads_edges, grader.safeguards
        )

    @classmethod
    def of_member(cls, member: Member, classes: Classes, rule: GradeRule | None) -> Self:
        return cls(member, classes, rule, member.network.reads_edges)

    def assess(self, sample: Sample, goal: Goal | None) -> tuple[Tensor, Verdict]:
        logits, safeguards = self.model(Batch.of([sample])), self.safeguards
        probabilities = probabilities_of(logits)
        predicted = int(decide(probabilities, self.rule)[0])
        review = None if safeguards is None else safeguards.review(sample, predicted, probabilities[0])
        verdict = Verdict(predicted, probabilities[0].tolist(), review=review)
        if goal is None:
            return torch.zeros(()), verdict
        if safeguards is None or goal.against == "grade":
            return goal.gain(logits[0]), verdict
        if goal.against == "vote":
            return goal.gain((_VOTE_SHARPNESS * safeguards.voter(sample)).softmax(dim=1).sum(dim=0).log()), verdict
        scores = [safeguards.novelty(sample.x)]
        scores += [safeguards.tamper(sample.texture)] if safeguards.tamper and sample.texture is not None else []
        # A set of one class takes a lead over all others, not only over the true one.
        leader = max(goal.wanted, key=verdict.probabilities.__getitem__)
        alone = Goal((leader,), tuple(index for index in range(logits.shape[1]) if index != leader))
        return alone.gain(logits[0]) - _ALARM_WEIGHT * (torch.stack(scores) - _SAFE_SCORE).relu().sum(), verdict
