"""Training ARVGA beside PyTorch Geometric's, with the mAP@5 of a held-out fifth."""

import time
from dataclasses import replace

import numpy as np
import torch
from peers import plain_argva
from races.stage import Lap

from histograph.cohort.labels import read_labels
from histograph.features.reading import read_bag
from histograph.retrieval.autoencoder_training import train_autoencoder
from histograph.retrieval.methods import METHODS
from histograph.retrieval.metrics import average_precision, rank


def cohorts(stage):
    """Regions of the TCGA slides, to be matched by the hospital that they came from."""
    root = stage.data / "tcga-prad"
    cases = read_labels(root / "labels.csv", site_column="tissue_source_site").cases
    bags = [read_bag(path) for path in stage.rng.permutation(sorted((root / "features").iterdir()))]
    sites = np.unique([cases[bag.id].site for bag in bags], return_inverse=True)[1]
    for each, epochs in ((1, 250), (12, 50)):
        parts = [bag.features[:each] if each > 1 else bag.features.mean(axis=0, keepdims=True) for bag in bags]
        slide = np.repeat(np.arange(len(bags)), list(map(len, parts)))
        yield torch.from_numpy(np.concatenate(parts)), sites[slide], slide % 5 == 0, epochs


def race(stage):
    for x, labels, is_query, epochs in cohorts(stage):
        archived, queries = x[~is_query], x[is_query]
        architecture = replace(METHODS["arvga"].autoencoder, epochs=epochs)
        train_autoencoder(archived, replace(architecture, epochs=1), 0), plain_argva.train(archived, 1)
        torch.manual_seed(stage.seed)
        start = time.perf_counter()
        ours, middle = train_autoencoder(archived, architecture, stage.seed), time.perf_counter()
        theirs, end = plain_argva.train(archived, epochs), time.perf_counter()
        each = np.arange(len(archived))
        found = rank(ours(queries).numpy(), ours(archived).numpy(), 5, each), rank(theirs(queries), theirs(), 5, each)
        scores = [average_precision(labels[is_query], labels[~is_query][rows]).mean() for rows in found]
        name, note = f"{len(archived):,} vectors, {epochs} epochs", "mAP@5 {:.3f} against {:.3f}".format(*scores)
        yield Lap(name, "Python", middle - start, "PyG's ARGVA", end - middle, note)
