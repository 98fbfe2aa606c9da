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
from histograph.cohort.names import patient_keys
from histograph.cohort.splits import group_by_shared_keys
from histograph.cohort.tables import column_key
from histograph.features.bag import Bag
from histograph.features.recipe import Recipe, shared_recipe
from histograph.features.source import Source
from histograph.regression.whitening import tile_variation
from histograph.retrieval.fitting import Examples
from histograph.retrieval.items import describe, stack_descriptors
from histograph.retrieval.selection import label_numbers


@dataclass(frozen=True)
class Specimen:
    id: str
    case: Case
    descriptor: Floats
    variation: Tensor
    fingerprints: list[str]
    recipe: Recipe
    source: Source | None

    @classmethod
    def of(cls, bag: Bag, case: Case, cohort_size: int) -> Self:
        variation = tile_variation([torch.from_numpy(bag.features)], cohort_size, bag.recipe.width)
        return cls(bag.id, case, describe(bag), variation, bag.fingerprints, bag.recipe, bag.source)

    def column(self, key: str) -> str | None:
        return next((value for name, value in self.case.other_columns.items() if column_key(name) == key), None)


@dataclass(frozen=True)
class Collection:
    """The images of one magnification, which are searched among themselves."""

    magnification: str
    encoder: str
    specimens: list[Specimen]

    @cached_property
    def labels(self) -> Integers:
        return label_numbers(self.examples.labels)

    @cached_property
    def examples(self) -> Examples:
        specimens = self.specimens
        groups = group_by_shared_keys(
            [each.fingerprints + patient_keys(each.id, each.case.patient) for each in specimens]
        )
        return Examples(
            stack_descriptors([each.descriptor for each in specimens]),
            [each.case.label for each in specimens],
            groups,
            torch.cat([each.variation for each in specimens]),
            np.repeat(np.arange(len(specimens)), [len(each.variation) for each in specimens]),
        )


def by_magnification(specimens: list[Specimen]) -> list[Collection]:
    encoder = shared_recipe({each.id: each.recipe for each in specimens}).encoder or "unknown"
    parts = defaultdict(list)
    for each in specimens:
        parts[(each.column("magnification") or "all")].append(each)
    return [Collection(name, encoder, parts[name]) for name in sorted(parts, key=lambda name: (len(name), name))]
