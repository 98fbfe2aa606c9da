"""Building an encoder's PyTorch network from its weights, strictly. It is differentiable in its pixels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from histograph.encoders import layouts
from histograph.encoders.encoder import Encoder
from histograph.encoders.hub import fetch
from histograph.encoders.layouts import Weights
from histograph.encoders.readout import Readout
from histograph.encoders.table import EncoderEntry, Family, Preprocessing
from histograph.encoders.truncation import CannotBeRead, Truncated, has_class_token, truncate
from histograph.errors import HistographError, InputError, UsageError, briefly


class TileNetwork(nn.Module):
    """Tiles (batch, height, width, 3), valued 0–255, to features (batch, width)."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.backbone, self.preprocessing = backbone, preprocessing
        self.register_buffer("mean", 255 * torch.tensor(preprocessing.mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(preprocessing.std).view(1, 3, 1, 1))

    def forward(self, tiles: Tensor) -> Tensor:
        return self.backbone(self.normalised(tiles))

    def normalised(self, tiles: Tensor) -> Tensor:
        x = tiles.permute(0, 3, 1, 2).float()
        size = self.preprocessing.size_px
        if x.shape[2] != size or x.shape[3] != size:
            x = functional.interpolate(x, size, mode=self.preprocessing.interpolation, antialias=True)
            x = x.clamp(0, 255)
        return (x - self.mean) / self.std

    @property
    def model(self) -> nn.Module:
        """timm's or transformers' own, without the pooling around it."""
        return self.backbone.model if isinstance(self.backbone, _Pooled | Truncated) else self.backbone

    def weights(self) -> Weights:
        """In a layout that `build_network` reads back."""
        return {key: value.detach().cpu().contiguous() for key, value in self.model.state_dict().items()}


def build_network(encoder: Encoder) -> TileNetwork:
    """The frozen network. Any weight that is missing, extra or of another shape is an error."""
    entry = encoder.entry
    try:
        backbone = _BUILDERS[entry.family](entry, _read_weights(encoder))
    except HistographError:
        raise
    except CannotBeRead as error:
        raise UsageError(f"{entry.name}: this network {error}. Change or leave out what follows the @.") from error
    except Exception as error:  # torch, safetensors and transformers each have their own
        raise InputError(
            encoder.weights,
            f"does not hold weights for {entry.name} ({briefly(error)})",
            "Check --encoder and --weights, or download the file again",
        ) from error
    return TileNetwork(backbone, entry.preprocessing).eval().requires_grad_(False)


def _read_weights(encoder: Encoder) -> Weights:
    if encoder.weights.suffix == ".safetensors":
        return safetensors.torch.load_file(encoder.weights)
    stored = torch.load(encoder.weights, map_location="cpu", weights_only=True)
    weights = stored.get("model", stored.get("state_dict", stored))
    return {key.removeprefix("module."): value for key, value in weights.items()}


def _timm(entry: EncoderEntry, weights: Weights, **arguments: Any) -> nn.Module:
    import timm

    model = timm.create_model(entry.architecture, num_classes=0, **arguments)
    classifiers = model.pretrained_cfg["classifier"]
    heads = tuple(f"{name}." for name in ([classifiers] if isinstance(classifiers, str) else classifiers))
    whole = set(model.state_dict())
    network = truncate(model, entry.readout) if entry.readout else model
    own = model.state_dict()
    model.load_state_dict({k: v for k, v in weights.items() if k in own or not (k in whole or k.startswith(heads))})
    return network


def _short_resnet(entry: EncoderEntry, weights: Weights) -> nn.Module:
    """Without the last stage, which holds most of the weights: small enough to harden on a CPU."""
    return _timm(replace(entry, readout=entry.readout or Readout((3,))), weights)


def _dinov2(entry: EncoderEntry, weights: Weights) -> nn.Module:
    size = entry.preprocessing.size_px
    return _timm(entry, layouts.dinov2_to_timm(weights, size), img_size=size)


def _ctranspath(entry: EncoderEntry, weights: Weights) -> nn.Module:
    return _timm(entry, layouts.early_swin_to_timm(weights), embed_layer=_ConvolutionalStem)


class _ConvolutionalStem(nn.Module):
    """CTransPath's patch embedding: two strided 3×3 convolutions and a 1×1 in place of Swin's 4×4."""

    def __init__(self, embed_dim: int, **_: Any) -> None:
        super().__init__()
        self.grid_size = (56, 56)  # of a 224 px input
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.proj = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))
        self.norm = nn.LayerNorm(embed_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x).permute(0, 2, 3, 1))


class _Pooled(nn.Module):
    """A transformers vision model's class token, or the mean of its last layer if it has none."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = has_class_token(model)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.model(pixel_values=x).last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean(dim=(2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(dim=1)


def _transformers(entry: EncoderEntry, weights: Weights) -> nn.Module:
    import transformers

    folder = fetch(entry.repository, ("config.json",)).parent
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    transformers.logging.set_verbosity_error()  # what it would warn of is judged below
    transformers.logging.disable_progress_bar()
    model, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, output_loading_info=True
    )
    unused = ("pooler", "classifier", "mask_token", "position_ids", "num_batches_tracked")
    vision, whole = getattr(model, "vision_model", model), set(model.state_dict())
    network = truncate(vision, entry.readout) if entry.readout else _Pooled(vision)
    cut_off = whole - set(model.state_dict())
    odd = {*report["missing_keys"], *report["unexpected_keys"]} - cut_off
    if wrong := sorted(key for key in odd if not any(part in key for part in unused)):
        raise ValueError(f"missing or unexpected: {', '.join(wrong)}")
    return network


_BUILDERS: dict[Family, Callable[[EncoderEntry, Weights], nn.Module]] = {
    "timm": _timm,
    "short-resnet": _short_resnet,
    "dinov2": _dinov2,
    "ctranspath": _ctranspath,
    "transformers": _transformers,
}
