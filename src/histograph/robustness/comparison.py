"""The paper's tables 2 and 3: models × attacks × the share of slides attacked, retrained each time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np
from pydantic import TypeAdapter

from histograph.arrays import Integers
from histograph.errors import UsageError
from histograph.grading.batch import Sample
from histograph.grading.metrics import accuracy_and_kappa
from histograph.grading.models import NETWORKS
from histograph.grading.settings import Settings, choose_settings
from histograph.options import Contender, Preset, require_choice
from histograph.robustness.auditing import ATTACKS_VERSION
from histograph.robustness.budgets import Effort
from histograph.robustness.findings import CLEAN
from histograph.robustness.judge import Judge, Subject
from histograph.robustness.retraining import Retrainer
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.trials import Trial
from histograph.robustness.victims import Victim, verdict_of
from histograph.robustness.workshop import Workshop
from histograph.storage import hash_values, write_bytes

Side = Literal["neither", "train", "test", "both"]


@dataclass(frozen=True)
class Run:
    model: str
    attack: str
    budget: float
    share: float
    accuracy: float
    kappa: float | None
    n: int
    attacked: Side
    seed: int


@dataclass(frozen=True)
class Cell:
    """The mean over seeds, and the standard deviation."""

    model: str
    attack: str
    budget: float
    share: float
    accuracy: float
    kappa: float | None
    n: int
    attacked: Side
    accuracy_sd: float | None
    kappa_sd: float | None
    seeds: int


_RUNS = TypeAdapter(list[Run])


def contender_settings(name: Contender, preset: Preset, epochs: int | None) -> Settings:
    """The graph transformer is the paper's here: without the summary head, which reads no edges."""
    require_choice("--model", name, Contender)
    if name == "default":
        return choose_settings("graph-transformer", "default", epochs=epochs)
    if name == "no-denoiser":
        return choose_settings("graph-transformer", preset, "none", epochs, summary_head=False)
    return choose_settings(name, preset, epochs=epochs, summary_head=False)


