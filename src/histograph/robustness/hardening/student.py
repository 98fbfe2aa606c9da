"""One-step adversarial training of an encoder, distilled from a teacher. Its schedule follows the clock."""

import copy
import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

from histograph.arrays import Floats, Pixels, under
from histograph.encoders.networks import TileNetwork
from histograph.encoders.resizing import resize_matrix
from histograph.encoders.self_check import TRAINING_GRADIENT, SelfChecking
from histograph.errors import HistographError
from histograph.grading.checkpoints import optimiser_tensors, read_checkpoint, restore_optimiser
from histograph.robustness.hardening.lessons import CODE_WIDTH, TILES_A_BAG, Lesson, Lessons
from histograph.storage import write_bytes

SECONDS_BETWEEN_CHECKPOINTS = 60.0
_WARMING, _ATTACK_STARTS, _ATTACK_IS_FULL = 0.08, 0.1, 0.3  # shares of the time
_CONVOLUTION_RATE, _TRANSFORMER_RATE, _HEAD_RATE = 2e-3, 5e-5, 2e-3
_WEIGHT_DECAY, _AVERAGING = 0.05, 0.98
_BAG_SHARPNESS = 1.5  # a bag is surer than its tiles


@dataclass
class Progress:
    seconds: float
    """The time for all steps, settled when the first one is taken."""
    spent: float = 0.0
    steps: int = 0
    tiles: int = 0


