"""`encoders` and `attacks`."""

from dataclasses import dataclass

from histograph.encoders.table import ENCODERS, EncoderEntry
from histograph.options import Knowledge


@dataclass(frozen=True)
class AttackEntry:
    name: str
    summary: str
    knowledge: Knowledge
    """The least that the attacker must know."""
    can_target: bool
    can_poison: bool
    unit: str
    budget: str
    """The default."""


def list_encoders() -> list[EncoderEntry]:
    """The encoders known by name, each with its width, preprocessing and licence."""
    return list(ENCODERS.values())


def list_attacks() -> list[AttackEntry]:
    """The attacks and their controls. Each supports untargeted evasion."""
    from histograph.robustness.attacks.table import ATTACKS
    from histograph.robustness.trials import Trial

    return [
        AttackEntry(
            a.name, a.summary, a.needs, a.is_adaptive, a.can_poison, a.unit.meaning, Trial(a, a.budget).spelt_budget
        )
        for a in ATTACKS.values()
    ]
