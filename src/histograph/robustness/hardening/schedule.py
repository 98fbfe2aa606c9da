"""Sharing the time budget between sampling tiles, training the encoder, and all that follows."""

from pathlib import Path

import numpy as np

from histograph.errors import Failure, HistographError, InputError, UsageError
from histograph.progress import progress_bar
from histograph.robustness.hardening.bank import Bank, SlideTiles
from histograph.robustness.hardening.clock import Clock
from histograph.robustness.hardening.feature_threat import FeatureThreat
from histograph.robustness.hardening.lessons import Lessons
from histograph.robustness.hardening.student import Progress, Student

_CHECKPOINT = "encoder.safetensors"
_LEAST_TRAINING_SHARE = 0.1
_RESPONSES_A_FEATURE = 4
_FINISHING = 1.3  # a margin on the time foreseen for all that follows the encoder's training
_GRADER_EPOCH_IN_TILES, _COMPILING_IN_TILES = 10, 500  # for each slide, and once


def fill_bank(
    bank: Bank, files: dict[str, Path], clock: Clock, failures: list[Failure], work: Path
) -> dict[str, SlideTiles]:
    tiles = {}
    with progress_bar("Sampling tiles", len(files), "slides") as bar:
        for name, path in files.items():
            try:
                tiles[name] = bank.tiles_of(name, path)
            except InputError as error:
                failures.append(error.as_failure())
            clock.keep()
            bar.update()
            if clock.left < 0 and not (work / _CHECKPOINT).exists():
                raise _too_short(clock, 2 * clock.spent * len(files) / (len(tiles) or 1))
    if len(tiles) < 2:
        raise HistographError(f"Too few slides can be read. The last: {failures[-1]}")
    return tiles


def train_in_time(
    student: Student, lessons: Lessons, slides: int, clock: Clock, seed: int, work: Path
) -> tuple[Progress, FeatureThreat]:
    """For as long as leaves time to encode every slide and train the grader."""
    encoding, responses = student.seconds_a_tile(lessons), _RESPONSES_A_FEATURE * student.width
    a_slide = np.mean([s.seconds_to_read + encoding * (s.total + _GRADER_EPOCH_IN_TILES) for s in lessons.slides])
    finishing = _FINISHING * (slides * float(a_slide) + encoding * (2.5 * responses + _COMPILING_IN_TILES))
    checkpoint = work / _CHECKPOINT
    if clock.left - finishing < _LEAST_TRAINING_SHARE * clock.budget and not checkpoint.exists():
        raise _too_short(clock, clock.spent + finishing)

    def on_step(progress: Progress, is_kept: bool) -> None:
        bar.total = progress.seconds
        bar.update(min(progress.spent, progress.seconds) - bar.n)
        if is_kept:
            clock.keep()

    with progress_bar("Hardening the encoder", max(clock.left - finishing, 1), "seconds") as bar:
        progress = student.train(lessons, clock.left - finishing, seed, checkpoint, on_step)
    size = len(student.draw(lessons, (0,)).pixels)
    batches = (student.draw(lessons, (seed, number, 1)).pixels for number in range(-(-responses // size)))
    return progress, FeatureThreat.measure(student, batches)


def _too_short(clock: Clock, needed: float) -> UsageError:
    return UsageError(
        f"Reading and encoding these slides takes about {needed / 60:.1f} minutes, which leaves too little of "
        f"{clock.budget / 60:g} to train in. Give --minutes {max(round(needed / 20), 1)} or more."
    )
