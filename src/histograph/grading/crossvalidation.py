"""Training one member for each held-out part, and grading that part with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Integers
from histograph.grading.decision import decide
from histograph.grading.fitting import Fitted, Fitter
from histograph.grading.folds import Fold
from histograph.grading.member import for_each
from histograph.progress import progress_bar


@dataclass(frozen=True)
class HeldOut:
    """Each slide as graded by the member, or the mean of the members, that it tested. -1 if none gave it a grade."""

    fitted: list[Fitted]
    probabilities: Floats
    predictions: Integers


def hold_out_each(fitter: Fitter, folds: Sequence[Fold], seed: int, folder: Path, name: str) -> HeldOut:
    totals, tests = np.zeros((len(fitter.labels), len(fitter.classes.names))), np.zeros(len(fitter.labels))
    predictions, fitted = np.full(len(tests), -1), []
    with progress_bar(f"Training by {name}", len(folds) * fitter.settings.epochs, "epochs at most") as bar:
        for done, fold in enumerate(folds, 1):
            checkpoint, tested = folder / f"{name}-{fold.number}.safetensors", fold.tested
            fit = fitter.fit(fold.seen, (seed, fold.number), checkpoint, bar.update, fold.validation)
            probabilities = for_each(fit.member, fitter.samples, tested.tolist()).double().softmax(dim=1).numpy()
            tested = tested[is_finite := np.isfinite(probabilities).all(axis=1)]
            totals[tested] += probabilities[is_finite]
            tests[tested] += 1
            predictions[tested] = decide(totals[tested] / tests[tested, None], fit.rule)
            fitted.append(fit)
            bar.total = bar.n + (len(folds) - done) * fitter.settings.epochs
    return HeldOut(fitted, totals / np.maximum(tests, 1)[:, None], predictions)
