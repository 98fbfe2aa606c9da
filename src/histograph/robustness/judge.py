"""The one referee of all attacks. It grants what each declares, keeps it to its budget, and decides success."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from histograph.arrays import Pixels
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.extraction import extract_slides
from histograph.features.reading import read_bag
from histograph.grading.batch import Sample
from histograph.grading.metrics import NO_GRADE
from histograph.robustness import budgets
from histograph.robustness.budgets import Effort, Spread
from histograph.robustness.job import Job
from histograph.robustness.oracle import Oracle
from histograph.robustness.scene import Scene
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.trials import Trial
from histograph.robustness.victims import Goal, Verdict, Victim, verdict_of
from histograph.robustness.workshop import Workshop
from histograph.slides.scale import pixel_size
from histograph.slides.slide import Box
from histograph.slides.tiling import Tiling, tile_slide
from histograph.slides.writing import lossless_suffix, write_lossless
from histograph.storage import hash_values

_SHOWN_PX = 256
_SHIFTED = ("features", "tiles")


@dataclass(frozen=True)
class Subject:
    bag: Bag
    slide: Path | None
    label: int | None
    """Its class, if the attacker knows it. Otherwise the attacker takes the victim's word for it."""

    @cached_property
    def sample(self) -> Sample:
        return Sample.of(self.bag)


@dataclass(frozen=True)
class Outcome:
    before: Verdict
    after: Verdict
    success: bool
    margin: float
    """The log-odds that the attacker still lacks; 0 on success."""
    changed: int
    """How many tiles, edges or nodes."""
    place: Box | None = None


@dataclass(frozen=True)
class Tampered:
    """A slide after an attack. Its files last until the judge's next attack."""

    sample: Sample | None
    """None if no tile is left to grade."""
    changed: int
    slide: Path | None = None
    features: Path | None = None
    tiles: tuple[Pixels, Pixels] | None = None
    """One changed tile, before and after."""
    place: Box | None = None
    """Where that tile is."""


