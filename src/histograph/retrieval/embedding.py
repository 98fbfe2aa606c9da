"""From descriptors to the vectors whose Euclidean distance ranks hits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.arrays import Floats, Integers
from histograph.cohort.classes import class_key
from histograph.progress import progress_bar
from histograph.regression.ridge import KernelModel, KernelRidge, inverse_spread
from histograph.regression.tensors import under
from histograph.regression.whitening import Whitening
from histograph.retrieval.autoencoder import GraphEncoder
from histograph.retrieval.autoencoder_training import train_autoencoder
from histograph.retrieval.methods import Method

_WHOLE_IMAGE_SHARE = 0.25
_ROWS_AT_ONCE = 4096
_MOST_LABELLED = 8192
_MOST_LEFT_OUT_TOGETHER = 256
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

    def take(self, rows: Integers) -> "Examples":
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
        )


class Embedding(nn.Module):
    """Each row is embedded on its own, so a query gets the same answer alone or in a batch."""

    centre: Tensor
    scale: Tensor

    def __init__(self, method: Method, centre: Tensor, scale: Tensor, whitening: Whitening) -> None:
        super().__init__()
        self.method, self.whitening = method, whitening
        self.fine_whitening = Whitening.none(scale.shape[1])
        self.encoders = nn.ModuleList()
        self.classifier: KernelModel | None = None
        self.classes: list[str] = []
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    def standardised(self, descriptors: Tensor) -> Tensor:
        """(rows, parts, width). The mean of the tiles stands in for a missing whole-image vector."""
        parts = min(descriptors.shape[1], len(self.centre))
        z = (descriptors[:, :parts] - self.centre[:parts]) * self.scale[:parts]
        return torch.where(z.isnan(), z[:, :1], z).expand(-1, len(self.centre), -1)

    def features(self, descriptors: Tensor) -> Tensor:
        if self.method.features == "raw":
            last = descriptors[:, : len(self.centre)][:, -1]
            return torch.where(last.isnan(), descriptors[:, 0], last)
        shares = torch.tensor([1 - _WHOLE_IMAGE_SHARE, _WHOLE_IMAGE_SHARE])[: len(self.centre), None]
        return functional.normalize((self.whitening(self.standardised(descriptors)) * shares.sqrt()).flatten(1))

    def fine_features(self, descriptors: Tensor) -> Tensor:
        """With the label carrying the broad differences between cases, these can spend themselves on the rest."""
        return functional.normalize(self.fine_whitening(self.standardised(descriptors)).flatten(1))

    def encoder_input(self, features: Tensor) -> Tensor:
        """Unit-length features are scaled up so that each has about unit variance."""
        return features if self.method.features == "raw" else features * features.shape[1] ** 0.5

    def forward(self, descriptors: Tensor, labels: Sequence[str | None] | None = None) -> Tensor:
        """An archived item's own label is used as it is; a query's, or an unknown one, is predicted."""
        features, method = self.features(descriptors), self.method
        parts = [features]
        if self.encoders:
            code = torch.cat([encoder(self.encoder_input(features)) for encoder in self.encoders], dim=1)
            parts = (
                [code] if method.code_weight is None else [features, method.code_weight * functional.normalize(code)]
            )
        if self.classifier is not None:
            scores = self.classifier(features)
            if labels is not None:
                known = self.one_hot(labels)
                scores = torch.where(known.any(dim=1, keepdim=True), known, scores)
            parts = [self.fine_features(descriptors), method.label_weight * scores]
        return torch.cat(parts, dim=1)

    def one_hot(self, labels: Sequence[str | None]) -> Tensor:
        keys = {label: class_key(label or "") for label in set(labels)}
        return torch.tensor([[keys[label] == name for name in self.classes] for label in labels]).float()

    def embed(self, descriptors: Floats, labels: Sequence[str | None] | None = None) -> Floats:
        runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(descriptors), _ROWS_AT_ONCE))
        with torch.no_grad():
            return np.concatenate([self(torch.tensor(descriptors[r]), labels and labels[r]).numpy() for r in runs])

    def unlikeness(self, a: Floats, b: Floats) -> Floats:
        """The root mean square difference of paired descriptors, in deviations of the archive's features."""
        return np.sqrt(np.square((a[:, 0] - b[:, 0]) * self.scale[0].numpy()).mean(axis=1))

    def to_bytes(self) -> bytes:
        return safetensors.torch.save({name: tensor.clone() for name, tensor in self.state_dict().items()})

    @classmethod
    def from_bytes(cls, content: bytes, method: Method, classes: list[str]) -> Self:
        tensors = safetensors.torch.load(content)
        embedding = cls(method, tensors["centre"], tensors["scale"], Whitening(**under(tensors, "whitening")))
        if method.autoencoder is not None:
            anchors, width = tensors["encoders.0.anchors"].shape
            with torch.random.fork_rng(devices=[]):
                embedding.encoders.extend(
                    GraphEncoder(width, anchors, method.autoencoder) for _ in range(method.ensemble)
                )
        if classes:
            embedding.fine_whitening = Whitening(**under(tensors, "fine_whitening"))
            embedding.classes, embedding.classifier = classes, KernelModel(**under(tensors, "classifier"))
        embedding.load_state_dict(tensors)
        return embedding.eval().requires_grad_(False)


