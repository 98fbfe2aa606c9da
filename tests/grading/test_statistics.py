import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.metrics.pairwise import rbf_kernel

from histograph.cohort.classes import Classes
from histograph.cohort.intervals import share_interval
from histograph.cohort.patients import Patients
from histograph.grading import metrics
from histograph.grading.decision import GradeRule, fit_grade_rule
from histograph.regression.calibration import fit_blend
from histograph.regression.ridge import KernelRidge


def measure(labels, predictions, probabilities, groups, ordered=False, named=True):
    classes = Classes(tuple("abcd"[: probabilities.shape[1]]), ordered)
    return metrics.measure(labels, predictions, probabilities, Patients(groups, np.full(len(groups), named)), classes)


def draw(probabilities, rng):
    return (rng.random((len(probabilities), 1)) > probabilities.cumsum(axis=1)).sum(axis=1)


@given(st.integers(0, 99), st.booleans())
def test_metrics_equal_scikit_learns(seed, ordered):
    rng = np.random.default_rng(seed)
    labels, predictions = np.arange(30) % 4, rng.integers(0, 4, 30)
    probabilities = softmax(rng.integers(0, 3, (30, 4)), axis=1)  # with ties
    found = measure(labels, predictions, probabilities, np.arange(30), ordered)
    kappa = reference.cohen_kappa_score(labels, predictions, weights="quadratic" if ordered else None)
    assert found.kappa == pytest.approx(kappa)
    assert found.accuracy == reference.accuracy_score(labels, predictions)
    assert found.balanced_accuracy == pytest.approx(reference.balanced_accuracy_score(labels, predictions))
    assert found.auroc == pytest.approx(reference.roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert found.confusion == reference.confusion_matrix(labels, predictions).tolist()


def test_intervals_resample_patients_not_slides():
    labels, predictions = np.zeros(400, int), np.repeat(np.arange(25) % 5 == 0, 16).astype(int)
    widths = [
        np.ptp(measure(labels, predictions, np.eye(2)[predictions], groups, False).intervals["accuracy"])
        for groups in (np.arange(400), np.arange(400) // 16)
    ]
    assert widths == pytest.approx([3.92 * np.sqrt(0.16 / n) for n in (400, 25)], rel=0.15)


@given(st.integers(2, 200), st.floats(0, 1))
def test_a_share_of_independent_slides_has_the_exact_interval(count, share):
    right = round(share * count)
    exact = binomtest(right, count).proportion_ci()
    assert share_interval((np.arange(count) < right) * 1.0, np.arange(count)) == pytest.approx(exact, abs=1e-6)


@given(st.integers(2, 12), st.sampled_from(["right", "wrong", "constant"]), st.booleans())
def test_no_interval_has_zero_width(count, graded, ordered):
    labels = np.arange(count) % 3
    predictions = {"right": labels, "wrong": (labels + 1) % 3, "constant": 0 * labels}[graded]
    found = measure(labels, predictions, np.eye(3)[predictions], np.arange(count), ordered)
    for name, (low, high) in found.intervals.items():
        assert low <= getattr(found, name) <= high and high - low > 0.02, name
    assert (np.diff(found.confusion_interval, axis=0) > 0).all()


def test_intervals_hold_their_level_on_few_patients_with_several_slides():
    rng = np.random.default_rng(0)

    def cohort(patients):
        groups = np.repeat(np.arange(patients), 3)
        labels = (np.arange(patients) % 3)[groups]
        logits = 3 * np.eye(3)[labels] + rng.normal(size=(patients, 3))[groups] + rng.normal(0, 0.4, (len(groups), 3))
        return measure(labels, logits.argmax(axis=1), softmax(logits, axis=1), groups, True)

    truth, small = cohort(3000), [cohort(15) for _ in range(80)]
    for name in truth.intervals:
        assert (
            np.mean([each.intervals[name][0] <= getattr(truth, name) <= each.intervals[name][1] for each in small])
            >= 0.92
        )


def test_what_the_figures_hide_is_said():
    labels, groups = np.array([0, 0, 0, 1, 1]), np.array([0, 1, 2, 3, 3])
    found = measure(labels, 0 * labels, np.eye(3)[0 * labels], groups)
    assert [note.split(",")[0] for note in found.notes] == [
        "Class b has only one patient",
        "Class b is never predicted.",
        "No slide is of class c",
    ]
    unnamed = measure(labels, labels, np.eye(3)[labels], groups, named=False)
    assert (found.intervals_over, unnamed.intervals_over) == ("patients", "slides (no patient ids)")


def test_undefined_figures_are_none():
    found = measure(np.array([0]), np.array([0]), np.array([[0.9, 0.1]]), np.array([0]), False)
    assert (found.accuracy, found.kappa, found.auroc, found.intervals["accuracy"]) == (1, None, None, None)


def test_calibration_recovers_a_temperature_and_ignores_noise():
    rng = np.random.default_rng(0)
    logits, noise = 2 * rng.normal(size=(2, 5000, 3))
    weights, _ = fit_blend(np.stack([3 * logits, noise]), draw(softmax(logits, axis=1), rng), np.array([0.5, 0.5]), 0.4)
    assert weights == pytest.approx([1 / 3, 0], abs=0.02)


def test_the_grade_rule_gains_kappa_over_the_most_probable_grade():
    rng = np.random.default_rng(0)
    probabilities = softmax(-((np.arange(5) - rng.normal(2, 1, (4000, 1))) ** 2) / 4, axis=1)
    labels = draw(probabilities, rng)
    chosen = fit_grade_rule(probabilities, labels.mean(), ()).choose(probabilities)
    kappa = [
        reference.cohen_kappa_score(labels, each, weights="quadratic") for each in (probabilities.argmax(1), chosen)
    ]
    assert kappa[1] > kappa[0] + 0.005


@given(st.integers(0, 999), st.floats(1, 2.5))
def test_the_grade_rule_never_picks_an_unlikely_grade_or_calls_likely_cancer_benign(seed, stretch):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(6, 0.4), 50)
    chosen = GradeRule(2.5, stretch, (0,)).choose(probabilities)
    assert np.array_equal(chosen == 0, probabilities[:, 0] > 0.5)
    assert (probabilities[np.arange(50), chosen] >= 0.4 * probabilities[:, 1:].max(axis=1)).all()


def test_ridge_and_its_left_out_predictions_equal_refitting():
    rng = np.random.default_rng(0)
    x, y, groups = rng.normal(size=(30, 8)), rng.normal(size=(30, 2)), rng.integers(0, 12, 30)
    z = (x - x.mean(0)) / np.linalg.norm(x - x.mean(0), axis=1, keepdims=True)
    kernel = rbf_kernel(z, gamma=0.5)

    def refit(kept):
        system = np.pad(
            kernel[kept][:, kept] + 0.3 * (1 - kernel.mean()) * np.eye(kept.sum()), (0, 1), constant_values=1
        )
        system[-1, -1] = 0
        solution = np.linalg.solve(system, np.pad(y[kept], ((0, 1), (0, 0))))
        return kernel[:, kept] @ solution[:-1] + solution[-1]

    inputs = torch.tensor(x).float()
    model, left_out = KernelRidge(inputs, torch.ones(8), 0.5, groups).solve(torch.tensor(y), 0.3)
    assert np.allclose(model(inputs), refit(groups >= 0), atol=1e-3)
    for group in set(groups):
        assert np.allclose(left_out[groups == group], refit(groups != group)[groups == group], atol=1e-3)
