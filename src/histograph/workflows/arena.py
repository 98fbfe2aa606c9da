"""What `attack`, `audit` and `compare` share: the slides, their clean features, and a judge."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from histograph.discovery import is_feature_file
from histograph.errors import Failure, HistographError, InputError, UsageError, name_a_few
from histograph.grading.grader import Grader
from histograph.options import Scheduler
from histograph.robustness.budgets import Effort, Spread
from histograph.robustness.judge import Judge, Subject
from histograph.robustness.surrogate import Surrogate
from histograph.robustness.workshop import Workshop
from histograph.storage import exclusive_folder, scratch_folder
from histograph.workflows.inputs import RecipeFollower, workers_for


@dataclass
class Arena:
    follower: RecipeFollower
    inputs: dict[str, Path]
    features: dict[str, Path]
    failures: list[Failure]
    workshop: Workshop
    failed: set[str] = field(default_factory=set)

    def subject(self, name: str, label: int | None) -> Subject:
        return read_subject(self.follower, name, self.features[name], self.inputs[name], label)

    def each[T](self, use: Callable[[Subject], T], labels: Mapping[str, int | None]) -> Iterator[tuple[str, T]]:
        """`use` on each slide that `labels` names. One bad slide does not stop the rest."""
        for name in [name for name in self.features if name in labels and name not in self.failed]:
            try:
                yield name, use(self.subject(name, labels[name]))
            except InputError as error:
                self.fail(name, error)

    def fail(self, name: str, error: InputError) -> None:
        self.failures.append(error.as_failure(self.inputs[name]))
        self.failed.add(name)
        if len(self.failed) == len(self.features):
            raise HistographError(f"None of the slides can be used. The first: {self.failures[0]}")

    def surrogate(
        self, label_of: Callable[[Subject], int], labels: Mapping[str, int | None], classes: int
    ) -> Surrogate:
        return Surrogate.train((pair for _, pair in self.each(lambda s: (s.sample, label_of(s)), labels)), classes)

    def judge(
        self,
        effort: Effort,
        spread: Spread,
        label_of: Callable[[Subject], int],
        labels: Mapping[str, int | None],
        classes: int,
    ) -> Judge:
        """Its surrogate is trained, when first needed, on the slides that `labels` names."""
        return Judge(self.workshop, effort, spread, functools.cache(lambda: self.surrogate(label_of, labels, classes)))


def read_subject(follower: RecipeFollower, name: str, features: Path, given: Path, label: int | None) -> Subject:
    return Subject(follower.read(name, features, given), None if is_feature_file(given) else given, label)


@contextmanager
def open_arena(
    follower: RecipeFollower,
    inputs: dict[str, Path],
    failures: list[Failure],
    folder: Path,
    scheduler: Scheduler | None = None,
) -> Iterator[Arena]:
    """Clean features are kept in `folder/features`. Attacked slides are written beside them, and then removed."""
    with (
        exclusive_folder(folder),
        scratch_folder(folder) as scratch,
        workers_for(inputs, folder, scheduler, follower.runtime, follower.precision) as workers,
    ):
        follower = replace(follower, workers=workers)
        features, failed = follower.feature_files(inputs, folder / "features")
        if not features:
            raise HistographError(f"None of the slides can be used. The first: {[*failures, *failed][0]}")
        workshop = Workshop(lambda: follower.extractor(inputs, folder / "features"), scratch)
        yield Arena(follower, inputs, features, failures + failed, workshop)


def has_pixels(inputs: dict[str, Path]) -> bool:
    """A stray feature file must not quietly spare a model its strongest attacks."""
    files = [str(path) for path in inputs.values() if is_feature_file(path)]
    if 0 < len(files) < len(inputs):
        raise UsageError(f"Feature files are among the slides: {name_a_few(files)}. Give one kind or the other.")
    return not files


def spread_of(grader: Grader) -> Spread:
    return Spread(grader.tile_scorer.centre.numpy(), 1 / grader.tile_scorer.scale.numpy())
