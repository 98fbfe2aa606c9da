"""One level of an archive (tiles, regions or slides): its embedding, how that was chosen, and its index."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from histograph.retrieval.embedding import Embedding
from histograph.retrieval.index import VectorIndex
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.methods import Choice, Method
from histograph.retrieval.patients import ArchivePatients
from histograph.retrieval.store import Store


@dataclass(frozen=True)
class LevelCard:
    choice: Choice
    method: Method
    classes: list[str]
    fitted_on: int
    """How many items the level had at the time."""
    provisional: bool
    """Fitted on so few items or patients that the next addition fits it again."""
    closest_at_most: float | None
    """A query further than this from its first hit has no close match."""


_CARD = TypeAdapter(LevelCard)


class Level:
    def __init__(self, store: Store, name: ItemLevel, card: LevelCard, embedding: Embedding, revision: str) -> None:
        self._store, self.name, self.card, self.embedding, self.revision = store, name, card, embedding, revision

    @classmethod
    def load(cls, store: Store, name: ItemLevel) -> Self | None:
        if (stored := store.level(name)) is None:
            return None
        revision, card, weights = stored[0], _CARD.validate_json(stored[1]), stored[2]
        return cls(store, name, card, Embedding.from_bytes(weights, card.method, card.classes), revision)

    def update(self, added: range, removed: list[range]) -> None:
        """Follow the record without retraining."""
        store, index = self._store, VectorIndex.load(self._index_file, to_change=True)
        if index is not None and index.suits(store.count_items(self.name)):
            index.remove(removed)
            index.add(store, self.embedding, store.item_numbers(self.name, added))
        else:
            index = VectorIndex.build(store, self.embedding, store.item_numbers(self.name))
        self.commit(index)

    @cached_property
    def index(self) -> VectorIndex:
        index = VectorIndex.load(self._index_file)
        if index is None:
            index = VectorIndex.build(self._store, self.embedding, self._store.item_numbers(self.name))
            with suppress(OSError):  # a read-only archive is still searchable
                index.save(self._index_file)
        return index

    @cached_property
    def patients(self) -> ArchivePatients:
        """Any change to the archive gives each level a new revision, so these are current for as long as it is."""
        return ArchivePatients.load(self._store)

    @property
    def _index_file(self) -> Path:
        return index_file(self._store.folder, self.name, self.revision)

    def commit(self, index: VectorIndex) -> None:
        """The index gets a new name, which counts only once the record's transaction ends."""
        self.revision = uuid.uuid4().hex
        index.save(self._index_file)
        self._store.set_level(self.name, self.revision, _CARD.dump_json(self.card).decode(), self.embedding.to_bytes())


def index_file(folder: Path, level: str, revision: str) -> Path:
    return folder / f"index-{level}-{revision}.faiss"
