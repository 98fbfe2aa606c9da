"""Which method an archive gets, and how that does on its own validation patients."""

import numpy as np

from histograph import options
from histograph.arrays import Floats, Integers
from histograph.cohort.classes import class_key
from histograph.cohort.splits import assign_folds
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.fitting import Examples, fit_embedding
from histograph.retrieval.methods import DEFAULT, WITH_LABELS, WITHOUT_LABELS, Choice, Score, find_method
from histograph.retrieval.metrics import average_precision, majority_vote, rank

FEWEST_TO_FIT = 20
"""Below this the features are searched as they are: their spread cannot be estimated."""

_FOLDS = 4
_MOST_VALIDATED = 4096
_ENOUGH_QUERIES = 500
FEWEST_PATIENTS = 6
_BY_DEFAULT = "the default with labels"


def label_numbers(labels: list[str | None]) -> Integers:
    """One number for each class, however it is spelt; -1 for no label."""
    keys = {label: class_key(label or "") for label in set(labels)}
    numbers = {key: number for number, key in enumerate(sorted(set(keys.values()) - {""}))}
    return np.array([numbers.get(keys[label], -1) for label in labels], np.int64)


def choose_method(examples: Examples, asked: str, without_labels: str = WITHOUT_LABELS) -> Choice:
    """The default is fixed, since the best on a few dozen validation patients is mostly the luckiest."""
    if asked != DEFAULT and len(examples.labels) > 2:
        return Choice(asked, "asked for")
    if len(examples.labels) < FEWEST_TO_FIT:
        return Choice("nearest", f"fewer than {FEWEST_TO_FIT} items to learn from")
    labels = label_numbers(examples.labels)
    patients = examples.groups[labels >= 0]
    if len(patients) < FEWEST_TO_FIT or labels.max() < 1 or len(set(patients)) < FEWEST_PATIENTS:
        return Choice(
            without_labels, "too few had labels of their own when it was fitted; index refit takes up later ones"
        )
    return Choice(WITH_LABELS, _BY_DEFAULT)


def validated(choice: Choice, examples: Examples, without_labels: str) -> Choice:
    """With the scores of the default and of two methods without labels, if there are labels to score them by."""
    if choice.reason != _BY_DEFAULT:
        return choice
    labels = label_numbers(examples.labels)
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0))[:_MOST_VALIDATED])
    fold_of = assign_folds(labels[rows], examples.groups[rows], _FOLDS, 0)
    folds = range(min(_FOLDS, -(-_ENOUGH_QUERIES * _FOLDS // len(rows))))
    splits = [(rows[fold_of != fold], rows[fold_of == fold]) for fold in folds]
    scores = {name: _validate(examples, labels, splits, name) for name in ("nearest", without_labels, choice.method)}
    lead, queries = scores[choice.method].overall - scores["nearest"].overall, sum(len(tested) for _, tested in splits)
    reason = f"{choice.reason}; {lead:+.3f} over nearest in the mean of both scores, on {queries} validation queries"
    return Choice(choice.method, reason, scores)


def hits_in(embedding: Embedding, archived: Examples, queries: Floats, k: int) -> Integers:
    """Rows of `archived` for each query. A query's label is never used."""
    return rank(
        embedding.embed(queries), embedding.embed(archived.descriptors, archived.labels), k, archived.hit_groups
    )


def _validate(examples: Examples, labels: Integers, splits: list[tuple[Integers, Integers]], name: str) -> Score:
    precisions, votes = [], []
    for seen, tested in splits:
        archived = examples.take(seen)
        embedding = fit_embedding(archived, find_method(name))
        found = labels[seen][hits_in(embedding, archived, examples.descriptors[tested], options.HITS)]
        precisions.append(average_precision(labels[tested], found))
        votes.append(majority_vote(labels[tested], found))
    # Patients count the same, or one with many images would decide.
    _, patient, images = np.unique(
        examples.groups[np.concatenate([tested for _, tested in splits])], return_inverse=True, return_counts=True
    )
    weights = 1 / images[patient]
    return Score(*(float(np.average(np.concatenate(each), weights=weights)) for each in (precisions, votes)))
