import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics as reference
from sklearn.metrics.pairwise import rbf_kernel

from histograph.grading.decision import GradeRule, fit_grade_rule
from histograph.grading.metrics import measure
from histograph.regression.calibration import fit_blend
from histograph.regression.ridge import KernelRidge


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
