"""Defaults and choices shared by the Python calls and the command. Imports nothing heavy."""

from collections.abc import Iterable
from os import PathLike
from typing import Literal, get_args

from histograph.errors import UsageError

StrPath = str | PathLike[str]
Inputs = StrPath | Iterable[StrPath]

Precision = Literal["auto", "fp32", "bf16", "int8"]
RuntimeName = Literal["auto", "openvino", "cuda", "reference"]
ModelName = Literal["graph-transformer", "chebnet", "gat", "vit", "abmil", "mean"]
Preset = Literal["default", "paper"]
DenoiserName = Literal["closed-form", "fit", "none"]
Level = Literal["auto", "tile", "region", "slide"]
Split = Literal["patient", "image"]
Decision = Literal["kappa", "most-probable"]

ENCODER = "dinov2-small"
MPP = 0.625
TILE_PX = 256
MIN_TISSUE = 0.1
VIEWS = (1, 2, 4, 8)
HITS = 5
MODEL: ModelName = "graph-transformer"
FOLDS = 5
DEMO_FOLDER = "histograph-demo"


def require_choice(option: str, value: str, choices: object) -> None:
    """Refuse a `value` that the Literal type `choices` does not list."""
    if value not in get_args(choices):
        raise UsageError(f"{option} is {value!r}. Choose from {', '.join(get_args(choices))}.")
