"""mAP@k and mMV@k (eq. 17 and 18 of the retrieval paper)."""

import faiss
import numpy as np

from histograph.arrays import Floats, Integers


def rank(queries: Floats, archived: Floats, k: int, hit_groups: Integers) -> Integers:
    """(queries, k): the exact nearest rows of `archived`, nearest first, and each from another of the `hit_groups`."""
    sizes = np.sort(np.unique(hit_groups, return_counts=True)[1])[::-1]
    k = min(k, len(sizes))
    nearest = faiss.knn(queries, archived, int(sizes[: k - 1].sum()) + 1)[1]  # no k − 1 groups fill these
    return np.stack([row[np.sort(np.unique(hit_groups[row], return_index=True)[1])[:k]] for row in nearest])


def average_precision(query_labels: Integers, hit_labels: Integers) -> Floats:
    """The mean of the precision at each relevant rank, and 0 for a query with no relevant hit."""
    relevant = hit_labels == query_labels[:, None]
    precision = relevant.cumsum(axis=1) / np.arange(1, relevant.shape[1] + 1)
    return (precision * relevant).sum(axis=1) / np.maximum(relevant.sum(axis=1), 1)


def majority_vote(query_labels: Integers, hit_labels: Integers) -> Floats:
    """1 where the commonest label among the hits is the query's. A tie goes to the nearest of the tied."""
    votes = (hit_labels[:, :, None] == hit_labels[:, None]).sum(axis=2)
    return (np.take_along_axis(hit_labels, votes.argmax(axis=1)[:, None], axis=1)[:, 0] == query_labels) * 1.0
