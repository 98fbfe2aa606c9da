"""An archive as the victim of a tampered query."""

from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from histograph.cohort.classes import Classes, find_classes
from histograph.errors import InputError
from histograph.grading.batch import Sample
from histograph.grading.metrics import NO_GRADE
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.queries import Query
from histograph.retrieval.searching import Searcher
from histograph.robustness.victims import Goal, Verdict

_SHARPNESS = 20.0  # of the soft nearest neighbour, in units of the mean squared distance
_ABSENT = -1e4


def archive_classes(searcher: Searcher) -> Classes:
    store = searcher.store
    labels = [case.entry.label for case in store.cases()]
    labels += [label for level in searcher.levels for _, _, label in store.own_labels(level)]
    classes = find_classes(filter(None, labels))
    if len(classes.names) < 2:
        raise InputError(store.folder, "has fewer than two labels, so no hit can be wrong", "Add labelled cases")
    return classes


class SearchVictim:
    """The gain is that of a soft nearest-neighbour vote. The verdict is the ordinary search's."""

    reads_edges = False

    def __init__(self, searcher: Searcher, classes: Classes, query: Query, level: ItemLevel) -> None:
        self.classes, self._searcher, self._query, self._level = classes, searcher, query, level
        embedding, vectors, labels = searcher.surroundings(query, level)
        self._embedding, self._archived = embedding.in_torch(), torch.from_numpy(vectors)
        indices = {label: self._index(label) for label in set(labels)}
        self._is_of_class = torch.arange(len(classes.names))[:, None] == torch.tensor([indices[x] for x in labels])

    def assess(self, sample: Sample, goal: Goal | None) -> tuple[Tensor, Verdict]:
        descriptor = torch.stack([sample.x.mean(dim=0), *([] if sample.whole_image is None else [sample.whole_image])])
        distances = (self._embedding(descriptor[None]) - self._archived).square().sum(dim=1)
        closeness = -_SHARPNESS * distances / distances.mean().detach().clamp_min(1e-12)
        votes = torch.where(self._is_of_class, closeness, _ABSENT).logsumexp(dim=1)

        answer = self._searcher.search(replace(self._query, descriptor=descriptor.detach().numpy()), self._level)
        hits = [self._index(hit.label) for hit in answer.hits] or [NO_GRADE]
        verdict = Verdict(Counter(hits).most_common(1)[0][0], votes.detach().softmax(dim=0).tolist(), hits)
        return goal.gain(votes) if goal else torch.zeros(()), verdict

    def _index(self, label: str) -> int:
        index = self.classes.index(label) if label else None
        return NO_GRADE if index is None else index