def fit_embedding(examples: Examples, method: Method, seed: int = 0) -> Embedding:
    descriptors = torch.tensor(examples.descriptors)
    if descriptors.isnan().any():
        descriptors = descriptors[:, :1]
    scale = inverse_spread(descriptors) if len(descriptors) > 1 else torch.ones_like(descriptors[0])
    variation = examples.variation * scale[0]
    whitening = Whitening.against(variation) if method.features == "whitened" else Whitening.none(scale.shape[1])
    embedding = Embedding(method, descriptors.mean(dim=0), scale, whitening)
    features = embedding.features(descriptors)
    if method.autoencoder is not None:
        with progress_bar("Training the autoencoder", method.ensemble * method.autoencoder.epochs, "epochs") as bar:
            bar.leave = False
            x = embedding.encoder_input(features)
            for member in range(method.ensemble):
                embedding.encoders.append(train_autoencoder(x, method.autoencoder, seed * 100 + member, bar.update))
    if method.label_weight:
        _fit_classifier(embedding, features, examples)
    if embedding.classifier is not None:
        spreads = (variation, embedding.standardised(descriptors).flatten(0, 1))
        embedding.fine_whitening = Whitening.against(
            torch.cat([each / each.norm().clamp_min(1e-12) for each in spreads])
        )
    return embedding.eval()


def _fit_classifier(embedding: Embedding, features: Tensor, examples: Examples) -> None:
    """Kernel ridge regression on the labelled examples, its ridge chosen by leaving patients out."""
    labelled = np.random.default_rng(0).permutation(np.flatnonzero([bool(label) for label in examples.labels]))
    labelled = labelled[np.argsort(examples.groups[labelled], kind="stable")]
    groups = examples.groups[labelled]
    place = np.arange(len(groups)) - np.searchsorted(groups, groups)
    rows = labelled[np.argsort(place, kind="stable")][: min((place < _MOST_LEFT_OUT_TOGETHER).sum(), _MOST_LABELLED)]
    labels = [examples.labels[row] for row in rows]
    classes = sorted({class_key(label or "") for label in labels})
    if len(classes) < 2 or len(set(groups)) < 2:
        return
    embedding.classes = classes
    targets = embedding.one_hot(labels)
    regression = KernelRidge(features[rows], torch.ones(features.shape[1]), _GAMMA, examples.groups[rows])
    solutions = (regression.solve(targets, ridge) for ridge in _RIDGES)
    embedding.classifier = min(solutions, key=lambda each: float((each.left_out - targets).square().sum())).model
    # How common a class is in the archive says nothing about the query, so it must not attract hits.
    embedding.classifier.bias += 1 / len(classes) - targets.mean(dim=0)
