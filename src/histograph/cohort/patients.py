"""The one rule for which slides are one patient. Every split, interval, audit and search uses it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from histograph.arrays import Floats, Integers, Mask
from histograph.cohort.likely_duplicates import likely_duplicates
from histograph.cohort.names import patient_in_name
from histograph.cohort.splits import group_by_shared_keys


@dataclass(frozen=True)
class Identity:
    """All that tells whose tissue a slide is."""

    id: str
    patient: str | None = None
    fingerprints: Sequence[str] = ()
    duplicates: Sequence[str] = ()
    """The ids of the slides that the user lists as of the same tissue."""
    other_patients: Sequence[str] = ()
    """Those that copies of it were given."""

    @property
    def patient_names(self) -> list[str]:
        """A table's own id must not hide the one in the file name."""
        return sorted(
            {name.casefold() for name in (self.patient, patient_in_name(self.id), *self.other_patients) if name}
        )

    @property
    def content_keys(self) -> list[tuple[str, str]]:
        return [("content", fingerprint) for fingerprint in self.fingerprints]

    @property
    def keys(self) -> list[tuple[str, str]]:
        """Slides that share any of these are one patient."""
        return [
            *(("slide", name.casefold()) for name in (self.id, *self.duplicates)),
            *(("patient", name) for name in self.patient_names),
            *self.content_keys,
        ]


@dataclass(frozen=True)
class Patients:
    groups: Integers
    """For each slide, a number that it shares with the rest of its patient's."""
    is_named: Mask
    """Whether a table or the file's name says who that is."""
    likely_duplicates: list[tuple[int, int]] = field(default_factory=list)

    def __getitem__(self, rows: Integers | Mask) -> Patients:
        return Patients(self.groups[rows], self.is_named[rows])

    @property
    def count(self) -> int:
        return len(np.unique(self.groups))

    @property
    def unit(self) -> str:
        """What a split or an interval is really over."""
        if not self.is_named.any():
            return "slides (no patient ids)"
        unnamed = np.count_nonzero(~self.is_named)
        return f"patients, and {unnamed} slides without a patient id" if unnamed else "patients"

    def __str__(self) -> str:
        if self.is_named.all():
            return f"{self.count} patients"
        if not self.is_named.any():
            return f"{self.count} distinct slides without patient ids"
        named = self[self.is_named].count
        return f"{named} patients and {self.count - named} distinct slides without patient ids"


def group_patients(slides: Sequence[Identity], mean_features: Floats | None = None) -> Patients:
    """Join a patient's slides, copies, listed duplicates and, given a vector for each slide, likely duplicates."""
    return _group([[*slide.keys] for slide in slides], [bool(slide.patient_names) for slide in slides], mean_features)


def joined_by_likeness(slides: Sequence[Identity], mean_features: Floats, others: Floats, are_named: bool) -> Mask:
    """Which slides are one patient with any of `others`, of whom only the mean features are at hand."""
    keys: list[list[object]] = [[*slide.keys] for slide in slides]
    is_named = [bool(slide.patient_names) for slide in slides] + [are_named] * len(others)
    if all(is_named):
        return np.zeros(len(slides), bool)
    groups = _group(keys + [[] for _ in others], is_named, np.concatenate([mean_features, others])).groups
    return np.isin(groups[: len(slides)], groups[len(slides) :])


def _group(keys: list[list[object]], is_named: list[bool], mean_features: Floats | None) -> Patients:
    pairs = [] if mean_features is None else likely_duplicates(mean_features)
    for pair in pairs:
        # A few chance pairs would chain patients with many slides into one group, so known patients overrule them.
        if not all(is_named[row] for row in pair):
            for row in pair:
                keys[row].append(pair)
    return Patients(group_by_shared_keys(keys), np.array(is_named, bool), pairs)


def duplicate_groups(slides: Sequence[Identity], likenesses: Sequence[Floats | None]) -> list[list[str]]:
    """The ids of slides of the same tissue, whoever their patients are. Only likenesses of one length are compared."""
    keys: list[list[object]] = [[key for key in slide.keys if key[0] != "patient"] for slide in slides]
    comparable, groups = defaultdict(list), defaultdict(list)
    for row, likeness in enumerate(likenesses):
        if likeness is not None:
            comparable[len(likeness)].append((row, likeness))
    for alike in comparable.values():
        for pair in likely_duplicates(np.stack([likeness for _, likeness in alike])):
            for row in (rows := tuple(alike[index][0] for index in pair)):
                keys[row].append(rows)
    for slide, group in zip(slides, group_by_shared_keys(keys).tolist(), strict=True):
        groups[group].append(slide.id)
    return [ids for ids in groups.values() if len(ids) > 1]
