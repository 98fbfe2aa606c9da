"""A labelled cohort, ready to train on."""

import hashlib
import tempfile
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from histograph.arrays import Integers
from histograph.cohort.classes import Classes
from histograph.cohort.labels import Case
from histograph.cohort.patients import Identity, Patients, group_patients
from histograph.cohort.seen import Seen
from histograph.errors import Failure, HistographError, InputError
from histograph.features.reading import read_bag
from histograph.features.recipe import Declaration, Recipe, shared_recipe
from histograph.grading.batch import Sample
from histograph.progress import progress_bar
from histograph.storage import hash_values, writing


@dataclass(frozen=True)
class LoadedSlide:
    id: str
    case: Case
    sample: Sample
    fingerprints: list[str]

    @property
    def identity(self) -> Identity:
        return self.case.identity(self.id, self.fingerprints)


@dataclass(frozen=True)
class Dataset:
    slides: list[LoadedSlide]
    classes: Classes
    recipe: Recipe
    columns: tuple[str | None, str | None] = (None, None)
    """The table's label and patient columns."""
    encoder_saw: list[Seen] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [slide.sample for slide in self.slides]

    @cached_property
    def labels(self) -> Integers:
        index = {label: self.classes.index(label) for label in {slide.case.label for slide in self.slides}}
        return np.array([index[slide.case.label] for slide in self.slides], np.int64)

    @cached_property
    def patients(self) -> Patients:
        means = np.empty((len(self.slides), self.recipe.width), np.float32)
        for mean, sample in zip(means, self.samples, strict=True):
            mean[:] = sample.x.numpy().mean(axis=0)
        return group_patients([slide.identity for slide in self.slides], means)

    @property
    def likely_duplicates(self) -> list[tuple[str, str]]:
        return [(self.slides[a].id, self.slides[b].id) for a, b in self.patients.likely_duplicates]

    @property
    def groups(self) -> Integers:
        return self.patients.groups

    @cached_property
    def content_hash(self) -> str:
        """Changes with anything that training reads."""
        extras = hashlib.sha256()
        for sample in self.samples:
            for part in (sample.coords, sample.whole_image):
                extras.update(b"-" if part is None else np.asarray(part).tobytes())
        fingerprints = [slide.fingerprints for slide in self.slides]
        labelling = self.labels.tolist(), self.groups.tolist(), repr(self.classes)
        return hash_values(fingerprints, extras.hexdigest(), *labelling)


def load_slides(
    files: dict[str, Path], cases: dict[str, Case], declared: Declaration, scratch: Path
) -> tuple[list[LoadedSlide], Recipe, list[Failure]]:
    """Read each case's features into one mapped file in `scratch`, so a cohort need not fit in memory."""
    bags, failures, recipes = [], [], {}
    with (
        writing(scratch),
        tempfile.TemporaryFile(dir=scratch) as packed,
        progress_bar("Reading", len(cases), "slides") as bar,
    ):
        for name in cases:
            try:
                bag = read_bag(files[name], declared)
            except InputError as error:
                failures.append(error.as_failure())
            else:
                packed.write(np.ascontiguousarray(bag.features).data)
                recipes[str(bag.path)] = bag.recipe
                bags.append((replace(bag, features=np.empty(0)), len(bag.features), bag.fingerprints))
            bar.update()
        if not bags:
            raise HistographError(f"None of the feature files can be read. The first: {failures[0]}")
        recipe = shared_recipe(recipes)
        packed.flush()
        rows = np.memmap(packed, np.float32, "r+").reshape(-1, recipe.width)
    parts = np.split(np.asarray(rows), np.cumsum([count for _, count, _ in bags])[:-1])
    slides = [
        LoadedSlide(bag.id, cases[bag.id], Sample.of(replace(bag, features=features)), fingerprints)
        for (bag, _, fingerprints), features in zip(bags, parts, strict=True)
    ]
    return slides, recipe, failures
