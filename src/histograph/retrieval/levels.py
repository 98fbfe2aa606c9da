"""One level of an archive (tiles, regions or slides): its embedding, how that was chosen, and its index."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import TypeAdapter

from histograph.regression.whitening import tile_variation
from histograph.retrieval.embedding import Embedding, Examples, fit_embedding
from histograph.retrieval.index import VectorIndex
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.methods import DEFAULT, WITHOUT_LABELS, Method, find_method
from histograph.retrieval.selection import FEWEST_PATIENTS, FEWEST_TO_FIT, Choice, choose_method
from histograph.retrieval.store import Store

_MOST_EXAMPLES = 16_384
_MOST_VARIED_CASES = 1024
_TILES_A_CASE = 64
_NOVELTY_QUERIES = 512
_NOVELTY_PERCENTILE = 99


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

    @classmethod
    def fit(cls, store: Store, name: ItemLevel, method: str) -> Self:
        """Choose and train its embedding, and index every item."""
        numbers = store.item_numbers(name)
        examples = _examples(store, name, numbers)
        # Tiles should match by what they show, which is the very variation that whitening removes.
        asked, fallback = (DEFAULT, "standardised") if name == "tile" else (method, WITHOUT_LABELS)
        choice = choose_method(examples, asked, fallback)
        embedding = fit_embedding(examples, find_method(choice.method))
        provisional = len(numbers) < FEWEST_TO_FIT or len(set(examples.groups)) < FEWEST_PATIENTS
        card = LevelCard(
            choice,
            embedding.method,
            embedding.classes,
            len(numbers),
            provisional,
            _usual_unlikeness(embedding, examples),
        )
        level = cls(store, name, card, embedding, "")
        level._commit(VectorIndex.build(store, embedding, numbers))
        return level

    def update(self, added: range, removed: list[range]) -> None:
        """Follow the record without retraining."""
        store, index = self._store, VectorIndex.load(self._index_file, to_change=True)
        if index is not None and index.suits(store.count_items(self.name)):
            index.remove(removed)
            index.add(store, self.embedding, store.item_numbers(self.name, added))
        else:
            index = VectorIndex.build(store, self.embedding, store.item_numbers(self.name))
        self._commit(index)

    @cached_property
    def index(self) -> VectorIndex:
        index = VectorIndex.load(self._index_file)
        if index is None:
            index = VectorIndex.build(self._store, self.embedding, self._store.item_numbers(self.name))
            with suppress(OSError):  # a read-only archive is still searchable
                index.save(self._index_file)
        return index

    @property
    def _index_file(self) -> Path:
        return index_file(self._store.folder, self.name, self.revision)

    def _commit(self, index: VectorIndex) -> None:
        """The index gets a new name, which counts only once the record's transaction ends."""
        self.revision = uuid.uuid4().hex
        index.save(self._index_file)
        self._store.set_level(self.name, self.revision, _CARD.dump_json(self.card).decode(), self.embedding.to_bytes())


def index_file(folder: Path, level: str, revision: str) -> Path:
    return folder / f"index-{level}-{revision}.faiss"


def _examples(store: Store, level: ItemLevel, numbers: list[int]) -> Examples:
    rng = np.random.default_rng(0)
    labelled = rng.permutation(store.item_numbers(level, labelled=True))[: _MOST_EXAMPLES // 2].astype(np.int64)
    others = rng.permutation(np.setdiff1d(numbers, labelled))[: _MOST_EXAMPLES - len(labelled)]
    items = store.items(np.union1d(labelled, others).tolist())
    cases = {number: store.case(number) for number in sorted({item.case_number for item in items})}
    patients: dict[str | int, int] = {}
    group_of = {
        number: patients.setdefault((case.entry.patient or "").casefold() or number, len(patients))
        for number, case in cases.items()
    }
    descriptors = store.descriptors(items)
    row_of = {item.case_number: row for row, item in enumerate(items)}
    variation, varied = [torch.zeros(0, descriptors.shape[2])], []
    for number in rng.permutation(list(cases))[:_MOST_VARIED_CASES].tolist():
        tiles = store.item_numbers("tile", cases[number].items)
        start = rng.integers(max(len(tiles) - _TILES_A_CASE, 0) + 1)
        if tiles:
            run = store.descriptors(store.items(tiles[start : start + _TILES_A_CASE]))
            variation.append(tile_variation([torch.from_numpy(run[:, 0])], 1, run.shape[2]))
            varied += [row_of[number]] * len(variation[-1])
    groups = np.array([group_of[item.case_number] for item in items])
    return Examples(descriptors, [item.label for item in items], groups, torch.cat(variation), np.array(varied, int))


def _usual_unlikeness(embedding: Embedding, examples: Examples) -> float | None:
    """How unlike its first hit from another patient an archived item gets, nearly at worst."""
    descriptors, groups = examples.descriptors, examples.groups
    if len(groups) < FEWEST_TO_FIT or len(set(groups)) < 2:
        return None
    rows = np.random.default_rng(0).permutation(len(groups))[:_NOVELTY_QUERIES]
    queries, archived = embedding.embed(descriptors[rows]), embedding.embed(descriptors, examples.labels)
    distances = torch.cdist(torch.from_numpy(queries), torch.from_numpy(archived)).numpy()
    first_hits = np.where(groups[rows, None] == groups, np.inf, distances).argmin(axis=1)
    return float(np.percentile(embedding.unlikeness(descriptors[rows], descriptors[first_hits]), _NOVELTY_PERCENTILE))
