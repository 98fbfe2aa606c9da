"""Which slides can test a model: those of patients that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histograph.arrays import Floats
from histograph.cohort.labels import Case
from histograph.cohort.patients import Identity, Patients, group_patients, joined_by_likeness
from histograph.cohort.seen import Seen, find_seen
from histograph.encoders.hardened import record_by_name
from histograph.errors import name_a_few
from histograph.features.bag import Bag
from histograph.features.recipe import Recipe
from histograph.grading.grader import Grader
from histograph.progress import log


@dataclass(frozen=True)
class Candidate:
    """A slide that might test a model."""

    identity: Identity
    mean_features: Floats

    @classmethod
    def of(cls, bag: Bag, case: Case) -> Candidate:
        return cls(case.identity(bag.id, bag.fingerprints), bag.features.mean(axis=0))


@dataclass(frozen=True)
class Overlap:
    seen: dict[str, str]
    """Why, by id."""
    fold_of: dict[str, int]
    """For the training slides themselves among those, the member that held each out."""
    alike: list[str]
    """Further slides, which look like duplicates of training slides."""
    _patients: Patients
    _ids: list[str]

    def is_new(self, name: str) -> bool:
        return name not in self.seen and name not in self.alike

    def patients_of(self, ids: Sequence[str]) -> Patients:
        row_of = {name: row for row, name in enumerate(self._ids)}
        return self._patients[np.array([row_of[name] for name in ids])]


def find_overlap(grader: Grader, candidates: Sequence[Candidate]) -> Overlap:
    """The training slides take part in the grouping by the mean features that the novelty alarm keeps of them."""
    if not candidates:
        return Overlap({}, {}, [], group_patients([]), [])
    trained_on, slides = grader.card.trained_on, [each.identity for each in candidates]
    means, ids = np.stack([each.mean_features for each in candidates]), [slide.id for slide in slides]
    patients = group_patients(slides, means)
    seen, alike = find_seen(trained_on.seen, slides, patients.groups), []
    if grader.safeguards is not None and not grader.card.shareable:
        trained = grader.safeguards.novelty.training_means.numpy()
        joined = joined_by_likeness(slides, means, trained, trained_on.has_patients)
        alike = [name for name, is_joined in zip(ids, joined, strict=True) if is_joined and name not in seen]
    if alike:
        log.warning(
            "%d slides are not counted, as they or their patients' other slides look like duplicates of training "
            "slides: %s. "
            "Patient ids in both tables would overrule this",
            len(alike),
            name_a_few(alike, 20),
        )
    folds = {slide.id: fold for slide in slides if slide.id in seen and (fold := _fold_of(grader, slide)) is not None}
    return Overlap(seen, folds, alike, patients, ids)


def _fold_of(grader: Grader, slide: Identity) -> int | None:
    fold_of, record = grader.card.trained_on.fold_of, grader.card.trained_on.seen[0]
    own, *contents = record.digests_of([("slide", slide.id.casefold()), *slide.content_keys])
    if not (record.holds(own) and any(map(record.holds, contents))):
        return None
    return next((fold_of[digest] for digest in (*contents, own) if digest in fold_of), None)


def seen_by_encoder(recipe: Recipe, moved_to: str | None) -> list[Seen]:
    """Nothing, unless a hardened encoder made these features."""
    record = recipe.hardened_on
    if record is None and recipe.weights_sha256:
        record = record_by_name(recipe.encoder, recipe.weights_file, recipe.weights_sha256, moved_to)
    return [Seen.of_encoder(record)] if record else []
