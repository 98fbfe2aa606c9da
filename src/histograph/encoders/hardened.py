"""The folder that stores a hardened encoder, inside its model's."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from histograph.encoders.hub import fetch
from histograph.encoders.table import EncoderEntry
from histograph.errors import InputError, require_known_format
from histograph.storage import write_bytes, write_text

FORMAT_VERSION = 1
CONFIG_FILE, WEIGHTS_FILE, CONFIG_KEY = "config.json", "model.safetensors", "histograph_hardened"
_PREFIX = "encoder-"


@dataclass(frozen=True)
class HardenedOn:
    slides: list[str] = field(default_factory=list)
    patients: list[str] = field(default_factory=list)
    fingerprints: list[str] = field(default_factory=list)


def encoder_folder(model: Path, weights_sha256: str) -> Path:
    """Named by its weights, so that hardening again never touches the encoder of the model that stands."""
    return model / f"{_PREFIX}{weights_sha256[:12]}"


def encoder_folders(model: Path) -> list[Path]:
    return sorted(model.glob(f"{_PREFIX}{'[0-9a-f]' * 12}"))


def encoder_in(model: Path) -> Path:
    """The hardened encoder of the model in that folder."""
    try:
        folder = encoder_folder(model, json.loads((model / "model.json").read_bytes())["recipe"]["weights_sha256"])
    except (ValueError, KeyError, TypeError):
        folder = model / _PREFIX
    if not folder.is_dir():
        raise InputError(
            model, "is a model without an encoder of its own", "Name its encoder, or a model that `harden` wrote"
        )
    return folder


def write_hardened(folder: Path, entry: EncoderEntry, weights: bytes, seen: HardenedOn) -> None:
    """`entry` is the encoder that it was made from, with the preprocessing that it was trained with."""
    base = {} if entry.architecture else json.loads(fetch(entry.repository, (CONFIG_FILE,)).read_bytes())
    described = asdict(replace(entry, repository="", files=(WEIGHTS_FILE,)))
    own = {"format_version": FORMAT_VERSION, "entry": described, "hardened_on": asdict(seen)}
    write_bytes(folder / WEIGHTS_FILE, weights)
    write_text(folder / CONFIG_FILE, json.dumps(base | {CONFIG_KEY: own}, indent=1))


def read_entry(repository: str, own: dict[str, Any]) -> EncoderEntry:
    from pydantic import TypeAdapter  # slow to import, and other encoders do without

    require_known_format(repository, own["format_version"], FORMAT_VERSION)
    return TypeAdapter(EncoderEntry).validate_python(
        own["entry"] | {"name": repository, "repository": repository, "files": (WEIGHTS_FILE,)}
    )


def hardened_on(encoder: str | None, weights_sha256: str | None, moved_to: str | None = None) -> HardenedOn:
    """What the encoder of a recipe has seen: nothing, unless it is a hardened one."""
    recorded = Path(encoder or "")
    if not weights_sha256 or recorded != encoder_folder(recorded.parent, weights_sha256):
        return HardenedOn()
    config = (encoder_folder(Path(moved_to), weights_sha256) if moved_to else recorded) / CONFIG_FILE
    if not (config := config if config.is_file() else recorded / CONFIG_FILE).is_file():
        cause = "made these features and is gone, so the slides that it was hardened on cannot be kept out of the test"
        raise InputError(recorded, cause, "Give the hardened model's new place with --encoder")
    return HardenedOn(**json.loads(config.read_bytes())[CONFIG_KEY]["hardened_on"])
