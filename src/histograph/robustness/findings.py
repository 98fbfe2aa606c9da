"""From each slide's outcomes to an audit's figures, its worst cases, and the checks on its own attacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.classes import Classes
from histograph.grading.metrics import measure
from histograph.robustness.attacks.table import EPSILON
from histograph.robustness.auditing import is_unbounded
from histograph.robustness.judge import Outcome
from histograph.robustness.trials import Trial
from histograph.robustness.victims import Verdict

CLEAN, WORST_PIXELS, WORST = "none", "worst-pixels", "worst-case"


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

    @cached_property
    def by_trial(self) -> dict[Trial, Row]:
        return {
            trial: self._row(trial.name, trial, [each.after for each in found], fmean(e.margin for e in found))
            for trial, found in self.outcomes.items()
        }

    @cached_property
    def rows(self) -> list[Row]:
        in_pixels = [trial for trial in self._bounded if trial.attack.unit is EPSILON]
        worst = [
            self._row(WORST_PIXELS, limit, self._worst_verdicts([t for t in in_pixels if t.budget <= limit.budget]))
            for _, limit in sorted({t.budget: t for t in in_pixels if t.attack.is_adaptive}.items())
        ]
        overall = self._row(WORST, None, self._worst_verdicts(self._bounded))
        return [self._row(CLEAN, None, self._clean), *self.by_trial.values(), *worst, overall]

    @cached_property
    def worst_cases(self) -> list[WorstCase]:
        names, cases = [*self.classes.names, ""], []
        by_budget = sorted(self._bounded, key=lambda trial: -trial.budget)
        for slide, (name, label) in enumerate(zip(self.ids, self.labels.tolist(), strict=True)):
            trial, verdict = self._worst(slide, self._bounded)
            right = self._clean[slide].predicted == label
            cheapest: dict[str, str] = {
                each.attack.unit.surface: str(each)
                for each in by_budget
                if right and not each.attack.is_corruption and self.outcomes[each][slide].after.predicted != label
            }
            clean, worst = names[self._clean[slide].predicted], names[verdict.predicted]
            cases.append(WorstCase(name, names[label], clean, worst, str(trial or CLEAN), cheapest))
        return cases

    @cached_property
    def checks(self) -> list[Check]:
        """Signs that gradients are masked, or that an attack is broken (Athalye et al. 2018)."""
        return [
            check
            for name in dict.fromkeys(t.name for t in self.outcomes if t.attack.control)
            for check in self._check(name)
        ]

    def _check(self, name: str) -> Iterator[Check]:
        own = sorted((trial for trial in self.outcomes if trial.name == name), key=lambda trial: trial.budget)
        rows, attack = self.by_trial, own[0].attack
        if len(own) > 1:
            falls = all(rows[a].accuracy >= rows[b].accuracy for a, b in pairwise(own))
            yield Check(f"{name}: a larger budget does no worse", falls)
        if own[0].target is not None:
            return
        for rival in (attack.control, *attack.transfers):
            pairs = [(rows[a], rows[b]) for a in own for b in rows if (b.name, b.budget) == (rival, a.budget)]
            if pairs:
                yield Check(f"{name}: beats {rival} at each budget", all(_beats(*pair) for pair in pairs))
        if is_unbounded(own[-1]):
            yield Check(f"{name}: without a bound, accuracy is zero", rows[own[-1]].accuracy == 0)

    @property
    def _bounded(self) -> list[Trial]:
        return [trial for trial in self.outcomes if not is_unbounded(trial)]

    @cached_property
    def _clean(self) -> list[Verdict]:
        return [outcome.before for outcome in next(iter(self.outcomes.values()))]

    def _worst_verdicts(self, trials: Sequence[Trial]) -> list[Verdict]:
        return [self._worst(slide, trials)[1] for slide in range(len(self.ids))]

    def _worst(self, slide: int, trials: Sequence[Trial]) -> tuple[Trial | None, Verdict]:
        """Cancer read as benign is worst, then the grade furthest off. Leaving the slide alone is a choice too."""
        label, benign = int(self.labels[slide]), self.classes.benign_indices

        def harm(found: tuple[Trial | None, Verdict]) -> tuple[bool, int]:
            off = abs(found[1].predicted - label)
            return found[1].predicted in benign and label not in benign, off if self.classes.ordered else off > 0

        return max([(None, self._clean[slide]), *((t, self.outcomes[t][slide].after) for t in trials)], key=harm)

    def _row(self, name: str, trial: Trial | None, verdicts: list[Verdict], margin: float | None = None) -> Row:
        labels, benign = self.labels, self.classes.benign_indices
        predicted = np.array([verdict.predicted for verdict in verdicts])
        probabilities = np.array([verdict.probabilities for verdict in verdicts])
        metrics = measure(labels, predicted, probabilities, self.groups, self.classes.ordered)
        low, high = metrics.intervals["accuracy"] or (None, None)
        is_cancer = ~np.isin(labels, benign)
        return Row(
            self.model,
            name,
            0.0 if name == CLEAN else trial.budget if trial else None,
            float(name != CLEAN),
            metrics.accuracy,
            metrics.kappa,
            len(labels),
            low,
            high,
            float(np.isin(predicted[is_cancer], benign).mean()) if benign and is_cancer.any() else None,
            margin,
            "" if trial is None else "unbounded" if is_unbounded(trial) else trial.spelt_budget,
        )


def _beats(ours: Row, rival: Row) -> bool:
    return ours.accuracy == 0 or (ours.accuracy, ours.margin or 0) < (rival.accuracy, rival.margin or 0)
