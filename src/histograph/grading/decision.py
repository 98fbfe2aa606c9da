"""From probabilities to one class."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from histograph.arrays import Floats, Integers
from histograph.errors import THIS_SLIDE, InputError

_PLAUSIBLE = 0.4  # of the most probable grade's probability
_MOST_STRETCH = 2.5


@dataclass(frozen=True)
class GradeRule:
    """The grade with the best expected quadratic kappa, among the plausible ones.

    That is the grade nearest μ + (E[grade] − μ)/κ, where μ is the cohort's mean grade and κ the kappa
    that can be reached. Benign or not is decided by probability alone, whatever kappa would gain.
    """

    mean_grade: float
    stretch: float
    benign: tuple[int, ...] = ()

    def choose(self, probabilities: Floats) -> Integers:
        grades = np.arange(probabilities.shape[1])
        is_benign = np.isin(grades, self.benign)
        on_likelier_side = is_benign == (probabilities @ is_benign > 0.5)[:, None]
        allowed = np.where(on_likelier_side, probabilities, 0)
        plausible = allowed >= _PLAUSIBLE * allowed.max(axis=1, keepdims=True)
        aim = self.mean_grade + self.stretch * (probabilities @ grades - self.mean_grade)
        return np.where(plausible, np.abs(grades - aim[:, None]), np.inf).argmin(axis=1)


def fit_grade_rule(held_out: Floats, mean_grade: float, benign: tuple[int, ...]) -> GradeRule:
    """Find κ as the kappa that the rule itself can expect on calibrated, held-out probabilities."""
    grades = np.arange(held_out.shape[1])
    cost = (grades[:, None] - grades) ** 2
    rule = GradeRule(mean_grade, 1.0, benign)
    for _ in range(5):
        costs = cost[rule.choose(held_out)]
        kappa = 1 - (costs * held_out).sum(axis=1).mean() / (costs.mean(axis=0) @ held_out.mean(axis=0)).clip(1e-9)
        rule = GradeRule(mean_grade, float(1 / np.clip(kappa, 1 / _MOST_STRETCH, 1)), benign)
    return rule


def not_finite() -> InputError:
    return InputError(
        THIS_SLIDE, "the model gives it probabilities that are not finite", "Check its features and the model"
    )


def probabilities_of(logits: Tensor) -> Floats:
    probabilities = logits.detach().double().softmax(dim=1).numpy()
    if not np.isfinite(probabilities).all():
        raise not_finite()
    return probabilities


def decide(probabilities: Floats, rule: GradeRule | None) -> Integers:
    """Without a rule, the most probable class."""
    return probabilities.argmax(axis=1) if rule is None else rule.choose(probabilities)


def mean_rule(rules: list[GradeRule | None]) -> GradeRule | None:
    """The ensemble's rule, from its members'."""
    found = [rule for rule in rules if rule is not None]
    if not found:
        return None
    mean_grade, stretch = np.mean([(rule.mean_grade, rule.stretch) for rule in found], axis=0).tolist()
    return GradeRule(mean_grade, stretch, found[0].benign)
