"""Applying a fitted whitening or kernel model, to NumPy arrays and PyTorch tensors alike.

A search can then answer without importing PyTorch, and an attack can still take gradients.
"""

from typing import Any

from histograph.arrays import library_of


def unit_length(x: Any) -> Any:
    """Each row, flattened."""
    x = x.reshape(len(x), -1)
    return x / (x * x).sum(axis=1, keepdims=True).clip(min=1e-24) ** 0.5


def whiten(x: Any, axes: Any, shrinkage: Any) -> Any:
    if not len(shrinkage):
        return x
    rows = x.reshape(-1, x.shape[-1])
    return (rows - (rows @ axes * shrinkage) @ axes.T).reshape(x.shape)


def similarity(z: Any, landmarks: Any, gamma: Any) -> Any:
    """exp(−γ‖z − landmark‖²), for rows of unit length."""
    return library_of(z).exp(2 * gamma * (z @ landmarks.T - 1))


def kernel_scores(x: Any, centre: Any, scale: Any, landmarks: Any, gamma: Any, weight: Any, bias: Any) -> Any:
    return similarity(unit_length((x - centre) * scale), landmarks, gamma) @ weight + bias
