"""Turning an encoder's name into an exact description: which network, which weights."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from histograph.encoders import hardened
from histograph.encoders.hub import fetch
from histograph.encoders.readout import Readout
from histograph.encoders.table import ENCODERS, EncoderEntry, Preprocessing
from histograph.errors import InputError, UsageError
from histograph.storage import hash_file, hash_values, remembered_hash

_PIL_BILINEAR = 2


@dataclass(frozen=True)
class Encoder:
    entry: EncoderEntry
    weights: Path
    weights_hash: str
    has_own_weights: bool
    """Whether the user gave the weights, in place of the published ones."""

    @property
    def identity(self) -> str:
        """Changes whenever the features would."""
        entry = self.entry
        config = hash_file(fetch(entry.repository, ("config.json",))) if not entry.architecture else None
        described = asdict(entry.preprocessing), str(entry.readout)
        return hash_values(entry.family, entry.architecture, config, *described, self.weights_hash)

    @property
    def hardened_on(self) -> str | None:
        return hardened.record_in(self.weights, self.weights_hash)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_this_machine, (self.entry, self.weights.absolute(), self.weights_hash, self.has_own_weights)


def _on_this_machine(entry: EncoderEntry, weights: Path, weights_hash: str, has_own_weights: bool) -> Encoder:
    """An encoder that arrives on a worker, which must have the very same weights."""
    file = weights if has_own_weights or weights.is_file() else fetch(entry.repository, entry.files)
    if not file.is_file() or remembered_hash(file) != weights_hash:
        raise InputError(file, "is missing on a worker, or differs there", "Keep the weights on a shared file system")
    return Encoder(entry, file, weights_hash, has_own_weights)


def find_encoder(name: str, weights: Path | None = None) -> Encoder:
    """Resolve a name in the table, a timm name, a Hugging Face id, a folder laid out like one, or a hardened model.

    Any of them may end in a readout, such as `@6`. `weights` replaces the published weights. Nothing is ever put
    in place of an encoder that fails.
    """
    entry = _entry(name)
    if weights is not None and not weights.is_file():
        raise InputError(weights, "there is no such weights file", "Give its place with --weights")
    file = weights or fetch(entry.repository, entry.files)
    return Encoder(entry, file, remembered_hash(file), weights is not None)


def _entry(name: str) -> EncoderEntry:
    base, _, written = name.rpartition("@")
    if not base or Path(name).exists() or "/" in written:
        return _named_entry(name)
    readout = Readout.parse(written)
    return _named_entry(base).read_at(readout)


def _named_entry(name: str) -> EncoderEntry:
    bare = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("hf:")
    for entry in ENCODERS.values():
        if bare.lower() in (entry.name, entry.repository.lower()):
            return entry
    if Path(name).is_file():
        raise UsageError(f"{name} is a file. Name its architecture too: --encoder NAME --weights {name}")
    if Path(name, "model.json").is_file():
        name = str(hardened.encoder_in(Path(name)))
    if Path(name, "config.json").is_file():
        return _published_entry(str(Path(name).resolve()))
    return _published_entry(bare) if "/" in bare else _timm_entry(name.removeprefix("timm:"))


def _timm_entry(name: str) -> EncoderEntry:
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None:
        raise UsageError(
            f"There is no encoder called {name!r}. Choose from {', '.join(ENCODERS)}, "
            "or give a timm name or a Hugging Face id. A depth and a pooling go after an @, as in NAME@8:mean."
        )
    return EncoderEntry(
        f"timm:{name}",
        "timm",
        config.hf_hub_id or f"timm/{name}",
        config.license or "see its model card",
        name.partition(".")[0],
        preprocessing=_timm_preprocessing(config.to_dict()),
    )


def _published_entry(repository: str) -> EncoderEntry:
    file = fetch(repository, ("config.json",))
    try:
        config = json.loads(file.read_bytes())
        if hardened.CONFIG_KEY in config:
            return hardened.read_entry(repository, config[hardened.CONFIG_KEY])
        if "architecture" in config:
            published = config.get("pretrained_cfg", config)
            licence = published.get("license", "see its model card")
            preprocessing = _timm_preprocessing(published)
            return EncoderEntry(
                repository, "timm", repository, licence, config["architecture"], preprocessing=preprocessing
            )
        file = fetch(repository, ("preprocessor_config.json",))
        preprocessing = _transformers_preprocessing(json.loads(file.read_bytes()))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            file, f"does not describe an image model ({error!r})", "Name a timm or transformers vision model"
        ) from error
    return EncoderEntry(repository, "transformers", repository, "see its model card", preprocessing=preprocessing)


def _timm_preprocessing(config: dict[str, Any]) -> Preprocessing:
    return Preprocessing(
        config["input_size"][-1],
        "bilinear" if config.get("interpolation") == "bilinear" else "bicubic",
        tuple(config["mean"]),
        tuple(config["std"]),
    )


def _transformers_preprocessing(config: dict[str, Any]) -> Preprocessing:
    size = config["crop_size"] if config.get("do_center_crop") else config["size"]
    normalised = config.get("do_normalize", True)
    return Preprocessing(
        size if isinstance(size, int) else size.get("height") or size["shortest_edge"],
        "bilinear" if config.get("resample") == _PIL_BILINEAR else "bicubic",
        tuple(config["image_mean"]) if normalised else (0.0, 0.0, 0.0),
        tuple(config["image_std"]) if normalised else (1.0, 1.0, 1.0),
    )
