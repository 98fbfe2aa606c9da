"""Training again on a cohort of which some slides have been tampered with."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.splits import assign_folds
from histograph.errors import UsageError
from histograph.grading.batch import Sample
from histograph.grading.dataset import Dataset
from histograph.grading.fitting import Fitter, fitting_to, moments
from histograph.grading.settings import Settings
from histograph.robustness.budgets import Spread
from histograph.robustness.victims import GraderVictim
from histograph.storage import hash_values

FOLDS = 5


@dataclass(frozen=True)
class Retrainer:
    """Each seed tests on another part of the patients, and trains one member on the rest."""

    dataset: Dataset
    folder: Path
    """Finished and half-finished members are kept here."""
    folds: int = FOLDS

    @cached_property
    def fold_of(self) -> Integers:
        if (patients := self.dataset.patients).count < self.folds:
            remedy = "Add slides, or lower --seeds" if self.folds > FOLDS else "Add slides"
            raise UsageError(f"{patients} are too few to hold out one in {self.folds}. {remedy}.")
        return assign_folds(self.dataset.labels, patients.groups, self.folds, 0)

    @property
    def identity(self) -> str:
        return hash_values(self.dataset.content_hash, self.folds)

    def split(self, seed: int) -> tuple[Integers, Integers]:
        """The slides trained on, and those tested."""
        is_tested = self.fold_of == seed % self.folds
        return np.flatnonzero(~is_tested), np.flatnonzero(is_tested)

    def spread(self, seed: int) -> Spread:
        centre, deviation = moments([self.dataset.slides[row].sample.x for row in self.split(seed)[0]])
        return Spread(centre.numpy(), deviation.numpy())

    def train(self, settings: Settings, seed: int, altered: Mapping[int, Sample], altered_by: str = "") -> GraderVictim:
        """`altered` stand in for those slides, and `altered_by` tells these alterations from any other."""
        dataset = self.dataset
        samples = [altered.get(row, sample) for row, sample in enumerate(dataset.samples)]
        settings = fitting_to(samples, settings)
        name = hash_values(self.identity, asdict(settings), seed, sorted(altered), altered_by)[:32]
        fitter = Fitter(samples, dataset.labels, dataset.groups, dataset.classes, settings)
        fitted = fitter.fit(self.split(seed)[0], (seed,), self.folder / f"{name}.safetensors", lambda: None)
        (self.folder / f"{name}.safetensors").unlink(missing_ok=True)
        return GraderVictim.of_member(fitted.member, dataset.classes, fitted.rule)
