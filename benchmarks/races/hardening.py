"""`harden` runs for the time that it is given, so its speed is that of one adversarial step, on 32 tiles.

The baseline takes the same one-step attack through the same network, at the tiles' own size as the attacker must.
"""

import numpy as np
import torch
from races.stage import Lap, best_of
from torch.nn import functional

from histograph.encoders.encoder import find_encoder
from histograph.encoders.networks import build_network
from histograph.encoders.runtime import precisions_here
from histograph.robustness.hardening.lessons import CODE_WIDTH, TILES_A_BAG, Lesson
from histograph.robustness.hardening.student import Student

TILES, CLASSES = 32, 4


def plain_step(model, optimiser, tiles, labels):
    (gradient,) = torch.autograd.grad(functional.cross_entropy(model(tiles.requires_grad_()), labels), tiles)
    optimiser.zero_grad()
    functional.cross_entropy(model((tiles.detach() + 2 * gradient.sign()).clamp(0, 255)), labels).backward()
    optimiser.step()


def race(stage):
    tiles = torch.from_numpy(np.stack([stage.tissue(1, 1)[:256, :256] for _ in range(TILES)])).float()
    labels = torch.arange(TILES // TILES_A_BAG) % CLASSES
    of_tiles, half = labels.repeat_interleave(TILES_A_BAG), precisions_here("openvino", "auto")[0] == "bf16"
    for name in ("resnet18-short", "resnet18"):
        encoder = find_encoder(name)
        student = Student(build_network(encoder), CLASSES, 256, 2, "cpu", half)
        small = functional.interpolate(tiles.movedim(3, 1), encoder.entry.preprocessing.size_px).movedim(1, 3)
        soft = functional.one_hot(of_tiles, CLASSES).float()
        lesson = Lesson(pixels=small, labels=labels, soft_labels=soft, codes=torch.zeros(TILES, CODE_WIDTH))
        model = (
            torch.nn.Sequential(build_network(encoder), torch.nn.Linear(student.width, CLASSES))
            .train()
            .requires_grad_()
        )
        theirs = best_of(3, plain_step, model, torch.optim.AdamW(model.parameters()), tiles, of_tiles)
        yield Lap(f"a step of {name}", "Python", best_of(3, student._step, lesson, 0.5), "plain loop", theirs)
