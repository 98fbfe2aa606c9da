"""Scoring retrieval methods on a labelled cohort: the paper's tables 2 to 4, for any data."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.intervals import share_interval
from histograph.cohort.patients import Patients
from histograph.cohort.splits import assign_folds
from histograph.errors import UsageError
from histograph.options import Split, require_choice
from histograph.progress import log
from histograph.retrieval.collection import Collection
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.fitting import Examples, fit_embedding
from histograph.retrieval.methods import find_method
from histograph.retrieval.metrics import average_precision, majority_vote
from histograph.retrieval.selection import FEWEST_PATIENTS, choose_method, hits_in, label_numbers


@dataclass(frozen=True)
class SearchProtocol:
    split: Split = "patient"
    folds: int | None = 5
    """None is one split into 70% archive, 10% validation and 20% queries."""
    transductive: bool = False
    """Queries join the training graph, without their labels."""
    k: int = 5
    neighbours: int = 15
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("--split", self.split, Split)
        if (self.folds is not None and self.folds < 2) or self.k < 1 or self.neighbours < 1 or self.seed < 0:
            raise UsageError("Give 2 or more --folds, 1 or more for -k and --neighbours, and a --seed of 0 or more.")

    @property
    def parts(self) -> int:
        return self.folds or 10

    def describe(self, patients: Patients) -> str:
        layout = f"{self.folds} folds" if self.folds else "70/10/20"
        by = "by patient" if patients.is_named.any() else "by image (no patient ids), duplicates together"
        by = by if self.split == "patient" else "by image (a patient can be on both sides)"
        return f"{layout} {by}" + (", transductive (queries are seen in training)" if self.transductive else "")


@dataclass(frozen=True)
class Outcome:
    queries: Integers
    hits: Integers
    """(queries, k), as rows of the cohort."""
    chosen: list[str]
    """The method that was used in each fold."""
    first_embedding: Embedding
    first_queries: Integers


@dataclass(frozen=True)
class Result:
    """One row of the table. Intervals are 95%."""

    encoder: str
    method: str
    magnification: str
    k: int
    queries: int
    map: float
    map_low: float | None
    map_high: float | None
    mmv: float
    mmv_low: float | None
    mmv_high: float | None
    subtype_map: float | None
    """mAP on the column `subtype`, which no method is shown."""
    chosen: str
    protocol: str
    intervals_over: str


def scorable(collections: list[Collection], protocol: SearchProtocol) -> list[Collection]:
    """Those with enough patients and classes for the protocol. It is an error if there is none."""
    kept, problem = [], ""
    for each in collections:
        units = len(set(each.examples.groups)) if protocol.split == "patient" else len(each.specimens)
        if units >= max(protocol.parts, FEWEST_PATIENTS) and each.labels.max() > 0:
            kept.append(each)
        else:
            counted = each.patients if protocol.split == "patient" else f"{units} images"
            problem = f"{counted} in {each.labels.max() + 1} classes are too few for {protocol.describe(each.patients)}"
            log.warning("Magnification %s is not scored: %s", each.magnification, problem)
    if not kept:
        raise UsageError(f"{problem}. Add images of at least two classes, or lower --folds.")
    return kept


def score(collection: Collection, outcome: Outcome, method: str, protocol: SearchProtocol) -> Result:
    queries, hits, labels = outcome.queries, outcome.hits, collection.labels
    precisions, votes = (metric(labels[queries], labels[hits]) for metric in (average_precision, majority_vote))
    subtypes = label_numbers([each.column("subtype") for each in collection.specimens])
    groups = collection.examples.groups[queries]
    map_low, map_high = share_interval(precisions, groups) or (None, None)
    mmv_low, mmv_high = share_interval(votes, groups) or (None, None)
    return Result(
        collection.encoder,
        method,
        collection.magnification,
        hits.shape[1],
        len(queries),
        float(precisions.mean()),
        map_low,
        map_high,
        float(votes.mean()),
        mmv_low,
        mmv_high,
        float(average_precision(subtypes[queries], subtypes[hits]).mean()) if subtypes.min() >= 0 else None,
        ", ".join(name for name, _ in Counter(outcome.chosen).most_common()),
        protocol.describe(collection.patients),
        collection.patients[queries].unit,
    )


def mean_result(results: list[Result]) -> Result:
    """The paper's average over magnifications."""
    return replace(
        results[0],
        magnification="mean",
        queries=sum(each.queries for each in results),
        map=float(np.mean([each.map for each in results])),
        mmv=float(np.mean([each.mmv for each in results])),
        map_low=None,
        map_high=None,
        mmv_low=None,
        mmv_high=None,
        subtype_map=None,
        chosen="",
    )


def run_protocol(examples: Examples, name: str, protocol: SearchProtocol) -> Outcome:
    queries, hits, chosen, embeddings = [], [], [], []
    splits = _splits(examples, protocol)
    k = min(protocol.k, *(len(set(examples.hit_groups[seen])) for seen, _ in splits))
    for seen, tested in splits:
        archived = training = examples.take(seen)
        method = choose_method(archived, name).method
        if protocol.transductive:
            hidden = set(range(len(examples.labels))) - set(seen.tolist())
            training = replace(examples, labels=[None if i in hidden else own for i, own in enumerate(examples.labels)])
        embedding = fit_embedding(training, find_method(method, protocol.neighbours), protocol.seed)
        hits.append(seen[hits_in(embedding, archived, examples.descriptors[tested], k)])
        queries.append(tested)
        chosen.append(method)
        embeddings.append(embedding)
    return Outcome(np.concatenate(queries), np.concatenate(hits), chosen, embeddings[0], queries[0])


def _splits(examples: Examples, protocol: SearchProtocol) -> list[tuple[Integers, Integers]]:
    """Archive and query rows. The paper's tenth for validation is in neither."""
    labels = label_numbers(examples.labels)
    groups = examples.groups if protocol.split == "patient" else np.arange(len(labels))
    part = assign_folds(labels, groups, protocol.parts, protocol.seed)
    if protocol.folds is None:
        masks = [(part >= 3, part < 2)]
    else:
        masks = [(part != fold, part == fold) for fold in range(protocol.folds)]
    return [(np.flatnonzero(seen), np.flatnonzero(tested)) for seen, tested in masks]


def example_pairs(labels: Integers, groups: Integers, seed: int) -> list[tuple[int, int]]:
    """Two random pairs of one class and two of different classes, each from two patients if there are."""
    rng = np.random.default_rng(seed)
    pairs = []
    for first, alike in zip(rng.choice(len(labels), 4), (True, True, False, False), strict=True):
        fitting = ((labels == labels[first]) == alike) & (np.arange(len(labels)) != first)
        strangers = fitting & (groups != groups[first])
        if fitting.any():
            pairs.append((int(first), int(rng.choice(np.flatnonzero(strangers if strangers.any() else fitting)))))
    return pairs
