"""From descriptors to the vectors whose Euclidean distance ranks hits. Only an autoencoder needs PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import safetensors.numpy

from histograph.arrays import Floats, library_of, under
from histograph.cohort.classes import class_key
from histograph.regression.formulas import kernel_scores, unit_length, whiten
from histograph.retrieval.methods import Method

_WHOLE_IMAGE_SHARE = 0.25
_FINE_WEIGHT = 0.7
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Embedding:
    """Each row is embedded on its own, so a query gets the same answer alone or in a batch."""

    method: Method
    classes: list[str]
    """Empty unless it has a classifier."""
    arrays: dict[str, Any]
    """As they are stored."""

    @classmethod
    def from_bytes(cls, content: bytes, method: Method, classes: list[str]) -> Self:
        return cls(method, classes, safetensors.numpy.load(content))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self.arrays)

    def in_torch(self) -> Self:
        """The same, for tensors, and with gradients."""
        import torch

        return replace(self, arrays={name: torch.tensor(array) for name, array in self.arrays.items()})

    def standardised(self, descriptors: Any) -> Any:
        """(rows, parts, width). The mean of the tiles stands in for a missing whole-image vector."""
        library, centre, scale = library_of(descriptors), self.arrays["centre"], self.arrays["scale"]
        parts = min(descriptors.shape[1], len(centre))
        z = (descriptors[:, :parts] - centre[:parts]) * scale[:parts]
        return library.broadcast_to(library.where(library.isnan(z), z[:, :1], z), (len(z), *centre.shape))

    def features(self, descriptors: Any) -> Any:
        library, parts = library_of(descriptors), len(self.arrays["centre"])
        if self.method.features == "raw":
            last = descriptors[:, :parts][:, -1]
            return library.where(library.isnan(last), descriptors[:, 0], last)
        shares = library.asarray(np.array([1 - _WHOLE_IMAGE_SHARE, _WHOLE_IMAGE_SHARE], np.float32))[:parts, None]
        return unit_length(whiten(self.standardised(descriptors), **under(self.arrays, "whitening")) * shares**0.5)

    def in_parts(self, features: Any) -> Any:
        """(rows, parts, width) again."""
        return features.reshape(len(features), *self.arrays["centre"].shape)

    def encoder_input(self, features: Any) -> Any:
        """Unit-length features are scaled up so that each has about unit variance."""
        return features if self.method.features == "raw" else features * features.shape[1] ** 0.5

    def __call__(self, descriptors: Any, labels: Sequence[str | None] | None = None) -> Any:
        """An archived item's own label is used as it is; a query's, or an unknown one, is predicted."""
        library, features, method = library_of(descriptors), self.features(descriptors), self.method
        if self.classes:
            scores = kernel_scores(features, **under(self.arrays, "classifier"))
            if labels is not None:
                known = self.one_hot(labels)
                scores = np.where(known.any(axis=1, keepdims=True), known, scores)
            # With the label carrying the broad differences between cases, the features can tell the rest.
            return library.concatenate([self._fine(descriptors), method.label_weight * scores], 1)
        if method.reciprocal_neighbours:
            broad = unit_length(whiten(self.in_parts(features), **under(self.arrays, "graph_whitening")))
            return library.concatenate([broad, _FINE_WEIGHT * self._fine(descriptors)], 1)
        if method.autoencoder is None:
            return features
        code = self._code(self.encoder_input(features))
        if method.code_weight is None:
            return code
        return library.concatenate([features, method.code_weight * unit_length(code)], 1)

    def embed(self, descriptors: Floats, labels: Sequence[str | None] | None = None) -> Floats:
        runs = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(descriptors), _ROWS_AT_ONCE))
        return np.concatenate([self(descriptors[run], labels and labels[run]) for run in runs])

    def one_hot(self, labels: Sequence[str | None]) -> Floats:
        return np.array(
            [[class_key(label or "") == class_key(name) for name in self.classes] for label in labels], np.float32
        )

    def unlikeness(self, a: Floats, b: Floats) -> Floats:
        """The root mean square difference of paired descriptors, in deviations of the archive's features."""
        return np.sqrt(np.square((a[:, 0] - b[:, 0]) * self.arrays["scale"][0]).mean(axis=1))

    def _fine(self, descriptors: Any) -> Any:
        return unit_length(whiten(self.standardised(descriptors), **under(self.arrays, "fine_whitening")))

    def _code(self, x: Any) -> Any:
        import torch

        code = torch.cat([encoder(torch.as_tensor(x)) for encoder in self._encoders], dim=1)
        return code.numpy() if isinstance(x, np.ndarray) else code

    @cached_property
    def _encoders(self) -> list[Any]:
        from histograph.retrieval.autoencoder import GraphEncoder

        assert self.method.autoencoder is not None
        members = (under(self.arrays, f"encoders.{member}") for member in range(self.method.ensemble))
        return [GraphEncoder.from_arrays(arrays, self.method.autoencoder) for arrays in members]
