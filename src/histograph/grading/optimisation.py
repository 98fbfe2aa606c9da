"""Training one network by gradient descent, with early stopping. It resumes exactly where it stopped."""

import copy
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from histograph.arrays import Integers, under
from histograph.errors import HistographError
from histograph.grading.batch import Batch, Sample, within_memory
from histograph.grading.checkpoints import optimiser_tensors, read_checkpoint, restore_optimiser
from histograph.grading.member import Member
from histograph.grading.models.network import Output
from histograph.grading.settings import Settings
from histograph.storage import write_bytes

SECONDS_BETWEEN_CHECKPOINTS = 15.0
_DISTANCE_WEIGHT = 2.0
_FEWEST_STEPS_AN_EPOCH = 8  # a tiny cohort takes smaller batches, or it would hardly move

Adversary = Callable[[Batch, Callable[[Batch], Tensor]], Batch]
"""Given a batch as extracted and its loss, the batch that an attacker would put in its place."""


@dataclass(frozen=True)
class Task:
    """One member's share of a cohort."""

    samples: list[Sample]
    labels: Integers
    train: Integers
    validation: Integers
    ordinal: bool
    seed: tuple[int, ...]
    adversary: Adversary | None = None


@dataclass
class Curve:
    """The mean loss after each epoch."""

    training: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)

    @property
    def epochs_since_best(self) -> int:
        return len(self.validation) - 1 - int(np.argmin(self.validation)) if self.validation else 0


def seed_torch(*seed: int) -> None:
    torch.default_generator.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))


class Trainer:
    """Leaves in `member.network` the running average of its weights at the best validation loss."""

    def __init__(self, member: Member, task: Task, settings: Settings, checkpoint: Path) -> None:
        self._member, self._task, self._settings, self._checkpoint = member, task, settings, checkpoint
        self._labels = torch.from_numpy(task.labels)
        self._grade_variance = max(float(task.labels[task.train].var()), 0.25)
        self._networks = torch.nn.ModuleDict(
            {name: copy.deepcopy(member.network) for name in ("current", "average")} | {"best": member.network}
        )
        self._networks["average"].eval()
        self._optimiser = torch.optim.Adam(
            self._networks["current"].parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._curve = Curve()

    def run(self, on_epoch: Callable[[], object]) -> Curve:
        curve, settings = self._curve, self._settings
        if self._checkpoint.exists():
            self._restore()
        saved = time.monotonic()
        while len(curve.training) < settings.epochs and curve.epochs_since_best < (settings.patience or math.inf):
            curve.training.append(self._epoch(len(curve.training)))
            curve.validation.append(self._validation_loss())
            if not math.isfinite(curve.training[-1] + curve.validation[-1]):
                raise HistographError("Training diverged. Check the features for huge values, or use --preset default.")
            if curve.epochs_since_best == 0 or settings.patience is None:
                self._networks["best"].load_state_dict(self._networks["average"].state_dict())
            if time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
                self._save()
                saved = time.monotonic()
            on_epoch()
        self._member.eval()
        return curve

    def _epoch(self, epoch: int) -> float:
        task, network = self._task, self._networks["current"]
        seed_torch(*task.seed, 1 + epoch)  # so an epoch depends on nothing that a checkpoint lacks
        order = task.train[torch.randperm(len(task.train)).numpy()]
        steps = max(math.ceil(len(order) / self._settings.batch_size), min(_FEWEST_STEPS_AN_EPOCH, len(order)))
        current: list[Tensor] = list(network.parameters())
        average: list[Tensor] = list(self._networks["average"].parameters())
        total = 0.0
        for step, chosen in enumerate(np.array_split(order, steps), epoch * steps):
            self._optimiser.zero_grad()
            for run in within_memory(task.samples, chosen.tolist()):
                batch = self._batch(run, network)
                loss = self._training_loss(network(batch), batch, self._labels[run]).sum()
                (loss / len(chosen)).backward()
                total += loss.item()
            self._optimiser.step()
            with torch.no_grad():
                torch._foreach_lerp_(average, current, max(1 - self._settings.averaging, 4 / (step + 4)))
        return total / len(order)

    def _training_loss(self, output: Output, batch: Batch, labels: Tensor) -> Tensor:
        loss = self._loss(output.logits, labels) + output.penalty
        if output.tile_logits is not None:
            loss = (
                loss + batch.mean(self._loss(output.tile_logits, labels.repeat_interleave(batch.sizes))[:, None])[:, 0]
            )
        return loss

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy and, for grades, the squared distance of the expected grade from the true one."""
        loss = functional.cross_entropy(logits, labels, reduction="none")
        if self._task.ordinal:
            expected = logits.softmax(dim=1) @ torch.arange(logits.shape[1], dtype=logits.dtype)
            loss = loss + _DISTANCE_WEIGHT * (expected - labels).square() / self._grade_variance
        return loss

    def _validation_loss(self) -> float:
        network, task = self._networks["average"], self._task
        with torch.no_grad():
            runs = within_memory(task.samples, task.validation.tolist())
            logits = torch.cat([network(self._batch(run, network)).logits for run in runs])
        return float(self._loss(logits, self._labels[task.validation]).mean())

    def _batch(self, run: list[int], network: torch.nn.Module) -> Batch:
        batch, standardise = Batch.of([self._task.samples[i] for i in run]), self._member.standardise
        if self._task.adversary is not None:
            was_training = network.training
            network.eval()  # dropout would blur the attacker's gradient
            batch = self._task.adversary(
                batch, lambda b: self._loss(network(standardise(b)).logits, self._labels[run]).sum()
            )
            network.train(was_training)
        return standardise(batch)

    def _save(self) -> None:
        tensors = self._networks.state_dict(prefix="networks.") | optimiser_tensors(self._optimiser)
        write_bytes(self._checkpoint, safetensors.torch.save(tensors, {"curve": json.dumps(vars(self._curve))}))

    def _restore(self) -> None:
        tensors, notes = read_checkpoint(self._checkpoint)
        self._networks.load_state_dict(under(tensors, "networks"))
        restore_optimiser(self._optimiser, tensors)
        vars(self._curve).update(json.loads(notes["curve"]))
