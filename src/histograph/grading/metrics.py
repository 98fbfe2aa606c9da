"""Accuracy, kappa and AUROC, with intervals from resampling patients."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from histograph.arrays import Floats, Integers

NO_GRADE = -1
"""The prediction for a slide that can no longer be graded. It counts as the class furthest off."""
RESAMPLES = 1000
_NAMES = ("accuracy", "balanced_accuracy", "kappa", "auroc")
_CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Metrics:
    """A figure that the slides do not define, such as AUROC with one class, is None."""

    slides: int
    patients: int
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
    """95%, by the percentile bootstrap over patients."""
    confusion_interval: list[list[list[int]]]
    """The lower and the upper matrix."""


def measure(labels: Integers, predictions: Integers, probabilities: Floats, groups: Integers, ordered: bool) -> Metrics:
    classes = probabilities.shape[1]
    predictions = _graded(labels, predictions, classes)
    _, groups = np.unique(groups, return_inverse=True)
    patients = int(groups.max()) + 1
    cells = sparse.csr_array(
        (np.ones(len(labels)), (np.arange(len(labels)), labels * classes + predictions)),
        (len(labels), classes**2),
    )

    def figures(weights: Floats) -> tuple[Floats, Floats]:
        confusion = (weights @ cells).reshape(-1, classes, classes)
        return np.stack([*_agreement(confusion, ordered), _auroc(labels, probabilities, weights)], axis=1), confusion

    rng = np.random.default_rng(0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # undefined figures are NaN
        (point,), (confusion,) = figures(np.ones((1, len(labels))))
        draws = (rng.multinomial(patients, np.full(patients, 1 / patients), RESAMPLES // 20) for _ in range(20))
        resampled, confusions = map(np.concatenate, zip(*(figures(d[:, groups] * 1.0) for d in draws), strict=True))
        bounds = np.nanpercentile(resampled, (2.5, 97.5), axis=0).T
    accuracy, balanced_accuracy, kappa, auroc = point.tolist()
    calibration = _calibration(labels, probabilities)
    return Metrics(
        len(labels),
        patients,
        accuracy,
        balanced_accuracy,
        None if np.isnan(kappa) else kappa,
        None if np.isnan(auroc) else auroc,
        sum(abs(sure - right) * count for sure, right, count in calibration) / len(labels),
        calibration,
        confusion.astype(int).tolist(),
        {
            name: None if np.isnan(low) or patients < 2 else (low, high)
            for name, (low, high) in zip(_NAMES, bounds.tolist(), strict=True)
        },
        np.percentile(confusions, (2.5, 97.5), axis=0, method="nearest").astype(int).tolist(),
    )


def accuracy_and_kappa(
    labels: Integers, predictions: Integers, classes: int, ordered: bool
) -> tuple[float, float | None]:
    confusion = np.bincount(labels * classes + _graded(labels, predictions, classes), minlength=classes**2)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        (accuracy,), _, (kappa,) = _agreement(confusion.reshape(1, classes, classes) * 1.0, ordered)
    return float(accuracy), None if np.isnan(kappa) else float(kappa)


def grade_name(names: Sequence[str], index: int, otherwise: str = "") -> str:
    return otherwise if index == NO_GRADE else names[index]


def furthest_grade(labels: Integers | int, classes: int) -> Integers:
    return np.where(2 * labels < classes, classes - 1, 0)


def _graded(labels: Integers, predictions: Integers, classes: int) -> Integers:
    return np.where(predictions == NO_GRADE, furthest_grade(labels, classes), predictions)


def _agreement(confusion: Floats, ordered: bool) -> tuple[Floats, Floats, Floats]:
    total, right = confusion.sum(axis=(1, 2)), np.diagonal(confusion, axis1=1, axis2=2)
    by_label, by_prediction = confusion.sum(axis=2), confusion.sum(axis=1)
    grades = np.arange(confusion.shape[1])
    cost = (grades[:, None] - grades) ** 2 if ordered else grades[:, None] != grades
    by_chance = np.einsum("ri,ij,rj->r", by_label, cost * 1.0, by_prediction) / total
    kappa = 1 - (confusion * cost).sum(axis=(1, 2)) / by_chance
    return right.sum(axis=1) / total, np.nanmean(right / by_label, axis=1), kappa


def _auroc(labels: Integers, probabilities: Floats, weights: Floats) -> Floats:
    areas = []
    for index, scores in enumerate(probabilities.T):
        order = np.argsort(scores)
        ties = np.unique(scores[order], return_index=True)[1]
        positive, negative = (
            np.add.reduceat((weights * side)[:, order], ties, axis=1) for side in (labels == index, labels != index)
        )
        beaten = negative.cumsum(axis=1) - negative / 2
        areas.append((positive * beaten).sum(axis=1) / (positive.sum(axis=1) * negative.sum(axis=1)))
    return np.nanmean(areas, axis=0)


def _calibration(labels: Integers, probabilities: Floats) -> list[tuple[float, float, int]]:
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
    is_right, members = probabilities.argmax(axis=1) == labels, (bins == each for each in np.unique(bins))
    return [(float(confidence[rows].mean()), float(is_right[rows].mean()), int(rows.sum())) for rows in members]
