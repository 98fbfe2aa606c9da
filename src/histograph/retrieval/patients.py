"""Which of an archive's cases are one patient. It is worked out when the archive changes, and stored with it."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np

from histograph.arrays import Integers, Mask
from histograph.cohort.patients import group_patients
from histograph.retrieval.store import Store

_SETTING = "patients"


@dataclass(frozen=True)
class ArchivePatients:
    """Cases go by their numbers."""

    groups: list[list[int]]
    """Those of more than one case."""
    listed: dict[str, int]
    """For each id that a case lists as its duplicate, that case."""
    of_copies: dict[str, int]
    """For each patient that a copy of a case was given, that case."""

    @classmethod
    def find(cls, store: Store) -> Self:
        cases = list(store.cases())
        slides, means = [case.entry.identity for case in cases], None
        if not all(slide.patient_names for slide in slides) and len(wholes := store.whole_case_items()) == len(cases):
            means = store.descriptors(store.items(wholes))[:, 0]
        members = defaultdict(list)
        for case, group in zip(cases, group_patients(slides, means).groups.tolist(), strict=True):
            members[group].append(case.number)
        listed = {name: case.number for case in cases for name in case.entry.duplicates}
        of_copies = {name: case.number for case in cases for name in case.entry.other_patients}
        return cls([numbers for numbers in members.values() if len(numbers) > 1], listed, of_copies)

    @classmethod
    def load(cls, store: Store) -> Self:
        """An archive of format version 1 does not store them."""
        stored = store.setting(_SETTING)
        return cls(**json.loads(stored)) if stored else cls.find(store)

    def save(self, store: Store) -> None:
        store.set_setting(_SETTING, json.dumps(asdict(self)))

    def of_case(self, number: int) -> list[int]:
        """All its patient's cases. The first stands for the patient."""
        return self._group_of.get(number, [number])

    @cached_property
    def _group_of(self) -> dict[int, list[int]]:
        return {number: group for group in self.groups for number in group}


def hit_groups(patients: Integers, cases: Integers, is_image: Mask) -> Integers:
    """What shares a number gives one hit at most: a patient's slides do, and plain images count one by one."""
    return np.where(is_image, -1 - cases, patients)
