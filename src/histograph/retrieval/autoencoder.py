"""The retrieval paper's graph autoencoders: GAE, VGAE, ARVGA and A-ARVGAE, and their variants."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from histograph.retrieval.layers import Attention, Convolution, TransformerLayer
from histograph.retrieval.methods import Architecture

_LAYERS = {"convolution": Convolution, "attention": Attention, "transformer": TransformerLayer}
_SAME_IMAGE = 1e-5  # squared distance, as a share of the squared length


class GraphEncoder(nn.Module):
    """First layer → batch norm → leaky ReLU → dropout → one graph convolution each for μ and log σ.

    The paper gives the normalisation, leaky ReLU and dropout to A-ARVGAE; its rivals have a plain ReLU.
    """

    anchors: Tensor
    """The features of the images that new ones are attached to."""
    anchor_states: Tensor

    def __init__(self, features: int, anchors: int, architecture: Architecture) -> None:
        super().__init__()
        hidden, latent, self.architecture = architecture.hidden, architecture.latent, architecture
        self.first = _LAYERS[architecture.layer](features, hidden)
        self.activation = (
            nn.Sequential(nn.ReLU())
            if architecture.layer == "convolution"
            else nn.Sequential(nn.BatchNorm1d(hidden), nn.LeakyReLU(), nn.Dropout(architecture.dropout))
        )
        self.mean = Convolution(hidden, latent)
        self.log_deviation = Convolution(hidden, latent) if architecture.variational else None
        self.bypass = nn.Linear(features, latent, bias=False) if architecture.reconstructs_features else None
        self.register_buffer("anchors", torch.zeros(anchors, features))
        self.register_buffer("anchor_states", torch.zeros(anchors, hidden))

    @classmethod
    def from_arrays(cls, arrays: dict[str, Any], architecture: Architecture) -> Self:
        anchors, width = arrays["anchors"].shape
        with torch.random.fork_rng(devices=[]):
            encoder = cls(width, anchors, architecture)
        encoder.load_state_dict({name: torch.asarray(array, copy=True) for name, array in arrays.items()})
        return encoder.eval().requires_grad_(False)

    def encode_graph(self, x: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor | None]:
        """μ and log σ of every node of a graph."""
        hidden = self.activation(self.first(x, x, neighbours))
        log_deviation = None
        if self.log_deviation is not None:
            log_deviation = self.log_deviation(hidden, hidden, neighbours).clamp(max=10)
        return self._mean(x, hidden, hidden, neighbours), log_deviation

    def anchor_to(self, x: Tensor) -> None:
        self.anchors = x.clone()
        self.anchor_states = self.activation(self.first(x, x, self.neighbours_among(x, x)))

    def forward(self, x: Tensor) -> Tensor:
        """μ of each row as one more node of the anchors' graph. Rows do not see each other."""
        neighbours = self.neighbours_among(x, self.anchors)
        hidden = self.activation(self.first(x, self.anchors, neighbours))
        return self._mean(x, hidden, self.anchor_states, neighbours)

    def neighbours_among(self, x: Tensor, others: Tensor) -> Tensor:
        """Eq. 1: each row's k nearest of `others`, not counting itself if it is one of them."""
        k = min(self.architecture.neighbours, len(others) - 1)
        distances, nearest = torch.cdist(x.detach(), others).topk(k + 1, largest=False)
        is_itself = distances[:, :1].square() <= _SAME_IMAGE * x.square().sum(dim=1, keepdim=True)
        return torch.where(is_itself, nearest[:, 1:], nearest[:, :k])

    def _mean(self, x: Tensor, hidden: Tensor, others: Tensor, neighbours: Tensor) -> Tensor:
        mean = self.mean(hidden, others, neighbours)
        return mean if self.bypass is None else mean + self.bypass(x)
