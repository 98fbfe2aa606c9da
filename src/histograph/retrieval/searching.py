"""Answering queries from an open archive."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from histograph.arrays import Floats, Mask
from histograph.cohort.classes import class_key
from histograph.cohort.tables import column_key
from histograph.errors import InputError, UsageError
from histograph.features.source import Source
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.levels import Level
from histograph.retrieval.patients import ArchivePatients
from histograph.retrieval.queries import OwnCases, Query, find_own_cases
from histograph.retrieval.store import Entry, Store, StoredCase, StoredItem
from histograph.slides.slide import Box

MOST_HITS = 1000
_ALIASES = {"patientid": "patient", "slideid": "id"}
_STAND_INS: dict[ItemLevel, tuple[ItemLevel, ...]] = {
    "tile": ("tile", "region", "slide"),
    "region": ("region", "slide"),
    "slide": ("slide", "region"),
}


@dataclass(frozen=True)
class Hit:
    rank: int
    id: str
    label: str
    distance: float
    label_of: Literal["region", "slide"]
    """Whether the label is this very tile's, region's or image's, or only that of the slide around it."""
    patient: str | None
    box: Box | None
    metadata: dict[str, str]
    source: Source | None


@dataclass(frozen=True)
class Answer:
    query: str
    level: ItemLevel
    hits: list[Hit]
    close_match: bool | None
    """False if even the first hit is unlike the query. None if the archive is too small to tell."""
    box: Box | None = None
    source: Source | None = None
    likely_duplicates: list[str] = field(default_factory=list)
    """The cases that were left out because they look like duplicates of the query."""


