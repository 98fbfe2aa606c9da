"""The ways to turn features into what is searched, by name."""

from dataclasses import dataclass, field, replace
from typing import Literal

from histograph.errors import UsageError

DEFAULT = "default"
"""Not a method itself: `WITH_LABELS` where there are enough of those, and else `WITHOUT_LABELS`."""


@dataclass(frozen=True)
class Architecture:
    """The defaults are A-ARVGAE as published. The paper gives no widths."""

    layer: Literal["convolution", "attention", "transformer"] = "attention"
    variational: bool = True
    adversarial: bool = True
    decoder: Literal["inner-product", "mlp"] = "inner-product"
    reconstructs_features: bool = False
    """Let a node's own features bypass the graph layers, and decode them again from its code."""
    neighbours: int = 15
    hidden: int = 256
    latent: int = 128
    dropout: float = 0.2
    learning_rate: float = 1e-4
    epochs: int = 250


@dataclass(frozen=True)
class Method:
    features: Literal["raw", "standardised", "whitened"] = "raw"
    """`raw` is the paper's: the whole image's features as they come. The others add the mean of its tiles."""
    autoencoder: Architecture | None = None
    ensemble: int = 1
    code_weight: float | None = None
    """If given, the features stay in the embedding, and the autoencoder's code joins them at this length."""
    label_weight: float = 0.0
    """The length at which a known or predicted class joins the features, which are then whitened further."""
    reciprocal_neighbours: int = 0
    """If given, what differs between items that are among each other's so many nearest is turned down too."""


@dataclass(frozen=True)
class Score:
    mean_average_precision: float
    mean_majority_vote: float

    @property
    def overall(self) -> float:
        return (self.mean_average_precision + self.mean_majority_vote) / 2


@dataclass(frozen=True)
class Choice:
    method: str
    reason: str
    scores: dict[str, Score] = field(default_factory=dict)
    """The default and its alternatives on validation, at k = 5, averaged over patients."""


_PLAIN = Architecture(layer="convolution", variational=False, adversarial=False)
_IMPROVED = Architecture(reconstructs_features=True, neighbours=5, learning_rate=3e-3, epochs=30)

METHODS = {
    "nearest": Method(),
    "gae": Method(autoencoder=_PLAIN),
    "vgae": Method(autoencoder=replace(_PLAIN, variational=True)),
    "arvga": Method(autoencoder=replace(_PLAIN, variational=True, adversarial=True)),
    "a-arvgae": Method(autoencoder=Architecture()),
    "standardised": Method("standardised"),
    "whitened": Method("whitened"),
    "improved": Method("whitened", _IMPROVED, code_weight=0.3),
    "reciprocal": Method("whitened", reciprocal_neighbours=4),
    "labelled-lightly": Method("whitened", label_weight=0.5),
    "labelled": Method("whitened", label_weight=1.0),
}
PUBLISHED = ("nearest", "gae", "vgae", "arvga", "a-arvgae")
WITH_LABELS, WITHOUT_LABELS = "labelled-lightly", "whitened"
MODIFIERS = ("transformer", "mlp-decoder", "ensemble")
_ENSEMBLE = 3


def find_method(name: str, neighbours: int | None = None) -> Method:
    """A name from `METHODS`. An autoencoder's may be followed by modifiers: `a-arvgae+transformer`.

    `neighbours` is the k of the published autoencoders' graph.
    """
    base, *modifiers = name.lower().split("+")
    method = METHODS.get(base)
    if method is None or set(modifiers) - set(MODIFIERS) or (modifiers and method.autoencoder is None):
        raise UsageError(
            f"There is no method called {name!r}. Choose from {DEFAULT}, {', '.join(METHODS)}; "
            f"an autoencoder's name may end in +{', +'.join(MODIFIERS)}."
        )
    if (architecture := method.autoencoder) is None:
        return method
    if neighbours and method.features == "raw":
        architecture = replace(architecture, neighbours=neighbours)
    if "transformer" in modifiers:
        architecture = replace(architecture, layer="transformer")
    if "mlp-decoder" in modifiers:
        architecture = replace(architecture, decoder="mlp")
    return replace(method, autoencoder=architecture, ensemble=_ENSEMBLE if "ensemble" in modifiers else 1)
