"""Choosing an archive's method on its own validation patients."""

import numpy as np

from histograph import options
from histograph.arrays import Floats, Integers
from histograph.cohort.classes import class_key
from histograph.cohort.splits import assign_folds
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.fitting import Examples, fit_embedding
from histograph.retrieval.methods import CANDIDATES, DEFAULT, Choice, Score, find_method
from histograph.retrieval.metrics import average_precision, majority_vote, rank

FEWEST_TO_FIT = 20
"""Below this the features are searched as they are: their spread cannot be estimated."""

_FOLDS = 4
_MOST_VALIDATED = 4096
_ENOUGH_QUERIES = 500
FEWEST_PATIENTS = 6


def label_numbers(labels: list[str | None]) -> Integers:
    """One number for each class, however it is spelt; -1 for no label."""
    keys = {label: class_key(label or "") for label in set(labels)}
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values()) - {""}))}
    return np.array([numbers.get(keys[label], -1) for label in labels], np.int64)


def choose_method(
    examples: Examples, asked: str, fallback: str, seed: int = 0, validation: Integers | None = None
) -> Choice:
    """`fallback` serves where labels are too few to compare. `validation` rows replace the folds."""
    if asked != DEFAULT and len(examples.labels) > 2:
        return Choice(asked, "asked for")
    if len(examples.labels) < FEWEST_TO_FIT:
        return Choice("nearest", f"fewer than {FEWEST_TO_FIT} items to learn from")
    labels = label_numbers(examples.labels)
    rows = np.flatnonzero(labels >= 0)
    if len(rows) < FEWEST_TO_FIT or labels.max() < 1 or len(set(examples.groups[rows])) < FEWEST_PATIENTS:
        return Choice(fallback, "too few labelled patients or classes to compare methods")

    if validation is None:
        rows = np.sort(np.random.default_rng(seed).permutation(rows)[:_MOST_VALIDATED])
        fold_of = assign_folds(labels[rows], examples.groups[rows], _FOLDS, seed)
        folds = range(min(_FOLDS, -(-_ENOUGH_QUERIES * _FOLDS // len(rows))))
        splits = [(rows[fold_of != fold], rows[fold_of == fold]) for fold in folds]
    else:
        splits = [(np.setdiff1d(rows, validation), validation)]
    scores = {name: _validate(examples, labels, splits, name, seed) for name in CANDIDATES}
    best = max(scores, key=lambda name: scores[name].overall)  # a tie goes to the simpler, which comes first
    lead = scores[best].overall - scores["nearest"].overall
    queries = sum(len(tested) for _, tested in splits)
    return Choice(best, f"best on {queries} validation queries, {lead:+.3f} over nearest", scores)


def hits_in(embedding: Embedding, archived: Examples, queries: Floats, k: int) -> Integers:
    """Rows of `archived` for each query. A query's label is never used."""
    return rank(
        embedding.embed(queries), embedding.embed(archived.descriptors, archived.labels), k, archived.hit_groups
    )


def _validate(
    examples: Examples, labels: Integers, splits: list[tuple[Integers, Integers]], name: str, seed: int
) -> Score:
    precisions, votes = [], []
    for seen, tested in splits:
        archived = examples.take(seen)
        embedding = fit_embedding(archived, find_method(name), seed)
        found = labels[seen][hits_in(embedding, archived, examples.descriptors[tested], options.HITS)]
        precisions.append(average_precision(labels[tested], found))
        votes.append(majority_vote(labels[tested], found))
    # Patients count the same, or one with many images would decide.
    _, patient, images = np.unique(
        examples.groups[np.concatenate([tested for _, tested in splits])], return_inverse=True, return_counts=True
    )
    weights = 1 / images[patient]
    return Score(*(float(np.average(np.concatenate(each), weights=weights)) for each in (precisions, votes)))
