"""A labelled cohort, reduced to what scoring a search needs."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from histograph.arrays import Floats, Integers
from histograph.cohort.labels import Case
from histograph.cohort.patients import Identity, Patients, group_patients
from histograph.cohort.tables import column_key
from histograph.features.bag import Bag
from histograph.features.recipe import Recipe, shared_recipe
from histograph.features.source import Source
from histograph.regression.whitening import tile_variation
from histograph.retrieval.fitting import Examples
from histograph.retrieval.items import describe, is_image, stack_descriptors
from histograph.retrieval.patients import hit_groups
from histograph.retrieval.selection import label_numbers


@dataclass(frozen=True)
class Specimen:
    id: str
    case: Case
    descriptor: Floats
    variation: Tensor
    identity: Identity
    is_image: bool
    recipe: Recipe
    source: Source | None

    @classmethod
    def of(cls, bag: Bag, case: Case, cohort_size: int) -> Self:
        variation = tile_variation([torch.from_numpy(bag.features)], cohort_size, bag.recipe.width)
        identity = case.identity(bag.id, bag.fingerprints)
        return cls(bag.id, case, describe(bag), variation, identity, is_image(bag), bag.recipe, bag.source)

    def column(self, key: str) -> str | None:
        return next((value for name, value in self.case.other_columns.items() if column_key(name) == key), None)


@dataclass(frozen=True)
class Collection:
    """The images of one magnification, which are searched among themselves."""

    magnification: str
    encoder: str
    specimens: list[Specimen]
    patients: Patients

    @cached_property
    def labels(self) -> Integers:
        return label_numbers(self.examples.labels)

    @cached_property
    def examples(self) -> Examples:
        specimens, groups = self.specimens, self.patients.groups
        return Examples(
            stack_descriptors([each.descriptor for each in specimens]),
            [each.case.label for each in specimens],
            groups,
            torch.cat([each.variation for each in specimens]),
            np.repeat(np.arange(len(specimens)), [len(each.variation) for each in specimens]),
            hit_groups(groups, np.arange(len(groups)), np.array([each.is_image for each in specimens])),
        )


def by_magnification(specimens: list[Specimen]) -> list[Collection]:
    encoder = shared_recipe({each.id: each.recipe for each in specimens}).encoder or "unknown"
    patients = group_patients(
        [each.identity for each in specimens], np.stack([each.descriptor[0] for each in specimens])
    )
    parts = defaultdict(list)
    for row, each in enumerate(specimens):
        parts[(each.column("magnification") or "all")].append(row)
    return [
        Collection(name, encoder, [specimens[row] for row in parts[name]], patients[np.array(parts[name])])
        for name in sorted(parts, key=lambda name: (len(name), name))
    ]
