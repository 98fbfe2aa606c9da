"""A query, and the archived cases of its own patient, which a search leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from histograph.arrays import Floats
from histograph.cohort.patients import Identity, joined_by_likeness
from histograph.errors import name_a_few
from histograph.features.bag import Bag
from histograph.features.source import Source
from histograph.progress import log
from histograph.retrieval.items import ItemLevel, describe, is_image
from histograph.retrieval.levels import Level
from histograph.retrieval.patients import ArchivePatients
from histograph.retrieval.store import Store, StoredCase
from histograph.slides.slide import Box

_NEAREST_COMPARED = 100  # cases among which a query's likely duplicates are sought


@dataclass(frozen=True)
class Query:
    name: str
    descriptor: Floats
    patient: str | None = None
    fingerprint: str | None = None
    """Its own file is left out if it is archived, and so is that file's patient."""
    box: Box | None = None
    source: Source | None = None
    include_own: bool = False
    duplicates: Sequence[str] = ()
    whole: tuple[ItemLevel, Floats] | None = None
    """The descriptor of all of its slide or image, and the level of such. Its likely duplicates are found by it."""

    @classmethod
    def of(cls, bag: Bag, patient: str | None = None, duplicates: Sequence[str] = ()) -> Self:
        whole: tuple[ItemLevel, Floats] = "region" if is_image(bag) else "slide", describe(bag)
        return cls(bag.id, whole[1], patient, bag.fingerprint, bag.bounds, bag.source, False, duplicates, whole)

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.patient, [self.fingerprint] if self.fingerprint else [], self.duplicates)


class OwnCases(NamedTuple):
    cases: list[StoredCase]
    alike: list[str]
    """The ids of those among them that only look like the query."""


def find_own_cases(store: Store, patients: ArchivePatients, query: Query, level: Level | None) -> OwnCases:
    """`level` holds whole slides or images like the query's. A case that merely has its id is not its own."""
    slide = query.identity
    named = [*map(store.case_with, slide.fingerprints), *map(store.case_called, slide.duplicates)]
    named += [case for name in slide.patient_names for case in store.cases_of(name)]
    linked = [patients.listed.get(slide.id.casefold()), *map(patients.of_copies.get, slide.patient_names)]
    named += [store.case(number) for number in linked if number is not None]
    known = [case for case in named if case]
    numbers = {number for case in known for number in patients.of_case(case.number)}
    is_named = bool(slide.patient_names) or any(case.entry.patient for case in known)
    alike = [case for case in _alike(store, query, level, is_named) if case.number not in numbers]
    numbers |= {number for case in alike for number in patients.of_case(case.number)}
    if ids := [case.entry.id for case in alike]:
        log.warning("Left out, as likely duplicates of %s: %s. --include-own keeps them", query.name, name_a_few(ids))
    return OwnCases([store.case(number) for number in numbers], ids)


def _alike(store: Store, query: Query, level: Level | None, is_named: bool) -> list[StoredCase]:
    if level is None or query.whole is None:
        return []
    descriptor = query.whole[1]
    numbers = level.index.search(level.embedding.embed(descriptor[None])[0], _NEAREST_COMPARED, None).tolist()
    found = [(item, store.case(item.case_number)) for item in store.items(numbers)]
    if not (wholes := [(item, case) for item, case in found if case.entry.is_image or level.name == "slide"]):
        return []
    means = store.descriptors([item for item, _ in wholes])[:, 0]
    joined = joined_by_likeness([case.entry.identity for _, case in wholes], means, descriptor[:1], is_named)
    return [case for (_, case), is_joined in zip(wholes, joined, strict=True) if is_joined]
