"""Defaults and choices shared by the Python calls and the command. Imports nothing heavy."""

from collections.abc import Iterable
from os import PathLike
from typing import Literal, Protocol, cast, get_args

from histograph.errors import UsageError

StrPath = str | PathLike[str]
Inputs = StrPath | Iterable[StrPath]


class Cluster(Protocol):
    """Any Dask cluster, such as dask-jobqueue's `SLURMCluster`."""

    @property
    def scheduler_address(self) -> str: ...


Scheduler = StrPath | Cluster

Precision = Literal["auto", "fp32", "bf16", "int8"]
RuntimeName = Literal["auto", "openvino", "cuda", "reference"]
ModelName = Literal["graph-transformer", "chebnet", "gat", "vit", "abmil", "mean"]
Preset = Literal["default", "paper"]
DenoiserName = Literal["closed-form", "fit", "none"]
Level = Literal["auto", "tile", "region", "slide"]
Split = Literal["patient", "image"]
Decision = Literal["kappa", "most-probable"]
Stage = Literal["evasion", "poisoning"]
Knowledge = Literal["white", "grey", "black"]
Contender = Literal["graph-transformer", "no-denoiser", "chebnet", "gat", "vit", "abmil", "mean", "default"]
Layout = Literal["clam", "trident", "stamp"]
ExportTarget = Literal[Layout, "shareable"]
Budget = float | str

ENCODER = "dinov2-small-short"
MPP = 0.625
TILE_PX = 256
MIN_TISSUE = 0.1
VIEWS = (1, 2, 4, 8)
INSPECTED = 200
SAMPLED_SLIDES, SAMPLED_TILES = 200, 32
AS_GOOD = 0.005  # an encoder this near to the best AUROC ties with it
HITS = 5
MODEL: ModelName = "graph-transformer"
FOLDS = 5
STEPS, RESTARTS, QUERIES = 20, 3, 100
CONTENDERS: tuple[Contender, ...] = ("graph-transformer", "no-denoiser", "chebnet", "gat", "vit")
SHARES = (0.1, 0.25, 0.5)
SEEDS = 3
COVERAGE = 0.9
HARDENING_MINUTES = 60.0
PORT = 8765
DEMO_FOLDER = "histograph-demo"


def listed[T](values: Iterable[T]) -> list[T]:
    """Without repeats. Callers pass a lone name or number too, which stands for a list of it."""
    return [cast(T, values)] if isinstance(values, str | float | int) else list(dict.fromkeys(values))


def read_condition(text: str) -> tuple[str, str]:
    column, equals, value = text.partition("=")
    if not (column and equals):
        raise UsageError(f"The filter {text!r} is not COLUMN=VALUE.")
    return column, value


def require_choice(option: str, value: str, choices: object) -> None:
    """Refuse a `value` that the Literal type `choices` does not list."""
    if value not in get_args(choices):
        raise UsageError(f"{option} is {value!r}. Choose from {', '.join(get_args(choices))}.")
