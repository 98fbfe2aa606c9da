"""From each slide's outcomes to an audit's figures, its worst cases, and the checks on its own attacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from statistics import fmean

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.classes import Classes
from histograph.cohort.intervals import share_interval
from histograph.grading.metrics import NO_GRADE, accuracy_and_kappa, grade_name
from histograph.robustness.attacks.table import EPSILON
from histograph.robustness.auditing import is_unbounded
from histograph.robustness.judge import Outcome
from histograph.robustness.trials import Trial
from histograph.robustness.victims import Verdict

CLEAN, WORST_PIXELS, WORST, CERTIFIED = "none", "worst-pixels", "worst-case", "certified"


@dataclass(frozen=True)
class Row:
    model: str
    attack: str
    budget: float | None
    share: float
    """Of the slides that were attacked."""
    accuracy: float
    kappa: float | None
    n: int
    accuracy_low: float | None
    accuracy_high: float | None
    cancer_to_benign: float | None
    """The share of cancer slides that are graded benign."""
    margin: float | None
    """The mean log-odds that the attacker still lacks. It tells attacks apart where accuracy does not."""
    spelt_budget: str
    adaptive: bool
    """Whether the attack consults the model. Only `unnoticed-…` and `outvote` also know its safeguards."""
    covered: float | None
    """The share whose conformal set holds the true class."""
    flagged: float | None
    """The share that looks tampered with, of the slides that were changed; in the clean row, of all."""
    unnoticed: float | None
    """The share that is wrong and not referred for review."""


@dataclass(frozen=True)
class WorstCase:
    slide_id: str
    label: str
    clean: str
    worst: str
    """Empty if an attack left nothing to grade."""
    attack: str
    cheapest: dict[str, str]
    """For each surface that can be used to make it wrong, the trial of the smallest budget that does."""


@dataclass(frozen=True)
class Check:
    claim: str
    holds: bool


@dataclass(frozen=True)
class Findings:
    model: str
    classes: Classes
    ids: list[str]
    labels: Integers
    groups: Integers
    outcomes: dict[Trial, list[Outcome]]
    have_positions: bool

    @cached_property
    def by_trial(self) -> dict[Trial, Row]:
        return {trial: self._trial_row(trial, found) for trial, found in self.outcomes.items()}

    @cached_property
    def rows(self) -> list[Row]:
        in_pixels = [trial for trial in self._bounded if trial.attack.unit is EPSILON]
        worst = [
            self._worst_row(WORST_PIXELS, limit, [t for t in in_pixels if t.budget <= limit.budget])
            for _, limit in sorted({t.budget: t for t in in_pixels if t.attack.is_adaptive}.items())
        ]
        overall = [self._worst_row(WORST, None, self._bounded)] if self._bounded else []
        certified = [self._certified(trial) for trial in self.outcomes if trial.name == "outvote"]
        return [self._row(CLEAN, None, self._clean), *self.by_trial.values(), *certified, *worst, *overall]

    @cached_property
    def worst_cases(self) -> list[WorstCase]:
        name_of, cases = partial(grade_name, self.classes.names), []
        by_budget = sorted(self._bounded, key=lambda trial: -trial.budget)
        for slide, (name, label) in enumerate(zip(self.ids, self.labels.tolist(), strict=True)):
            trial, verdict = self._worst(slide, self._bounded)
            right = self._clean[slide].predicted == label
            cheapest: dict[str, str] = {
                each.attack.unit.surface: str(each)
                for each in by_budget
                if right and not each.attack.is_corruption and self.outcomes[each][slide].after.predicted != label
            }
            clean, worst = name_of(self._clean[slide].predicted), name_of(verdict.predicted)
            cases.append(WorstCase(name, name_of(label), clean, worst, str(trial or CLEAN), cheapest))
        return cases

    @cached_property
    def checks(self) -> list[Check]:
        """Signs that gradients are masked, or that an attack is broken (Athalye et al. 2018)."""
        names = dict.fromkeys(trial.name for trial in self.outcomes if trial.attack.is_iterative)
        checks = [check for name in names for check in self._check(name)]
        within = [
            before.vote == after.vote
            for trial, found in self.outcomes.items()
            for each in found
            # A change of pixels can move the tissue's outline, and so further tiles. The vote reads no edges.
            if trial.attack.unit.surface not in ("pixels", "edges")
            and (before := each.before.review)
            and (after := each.after.review)
            and 0 < each.changed <= before.certified_tiles
            and (trial.attack.unit.surface != "removal" or self.have_positions)
        ]
        if within:
            checks.append(Check(f"the certificate holds against all {len(within)} attacks within it", all(within)))
        return checks

    def _check(self, name: str) -> Iterator[Check]:
        own = sorted((trial for trial in self.outcomes if trial.name == name), key=lambda trial: trial.budget)
        attack, stands = own[0].attack, self._standing
        if len(own) > 1:
            yield Check(
                f"{name}: a larger budget does no worse", all(stands(a)[0] >= stands(b)[0] for a, b in pairwise(own))
            )
        if own[0].target is not None:
            return
        for rival in (attack.control, *attack.transfers):
            if pairs := [(a, b) for a in own for b in self.outcomes if (b.name, b.budget) == (rival, a.budget)]:
                beats = all(stands(a)[0] == 0 or stands(a) < stands(b) for a, b in pairs)
                yield Check(f"{name}: beats {rival} at each budget", beats)
        if is_unbounded(own[-1]):
            yield Check(f"{name}: without a bound, accuracy is zero", stands(own[-1])[0] == 0)

    def _standing(self, trial: Trial) -> tuple[float, float]:
        """The share of slides on which the attack misses its own goal, and then by how much."""
        return fmean(not each.success for each in self.outcomes[trial]), self.by_trial[trial].margin or 0

    @property
    def _bounded(self) -> list[Trial]:
        return [trial for trial in self.outcomes if not is_unbounded(trial) and trial.attack.against != "vote"]

    @cached_property
    def _clean(self) -> list[Verdict]:
        return [outcome.before for outcome in next(iter(self.outcomes.values()))]

    def _worst_row(self, name: str, limit: Trial | None, trials: Sequence[Trial]) -> Row:
        """Each figure at its own worst: the attack that does most harm need not be the one that goes unnoticed."""
        row = self._row(name, limit, [self._worst(slide, trials)[1] for slide in range(len(self.ids))])
        if row.covered is None:
            return row
        seen = [
            [
                (v.predicted, v.review)
                for v in (self._clean[slide], *(self.outcomes[t][slide].after for t in trials))
                if v.review
            ]
            for slide in range(len(self.ids))
        ]
        pairs = list(zip(self.labels.tolist(), seen, strict=True))
        covered = _share(all(label in review.grade_set for _, review in found) for label, found in pairs)
        unnoticed = _share(
            any(grade != label and not review.reasons for grade, review in found) for label, found in pairs
        )
        return replace(row, covered=covered, unnoticed=unnoticed)

    def _worst(self, slide: int, trials: Sequence[Trial]) -> tuple[Trial | None, Verdict]:
        """Cancer read as benign is worst, then the grade furthest off. Leaving the slide alone is a choice too."""
        label, benign = int(self.labels[slide]), self.classes.benign_indices

        def harm(found: tuple[Trial | None, Verdict]) -> tuple[bool, bool, int]:
            off = abs(found[1].predicted - label)
            return found[1].predicted in benign and label not in benign, off > 0, off * self.classes.ordered

        return max([(None, self._clean[slide]), *((t, self.outcomes[t][slide].after) for t in trials)], key=harm)

    def _trial_row(self, trial: Trial, found: list[Outcome]) -> Row:
        verdicts = [each.after for each in found]
        if trial.attack.against == "vote":
            verdicts = [Verdict(each.review.vote, each.probabilities) if each.review else each for each in verdicts]
        flagged = _share(
            each.after.review.looks_tampered
            for each in found
            if each.changed and each.after.review and each.after.review.tamper is not None
        )
        row = self._row(trial.name, trial, verdicts)
        return replace(
            row,
            margin=fmean(each.margin for each in found),
            adaptive=trial.attack.is_adaptive,
            flagged=flagged if trial.attack.unit.surface == "pixels" else None,
        )

    def _certified(self, trial: Trial) -> Row:
        """Right by the vote, and proven to stay so against any change of that many tiles."""
        votes = [
            v.review.vote if v.review and v.review.certified_tiles >= trial.budget else NO_GRADE for v in self._clean
        ]
        row = self._row(
            CERTIFIED, trial, [Verdict(vote, v.probabilities) for vote, v in zip(votes, self._clean, strict=True)]
        )
        return replace(row, kappa=None, cancer_to_benign=None)

    def _row(self, name: str, trial: Trial | None, verdicts: list[Verdict]) -> Row:
        labels, benign = self.labels, self.classes.benign_indices
        predicted = np.array([verdict.predicted for verdict in verdicts])
        accuracy, kappa = accuracy_and_kappa(labels, predicted, len(self.classes.names), self.classes.ordered)
        low, high = share_interval((predicted == labels) * 1.0, self.groups) or (None, None)
        reviews = [(y, v.predicted, v.review) for y, v in zip(labels.tolist(), verdicts, strict=True) if v.review]
        is_cancer = ~np.isin(labels, benign)
        return Row(
            self.model,
            name,
            0.0 if name == CLEAN else trial.budget if trial else None,
            float(name != CLEAN),
            accuracy,
            kappa,
            len(labels),
            low,
            high,
            float(np.isin(predicted[is_cancer], benign).mean()) if benign and is_cancer.any() else None,
            None,
            "" if trial is None else "unbounded" if is_unbounded(trial) else trial.spelt_budget,
            name != CLEAN,
            _share(label in review.grade_set for label, _, review in reviews),
            _share(review.looks_tampered for _, _, review in reviews if name == CLEAN and review.tamper is not None),
            _share(grade != label and not review.reasons for label, grade, review in reviews),
        )


def _share(truths: Iterable[bool]) -> float | None:
    found = list(truths)
    return fmean(found) if found else None
