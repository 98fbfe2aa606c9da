"""What each tile should teach: its slide's label and, where a teacher saw it, what the teacher made of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from histograph.arrays import Integers
from histograph.cohort.classes import Classes
from histograph.encoders.resizing import view
from histograph.grading.batch import Sample
from histograph.grading.tile_scorer import fit_tile_scorer
from histograph.regression.ridge import inverse_spread
from histograph.robustness.hardening.bank import SlideTiles
from histograph.robustness.stains import restain

TILES_A_BAG, CODE_WIDTH = 4, 64
_SHARPNESS = 5.0  # from the tile scorer's 0 to 1, to logits
_STAIN_DEVIATION = 0.1
_NOISY_SHARE, _MOST_NOISE = 0.2, 14.0  # grey levels: a crude attack at ε = 0.1 is about this, once resized
_FEWEST_TAUGHT_SLIDES = 4


class Lesson(NamedTuple):
    pixels: Tensor
    """(bags × 4, side, side, 3): a few tiles of each of a few slides, turned, restained and some noisy."""
    labels: Tensor
    """(bags,)."""
    soft_labels: Tensor
    codes: Tensor
    """The teacher's features, on their main axes. NaN where there are none."""


@dataclass(frozen=True)
class Lessons:
    slides: Sequence[SlideTiles]
    labels: Integers
    soft_labels: list[Tensor]
    codes: list[Tensor]

    @classmethod
    def of(cls, slides: Sequence[SlideTiles], labels: Integers, classes: Classes) -> Lessons:
        """Most tiles of a cancer slide are not cancer. The teacher's tile scorer tells which are."""
        one_hot = functional.one_hot(torch.from_numpy(labels), len(classes.names)).float()
        soft_labels = [row.repeat(len(slide.pixels), 1) for row, slide in zip(one_hot, slides, strict=True)]
        codes = [torch.full((len(slide.pixels), CODE_WIDTH), torch.nan) for slide in slides]
        taught = [index for index, slide in enumerate(slides) if len(slide.taught)]
        if len(taught) >= _FEWEST_TAUGHT_SLIDES:
            samples = [Sample(slides[index].taught) for index in taught]
            scorer, x = fit_tile_scorer(samples, labels[taught], classes), torch.cat([sample.x for sample in samples])
            found = _main_axes(x).split([len(sample.x) for sample in samples])
            for index, sample, code in zip(taught, samples, found, strict=True):
                soft_labels[index][: len(code)] = (_SHARPNESS * scorer(sample.x)).softmax(dim=1)
                codes[index][: len(code)] = code
        return cls(slides, labels, soft_labels, codes)

    def draw(self, bags: int, rng: np.random.Generator, device: torch.device) -> Lesson:
        chosen = rng.choice(len(self.slides), bags, replace=bags > len(self.slides))
        sizes = [len(self.slides[slide].pixels) for slide in chosen]
        tiles = [
            (s, row) for s, n in zip(chosen, sizes, strict=True) for row in rng.choice(n, TILES_A_BAG, n < TILES_A_BAG)
        ]
        pixels = np.concatenate([view(self.slides[s].pixels[row, None], int(rng.integers(8))) for s, row in tiles])
        strengths = np.exp(_STAIN_DEVIATION * rng.standard_normal((bags, 2), np.float32)).repeat(TILES_A_BAG, axis=0)
        shown = restain(torch.from_numpy(pixels).to(device), torch.from_numpy(strengths).to(device))
        for row in np.flatnonzero(rng.random(len(shown)) < _NOISY_SHARE):
            noise = rng.standard_normal(shown.shape[1:], np.float32) * rng.uniform(0, _MOST_NOISE)
            shown[row] += torch.from_numpy(noise).to(device)
        return Lesson(
            shown.clamp(0, 255),
            torch.from_numpy(self.labels[chosen]).to(device),
            *(
                torch.stack([targets[s][row] for s, row in tiles]).to(device)
                for targets in (self.soft_labels, self.codes)
            ),
        )


def _main_axes(x: Tensor) -> Tensor:
    """Half whitened, so that the few largest axes do not take all of the student's effort."""
    z = (x - x.mean(dim=0)) * inverse_spread(x)
    variances, axes = (part[..., -CODE_WIDTH:] for part in torch.linalg.eigh(z.T @ z))
    codes = z @ axes / variances.clamp_min(1e-6 * float(variances[-1]) + 1e-12) ** 0.25
    return functional.pad(codes / codes.std().clamp_min(1e-12), (0, CODE_WIDTH - codes.shape[1]))
