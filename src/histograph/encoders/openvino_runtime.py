"""The fast path on a CPU. Once an encoder is compiled and cached, PyTorch is not even imported."""

import functools
import io
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.openvino_import import openvino
from histograph.encoders.resizing import network_input
from histograph.errors import InputError, briefly
from histograph.progress import log
from histograph.storage import cache_folder, hash_file, hash_values, write_bytes

if TYPE_CHECKING:
    from torch import nn

_GRAPH_VERSION = 3  # raise when `convert` or the networks behind it change


@functools.cache
def core() -> Any:
    return openvino.Core()


def has_bf16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class TileModel:
    """A compiled function of one tile. One tile at a time on each core: its activations stay in that core's cache."""

    def __init__(self, compiled: Any, blob: Path) -> None:
        self._compiled, self._local, self.check_record = compiled, threading.local(), _check_record(blob)
        streams = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self.concurrency = streams + max(streams // 4, 2)  # the spare threads read while the rest wait
        # OpenVINO's bindings set themselves up on first use, and can deadlock if two threads get there together.
        self.width = self(np.zeros(list(compiled.input().shape), np.uint8)).shape[1]

    def __call__(self, tile: Pixels) -> Floats:
        """`tile` is (1, side, side, 3). Thread-safe."""
        if not hasattr(self._local, "request"):
            self._local.request = self._compiled.create_infer_request()
        self._local.request.start_async([tile])
        self._local.request.wait()
        return self._local.request.get_output_tensor().data.copy()


class OpenVinoRuntime:
    batch_size = 4

    def __init__(self, encoder: Encoder, precision: str, calibration: Path | None) -> None:
        self._encoder = encoder
        self._model = _compile_encoder(encoder, precision, calibration if precision == "int8" else None)
        self.concurrency, self.width = self._model.concurrency, self._model.width
        self.check_record: Path | None = self._model.check_record

    def encode(self, tiles: Pixels) -> Floats:
        preprocessing = self._encoder.entry.preprocessing
        return np.concatenate([self._model(network_input(tile, preprocessing)) for tile in tiles])

    def in_fp32(self) -> OpenVinoRuntime:
        return OpenVinoRuntime(self._encoder, "fp32", None)


def convert(network: nn.Module, size_px: int, name: str) -> Any:
    """The network as an OpenVINO model of one uint8 tile."""
    import torch

    example = torch.zeros((1, size_px, size_px, 3), dtype=torch.uint8)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            return openvino.convert_model(torch.export.export(network, (example,)), input=list(example.shape))
    except Exception as error:
        raise InputError(
            name,
            f"cannot be compiled for OpenVINO ({briefly(error)})",
            "Run it in PyTorch with --runtime reference",
        ) from error


def _compile_encoder(encoder: Encoder, precision: str, calibration: Path | None) -> TileModel:
    """fp32 is compiled along with any other precision, so that checking against it later needs no PyTorch."""
    name, identity = encoder.entry.name, encoder.identity

    def make() -> Any:
        model = _convert(encoder, calibration)
        if precision != "fp32":
            compile_once(name, [identity, None], "fp32", lambda: _convert(encoder, None) if calibration else model)
        return model

    return compile_once(name, [identity, calibration and hash_file(calibration)], precision, make)


def _convert(encoder: Encoder, calibration: Path | None) -> Any:
    if calibration is not None:
        from histograph.encoders.quantisation import read_calibrated

        return read_calibrated(calibration, encoder)
    from histograph.encoders.networks import build_network
    from histograph.encoders.shortcuts import take_shortcuts

    return convert(take_shortcuts(build_network(encoder)), encoder.entry.preprocessing.size_px, encoder.entry.name)


def _check_record(blob: Path) -> Path:
    return blob.with_suffix(".passed")


@functools.lru_cache(3)  # an encoder, the same in fp32, and the gradient of an attack
def _load(blob: Path, changed_ns: int, **config: str) -> TileModel:
    """Kept from call to call, since loading takes longer than encoding a small image."""
    return TileModel(core().import_model(io.BytesIO(blob.read_bytes()), "CPU", config), blob)


def compile_once(name: str, identity: Sequence[object], precision: str, make: Callable[[], Any]) -> TileModel:
    """The model that `make` converts, from the cache if it was compiled before under this `identity`."""
    config = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": "bf16" if precision != "fp32" and has_bf16() else "f32",
    }
    machine = [core().get_property("CPU", key) for key in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    key = hash_values(_GRAPH_VERSION, *identity, config, machine, openvino.get_version())
    cached = cache_folder() / f"{key[:32]}.blob"
    try:
        return _load(cached, cached.stat().st_mtime_ns, **config)
    except OSError, RuntimeError:
        log.info("Compiling %s in %s for this processor; later runs reuse it", name, precision)
    with suppress(OSError):
        _check_record(cached).unlink()  # it vouched for another compilation
    compiled = core().compile_model(make(), "CPU", config)
    try:
        write_bytes(cached, compiled.export_model().getvalue())
    except OSError as error:
        log.warning("The compiled encoder was not cached (%s). Set HISTOGRAPH_CACHE to a writable folder.", error)
    return TileModel(compiled, cached)
