"""Taking stored tensors apart."""

from pathlib import Path

import safetensors
from torch import Tensor


def under(tensors: dict[str, Tensor], name: str) -> dict[str, Tensor]:
    """The part of a state dictionary whose keys start with `name`, without it."""
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safetensors.safe_open(path, "pt") as file:
        return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
