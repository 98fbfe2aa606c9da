"""mAP@k and mMV@k (eq. 17 and 18 of the retrieval paper)."""

import faiss
import numpy as np

from histograph.arrays import Floats, Integers

_RESAMPLES = 1000


def rank(queries: Floats, archived: Floats, k: int) -> Integers:
    """(queries, k): the exact nearest rows of `archived`, nearest first."""
    return faiss.knn(queries, archived, min(k, len(archived)))[1]


def average_precision(query_labels: Integers, hit_labels: Integers) -> Floats:
    """The mean of the precision at each relevant rank, and 0 for a query with no relevant hit."""
    relevant = hit_labels == query_labels[:, None]
    precision = relevant.cumsum(axis=1) / np.arange(1, relevant.shape[1] + 1)
    return (precision * relevant).sum(axis=1) / np.maximum(relevant.sum(axis=1), 1)


def majority_vote(query_labels: Integers, hit_labels: Integers) -> Floats:
    """1 where the commonest label among the hits is the query's. A tie goes to the nearest of the tied."""
    votes = (hit_labels[:, :, None] == hit_labels[:, None]).sum(axis=2)
    return (np.take_along_axis(hit_labels, votes.argmax(axis=1)[:, None], axis=1)[:, 0] == query_labels) * 1.0


def interval(values: Floats, groups: Integers) -> tuple[float, float]:
    """95% for the mean of `values`, by the percentile bootstrap over patients."""
    _, groups = np.unique(groups, return_inverse=True)
    sums, sizes = np.bincount(groups, values), np.bincount(groups)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.percentile([sums[draw].sum() / sizes[draw].sum() for draw in draws], (2.5, 97.5))
    return float(low), float(high)
