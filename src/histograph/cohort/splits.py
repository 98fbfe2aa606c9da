"""Stratified splits that never put one patient on both sides."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy import sparse

from histograph.arrays import Integers


def group_by_shared_keys(keys: Sequence[Iterable[Hashable]]) -> Integers:
    """Number the groups of slides that share any key, such as a patient or a fingerprint."""
    first_with: dict[Hashable, int] = {}
    pairs = [(slide, first_with.setdefault(key, slide)) for slide, own in enumerate(keys) for key in own]
    rows, columns = np.array(pairs, int).reshape(-1, 2).T
    links = sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(len(keys), len(keys)))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def assign_folds(labels: Integers, groups: Integers, folds: int, seed: int | Sequence[int]) -> Integers:
    """A fold number for each slide: whole groups, each class spread as evenly as they allow.

    Written out rather than taken from scikit-learn, whose splits have changed between releases and
    can leave a fold empty; here a seed names one split for good.
    """
    _, groups = np.unique(groups, return_inverse=True)
    counts = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    shares = counts / np.maximum(counts.sum(axis=0), 1)
    order = np.random.default_rng(seed).permutation(len(counts))
    order = order[np.argsort(-counts[order].sum(axis=1), kind="stable")]

    filled, sizes = np.zeros((folds, counts.shape[1])), np.zeros(folds)
    fold_of_group = np.empty(len(counts), int)
    for group in order:
        crowding = np.round(filled @ shares[group], 12)
        fold = fold_of_group[group] = np.lexsort((sizes, crowding))[0]
        filled[fold] += shares[group]
        sizes[fold] += counts[group].sum()
    return fold_of_group[groups]
