"""The Faiss index of one level. It is a cache: the record and the embedding can always rebuild it."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from histograph.arrays import Floats, Integers, Mask
from histograph.progress import progress_bar
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.store import Store, StoredItem
from histograph.storage import atomic_path

EXACT_UP_TO = 50_000
_RECALL = 0.99  # of the ten nearest, on archived vectors
_MARGIN, _FEWEST_CELLS = 1.2, 4
_ROWS_AT_ONCE = 16_384
_TRAINING_ROWS_A_CELL = 40


class VectorIndex:
    """Exact while the archive is small, and an inverted file beyond that."""

    def __init__(self, index: Any) -> None:
        self._index = index

    @classmethod
    def build(cls, store: Store, embedding: Embedding, numbers: Sequence[int]) -> Self:
        if len(numbers) <= EXACT_UP_TO:
            width = next(_embedded(store, embedding, numbers[:1]))[1].shape[1]
            built = cls(faiss.IndexIDMap(faiss.IndexFlatL2(width)))
            built.add(store, embedding, numbers)
            return built
        cells = int(math.sqrt(len(numbers)))
        chosen = np.random.default_rng(0).permutation(numbers)[: cells * _TRAINING_ROWS_A_CELL]
        sample = np.concatenate([vectors for _, vectors in _embedded(store, embedding, chosen.tolist())])
        index = faiss.IndexIVFFlat(faiss.IndexFlatL2(sample.shape[1]), sample.shape[1], cells)
        index.cp.niter, index.cp.min_points_per_centroid = 8, 1
        index.train(sample[200:])
        built = cls(index)
        built.add(store, embedding, numbers)
        built._tune(sample[:200], store.items(chosen[:200].tolist()), store, embedding)
        return built

    @classmethod
    def load(cls, path: Path, to_change: bool = False) -> Self | None:
        try:
            return cls(faiss.read_index(str(path), 0 if to_change else faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY))
        except RuntimeError:
            return None

    def save(self, path: Path) -> None:
        with atomic_path(path) as partial:
            try:
                faiss.write_index(self._index, str(partial))
            except RuntimeError as error:
                raise OSError(str(error).rpartition("failed: ")[2]) from error

    @property
    def is_exact(self) -> bool:
        return not hasattr(self._index, "nprobe")

    def suits(self, count: int) -> bool:
        """Whether it can hold `count` items without being built anew."""
        return count <= EXACT_UP_TO if self.is_exact else EXACT_UP_TO < count <= 4 * self._index.nlist**2

    def add(self, store: Store, embedding: Embedding, numbers: Sequence[int]) -> None:
        with progress_bar("Indexing", len(numbers), "items") as bar:
            for run, vectors in _embedded(store, embedding, numbers):
                self._index.add_with_ids(vectors, run)
                bar.update(len(run))

    def remove(self, ranges: Sequence[range]) -> None:
        if ranges:
            self._index.remove_ids(np.concatenate([np.arange(each.start, each.stop) for each in ranges]))

    def search(self, vector: Floats, count: int, allowed: Mask | None) -> Integers:
        """Item numbers, nearest first. Fewer than `count` only if no more are `allowed` (a mask by number)."""
        parameters = faiss.SearchParameters() if self.is_exact else faiss.SearchParametersIVF(nprobe=self._index.nprobe)
        if allowed is not None:
            bits = np.packbits(allowed, bitorder="little")
            parameters.sel = selector = faiss.IDSelectorBitmap(bits)  # noqa: F841  Faiss keeps no reference
            if not self.is_exact:  # a filter thins every cell, so more of them hold the nearest
                share = max(int(np.count_nonzero(allowed)), 1) / len(allowed)
                parameters.nprobe = min(round(parameters.nprobe / share**2), self._index.nlist)
        found = self._index.search(vector[None], count, params=parameters)[1][0]
        if not self.is_exact and found[-1] < 0:
            parameters.nprobe = self._index.nlist
            found = self._index.search(vector[None], count, params=parameters)[1][0]
        return found[found >= 0]

    def _tune(self, queries: Floats, items: Sequence[StoredItem], store: Store, embedding: Embedding) -> None:
        """Probe as few cells as still hold the nearest items of other cases, which is what searches want."""
        index, cases = self._index, [store.case(item.case_number).items for item in items]
        index.nprobe = index.nlist
        rows = zip(index.search(queries, 256)[1].tolist(), cases, strict=True)
        nearest = [[number for number in row if number not in own][:10] for row, own in rows]
        if numbers := [number for row in nearest for number in row]:
            cells = index.quantizer.assign(next(_embedded(store, embedding, numbers))[1], 1)
            probed = index.quantizer.assign(queries, index.nlist).repeat(list(map(len, nearest)), axis=0)
            needed = np.quantile((probed == cells).argmax(axis=1) + 1, _RECALL, method="higher")
            index.nprobe = min(max(math.ceil(_MARGIN * needed), _FEWEST_CELLS), index.nlist)


def _embedded(store: Store, embedding: Embedding, numbers: Sequence[int]) -> Iterator[tuple[Integers, Floats]]:
    for start in range(0, len(numbers), _ROWS_AT_ONCE):
        run = numbers[start : start + _ROWS_AT_ONCE]
        items = store.items(run)
        yield np.array(run, np.int64), embedding.embed(store.descriptors(items), [item.label for item in items])
