"""What every runtime offers, and choosing one for this machine."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Literal, Protocol

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.errors import UsageError
from histograph.options import Precision, RuntimeName, require_choice

SettledPrecision = Literal["fp32", "bf16", "fp16", "int8"]


class Runtime(Protocol):
    batch_size: int
    """How many tiles to hand over at once."""
    concurrency: int
    """How many threads should read and call `encode` to keep the processor busy."""
    width: int
    check_record: Path | None
    """Where to note that it agreed with fp32, if that holds for later runs."""

    def encode(self, tiles: Pixels) -> Floats:
        """uint8 tiles (batch, height, width, 3) to float32 features (batch, width). Thread-safe."""

    def in_fp32(self) -> Runtime:
        """The same encoder on the same device."""


def settle_runtime(runtime: RuntimeName, precision: Precision) -> RuntimeName:
    """`auto` is CUDA where there is a GPU, and OpenVINO elsewhere and for int8."""
    require_choice("--runtime", runtime, RuntimeName)
    require_choice("--precision", precision, Precision)
    if runtime == "cuda" and not _has_cuda():
        raise UsageError("--runtime cuda needs a GPU that PyTorch can see. Leave --runtime out.")
    if runtime == "auto":
        return "cuda" if precision != "int8" and _has_cuda() else "openvino"
    return runtime


def offered_precisions(runtime: RuntimeName) -> tuple[SettledPrecision, ...]:
    """What `runtime` can do on this machine. The first is what `auto` means."""
    if runtime == "openvino":
        from histograph.encoders.openvino_runtime import has_bf16

        return ("bf16", "fp32", "int8") if has_bf16() else ("fp32", "int8")
    if runtime == "cuda":
        import torch

        return ("bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16", "fp32")
    return ("fp32",)


def open_runtime(
    encoder: Encoder, runtime: RuntimeName, precision: SettledPrecision, calibration: Path | None = None
) -> Runtime:
    """Load `encoder`. int8 needs the `calibration` file that `quantisation.calibrate` made."""
    if runtime == "openvino":
        from histograph.encoders.openvino_runtime import OpenVinoRuntime

        return OpenVinoRuntime(encoder, precision, calibration)
    from histograph.encoders.torch_runtime import TorchRuntime

    return TorchRuntime(encoder, "cuda" if runtime == "cuda" else "cpu", precision)


def precisions_here(runtime: RuntimeName, precision: Precision) -> tuple[SettledPrecision, ...]:
    return offered_precisions(settle_runtime(runtime, precision))


def usable_gpus(runtime: RuntimeName, precision: Precision = "auto") -> list[str]:
    """The GPUs that these settings would use, named as CUDA_VISIBLE_DEVICES names them."""
    if runtime not in ("auto", "cuda") or precision == "int8" or not _has_cuda():
        return []
    import torch

    count, named = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else list(map(str, range(count)))


def _has_cuda() -> bool:
    try:  # without the driver there is no GPU, and no need to spend seconds importing PyTorch
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
