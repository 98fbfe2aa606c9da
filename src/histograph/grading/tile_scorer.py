"""Learning what each class looks like tile by tile, from slide labels alone. Heatmaps show its scores."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histograph.arrays import Integers
from histograph.cohort.classes import Classes
from histograph.grading.batch import Sample
from histograph.regression.ridge import KernelModel, KernelRidge, inverse_spread

_MOST_TILES = 16_384
_MOST_TILES_A_SLIDE = 256
_GAMMA = 0.5
_RIDGES = (10.0, 3.0, 1.0, 1.0, 1.0, 1.0)  # firmer at first, while many tiles carry the wrong label
_LOOKS_BENIGN = 0.9  # as unremarkable as this share of the tiles of benign slides


def fit_tile_scorer(samples: list[Sample], labels: Integers, classes: Classes) -> KernelModel:
    """Features (tiles, width) to a score for each class, roughly from 0 to 1.

    Tiles start with their slide's label. A cancer slide is mostly benign tissue, so where benign classes
    are known, its tiles that score as benign when the slide is left out are relabelled, and the fit repeated.
    """
    rng = np.random.default_rng(0)
    each = min(max(_MOST_TILES // len(samples), 8), _MOST_TILES_A_SLIDE)
    slides = rng.permutation(len(samples))[: _MOST_TILES // each]
    tiles = [samples[i].x[rng.permutation(len(samples[i].x))[:each]] for i in slides]
    slide_of = np.repeat(slides, [len(part) for part in tiles])
    x = torch.cat(tiles)
    regression = KernelRidge(x, inverse_spread(x), _GAMMA, slide_of)

    targets = functional.one_hot(torch.from_numpy(labels[slide_of]), len(classes.names)).float()
    on_benign_slide = torch.from_numpy(np.isin(labels[slide_of], classes.benign_indices))
    solution = regression.solve(targets, _RIDGES[0])
    if on_benign_slide.any():
        for ridge in _RIDGES[1:]:
            tumour = tumour_score(solution.left_out, classes)
            relabel = ~on_benign_slide & (tumour < tumour[on_benign_slide].quantile(_LOOKS_BENIGN))
            relabel &= tumour < _highest_on_slide(tumour, torch.from_numpy(slide_of))
            solution = regression.solve(
                torch.where(relabel[:, None], targets[on_benign_slide].mean(dim=0), targets), ridge
            )
    return solution.model


def tumour_score(scores: Tensor, classes: Classes) -> Tensor:
    """The sum of the scores of the classes that are not benign."""
    return 1 - scores[:, list(classes.benign_indices)].sum(dim=1)


def _highest_on_slide(values: Tensor, slide_of: Tensor) -> Tensor:
    highest = values.new_zeros(int(slide_of.max()) + 1)
    return highest.scatter_reduce(0, slide_of, values, "amax", include_self=False)[slide_of]
