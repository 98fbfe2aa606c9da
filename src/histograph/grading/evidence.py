"""Where on a slide the evidence lies."""

from dataclasses import dataclass

import torch

from histograph.arrays import Floats, Integers
from histograph.grading.batch import Batch, Sample
from histograph.grading.grader import Grader
from histograph.grading.tile_scorer import tumour_score

_TILES_AT_ONCE = 8192
_NEIGHBOURHOOD = 0.4  # its share in a tile's score: enough to calm noise, while a lone tumour tile still shows


@dataclass(frozen=True)
class Evidence:
    by_class: Floats
    """(tiles, classes): how much each tile looks like each class. Roughly 0 to 1."""
    heat: Floats
    """(tiles,): what the heatmap shows."""
    heat_means: str
    """"tumour" where benign classes are known, else the predicted class."""
    influence: Floats
    """(tiles,): how far each tile moved the grader towards its prediction, to first order, in log-odds."""
    tamper: Floats | None = None
    """(tiles,): 0 for an ordinary tile, and 1 for one that would raise the tamper alarm alone."""

    def most_influential(self, count: int) -> Integers:
        return (-self.influence).argsort(kind="stable")[:count]


def find_evidence(grader: Grader, sample: Sample, predicted: int) -> Evidence:
    classes = grader.card.classes
    by_class = torch.cat([grader.tile_scorer(part) for part in sample.x.split(_TILES_AT_ONCE)])
    if sample.coords is not None:
        adjacency = sample.graph.adjacency
        by_class = by_class.lerp((adjacency @ by_class) / (adjacency @ torch.ones(len(by_class), 1)), _NEIGHBOURHOOD)
    if 0 < len(classes.benign) < len(classes.names):
        heat, meaning = tumour_score(by_class, classes), "tumour"
    else:
        heat, meaning = by_class[:, predicted], classes.names[predicted]
    alarm = grader.safeguards.tamper if grader.safeguards else None
    tamper = None if alarm is None or sample.texture is None else alarm.by_tile(sample.texture).numpy()
    return Evidence(by_class.numpy(), heat.numpy(), meaning, _influence(grader, sample, predicted), tamper)


def _influence(grader: Grader, sample: Sample, predicted: int) -> Floats:
    """Gradient × (tile − the average training tile), one member at a time to bound memory."""
    batch = Batch.of([sample])
    batch.x.requires_grad_()
    for member in grader.members:
        with torch.enable_grad():
            logits = member(batch)[0]
            (logits[predicted] - logits[torch.arange(len(logits)) != predicted].logsumexp(dim=0)).backward()
    gradient = batch.x.grad / len(grader.members)  # type: ignore[operator]
    return (gradient * (sample.x - grader.tile_scorer.centre)).sum(dim=1).numpy()
