"""Gradient attacks on pixels, and the noise that is their control."""

from collections.abc import Iterator

import numpy as np

from histograph.arrays import Floats
from histograph.encoders.resizing import before_resizing
from histograph.robustness.attacks.ascent import ascend
from histograph.robustness.job import Candidates, Job
from histograph.robustness.oracle import Reading
from histograph.robustness.workshop import TRANSFER_PX

_LARGEST_STEP = 4  # grey levels: a network's gradient says little about what lies further off
_LARGEST_START = 8


def pgd(job: Job) -> Candidates:
    return ascend(job, _Pixels(job))


def unnoticed_pgd(job: Job) -> Candidates:
    """The alarms' scores are in the gain. The tamper alarm reads colour, so every other run is in grey alone."""
    return ascend(job, _Pixels(job, tries_grey=True))


def fgsm(job: Job) -> Candidates:
    """x + ε·sign(∇ₓ gain), eq. 4, through the victim itself."""
    scene, reading = job.scene, job.oracle.look(job.sample)
    cells = job.most_influential(len(scene.cells), scene.graded)
    scene.step_along(reading.gradient.tobytes(), cells, lambda: scene.gradients(reading, cells))
    yield None


def resnet_fgsm(job: Job) -> Candidates:
    """The paper's attack: eq. 4 on each tile at 256 px, through an ImageNet ResNet-50."""
    scene = job.scene
    cells = job.any_places(len(scene.cells), scene.graded)

    def find() -> Iterator[tuple[int, Floats]]:
        found = scene.workshop.transfer.gradients(
            lambda c: scene.source.read(scene.cells[c], (TRANSFER_PX,) * 2), cells
        )
        for cell, gradient in zip(cells, found, strict=True):
            yield cell, before_resizing(gradient, scene.cells[cell][2:], "bicubic")

    scene.step_along("transfer", cells, find)
    yield None


def noise(job: Job) -> Candidates:
    """Every value moves by the whole budget, up or down at random."""
    scene = job.scene
    for cell in job.any_places(len(scene.cells), scene.graded):
        scene.set_change(cell, scene.levels * job.signs((*scene.cells[cell][2:], 3)))
    yield None


class _Pixels:
    change = None

    def __init__(self, job: Job, tries_grey: bool = False) -> None:
        self._job, self._scene, self._tries_grey, self._grey = job, job.scene, tries_grey, False
        self._cells = job.most_influential(len(job.scene.cells), job.scene.graded)
        self._first_step = min(max(job.scene.levels / 2, 1), _LARGEST_STEP)

    def start(self, restart: int) -> None:
        scene, self._grey = self._scene, self._tries_grey and restart % 2 == 0
        for cell in self._cells if restart else ():
            draw = self._job.rng.random((*scene.cells[cell][2:], 1 if self._grey else 3), np.float32)
            scene.set_change(cell, (2 * draw - np.ones(3, np.float32)) * min(scene.levels, _LARGEST_START))

    def move(self, reading: Reading, size: float) -> None:
        scene = self._scene
        for cell, gradient in scene.gradients(reading, self._cells):
            signs = np.sign(gradient @ np.ones((3, 1), np.float32) if self._grey else gradient)
            scene.set_change(cell, scene.change_of(cell) + size * self._first_step * signs)