class Searcher:
    """`where` keeps cases whose column has the value. Values for one column are alternatives."""

    def __init__(
        self, store: Store, k: int, where: Sequence[tuple[str, str]] = (), kept: dict[str, Level] | None = None
    ) -> None:
        """`kept` holds levels from one searcher to the next, for as long as they are current."""
        if not 1 <= k <= MOST_HITS:
            raise UsageError(f"-k is {k}. Give a number from 1 to {MOST_HITS}.")
        self.store, self.k, self.where, self.levels = store, k, where, list(store.revisions())
        if not self.levels or store.recipe is None:
            raise InputError(store.folder, "the archive is empty", "Fill it with `index add`")
        self.recipe = store.recipe
        self._loaded: dict[ItemLevel, tuple[Level, Mask | None]] = {}
        self._own: tuple[object, OwnCases] | None = None
        self._kept = {} if kept is None else kept

    def level_for(self, wanted: ItemLevel, exactly: bool) -> ItemLevel:
        """An archive of images has no slides, and one of bare bags no regions; the nearest level stands in."""
        if exactly and wanted not in self.levels:
            raise UsageError(f"{self.store.folder} holds no {wanted}s. Give --level {' or '.join(self.levels)}.")
        return next(level for level in _STAND_INS[wanted] if level in self.levels)

    def search(self, query: Query, name: ItemLevel) -> Answer:
        """The `k` nearest items, each from another case. A patient's slides count as one case."""
        k, (level, allowed) = self.k, self._level(name)
        vector = level.embedding.embed(query.descriptor[None])[0]
        own, alike = OwnCases([], []) if query.include_own else self._own_cases(query, level.patients)
        allowed = self._without(allowed, own)
        found: dict[tuple[int, ...], tuple[StoredItem, StoredCase]] = {}
        while len(found) < k:
            numbers = level.index.search(vector, 2 * k, allowed).tolist()
            for item in self.store.items(numbers):
                if len(found) < k:
                    case = self.store.case(item.case_number)
                    as_one = [case.number] if case.entry.is_image else level.patients.of_case(case.number)
                    found.setdefault(tuple(as_one), (item, case))
            if len(numbers) < 2 * k or len(found) == k:
                break
            allowed = self._without(allowed, (self.store.case(number) for as_one in found for number in as_one))
        return replace(self._answer(query, level, vector, list(found.values())), likely_duplicates=alike)

    def embedding(self, name: ItemLevel) -> Embedding:
        return self._level(name)[0].embedding

    def surroundings(self, query: Query, name: ItemLevel) -> tuple[Embedding, Floats, list[str]]:
        """The level's embedding, and the vectors and labels of what the query may find: the nearest, and a sample."""
        level, allowed = self._level(name)
        allowed = self._without(allowed, self._own_cases(query, level.patients).cases)
        numbers = np.random.default_rng(0).permutation(self.store.item_numbers(name))
        nearest = level.index.search(level.embedding.embed(query.descriptor[None])[0], MOST_HITS, allowed)
        sample = (numbers if allowed is None else numbers[allowed[numbers]])[:MOST_HITS]
        if not (items := self.store.items(np.union1d(nearest, sample).tolist())):
            raise InputError(query.name, "the archive holds no other patient", "Add more cases")
        vectors = level.embedding.embed(self.store.descriptors(items), [item.label for item in items])
        return level.embedding, vectors, [item.label or self.store.case(item.case_number).entry.label for item in items]

    def _answer(self, query: Query, level: Level, vector: Floats, found: list[tuple[StoredItem, StoredCase]]) -> Answer:
        if not found:
            return Answer(query.name, level.name, [], False, query.box, query.source)
        descriptors = self.store.descriptors([item for item, _ in found])
        distances = np.linalg.norm(
            level.embedding.embed(descriptors, [item.label for item, _ in found]) - vector, axis=1
        )
        order = np.argsort(distances, kind="stable").tolist()
        hits = [
            _hit(rank, found[i][0], found[i][1], float(distances[i]), level.name) for rank, i in enumerate(order, 1)
        ]
        limit = level.card.closest_at_most
        unlikeness = level.embedding.unlikeness(query.descriptor[None], descriptors[order[:1]])[0]
        return Answer(
            query.name, level.name, hits, None if limit is None else bool(unlikeness <= limit), query.box, query.source
        )

    def _level(self, name: ItemLevel) -> tuple[Level, Mask | None]:
        if name not in self._loaded:
            if (level := self._kept.get(name)) is None or level.revision != self.store.revisions()[name]:
                level = Level.load(self.store, name)
                assert level is not None
                level.index, level.patients  # noqa: B018  loaded now, while its store is open
                self._kept[name] = level
            self._loaded[name] = level, self._filter(name) if self.where else None
        return self._loaded[name]

    def _own_cases(self, query: Query, patients: ArchivePatients) -> OwnCases:
        """The last are kept, since a slide's tiles and an attack's steps ask for the same."""
        asked = query.identity, query.whole is None
        if self._own is None or self._own[0] != asked:
            level = self._level(query.whole[0])[0] if query.whole and query.whole[0] in self.levels else None
            self._own = asked, find_own_cases(self.store, patients, query, level)
        return self._own[1]

    def _without(self, allowed: Mask | None, cases: Iterable[StoredCase]) -> Mask | None:
        ranges = [case.items for case in cases]
        if ranges:
            allowed = np.ones(self.store.last_item() + 1, bool) if allowed is None else allowed.copy()
            for items in ranges:
                allowed[items.start : items.stop] = False
        return allowed

    def _filter(self, level: ItemLevel) -> Mask:
        wanted = defaultdict(set)
        for column, value in self.where:
            key = _ALIASES.get(column_key(column), column_key(column))
            wanted[key].add(_comparable(key, value))
        labels = wanted.pop("label", None)
        allowed, fitting, columns = np.zeros(self.store.last_item() + 1, bool), set(), {"label": "label"}
        for case in self.store.cases():
            cells = _cells(case.entry)
            columns |= {column_key(name): name for name in cells}
            own = {column_key(name): value for name, value in cells.items()}
            if all(_comparable(key, own.get(key, "")) in values for key, values in wanted.items()):
                fitting.add(case.number)
                allowed[case.items.start : case.items.stop] = labels is None or class_key(case.entry.label) in labels
        if unknown := wanted.keys() - columns.keys():
            raise UsageError(f"The archive has no column {min(unknown)!r}. Filter on: {', '.join(columns.values())}.")
        for number, case_number, label in self.store.own_labels(level) if labels else ():
            allowed[number] = case_number in fitting and class_key(label) in (labels or ())
        return allowed


def _cells(entry: Entry) -> dict[str, str]:
    return entry.metadata | {"id": entry.id, "patient": entry.patient or ""}


def _comparable(column: str, value: str) -> str:
    return class_key(value) if column == "label" else value.strip().casefold()


def _hit(rank: int, item: StoredItem, case: StoredCase, distance: float, level: ItemLevel) -> Hit:
    entry = case.entry
    label_of: Literal["region", "slide"] = "region" if item.label and level != "slide" else "slide"
    return Hit(
        rank,
        entry.id,
        item.label or entry.label,
        distance,
        label_of,
        entry.patient,
        item.box,
        entry.metadata,
        entry.source,
    )
