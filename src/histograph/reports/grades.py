"""The tables that grading writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histograph.arrays import Floats
from histograph.cohort.classes import Classes
from histograph.features.bag import Bag
from histograph.grading.evidence import Evidence
from histograph.grading.metrics import Metrics
from histograph.grading.safeguards import Reason
from histograph.reports.tables import write_csv, write_json


@dataclass(frozen=True)
class Prediction:
    """What follows `probabilities` is None for a model that has no safeguards."""

    slide_id: str
    prediction: str
    """As the label was spelt."""
    probabilities: dict[str, float]
    conformal_set: list[str] | None = None
    review: list[Reason] | None = None
    """Why it is referred for review. Empty if it is not."""
    novelty_score: float | None = None
    tamper_score: float | None = None
    """Each alarm is raised above 1. None also where the pixels' texture was not stored."""
    vote: str | None = None
    certified_tiles: int | None = None
    """No change to this many tiles changes `vote`."""

    @property
    def caption(self) -> str:
        shares = "   ".join(f"{name}: {share:.0%}" for name, share in self.probabilities.items())
        referral = f"      Review: {'; '.join(self.review)}" if self.review else ""
        return f"Prediction: {self.prediction}      ({shares}){referral}"


def write_predictions(
    path: Path,
    predictions: Sequence[Prediction],
    classes: Classes,
    more: Mapping[str, Sequence[object]] | None = None,
) -> None:
    """`more` holds further columns, with one value for each prediction."""
    more = dict(more or {})
    if any(each.review is not None for each in predictions):
        more["conformal_set"] = [" | ".join(each.conformal_set or ()) for each in predictions]
        more["review"] = ["; ".join(each.review or ()) for each in predictions]
        for name in ("novelty_score", "tamper_score", "vote", "certified_tiles"):
            more[name] = [getattr(each, name) for each in predictions]
    write_csv(
        path,
        ["slide_id", "prediction", *(f"p_{name}" for name in classes.names), *more],
        (
            [
                each.slide_id,
                each.prediction,
                *each.probabilities.values(),
                *(column[row] for column in more.values()),
            ]
            for row, each in enumerate(predictions)
        ),
    )


def tile_scores(evidence: Evidence, classes: Classes) -> dict[str, Floats]:
    columns = {"heat": evidence.heat, "influence": evidence.influence}
    columns |= {f"score_{name}": scores for name, scores in zip(classes.names, evidence.by_class.T, strict=True)}
    return columns if evidence.tamper is None else columns | {"tamper": evidence.tamper}


def write_tile_scores(path: Path, bag: Bag, evidence: Evidence, classes: Classes) -> None:
    """One row a tile, in the feature file's order."""
    axes = ("x_um", "y_um") if bag.in_microns else ("x", "y")
    places = {} if bag.coords is None else dict(zip(axes, bag.coords.T, strict=True))
    columns = places | tile_scores(evidence, classes)
    write_csv(path, list(columns), np.stack(list(columns.values()), axis=1).astype(float).round(6).tolist())


def write_metrics(path: Path, metrics: Metrics, classes: Classes, **context: object) -> None:
    weighting = "quadratic" if classes.ordered else "none"
    write_json(path, {**vars(metrics), "classes": classes.names, "kappa_weighting": weighting, **context})
