"""An attack with its budget and goal: reading them as users write them, and refusing what cannot be done."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import get_args

from histograph.cohort.classes import Classes
from histograph.errors import UsageError
from histograph.options import Budget, Knowledge, Stage, require_choice
from histograph.robustness.attacks.table import ATTACKS, EPSILON, Attack, find_attack
from histograph.robustness.budgets import count_of
from histograph.robustness.victims import target_classes

_NEEDED = {"white": "the model's gradients", "grey": "labelled slides to train a surrogate on"}


@dataclass(frozen=True)
class Openings:
    """What a victim and its slides offer to an attacker."""

    classes: Classes
    pixels: bool
    edges: bool
    safeguards: bool = False
    two_classes: bool = True

    def obstacle_to(self, attack: Attack) -> str | None:
        if attack.unit.surface == "pixels" and not self.pixels:
            return "changes pixels, which feature files lack. Give only slides or images"
        if attack.unit.surface == "edges" and not self.edges:
            return "changes edges, which this model does not read. Attack its features or nodes"
        if attack.against != "grade" and not self.safeguards:
            return "attacks the safeguards of a trained model, on slides new to it. Give those, or use pgd"
        if attack.uses == "cohort" and not self.two_classes:
            return "trains a surrogate on the slides. Give some of two or more classes"
        return None


@dataclass(frozen=True)
class Trial:
    attack: Attack
    budget: float
    target: str | None = None
    """A class, or `benign` for any benign one. Without it, any wrong class will do."""

    def __post_init__(self) -> None:
        attack, unit = self.attack, self.attack.unit
        if not unit.least - 1e-9 <= self.budget <= unit.most:
            raise UsageError(
                f"The budget of {attack.name} is the {unit.meaning}, and {self.budget:g} cannot be that. "
                f"Give {self._spelt(unit.least)} to {self._spelt(unit.most)}, such as {self._spelt(attack.budget)}."
            )
        if self.target is not None and not attack.is_adaptive:
            raise UsageError(
                f"{attack.name} never consults the model, so it cannot aim at a class. Leave the target out."
            )

    @property
    def name(self) -> str:
        return self.attack.name if self.target is None else f"{self.attack.name}:{self.target}"

    @property
    def spelt_budget(self) -> str:
        return self._spelt(self.budget)

    @property
    def levels(self) -> int:
        """How many grey levels a pixel may move. Rounding to 8 bits must not carry it past ε."""
        return count_of(self.budget + 1e-6, 255) if self.attack.unit is EPSILON else 255

    def __str__(self) -> str:
        return f"{self.name}@{self.spelt_budget}"

    def require_possible(self, openings: Openings) -> None:
        if obstacle := openings.obstacle_to(self.attack):
            raise UsageError(f"{self.attack.name} {obstacle}.")
        if self.target is not None:
            target_classes(openings.classes, self.target)

    def require_threat_model(self, stage: Stage, knowledge: Knowledge) -> None:
        require_choice("--stage", stage, Stage)
        require_choice("--knowledge", knowledge, Knowledge)
        attack, least_first = self.attack, get_args(Knowledge)[::-1]
        if least_first.index(knowledge) < least_first.index(attack.needs):
            able = ", ".join(name for name, each in ATTACKS.items() if each.needs in (knowledge, "black"))
            raise UsageError(
                f"{attack.name} needs {_NEEDED[attack.needs]}, which a {knowledge}-box attacker lacks. "
                f"Choose from {able}."
            )
        if stage == "poisoning" and not attack.can_poison:
            raise UsageError(
                f"{attack.name} needs the trained model itself, and poisoning comes before training. Use evasion."
            )

    def _spelt(self, budget: float) -> str:
        in_levels = self.attack.unit is EPSILON and budget < 1 and abs(255 * budget - round(255 * budget)) < 1e-3
        return f"{round(255 * budget)}/255" if in_levels else f"{budget:g}"


def read_budget(budget: Budget) -> float:
    """A number, or text such as `2/255`, `0.1` and `5%`."""
    text = str(budget).strip()
    try:
        numerator, _, denominator = text.removesuffix("%").partition("/")
        return float(
            Fraction(float(numerator)) / Fraction(float(denominator or 1)) / (100 if text.endswith("%") else 1)
        )
    except ValueError, ArithmeticError:
        raise UsageError(f"The budget {text!r} is not a number. Write it as 2/255, 0.1 or 5%.") from None


def read_trials(written: str, usual: Mapping[str, Iterable[float]] | None = None) -> list[Trial]:
    """`NAME[:TARGET][@BUDGET,...]`. Without budgets, those in `usual` or else the attack's own."""
    head, _, budgets = written.partition("@")
    name, _, target = head.partition(":")
    attack = find_attack(name)
    chosen = map(read_budget, budgets.split(",")) if budgets else (usual or {}).get(name, [attack.budget])
    return [Trial(attack, budget, target or None) for budget in chosen]
