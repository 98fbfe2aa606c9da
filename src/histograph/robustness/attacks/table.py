"""Every attack, with the threat models that it supports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from histograph.errors import UsageError
from histograph.options import Knowledge
from histograph.robustness.attacks import corruptions, edges, nodes, pixels, square
from histograph.robustness.job import Candidates, Job
from histograph.robustness.victims import Defence

Surface = Literal["pixels", "features", "edges", "injection", "removal", "tiles"]


@dataclass(frozen=True)
class Unit:
    """What a budget counts."""

    surface: Surface
    meaning: str
    usual: float
    audited: tuple[float, ...]
    least: float
    most: float


EPSILON = Unit(
    "pixels", "largest change of a pixel in [0, 1]", 2 / 255, (1 / 255, 2 / 255, 4 / 255, 8 / 255), 1 / 255, 1
)
DEVIATIONS = Unit("features", "largest change of a feature, in deviations", 0.1, (0.02, 0.05, 0.1, 0.25), 1e-6, 100)
EDGES = Unit("edges", "share of edges flipped", 0.05, (0.05, 0.25), 1e-6, 1)
INJECTED = Unit("injection", "share of nodes added", 0.1, (0.1, 0.25), 1e-6, 1)
REMOVED = Unit("removal", "share of nodes removed", 0.1, (0.1, 0.25), 1e-6, 1)
TILES = Unit("tiles", "number of tiles whose features are replaced", 2, (1, 2, 4), 1, 1e6)
_STAIN = Unit("pixels", "change of each stain's strength", 0.2, (0.2,), 1e-6, 1)
_SIGMA = Unit("pixels", "Gaussian σ in tile pixels", 1, (1,), 1e-6, 32)
_QUALITY = Unit("pixels", "JPEG quality", 75, (75, 40), 1, 100)
PAPER_EPSILONS = (0.1, 0.15)


@dataclass(frozen=True)
class Attack:
    name: str
    run: Callable[[Job], Candidates]
    unit: Unit
    summary: str
    uses: Literal["gradients", "scores", "cohort", "nothing"] = "nothing"
    control: str | None = None
    """An iterative white-box attack names the random change of the same size that it must beat."""
    transfers: tuple[str, ...] = ()
    """And the attacks that know less, which it must beat too."""
    own_budget: float | None = None
    """In place of the unit's usual one."""
    against: Defence = "grade"

    def __reduce__(self) -> tuple[Callable[[str], Attack], tuple[str]]:
        return find_attack, (self.name,)  # a worker takes it from its own table

    @property
    def needs(self) -> Knowledge:
        """The least that the attacker must know."""
        return "white" if self.uses == "gradients" else "grey" if self.uses == "cohort" else "black"

    @property
    def is_adaptive(self) -> bool:
        """Whether it consults the victim. Only then can it aim at a class."""
        return self.uses in ("gradients", "scores")

    @property
    def is_iterative(self) -> bool:
        return self.control is not None or (self.against != "grade" and self.uses == "gradients")

    @property
    def is_corruption(self) -> bool:
        return self.unit.surface == "pixels" and self.unit is not EPSILON

    @property
    def can_poison(self) -> bool:
        return self.uses != "scores" and self.against == "grade"

    @property
    def budget(self) -> float:
        return self.own_budget or self.unit.usual


# fmt: off
_ATTACKS = (
    Attack("pgd", pixels.pgd, EPSILON, "projected gradient descent through the whole pipeline", "gradients", "noise",
           ("resnet-fgsm", "square")),
    Attack("unnoticed-pgd", pixels.unnoticed_pgd, EPSILON, "pgd that must also escape referral for review",
           "gradients", transfers=("unnoticed-square",), against="review"),
    Attack("fgsm", pixels.fgsm, EPSILON, "one gradient step through the whole pipeline", "gradients"),
    Attack("square", square.square, EPSILON, "random search that sees only the scores", "scores"),
    Attack("unnoticed-square", square.square, EPSILON, "square that must also escape referral for review",
           "scores", against="review"),
    Attack("resnet-fgsm", pixels.resnet_fgsm, EPSILON, "the paper's FGSM through an ImageNet ResNet-50",
           own_budget=PAPER_EPSILONS[0]),
    Attack("noise", pixels.noise, EPSILON, "control: random signs"),
    Attack("stain", corruptions.stain, _STAIN, "control: another strength of stain"),
    Attack("blur", corruptions.blur, _SIGMA, "control: lost focus"),
    Attack("jpeg", corruptions.jpeg, _QUALITY, "control: saved again as JPEG"),
    Attack("features", nodes.change_features, DEVIATIONS, "projected gradient descent on the features",
           "gradients", "feature-noise"),
    Attack("unnoticed-features", nodes.change_features, DEVIATIONS, "features that must also escape referral",
           "gradients", against="review"),
    Attack("feature-noise", nodes.feature_noise, DEVIATIONS, "control: random signs"),
    Attack("outvote", nodes.outvote, TILES, "whole tiles rewritten, against the certified vote", "gradients",
           against="vote"),
    Attack("edges", edges.white_box, EDGES, "greedy flips by the model's own gradient", "gradients", "random-edges",
           ("meta-gradient",)),
    Attack("meta-gradient", partial(edges.meta_gradient, over_all_steps=True), EDGES,
           "the paper's heuristic: gradients summed over a surrogate's training", "cohort"),
    Attack("meta-gradient-final", partial(edges.meta_gradient, over_all_steps=False), EDGES,
           "the paper's eq. 7: the gradient at the end of that training", "cohort"),
    Attack("random-edges", edges.at_random, EDGES, "control: random flips"),
    Attack("inject-nodes", nodes.inject, INJECTED, "added nodes with optimised features", "gradients", "random-nodes"),
    Attack("random-nodes", nodes.inject_at_random, INJECTED, "control: added nodes with random features"),
    Attack("remove-nodes", nodes.remove, REMOVED, "greedy removal by influence", "gradients", "random-removal"),
    Attack("random-removal", nodes.remove_at_random, REMOVED, "control: random removal"),
)
# fmt: on

ATTACKS = {attack.name: attack for attack in _ATTACKS}


def find_attack(name: str) -> Attack:
    if name not in ATTACKS:
        raise UsageError(f"There is no attack called {name!r}. Choose from {', '.join(ATTACKS)}.")
    return ATTACKS[name]
