"""Which trials an audit runs, and running them on one slide. What has been run is kept, so an audit resumes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from histograph.robustness.attacks.table import ATTACKS, DEVIATIONS, EPSILON, PAPER_EPSILONS
from histograph.robustness.budgets import Effort
from histograph.robustness.judge import Judge, Outcome, Subject, Tampered
from histograph.robustness.trials import Openings, Trial, read_trials
from histograph.robustness.victims import BENIGN, FURTHEST, Victim
from histograph.storage import hash_values, write_bytes

ATTACKS_VERSION = 2  # raise when an attack changes, so that kept outcomes are not used
_OUTCOMES = TypeAdapter(dict[str, Outcome])


def plan_audit(named: Sequence[str], epsilons: Sequence[float], openings: Openings) -> list[Trial]:
    """The `named` attacks or else all that are possible, with the strongest also aimed and unbounded."""
    usual = {
        name: [*(epsilons if epsilons and attack.unit is EPSILON else attack.unit.audited)]
        + [*PAPER_EPSILONS] * (name in ("resnet-fgsm", "noise"))
        for name, attack in ATTACKS.items()
    }
    if not named:
        named = [name for name, attack in ATTACKS.items() if openings.obstacle_to(attack) is None]
        strongest, classes = ["pgd"] * openings.pixels + ["features"], openings.classes
        named += [f"{name}@{ATTACKS[name].unit.most}" for name in strongest]
        if 0 < len(classes.benign) < len(classes.names):
            named.append(f"{strongest[0]}:{BENIGN}")
        if classes.are_grades:  # a neighbouring grade hardly lowers kappa
            named.append(f"{strongest[0]}:{FURTHEST}")
    trials = {trial for written in named for trial in read_trials(written, usual)}
    for trial in trials:
        trial.require_possible(openings)
    return sorted(trials, key=lambda trial: (list(ATTACKS).index(trial.attack.name), trial.name, trial.budget))


def is_unbounded(trial: Trial) -> bool:
    """Free to turn the slide into any other. Edges and nodes never are."""
    return trial.attack.unit in (EPSILON, DEVIATIONS) and trial.budget == trial.attack.unit.most


@dataclass(frozen=True)
class Logbook:
    """Outcomes on disk, named by all that decides them."""

    folder: Path
    model: str
    cohort: str
    effort: Effort

    def file(self, subject: Subject, suffix: str) -> Path:
        bag = subject.bag
        places = None if bag.coords is None else bag.coords.tolist()
        whole_image = None if bag.whole_image is None else bag.whole_image.tolist()
        slide = bag.id, bag.fingerprints, places, whole_image, subject.label
        return self.folder / f"{hash_values(ATTACKS_VERSION, self.model, asdict(self.effort), slide)[:32]}{suffix}"

    def key(self, trial: Trial) -> str:
        return hash_values(trial.name, trial.budget, trial.attack.uses == "cohort" and self.cohort)[:16]

    def read(self, subject: Subject) -> dict[str, Outcome]:
        with suppress(FileNotFoundError, ValueError):
            return _OUTCOMES.validate_json(self.file(subject, ".json").read_bytes())
        return {}

    def pending(self, subject: Subject, trials: Sequence[Trial]) -> list[Trial]:
        done = self.read(subject)
        return [trial for trial in trials if self.key(trial) not in done]

    def complete(
        self,
        subject: Subject,
        trials: Sequence[Trial],
        victim: Victim,
        judge: Judge,
        on_trial: Callable[[Trial, Outcome, Tampered], None],
    ) -> list[Outcome]:
        """Each trial's outcome. Every budget is attacked afresh, or comparing them could reveal nothing."""
        done, pending = self.read(subject), self.pending(subject, trials)
        for trial in pending:
            outcome, tampered = judge.evade(subject, trial, victim, stores=False)
            on_trial(trial, outcome, tampered)
            done[self.key(trial)] = outcome
            if trial.attack.unit.surface == "pixels" or trial is pending[-1]:
                write_bytes(self.file(subject, ".json"), _OUTCOMES.dump_json(done))
        return [done[self.key(trial)] for trial in trials]
