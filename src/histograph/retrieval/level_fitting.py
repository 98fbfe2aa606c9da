"""Fitting one level of an archive to the cases that it holds."""

import numpy as np
import torch

from histograph.regression.whitening import tile_variation
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.fitting import Examples, fit_embedding
from histograph.retrieval.index import VectorIndex
from histograph.retrieval.items import ItemLevel
from histograph.retrieval.levels import Level, LevelCard
from histograph.retrieval.methods import DEFAULT, WITHOUT_LABELS, find_method
from histograph.retrieval.patients import ArchivePatients, hit_groups
from histograph.retrieval.selection import FEWEST_PATIENTS, FEWEST_TO_FIT, choose_method, validated
from histograph.retrieval.store import Store

_MOST_EXAMPLES = 16_384
_MOST_VARIED_CASES = 1024
_TILES_A_CASE = 64
_NOVELTY_QUERIES = 512
_NOVELTY_PERCENTILE = 99


def fit_level(store: Store, name: ItemLevel, method: str, patients: ArchivePatients) -> None:
    """Choose and train a level's embedding, and index every item."""
    numbers = store.item_numbers(name)
    examples = _examples(store, name, numbers, patients)
    # Tiles should match by what they show, which is the very variation that whitening removes.
    asked, fallback = (DEFAULT, "standardised") if name == "tile" else (method, WITHOUT_LABELS)
    choice = validated(choose_method(examples, asked, fallback), examples, fallback)
    embedding = fit_embedding(examples, find_method(choice.method))
    provisional = len(numbers) < FEWEST_TO_FIT or len(set(examples.groups)) < FEWEST_PATIENTS
    card = LevelCard(
        choice,
        embedding.method,
        embedding.classes,
        len(numbers),
        provisional,
        _usual_unlikeness(embedding, examples),
    )
    Level(store, name, card, embedding, "").commit(VectorIndex.build(store, embedding, numbers))


def _examples(store: Store, level: ItemLevel, numbers: list[int], patients: ArchivePatients) -> Examples:
    rng = np.random.default_rng(0)
    labelled = rng.permutation(store.item_numbers(level, labelled=True))[: _MOST_EXAMPLES // 2].astype(np.int64)
    others = rng.permutation(np.setdiff1d(numbers, labelled))[: _MOST_EXAMPLES - len(labelled)]
    items = store.items(np.union1d(labelled, others).tolist())
    cases = {number: store.case(number) for number in sorted({item.case_number for item in items})}
    descriptors = store.descriptors(items)
    row_of = {item.case_number: row for row, item in enumerate(items)}
    variation, varied = [torch.zeros(0, descriptors.shape[2])], []
    for number in rng.permutation(list(cases))[:_MOST_VARIED_CASES].tolist():
        tiles = store.item_numbers("tile", cases[number].items)
        start = rng.integers(max(len(tiles) - _TILES_A_CASE, 0) + 1)
        if tiles:
            run = store.descriptors(store.items(tiles[start : start + _TILES_A_CASE]))
            variation.append(tile_variation([torch.from_numpy(run[:, 0])], 1, run.shape[2]))
            varied += [row_of[number]] * len(variation[-1])
    owners = [item.case_number for item in items]
    groups = np.array([patients.of_case(number)[0] for number in owners])
    one_hit = hit_groups(groups, np.array(owners), np.array([cases[number].entry.is_image for number in owners]))
    labels = [item.label for item in items]
    return Examples(descriptors, labels, groups, torch.cat(variation), np.array(varied, int), one_hit)


def _usual_unlikeness(embedding: Embedding, examples: Examples) -> float | None:
    """How unlike its first hit from another patient an archived item gets, nearly at worst."""
    descriptors, groups = examples.descriptors, examples.groups
    if len(groups) < FEWEST_TO_FIT or len(set(groups)) < 2:
        return None
    rows = np.random.default_rng(0).permutation(len(groups))[:_NOVELTY_QUERIES]
    queries, archived = embedding.embed(descriptors[rows]), embedding.embed(descriptors, examples.labels)
    distances = torch.cdist(torch.from_numpy(queries), torch.from_numpy(archived)).numpy()
    first_hits = np.where(groups[rows, None] == groups, np.inf, distances).argmin(axis=1)
    return float(np.percentile(embedding.unlikeness(descriptors[rows], descriptors[first_hits]), _NOVELTY_PERCENTILE))
