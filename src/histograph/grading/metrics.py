"""Accuracy, kappa and AUROC, with intervals over patients."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from histograph.arrays import Floats, Integers, Mask
from histograph.cohort.classes import Classes
from histograph.cohort.intervals import share_interval
from histograph.cohort.patients import Patients

NO_GRADE = -1
"""The prediction for a slide that can no longer be graded. It counts as the class furthest off."""
RESAMPLES = 1000
_RESAMPLED = ("balanced_accuracy", "kappa", "auroc")
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Metrics:
    """A figure that the slides do not define, such as AUROC with one class, is None."""

    slides: int
    patients: int
    """Slides without a patient id count one by one, but for their duplicates."""
    accuracy: float
    balanced_accuracy: float
    kappa: float | None
    """Quadratic if the classes are ordered, else unweighted."""
    auroc: float | None
    """Each class against the rest, averaged."""
    calibration_error: float
    """The gap between the top probability and how often that class is right, over ten bins."""
    calibration: list[tuple[float, float, int]]
    """For each of those bins that has slides: the mean top probability, the share right, and how many."""
    confusion: list[list[int]]
    """Rows are labels and columns are predictions."""
    intervals: dict[str, tuple[float, float] | None]
    """95%. None for a single patient."""
    confusion_interval: list[list[list[int]]]
    """The lower and the upper matrix."""
    intervals_over: str
    """Patients, or slides where no patients are known."""
    notes: list[str]
    """What the figures hide: a class that is never predicted, or that has one patient or none."""


def measure(
    labels: Integers, predictions: Integers, probabilities: Floats, patients: Patients, classes: Classes
) -> Metrics:
    count, slides = len(classes.names), len(labels)
    predictions = _graded(labels, predictions, count)
    cell_of, groups = labels * count + predictions, np.unique(patients.groups, return_inverse=True)[1]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # undefined figures are NaN
        point, low, high = _bootstrap(labels, cell_of, probabilities, groups, classes.ordered).tolist()
    balanced_accuracy, kappa, auroc = point
    intervals = {"accuracy": share_interval((predictions == labels) * 1.0, groups)}
    for name, value, least, most in zip(_RESAMPLED, point, low, high, strict=True):
        intervals[name] = None if np.isnan(value) or patients.count < 2 else (min(least, value), max(most, value))
    shares = [share_interval((cell_of == cell) * 1.0, groups) or (0, 1) for cell in range(count**2)]
    counts = np.array([(math.floor(least * slides), math.ceil(most * slides)) for least, most in shares])
    calibration = _calibration(labels, probabilities)
    return Metrics(
        slides,
        patients.count,
        float(np.mean(predictions == labels)),
        balanced_accuracy,
        None if np.isnan(kappa) else kappa,
        None if np.isnan(auroc) else auroc,
        sum(abs(sure - right) * count for sure, right, count in calibration) / slides,
        calibration,
        np.bincount(cell_of, minlength=count**2).reshape(count, count).tolist(),
        intervals,
        counts.T.reshape(2, count, count).tolist(),
        patients.unit,
        _notes(labels, predictions, patients, classes),
    )


def _bootstrap(labels: Integers, cell_of: Integers, probabilities: Floats, groups: Integers, ordered: bool) -> Floats:
    """(3, 3): balanced accuracy, kappa and AUROC, their lower bounds, and their upper bounds.

    Patients get random weights (Rubin 1981), beside one more patient who is graded wrongly for the lower bound and
    rightly for the upper. Plain resampling would call a few perfect grades certain.
    """
    slides, classes = probabilities.shape
    cells = sparse.csr_array((np.ones(slides), (np.arange(slides), cell_of)), (slides, classes**2))
    grades, rng, patients = np.arange(classes), np.random.default_rng(0), int(groups.max()) + 1
    is_present = np.isin(grades, labels)
    of_class = is_present / is_present.sum() if is_present.sum() > 1 else np.full(classes, 1 / classes)
    right = np.eye(classes)
    wrong = right[furthest_grade(grades, classes)] if ordered else (1 - right) / (classes - 1)

    def figures(weights: Floats, extra: Floats) -> Floats:
        confusion, found = (weights @ cells).reshape(-1, classes, classes), []
        areas = _auroc(labels, probabilities, weights, np.outer(extra, of_class))
        for graded, area in zip((wrong, right), areas, strict=True):
            added = extra[:, None, None] * of_class[:, None] * graded
            found.append([*_agreement(confusion + added, ordered, is_present)[1:], area])
        return np.array(found)

    draws = (rng.exponential(size=(RESAMPLES // 20, patients + 1)) for _ in range(20))
    lower, upper = np.concatenate([figures(d[:, groups], d[:, -1] * slides / patients) for d in draws], axis=2)
    point = figures(np.ones((1, slides)), np.zeros(1))[0, :, 0]
    return np.stack([point, np.percentile(lower, 2.5, axis=1), np.percentile(upper, 97.5, axis=1)])


def _notes(labels: Integers, predictions: Integers, patients: Patients, classes: Classes) -> list[str]:
    notes = []
    for index, name in enumerate(classes.names):
        own = patients[labels == index]
        if own.count == 0:
            notes.append(f"No slide is of class {name}, so the figures say nothing about it.")
        elif own.count == 1:
            who = "one patient" if own.is_named.any() else "one distinct slide"
            notes.append(f"Class {name} has only {who}, which is too few to judge it by.")
        if own.count and index not in predictions:
            notes.append(f"Class {name} is never predicted.")
    return notes


def accuracy_and_kappa(
    labels: Integers, predictions: Integers, classes: int, ordered: bool
) -> tuple[float, float | None]:
    confusion = np.bincount(labels * classes + _graded(labels, predictions, classes), minlength=classes**2)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        (accuracy,), _, (kappa,) = _agreement(
            confusion.reshape(1, classes, classes) * 1.0, ordered, np.ones(classes, bool)
        )
    return float(accuracy), None if np.isnan(kappa) else float(kappa)


def grade_name(names: Sequence[str], index: int, otherwise: str = "") -> str:
    return otherwise if index == NO_GRADE else names[index]


def furthest_grade(labels: Integers | int, classes: int) -> Integers:
    return np.where(2 * labels < classes, classes - 1, 0)


def _graded(labels: Integers, predictions: Integers, classes: int) -> Integers:
    return np.where(predictions == NO_GRADE, furthest_grade(labels, classes), predictions)


def _agreement(confusion: Floats, ordered: bool, is_present: Mask) -> tuple[Floats, Floats, Floats]:
    total, right = confusion.sum(axis=(1, 2)), np.diagonal(confusion, axis1=1, axis2=2)
    by_label, by_prediction = confusion.sum(axis=2), confusion.sum(axis=1)
    grades = np.arange(confusion.shape[1])
    cost = (grades[:, None] - grades) ** 2 if ordered else grades[:, None] != grades
    by_chance = np.einsum("ri,ij,rj->r", by_label, cost * 1.0, by_prediction) / total
    kappa = 1 - (confusion * cost).sum(axis=(1, 2)) / by_chance
    return right.sum(axis=1) / total, (right / by_label)[:, is_present].mean(axis=1), kappa


def _auroc(labels: Integers, probabilities: Floats, weights: Floats, extra: Floats) -> Floats:
    """(2, draws): with the `extra` slides (draws, classes) ranked as badly as can be, and as well."""
    areas = []
    for index, scores in enumerate(probabilities.T):
        order = np.argsort(scores)
        ties = np.unique(scores[order], return_index=True)[1]
        positive, negative = (
            np.add.reduceat((weights * side)[:, order], ties, axis=1) for side in (labels == index, labels != index)
        )
        beaten = negative.cumsum(axis=1) - negative / 2
        won, own, others = (positive * beaten).sum(axis=1), positive.sum(axis=1), negative.sum(axis=1)
        pairs = np.where(
            own * others > 0, (own + extra[:, index]) * (others + extra.sum(axis=1) - extra[:, index]), np.nan
        )
        areas.append([won / pairs, 1 - (own * others - won) / pairs])
    return np.nanmean(areas, axis=0)


def _calibration(labels: Integers, probabilities: Floats) -> list[tuple[float, float, int]]:
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    is_right, members = probabilities.argmax(axis=1) == labels, (bins == each for each in np.unique(bins))
    return [(float(confidence[rows].mean()), float(is_right[rows].mean()), int(rows.sum())) for rows in members]
