"""The folder that stores a hardened encoder, inside its model's."""

import functools
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors

from histograph.encoders.hub import fetch
from histograph.encoders.table import EncoderEntry
from histograph.errors import InputError, require_known_format
from histograph.storage import remembered_hash

FORMAT_VERSION = 2
CONFIG_FILE, WEIGHTS_FILE, CONFIG_KEY = "config.json", "model.safetensors", "histograph_hardened"
RECORD_KEY = "hardened_on"
_PREFIX = "encoder-"
FILES = tuple(f"{_PREFIX}{'[0-9a-f]' * 12}/{name}" for name in (WEIGHTS_FILE, CONFIG_FILE))
"""Of any hardened encoder, as patterns within a model's folder."""


def encoder_folder(model: Path, weights_sha256: str) -> Path:
    """Named by its weights, so that hardening again never touches the encoder of the model that stands."""
    return model / f"{_PREFIX}{weights_sha256[:12]}"


def encoder_in(model: Path) -> Path:
    """The hardened encoder of the model in that folder."""
    try:
        folder = encoder_folder(model, json.loads((model / "model.json").read_bytes())["recipe"]["weights_sha256"])
    except ValueError, KeyError, TypeError, RecursionError:
        folder = model / _PREFIX
    if not folder.is_dir():
        raise InputError(
            model, "is a model without an encoder of its own", "Name its encoder, or a model that `harden` wrote"
        )
    return folder


def hardened_config(entry: EncoderEntry) -> dict[str, Any]:
    """`entry` is the encoder that it was made from, with the preprocessing that it was trained with."""
    base = {} if entry.architecture else json.loads(fetch(entry.repository, (CONFIG_FILE,)).read_bytes())
    return without_origin(base | {CONFIG_KEY: {"entry": asdict(entry)}})


def without_origin(config: dict[str, Any], record: str | None = None) -> dict[str, Any]:
    """With no path of this machine. `record` is for weights that do not hold their own."""
    entry = config[CONFIG_KEY]["entry"] | {"name": "", "repository": "", "files": [WEIGHTS_FILE]}
    own = {"format_version": FORMAT_VERSION, "entry": entry} | ({RECORD_KEY: json.loads(record)} if record else {})
    return {key: value for key, value in config.items() if key != "_name_or_path"} | {CONFIG_KEY: own}


def read_entry(repository: str, own: dict[str, Any]) -> EncoderEntry:
    from pydantic import TypeAdapter  # slow to import, and other encoders do without

    require_known_format(repository, own["format_version"], FORMAT_VERSION)
    return TypeAdapter(EncoderEntry).validate_python(
        own["entry"] | {"name": repository, "repository": repository, "files": (WEIGHTS_FILE,)}
    )


@functools.lru_cache(8)
def record_in(weights: Path, weights_sha256: str) -> str | None:
    """What these weights were hardened on, if they were. In format version 1, it is in the config beside them."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(weights, "numpy") as file:
        if record := (file.metadata() or {}).get(RECORD_KEY):
            return record
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return json.dumps(json.loads(weights.with_name(CONFIG_FILE).read_bytes())[CONFIG_KEY][RECORD_KEY])
    return None


def record_by_name(
    encoder: str | None, weights_file: str | None, weights_sha256: str, moved_to: str | None
) -> str | None:
    """For features that do not hold the record themselves, as those of release 0.3 do not."""
    recorded = Path(encoder or "")
    folders = [*((encoder_folder(Path(moved_to), weights_sha256), Path(moved_to)) if moved_to else ()), recorded]
    for weights in [Path(weights_file)] if weights_file else [folder / WEIGHTS_FILE for folder in folders]:
        if weights.is_file() and remembered_hash(weights) == weights_sha256:
            return record_in(weights, weights_sha256)
    if recorded == encoder_folder(recorded.parent, weights_sha256):
        cause = "made these features and is gone, so the slides that it was hardened on cannot be kept out of the test"
        raise InputError(recorded, cause, "Give the hardened model's new place with --encoder")
    return None
