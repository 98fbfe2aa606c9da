"""What happens to slides without an attacker: another stain, lost focus, another JPEG."""

import io
import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageFilter

from histograph.arrays import Pixels
from histograph.robustness.job import Candidates, Job
from histograph.robustness.stains import restain
from histograph.slides.slide import Box


def stain(job: Job) -> Candidates:
    """Haematoxylin and eosin each become stronger or weaker by the budget."""
    strengths = torch.from_numpy(1 + job.budget * job.signs((1, 2))).float()
    return _corrupt(job, lambda pixels: restain(torch.tensor(pixels[None]), strengths)[0].round().byte().numpy())


def blur(job: Job) -> Candidates:
    sigma = job.budget * job.scene.cells[0].width / job.scene.workshop.extractor.tiler.settings.tile_px
    gaussian = ImageFilter.GaussianBlur(sigma)
    return _corrupt(job, lambda pixels: np.asarray(Image.fromarray(pixels).filter(gaussian)), math.ceil(3 * sigma))


def jpeg(job: Job) -> Candidates:
    def saved_again(pixels: Pixels) -> Pixels:
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=round(job.budget))
        return np.asarray(Image.open(file))

    return _corrupt(job, saved_again)


def _corrupt(job: Job, corrupt: Callable[[Pixels], Pixels], reach: int = 0) -> Candidates:
    scene = job.scene
    for cell in job.any_places(len(scene.cells), scene.graded):
        x, y, side, _ = scene.cells[cell]
        clean = scene.source.read(
            Box(x - reach, y - reach, side + 2 * reach, side + 2 * reach), (side + 2 * reach,) * 2
        )
        change = corrupt(clean).astype(np.int16) - clean
        scene.set_change(cell, change[reach : reach + side, reach : reach + side])
    yield None
