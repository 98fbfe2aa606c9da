"""Defaults and choices shared by the Python calls and the command. Imports nothing heavy."""

from collections.abc import Iterable
from os import PathLike
from typing import Literal

StrPath = str | PathLike[str]
Inputs = StrPath | Iterable[StrPath]

Precision = Literal["auto", "fp32", "bf16", "int8"]
RuntimeName = Literal["auto", "openvino", "cuda", "reference"]
ModelName = Literal["graph-transformer", "chebnet", "gat", "vit", "abmil", "mean"]
Preset = Literal["default", "paper"]
DenoiserName = Literal["closed-form", "fit", "none"]

ENCODER = "dinov2-small"
MPP = 0.625
TILE_PX = 256
MIN_TISSUE = 0.1
MODEL: ModelName = "graph-transformer"
FOLDS = 5
DEMO_FOLDER = "histograph-demo"