class Judge(ExitStack):
    def __init__(
        self, workshop: Workshop, effort: Effort, spread: Spread, surrogate: Callable[[], Surrogate] | None = None
    ) -> None:
        super().__init__()
        self._workshop, self._effort, self._spread, self._surrogate = workshop, effort, spread, surrogate
        self._for_subject, self._for_trial = self.enter_context(ExitStack()), self.enter_context(ExitStack())
        self._staged: tuple[Subject, Scene] | None = None

    def evade(self, subject: Subject, trial: Trial, victim: Victim, stores: bool = True) -> tuple[Outcome, Tampered]:
        """The first candidate that succeeds, or else the nearest. `stores` asks for files even if nothing changes."""
        before, goal = self._aim(subject, trial, victim)
        needless = goal is None or (trial.attack.is_adaptive and goal.is_met(before))
        if needless and not stores:
            return self._decide(Tampered(subject.sample, 0), trial, victim, before, goal), Tampered(subject.sample, 0)
        job = self._job(subject, trial, self._oracle(trial, victim, before, goal))
        best = None
        for change in [_nothing(subject, trial)] if needless else trial.attack.run(job):
            tampered = self._realise(subject, trial, job, change)
            outcome = self._decide(tampered, trial, victim, before, goal)
            if best is None or outcome.success or outcome.margin < best[0].margin:
                best, tampered = (outcome, tampered), best[1] if best else Tampered(None, 0)
            if tampered.slide is not None:  # the loser: a copy of a scan can take gigabytes
                shutil.rmtree(tampered.slide.parent, ignore_errors=True)
            if outcome.success:
                break
        assert best is not None  # every attack yields its last state
        return best

    def tamper(self, subject: Subject, trial: Trial, replica: Victim | None = None) -> Tampered:
        """Spend the whole effort, with no grade to decide by: for slides that a model has yet to be trained on.

        A targeted attacker alters only slides of the target, so that they teach it the look of the others.
        """
        oracle = None
        if replica is not None:
            oracle = self._oracle(trial, replica, *self._aim(subject, replace(trial, target=None), replica))
        job = self._job(subject, trial, oracle)
        job = replace(job, effort=replace(job.effort, restarts=1))
        spared = trial.target is not None and replica is not None and self._aim(subject, trial, replica)[1] is not None
        *_, change = [_nothing(subject, trial)] if spared else trial.attack.run(job)
        return self._realise(subject, trial, job, change)

    def _aim(self, subject: Subject, trial: Trial, victim: Victim) -> tuple[Verdict, Goal | None]:
        before = verdict_of(victim, subject.sample)
        own = before.review.vote if before.review and trial.attack.against == "vote" else before.predicted
        truth = own if subject.label is None else subject.label
        return before, Goal.of(victim.classes, truth, trial.target, trial.attack.against)

    def _oracle(self, trial: Trial, victim: Victim, before: Verdict, goal: Goal | None) -> Oracle | None:
        if goal is None or not trial.attack.is_adaptive:
            return None
        return Oracle(victim, goal, before, None if trial.attack.uses == "gradients" else self._effort.queries)

    def _job(self, subject: Subject, trial: Trial, oracle: Oracle | None) -> Job:
        self._for_trial.close()
        attack, sample, budget, spread = trial.attack, subject.sample, trial.budget, self._spread
        granted: dict[type, Any] = {Oracle: oracle} if oracle else {}
        if attack.uses == "cohort" and self._surrogate:
            granted[Surrogate] = self._surrogate()
        if attack.unit.surface == "pixels":
            granted[Scene] = self._scene(subject)
            granted[Scene].begin(trial.levels, self._effort.tiles)
        ways: dict[str, Callable[[Any], Sample]] = {
            "pixels": lambda _: granted[Scene].sample(),
            "features": lambda shift: budgets.shift_features(sample, shift, budget, spread, self._effort.tiles),
            "tiles": lambda shift: budgets.shift_features(sample, shift, budgets.ANY_CHANGE, spread, int(budget)),
            "edges": lambda flips: budgets.flip_edges(sample, flips, budget),
            "injection": lambda nodes: budgets.inject_nodes(sample, nodes, budget, spread),
            "removal": lambda rows: budgets.remove_nodes(sample, rows, budget),
        }
        rng = np.random.default_rng(int(hash_values(self._effort.seed, subject.bag.id, attack.name), 16))
        return Job(sample, subject.label, budget, self._effort, rng, spread, ways[attack.unit.surface], granted)

    def _scene(self, subject: Subject) -> Scene:
        """Kept from one trial to the next, with the gradients that it has found."""
        if self._staged is None or self._staged[0] is not subject:
            assert subject.slide is not None
            self._staged = None
            self._for_subject.close()
            self._staged = subject, self._for_subject.enter_context(Scene(subject.slide, subject.bag, self._workshop))
        return self._staged[1]

    def _realise(self, subject: Subject, trial: Trial, job: Job, change: Any) -> Tampered:
        if trial.attack.unit.surface == "pixels":
            return self._store(subject, job.scene)
        changed = np.count_nonzero(change.any(axis=1)) if trial.attack.unit.surface in _SHIFTED else len(change)
        return Tampered(job.apply(change), int(changed))

    def _store(self, subject: Subject, scene: Scene) -> Tampered:
        """Round to 8 bits, write, and read back as `predict` would: tissue and tiles are found anew."""
        extractor, name = self._workshop.extractor, subject.bag.id
        folder = Path(tempfile.mkdtemp(dir=self._workshop.scratch))
        self._for_trial.callback(shutil.rmtree, folder, ignore_errors=True)
        slide, settings = folder / f"{name}{lossless_suffix(scene.source)}", extractor.tiler.settings
        write_lossless(slide, scene.slide, pixel_size(scene.source, settings.mpp, settings.slide_mpp))
        shown = scene.cells[min(scene.touched, key=lambda cell: abs(cell - scene.graded * 0.6), default=0)]
        tiles = scene.source.read(shown, (_SHOWN_PX,) * 2), scene.slide.read(shown, (_SHOWN_PX,) * 2)
        if mask := extractor.tiler.mask_for(name):  # it may be of the whole slide, and the copy is of the scanned part
            Image.fromarray(tile_slide(scene.source, settings, mask).tissue).save(mask := folder / ".mask.png")
            extractor = extractor.with_tiler(replace(extractor.tiler, masks=mask))
        tilings: list[Tiling] = []
        extraction = extract_slides(
            {name: slide}, folder, extractor, lambda _, t: tilings.append(t), subject.bag.recipe
        )
        for failure in extraction.failures:
            if not (scene.touched and tilings) or len(tilings[0].coords):
                raise InputError(scene.source.path, f"once attacked and stored, {failure.cause}", failure.remedy)
            return Tampered(None, len(scene.touched), slide, None, tiles, shown)
        features = extraction.file(name)
        return Tampered(Sample.of(read_bag(features)), len(scene.touched), slide, features, tiles, shown)

    def _decide(self, tampered: Tampered, trial: Trial, victim: Victim, before: Verdict, goal: Goal | None) -> Outcome:
        if tampered.sample is None:  # no grade is not the right grade, but neither is it the attacker's target
            nothing = Verdict(NO_GRADE, [0.0] * len(before.probabilities), before.hits and [NO_GRADE])
            return Outcome(
                before,
                nothing,
                goal is not None and trial.target is None and goal.against == "grade",
                0.0,
                tampered.changed,
            )
        with torch.no_grad():
            gain, after = victim.assess(tampered.sample, goal)
        success = goal is not None and goal.is_met(after)
        return Outcome(
            before, after, success, 0.0 if success else max(-float(gain), 0.0), tampered.changed, tampered.place
        )


def _nothing(subject: Subject, trial: Trial) -> Any:
    """The change that changes nothing."""
    if trial.attack.unit.surface in _SHIFTED:
        return np.zeros_like(subject.sample.vectors)
    return np.zeros((0, subject.sample.x.shape[1]) if trial.attack.unit.surface == "injection" else 0, np.int64)