@dataclass(frozen=True)
class Experiment:
    retrainer: Retrainer
    models: Mapping[str, Settings]
    trials: Sequence[Trial]
    shares: Sequence[float]
    seeds: int
    effort: Effort
    workshop: Workshop
    subject: Callable[[int, int | None], Subject]
    """A slide by its row, with the label that the attacker is told."""

    def __post_init__(self) -> None:
        if self.seeds < 1 or not self.shares or not all(0 < share <= 1 for share in self.shares):
            raise UsageError("Give --seeds of 1 or more, and each --share above 0 and at most 1, such as 0.25.")

    def attacked_rows(self, share: float) -> Integers:
        """That share of every fold. A larger share holds the smaller ones, whatever the seed, so attacks are shared."""
        fold_of = self.retrainer.fold_of
        order = np.random.default_rng(self.effort.seed).permutation(len(fold_of))
        folds = [order[fold_of[order] == fold] for fold in np.unique(fold_of)]
        return np.sort(np.concatenate([rows[: max(round(share * len(rows)), 1)] for rows in folds]))

    def pending(self) -> Iterator[tuple[int, Trial | None, str]]:
        return (step for step in self._steps() if self._kept(*step) is None)

    def run(self, stored: Mapping[Trial, Mapping[int, Sample]], on_step: Callable[[], object]) -> list[Run]:
        """`stored` has the attacks that depend on no model, label or seed. A step is kept unless a slide failed."""
        alterations = functools.lru_cache(1)(self._altered)
        runs = []
        for seed, trial, model in self._steps():
            if (found := self._kept(seed, trial, model)) is None:
                if trial is None:
                    found = [self._score(model, None, 0.0, "neither", seed, self._clean(model, seed), {})]
                else:
                    against = model if trial.attack.is_adaptive else None
                    altered = stored[trial] if trial in stored else alterations(seed, trial, against)
                    found = [run for share in self.shares for run in self._attacked(model, trial, share, seed, altered)]
                if (
                    trial is None
                    or trial not in stored
                    or len(stored[trial]) == len(self.attacked_rows(max(self.shares)))
                ):
                    write_bytes(self.retrainer.folder / self._name(seed, trial, model), _RUNS.dump_json(found))
                on_step()
            runs += found
        return runs

    def _steps(self) -> Iterator[tuple[int, Trial | None, str]]:
        for seed in range(self.seeds):
            for trial in (None, *self.trials):
                on_edges = trial is not None and trial.attack.unit.surface == "edges"
                yield from (
                    (seed, trial, m) for m, s in self.models.items() if not on_edges or NETWORKS[s.model].reads_edges
                )

    def _name(self, seed: int, trial: Trial | None, model: str) -> str:
        attack = trial and [self.describe(trial), list(self.shares)]
        return f"{hash_values(self.retrainer.identity, model, asdict(self.models[model]), seed, attack)[:32]}.json"

    def describe(self, trial: Trial) -> str:
        return hash_values(ATTACKS_VERSION, trial.name, trial.budget, asdict(self.effort))

    def _kept(self, seed: int, trial: Trial | None, model: str) -> list[Run] | None:
        with suppress(FileNotFoundError, ValueError):
            return _RUNS.validate_json((self.retrainer.folder / self._name(seed, trial, model)).read_bytes())
        return None

    def _clean(self, model: str, seed: int) -> Victim:
        return self.retrainer.train(self.models[model], seed, {})

    def _altered(self, seed: int, trial: Trial, against: str | None) -> dict[int, Sample]:
        """Test slides are attacked without their labels, or a retrained model would read the label in the change.

        An attack on a model itself is never followed by training, and without labels it would mend wrong grades.
        """
        dataset, (seen, tested) = self.retrainer.dataset, self.retrainer.split(seed)
        samples, labels, rows = dataset.samples, dataset.labels, self.attacked_rows(max(self.shares))
        surrogate = functools.cache(
            lambda: Surrogate.train(((samples[r], int(labels[r])) for r in seen), len(dataset.classes.names))
        )
        with Judge(self.workshop, self.effort, self.retrainer.spread(seed), surrogate) as judge:
            if against is None:
                known = dict(zip(seen.tolist(), labels[seen].tolist(), strict=True))
                found = {row: judge.tamper(self.subject(row, known.get(row)), trial).sample for row in rows.tolist()}
            else:
                victim, rows = self._clean(against, seed), np.intersect1d(rows, tested)
                found = {
                    row: judge.evade(self.subject(row, int(labels[row])), trial, victim)[1].sample
                    for row in rows.tolist()
                }
        shares_tiles = trial.attack.unit.surface == "edges"  # so that the cohort's features stay mapped, not copied
        return {r: samples[r].with_graph(s.graph) if shares_tiles else s for r, s in found.items() if s is not None}

    def _attacked(
        self, model: str, trial: Trial, share: float, seed: int, altered: Mapping[int, Sample]
    ) -> Iterator[Run]:
        chosen = {row: altered[row] for row in self.attacked_rows(share).tolist() if row in altered}
        yield self._score(model, trial, share, "test", seed, self._clean(model, seed), chosen)
        if not trial.attack.is_adaptive:  # which needs the very model that poisoning comes before
            seen = {row: chosen[row] for row in self.retrainer.split(seed)[0].tolist() if row in chosen}
            poisoned = self.retrainer.train(self.models[model], seed, seen, self.describe(trial))
            yield self._score(model, trial, share, "train", seed, poisoned, {})
            yield self._score(model, trial, share, "both", seed, poisoned, chosen)

    def _score(
        self,
        model: str,
        trial: Trial | None,
        share: float,
        side: Side,
        seed: int,
        victim: Victim,
        altered: Mapping[int, Sample],
    ) -> Run:
        dataset, tested = self.retrainer.dataset, self.retrainer.split(seed)[1]
        samples = [altered.get(row, dataset.slides[row].sample) for row in tested.tolist()]
        predictions = np.array([verdict_of(victim, sample).predicted for sample in samples])
        figures = accuracy_and_kappa(
            dataset.labels[tested], predictions, len(dataset.classes.names), dataset.classes.ordered
        )
        return Run(
            model,
            trial.name if trial else CLEAN,
            trial.budget if trial else 0.0,
            share,
            *figures,
            len(tested),
            side,
            seed,
        )


def over_seeds(runs: Sequence[Run]) -> list[Cell]:
    alike = defaultdict(list)
    for run in runs:
        alike[replace(run, accuracy=0.0, kappa=None, n=0, seed=0)].append(run)
    cells = []
    for key, found in alike.items():
        accuracy, accuracy_sd = _mean_and_sd([run.accuracy for run in found])
        kappa, kappa_sd = _mean_and_sd([run.kappa for run in found if run.kappa is not None])
        tested = sum(run.n for run in found)
        cells.append(
            Cell(
                key.model,
                key.attack,
                key.budget,
                key.share,
                accuracy or 0.0,
                kappa,
                tested,
                key.attacked,
                accuracy_sd,
                kappa_sd,
                len(found),
            )
        )
    return cells


def _mean_and_sd(values: list[float]) -> tuple[float | None, float | None]:
    return float(np.mean(values)) if values else None, float(np.std(values, ddof=1)) if len(values) > 1 else None
