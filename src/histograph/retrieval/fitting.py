"""Fitting an embedding to an archive's own cases."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from histograph.arrays import Floats, Integers
from histograph.cohort.classes import class_key
from histograph.graphs.neighbours import nearest_neighbours, reciprocal_pairs
from histograph.progress import progress_bar
from histograph.regression.ridge import KernelRidge, inverse_spread
from histograph.regression.whitening import Whitening
from histograph.retrieval.autoencoder_training import train_autoencoder
from histograph.retrieval.embedding import Embedding
from histograph.retrieval.methods import Method

_MOST_LABELLED = 8192
_MOST_LEFT_OUT_TOGETHER = 256
_GRAPH_FLOOR = 3.0  # edges are few, so only their main directions are known
_GAMMA = 0.5
_RIDGES = (0.03, 0.3, 3.0)


@dataclass(frozen=True)
class Examples:
    """What an embedding is fitted to."""

    descriptors: Floats
    labels: list[str | None]
    """Each one's own label, if it has one."""
    groups: Integers
    """Patients."""
    variation: Tensor
    """Differences between tiles of one image, (rows, width)."""
    variation_rows: Integers
    """The example that each difference comes from."""
    hit_groups: Integers
    """Examples that share a number give a search one hit at most."""

    def take(self, rows: Integers) -> Examples:
        new_row = np.full(len(self.labels), -1)
        new_row[rows] = np.arange(len(rows))
        owners = new_row[self.variation_rows]
        labels = [self.labels[row] for row in rows]
        return Examples(
            self.descriptors[rows],
            labels,
            self.groups[rows],
            self.variation[torch.from_numpy(owners >= 0)],
            owners[owners >= 0],
            self.hit_groups[rows],
        )


def fit_embedding(examples: Examples, method: Method, seed: int = 0) -> Embedding:
    descriptors = torch.tensor(examples.descriptors)
    if descriptors.isnan().any():
        descriptors = descriptors[:, :1]
    scale = inverse_spread(descriptors) if len(descriptors) > 1 else torch.ones_like(descriptors[0])
    variation, unchanging = examples.variation * scale[0], Whitening.none(scale.shape[1])
    embedding = Embedding(method, [], {"centre": descriptors.mean(dim=0).numpy(), "scale": scale.numpy()})
    embedding = _with(
        embedding, "whitening", Whitening.against(variation) if method.features == "whitened" else unchanging
    )
    in_torch = embedding.in_torch()
    features = in_torch.features(descriptors)
    if method.autoencoder is not None:
        with progress_bar("Training the autoencoder", method.ensemble * method.autoencoder.epochs, "epochs") as bar:
            bar.leave = False
            for member in range(method.ensemble):
                x, own_seed = embedding.encoder_input(features), seed * 100 + member
                encoder = train_autoencoder(x, method.autoencoder, own_seed, bar.update)
                embedding = _with(embedding, f"encoders.{member}", encoder)
    if method.label_weight:
        embedding = _with_classifier(embedding, features, examples)
    if method.reciprocal_neighbours:
        along = _along_edges(embedding.in_parts(features), examples, method.reciprocal_neighbours)
        embedding = _with(embedding, "graph_whitening", Whitening.against(along.flatten(0, 1), _GRAPH_FLOOR))
    elif not embedding.classes:
        return embedding
    spreads = (variation, in_torch.standardised(descriptors).flatten(0, 1))
    fine = Whitening.against(torch.cat([each / each.norm().clamp_min(1e-12) for each in spreads]))
    return _with(embedding, "fine_whitening", fine)


def _with(embedding: Embedding, name: str, part: nn.Module) -> Embedding:
    arrays = {key: tensor.contiguous().numpy() for key, tensor in part.state_dict(prefix=f"{name}.").items()}
    return replace(embedding, arrays=embedding.arrays | arrays)


def _along_edges(parts: Tensor, examples: Examples, k: int) -> Tensor:
    """Differences between items that probably share a diagnosis: reciprocal neighbours, and one patient's images.

    A slide's regions are not joined as its patient's, since tumour and benign tissue lie side by side in it.
    """
    first, second = reciprocal_pairs(nearest_neighbours(parts.flatten(1).numpy(), k))
    rows = np.unique(examples.hit_groups, return_index=True)[1]
    _, patient, counts = torch.tensor(examples.groups[rows]).unique(return_inverse=True, return_counts=True)
    means = torch.zeros(len(counts), *parts.shape[1:]).index_add_(0, patient, parts[rows]) / counts[:, None, None]
    return torch.cat([parts[first] - parts[second], parts[rows] - means[patient]])


def _with_classifier(embedding: Embedding, features: Tensor, examples: Examples) -> Embedding:
    """Kernel ridge regression on the labelled examples, its ridge chosen by leaving patients out."""
    labelled = np.random.default_rng(0).permutation(np.flatnonzero([bool(label) for label in examples.labels]))
    labelled = labelled[np.argsort(examples.groups[labelled], kind="stable")]
    groups = examples.groups[labelled]
    place = np.arange(len(groups)) - np.searchsorted(groups, groups)
    rows = labelled[np.argsort(place, kind="stable")][: min((place < _MOST_LEFT_OUT_TOGETHER).sum(), _MOST_LABELLED)]
    labels = [examples.labels[row] for row in rows]
    classes = sorted({class_key(label or "") for label in labels})
    if len(classes) < 2 or len(set(groups)) < 2:
        return embedding
    embedding = replace(embedding, classes=classes)
    targets = torch.from_numpy(embedding.one_hot(labels))
    regression = KernelRidge(features[rows], torch.ones(features.shape[1]), _GAMMA, examples.groups[rows])
    classifier = regression.best(targets, _RIDGES)
    # How common a class is in the archive says nothing about the query, so it must not attract hits.
    classifier.bias += 1 / len(classes) - targets.mean(dim=0)
    return _with(embedding, "classifier", classifier)
