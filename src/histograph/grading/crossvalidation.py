"""Training one member for each held-out part, and grading that part with it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats, Integers
from histograph.grading.decision import decide
from histograph.grading.fitting import Fitted, Fitter
from histograph.grading.member import for_each
from histograph.progress import progress_bar


@dataclass(frozen=True)
class HeldOut:
    """Each slide as graded by the one member that never saw its patient. -1 where there was none."""

    fitted: list[Fitted]
    probabilities: Floats
    predictions: Integers


def hold_out_each(fitter: Fitter, part_of: Integers, seed: int, folder: Path, name: str) -> HeldOut:
    """`part_of` numbers each slide's part: a fold, or a site. Slides numbered -1 are only trained on."""
    parts = np.unique(part_of[part_of >= 0]).tolist()
    probabilities = np.zeros((len(part_of), len(fitter.classes.names)))
    predictions = np.full(len(part_of), -1)
    fitted = []
    with progress_bar(f"Training by {name}", len(parts) * fitter.settings.epochs, "epochs at most") as bar:
        for done, part in enumerate(parts, 1):
            tested = np.flatnonzero(part_of == part)
            seen = np.flatnonzero(~np.isin(fitter.groups, fitter.groups[tested]))
            fit = fitter.fit(seen, (seed, part), folder / f"{name}-{part}.safetensors", bar.update)
            probabilities[tested] = for_each(fit.member, fitter.samples, tested.tolist()).double().softmax(dim=1)
            predictions[tested] = decide(probabilities[tested], fit.rule)
            fitted.append(fit)
            bar.total = bar.n + (len(parts) - done) * fitter.settings.epochs
    return HeldOut(fitted, probabilities, predictions)
