"""Which slides each member of a model learns from, and which test it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.given_splits import GivenSplit
from histograph.cohort.splits import assign_folds
from histograph.errors import InputError, UsageError, name_a_few
from histograph.grading.dataset import Dataset
from histograph.progress import log


@dataclass(frozen=True)
class Fold:
    number: int
    seen: Integers
    tested: Integers
    validation: Integers | None = None
    """Those of `seen` that decide when to stop. Left out, a sixth of them do."""

    def as_lists(self) -> list[list[int] | None]:
        return [None if rows is None else rows.tolist() for rows in (self.seen, self.tested, self.validation)]


def folds_by_part(part_of: Integers, groups: Integers) -> list[Fold]:
    """`part_of` numbers each slide's part: a fold, or a site. Slides numbered -1 are only trained on."""
    return [
        Fold(part, np.flatnonzero(~np.isin(groups, groups[part_of == part])), np.flatnonzero(part_of == part))
        for part in np.unique(part_of[part_of >= 0]).tolist()
    ]


def stratified_folds(dataset: Dataset, count: int, seed: int) -> list[Fold]:
    groups, patients = dataset.groups, len(set(dataset.groups))
    folds = folds_by_part(assign_folds(dataset.labels, groups, min(count, patients), seed), groups)
    if patients < count or min(len(set(groups[fold.seen])) for fold in folds) < 2:
        raise UsageError(f"{dataset.patients} are too few for {count} folds. Add slides, or lower --folds.")
    return folds


def given_folds(dataset: Dataset, splits: Sequence[GivenSplit]) -> list[Fold]:
    """A patient on two sides is refused. A duplicate of a held-out slide is left out of that fold's training."""
    folds, groups = [], dataset.groups
    for number, split in enumerate(splits):
        _refuse_divided_patients(dataset, split)
        part_of = np.array([split.part_of.get(slide.id, "") for slide in dataset.slides])
        tested = part_of == "test"
        validates = (part_of == "val") & ~np.isin(groups, groups[tested])
        trains = (part_of == "train") & ~np.isin(groups, groups[tested | validates])
        if dropped := [dataset.slides[i].id for i in np.flatnonzero((part_of != "") & ~(tested | validates | trains))]:
            log.warning("%s: not trained on, as duplicates of held-out slides: %s", split.path, name_a_few(dropped))
        if len(set(groups[trains])) < 2 or not tested.any():
            raise InputError(split.path, "leaves too few readable slides to train or test on", "Add slides to it")
        validation = np.flatnonzero(validates) if validates.any() else None
        folds.append(Fold(number, np.flatnonzero(trains | validates), np.flatnonzero(tested), validation))
    return folds


def _refuse_divided_patients(dataset: Dataset, split: GivenSplit) -> None:
    first_of: dict[str, str] = {}
    for slide in (slide for slide in dataset.slides if slide.id in split.part_of):
        for patient in slide.identity.patient_names:
            other = first_of.setdefault(patient, slide.id)
            if (one := split.part_of[other]) != (another := split.part_of[slide.id]):
                cause = f"has patient {slide.case.patient} under {one} ({other}) and under {another} ({slide.id})"
                raise InputError(split.path, cause, "Keep each patient's slides together, or leave out --splits")
