"""Storing an optimiser, and reading a checkpoint back."""

from pathlib import Path

import safetensors
import torch
from torch import Tensor
from torch.optim import Optimizer

from histograph.arrays import under


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safetensors.safe_open(path, "pt") as file:
        return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118


def optimiser_tensors(optimiser: Optimizer) -> dict[str, Tensor]:
    states = optimiser.state_dict()["state"]
    return {f"optimiser.{index}.{name}": value for index, state in states.items() for name, value in state.items()}


def restore_optimiser(optimiser: Optimizer, tensors: dict[str, Tensor]) -> None:
    """Each moment takes its parameter's memory layout, which a fused optimiser takes for granted."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    states = {
        index: {
            name: torch.empty_like(parameter).copy_(value) if value.ndim else value for name, value in state.items()
        }
        for index, parameter in enumerate(parameters)
        if (state := under(tensors, f"optimiser.{index}"))
    }
    optimiser.load_state_dict(optimiser.state_dict() | {"state": states})