class Student:
    """The encoder, with a head that gives each tile's logits and its guess at the teacher's code."""

    def __init__(self, network: TileNetwork, classes: int, tile_px: int, levels: int, device: str, half: bool) -> None:
        self._device, self._half, self._levels, self._classes = torch.device(device), half, levels, classes
        preprocessing = network.preprocessing
        self.width = network(torch.zeros(1, preprocessing.size_px, preprocessing.size_px, 3)).shape[1]
        head = nn.Sequential(nn.BatchNorm1d(self.width), last := nn.Linear(self.width, classes + CODE_WIDTH))
        last.weight.data *= 0.1
        self._model = nn.Sequential(network, head).to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._model.train().requires_grad_()
        self._average = AveragedModel(self._model, multi_avg_fn=_running_average, use_buffers=True)
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in network.modules())
        self._rates = (_CONVOLUTION_RATE if has_batch_norm else _TRANSFORMER_RATE, _HEAD_RATE)
        parts = [{"params": part.parameters()} for part in (network, head)]
        self._optimiser = torch.optim.AdamW(parts, weight_decay=_WEIGHT_DECAY, fused=True)
        self._resize = torch.from_numpy(resize_matrix(tile_px, preprocessing.size_px, preprocessing.interpolation)).to(
            self._device
        )
        self._bags = 32 if device == "cuda" else 8

    @property
    def network(self) -> TileNetwork:
        """With the running average of the weights."""
        return self._average.module[0].eval().requires_grad_(False)  # type: ignore[index]

    def seconds_a_tile(self, lessons: Lessons) -> float:
        """To encode one, as a guide to the time that the rest of the work will take."""
        pixels = self.draw(lessons, (0,)).pixels
        with torch.no_grad():
            self.network(pixels).cpu()
            start = time.monotonic()
            self.network(pixels).cpu()
        return (time.monotonic() - start) / len(pixels)

    def draw(self, lessons: Lessons, seed: tuple[int, ...]) -> Lesson:
        return lessons.draw(self._bags, np.random.default_rng(seed), self._device)

    def train(
        self, lessons: Lessons, seconds: float, seed: int, checkpoint: Path, on_step: Callable[[Progress, bool], object]
    ) -> Progress:
        """`on_step` is told whether the step was kept in `checkpoint`."""
        progress = self._restore(checkpoint) if checkpoint.exists() else Progress(seconds)
        started, saved = time.monotonic() - progress.spent, progress.spent
        self._half = self._half and self._half_passes(self.draw(lessons, (seed, progress.steps)))
        while progress.spent < progress.seconds:
            lesson = self.draw(lessons, (seed, progress.steps))
            self._step(lesson, progress.spent / progress.seconds)
            progress.spent = time.monotonic() - started
            progress.steps, progress.tiles = progress.steps + 1, progress.tiles + len(lesson.pixels)
            if keeps := progress.spent >= min(saved + SECONDS_BETWEEN_CHECKPOINTS, progress.seconds):
                self._save(checkpoint, progress)
                saved = progress.spent
            on_step(progress, keeps)
        return progress

    def strongest_step(self, gradient: Tensor) -> Tensor:
        """The attacker signs the gradient at the tile's own pixels; this is how that looks once resized."""
        at_tile = self._resize.T @ gradient.permute(0, 3, 1, 2) @ self._resize
        return self._levels * (self._resize @ at_tile.sign() @ self._resize.T).permute(0, 2, 3, 1)

    def class_directions(self) -> Tensor:
        """(classes, width): how the head's logits depend on the features."""
        norm, linear = self._average.module[1]  # type: ignore[index]
        return (linear.weight[: self._classes] * norm.weight / (norm.running_var + norm.eps).sqrt()).detach()

    def _half_passes(self, lesson: Lesson) -> bool:
        """The loss's gradient at the pixels has been through every layer, both ways."""

        def gradient(half: bool, tiles: Pixels) -> Floats:
            pixels = torch.from_numpy(tiles).to(self._device).float().requires_grad_()
            model = copy.deepcopy(self._model)  # or batch norm would keep these passes in its statistics
            return torch.autograd.grad(self._loss(_outputs(model, pixels, half), lesson), pixels)[0].cpu().numpy()

        check = SelfChecking(
            "Hardening in bf16", partial(gradient, True), lambda: partial(gradient, False), TRAINING_GRADIENT
        )
        return check.passes(lambda: lesson.pixels.byte().cpu().numpy())

    def _step(self, lesson: Lesson, done: float) -> None:
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * min(0.02 + done / _WARMING, (1 - done) / (1 - _WARMING))
        pixels = lesson.pixels
        if (strength := min((done - _ATTACK_STARTS) / (_ATTACK_IS_FULL - _ATTACK_STARTS), 1)) > 0:
            outputs = _outputs(self._model, pixels.requires_grad_(), self._half)
            on_label = functional.cross_entropy(
                outputs[:, : self._classes], lesson.labels.repeat_interleave(TILES_A_BAG)
            )
            (gradient,) = torch.autograd.grad(on_label + self._loss(outputs, lesson), pixels)
            pixels = (pixels.detach() + strength * self.strongest_step(gradient)).clamp(0, 255)
        loss = self._loss(_outputs(self._model, pixels, self._half), lesson)
        if not loss.isfinite():
            raise HistographError("Hardening diverged. Try a smaller --epsilon, or another --encoder.")
        self._optimiser.zero_grad()
        loss.backward()
        self._optimiser.step()
        self._average.update_parameters(self._model)

    def _loss(self, outputs: Tensor, lesson: Lesson) -> Tensor:
        logits, codes = outputs.split([self._classes, CODE_WIDTH], dim=1)
        of_bags = _BAG_SHARPNESS * logits.unflatten(0, (-1, TILES_A_BAG)).mean(dim=1)
        unlike_teacher = ((codes - lesson.codes.nan_to_num()) * ~lesson.codes.isnan()).square().mean()
        return (
            functional.cross_entropy(logits, lesson.soft_labels)
            + functional.cross_entropy(of_bags, lesson.labels)
            + unlike_teacher
        )

    def _save(self, checkpoint: Path, progress: Progress) -> None:
        tensors = self._model.state_dict(prefix="model.") | self._average.state_dict(prefix="average.")
        tensors = {
            name: value.cpu().contiguous() for name, value in (tensors | optimiser_tensors(self._optimiser)).items()
        }
        write_bytes(checkpoint, safetensors.torch.save(tensors, {"progress": json.dumps(asdict(progress))}))

    def _restore(self, checkpoint: Path) -> Progress:
        tensors, notes = read_checkpoint(checkpoint)
        self._model.load_state_dict(under(tensors, "model"))
        self._average.load_state_dict(under(tensors, "average"))
        restore_optimiser(self._optimiser, tensors)
        return Progress(**json.loads(notes["progress"]))


def _outputs(model: nn.Sequential, pixels: Tensor, half: bool) -> Tensor:
    with torch.autocast(pixels.device.type, torch.bfloat16, enabled=half):
        features = model[0](pixels)
    return model[1](features.float())


def _running_average(averages: Any, currents: Any, count: Tensor | int) -> None:
    """Short at first, so that a brief run does not keep the weights that it began with."""
    if averages[0].is_floating_point():
        torch._foreach_lerp_(averages, currents, max(1 - _AVERAGING, 8 / (int(count) + 8)))
