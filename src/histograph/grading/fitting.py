"""Making one member from the slides that it may see. The slides that test it are never touched here."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from pydantic import TypeAdapter
from scipy.special import softmax
from torch import Tensor

from histograph.arrays import Floats, Integers, Mask
from histograph.cohort.classes import Classes
from histograph.cohort.splits import assign_folds
from histograph.grading.batch import Sample
from histograph.grading.checkpoints import read_checkpoint
from histograph.grading.decision import GradeRule, fit_grade_rule
from histograph.grading.member import Member, for_each
from histograph.grading.optimisation import Adversary, Curve, Task, Trainer, seed_torch
from histograph.grading.settings import Settings
from histograph.grading.summary_head import fit_summary_head, summarise
from histograph.regression.calibration import fit_blend
from histograph.regression.whitening import tile_variation
from histograph.storage import write_bytes

_VALIDATION_ONE_IN = 6
_MOST_SUMMARISED = 10_000  # slides, by whole patients; the summary head holds them all in memory
_EXPECTED_BLEND = np.array([0.25, 0.75])  # network, summary head; many validation slides overrule it


@dataclass(frozen=True)
class Fitted:
    member: Member
    rule: GradeRule | None
    curve: Curve


@dataclass(frozen=True)
class Fitter:
    samples: list[Sample]
    labels: Integers
    groups: Integers
    classes: Classes
    settings: Settings
    adversary: Adversary | None = None

    @property
    def is_ordinal(self) -> bool:
        return self.settings.ordinal and self.classes.are_grades

    def fit(
        self,
        seen: Integers,
        seed: tuple[int, ...],
        checkpoint: Path,
        on_epoch: Callable[[], object],
        validation: Integers | None = None,
    ) -> Fitted:
        """Train on the slides `seen`, or pick up from what an earlier run left at `checkpoint`."""
        done = checkpoint.with_suffix(".done")
        if not done.exists():
            validates = self._validation_part(seen, seed) if validation is None else np.isin(seen, validation)
            with torch.random.fork_rng(devices=[]):
                fitted = self._fit(seen, validates, seed, checkpoint, on_epoch)
            notes = {
                "curve": json.dumps(vars(fitted.curve)),
                "rule": json.dumps(fitted.rule and vars(fitted.rule)),
            }
            write_bytes(done, safetensors.torch.save(fitted.member.state_dict(), notes))
        tensors, notes = read_checkpoint(done)
        return Fitted(
            Member.from_tensors(tensors, len(self.classes.names), self.settings),
            TypeAdapter(GradeRule | None).validate_json(notes["rule"]),
            Curve(**json.loads(notes["curve"])),
        )

    def _fit(
        self, seen: Integers, validates: Mask, seed: tuple[int, ...], checkpoint: Path, on_epoch: Callable[[], object]
    ) -> Fitted:
        samples, labels, settings, count = self.samples, self.labels, self.settings, len(self.classes.names)
        task = Task(samples, labels, seen[~validates], seen[validates], self.is_ordinal, seed, self.adversary)
        seed_torch(*seed, 0)
        member = Member(samples[0].x.shape[1], count, settings)
        if settings.standardise:
            member.centres[0], member.spreads[0] = moments([samples[i].x for i in seen])
            if settings.whole_image:
                wholes = [whole[None] for i in seen if (whole := samples[i].whole_image) is not None]
                member.centres[1], member.spreads[1] = moments(wholes)
        curve = Trainer(member, task, settings, checkpoint).run(on_epoch)

        terms = [
            for_each(lambda b: member.network(member.standardise(b)).logits, samples, task.validation.tolist()).numpy()
        ]
        if settings.summary_head:
            terms.append(self._add_summary_head(member, seen, task.validation))
        expected, spread = (_EXPECTED_BLEND, 0.15) if settings.summary_head else (np.ones(1), 0.4)
        blend, _ = fit_blend(np.stack(terms), labels[task.validation], expected, spread)
        member.blend[: len(blend)] = torch.from_numpy(blend)

        return Fitted(member, self.grade_rule(softmax(np.tensordot(blend, np.stack(terms), 1), axis=1), seen), curve)

    def _add_summary_head(self, member: Member, seen: Integers, validation: Integers) -> Floats:
        """Returns the logits of the validation slides, each from a fit without its patient."""
        turn = np.random.default_rng(0).permutation(self.groups.max() + 1)[self.groups[seen]]
        rows, samples = seen[turn <= np.sort(turn)[:_MOST_SUMMARISED][-1]], self.samples
        summaries = for_each(lambda b: summarise(member.standardise(b)), samples, rows.tolist())
        variation = tile_variation((samples[i].x for i in rows), len(rows), summaries.shape[2]) / member.spreads[0]
        classes, whole_image = len(self.classes.names), self.settings.whole_image
        head, left_out = fit_summary_head(
            summaries, variation, self.labels[rows], self.groups[rows], classes, self.is_ordinal, whole_image
        )
        member.summary_head, logits = head, np.empty((len(samples), classes), np.float32)
        logits[rows] = left_out
        if others := np.setdiff1d(validation, rows).tolist():
            logits[others] = for_each(lambda b: head(summarise(member.standardise(b))), samples, others)
        return logits[validation]

    def grade_rule(self, held_out: Floats, seen: Integers) -> GradeRule | None:
        if not self.classes.are_grades or self.settings.decision != "kappa":
            return None
        return fit_grade_rule(held_out, float(self.labels[seen].mean()), self.classes.benign_indices)

    def _validation_part(self, seen: Integers, seed: tuple[int, ...]) -> Mask:
        """Which of `seen` decide when to stop: whole patients, and if possible not all of any class."""
        labels, groups = self.labels[seen], self.groups[seen]
        parts = min(_VALIDATION_ONE_IN, len(set(groups)))
        part_of = assign_folds(labels, groups, parts, seed)
        return part_of == max(reversed(range(parts)), key=lambda part: len(set(labels[part_of != part])))


def fitting_to(samples: list[Sample], settings: Settings) -> Settings:
    """The whole-image vector is used only if every slide has one."""
    return replace(settings, whole_image=settings.whole_image and all(s.whole_image is not None for s in samples))


def moments(bags: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each feature's mean and deviation, with every slide counting the same."""
    zero = torch.zeros(bags[0].shape[1], dtype=torch.float64)
    mean = (sum((bag.mean(dim=0) for bag in bags), zero) / len(bags)).float()
    deviation = (sum(((bag - mean).square_().mean(dim=0) for bag in bags), zero) / len(bags)).sqrt().float()
    # A feature that hardly varies in training must not explode when a new slide moves it.
    return mean, deviation.clamp_min(max(0.05 * float(deviation.mean()), 1e-12))
