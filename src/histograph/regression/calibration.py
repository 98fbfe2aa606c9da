"""Turning held-out scores into calibrated logits."""

import numpy as np

from histograph.arrays import Floats, Integers


def fit_blend(
    terms: Floats, labels: Integers, expected: Floats, spread: float, bias_spread: float = 0.0
) -> tuple[Floats, Floats]:
    """Weights w ≥ 0 and biases b that make softmax(Σ wₜ·termsₜ + b) most likely.

    `terms` is (terms, slides, classes). Gaussian priors, w around `expected` and b around 0, keep a
    handful of slides, or perfectly separated ones, from giving certainty. One term is temperature scaling.
    """
    from scipy.optimize import minimize  # slow to import, and grading a slide does not need it
    from scipy.special import log_softmax

    count, _, classes = terms.shape
    truth = np.eye(classes)[labels]
    centre = np.concatenate([expected, np.zeros(classes)])
    scale = np.concatenate([np.full(count, spread), np.full(classes, bias_spread)])

    def loss(z: Floats) -> tuple[float, Floats]:
        values = centre + scale * z
        log_p = log_softmax(np.tensordot(values[:count], terms, 1) + values[count:], axis=1)
        error = np.exp(log_p) - truth
        gradient = np.concatenate([np.tensordot(terms, error, 2), error.sum(axis=0)])
        return float(z @ z / 2 - (truth * log_p).sum()), scale * gradient + z

    bounds = [(-weight / spread, None) for weight in expected] + [(None, None)] * classes
    values = centre + scale * minimize(loss, np.zeros(len(centre)), jac=True, bounds=bounds).x
    return values[:count], values[count:]
