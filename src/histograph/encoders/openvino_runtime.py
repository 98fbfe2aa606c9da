"""The fast path on a CPU. Once an encoder is compiled and cached, PyTorch is not even imported."""

import functools
import io
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from histograph.arrays import Floats, Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.openvino_import import openvino
from histograph.encoders.table import Preprocessing
from histograph.errors import InputError
from histograph.progress import log
from histograph.storage import cache_folder, hash_file, hash_values, write_bytes

if TYPE_CHECKING:
    from histograph.encoders.networks import TileNetwork

_GRAPH_VERSION = 1  # raise when `convert` or the networks behind it change


@functools.cache
def core() -> Any:
    return openvino.Core()


def has_bf16() -> bool:
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRuntime:
    """One tile at a time on each core: its activations stay in that core's cache."""

    batch_size = 4

    def __init__(self, encoder: Encoder, precision: str, calibration: Path | None) -> None:
        self._preprocessing = encoder.entry.preprocessing
        self._model = _compiled(encoder, precision, calibration)
        self._local = threading.local()
        streams = self._model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self.concurrency = streams + max(streams // 4, 2)  # the spare threads read while the rest wait
        self.width = self._model.output().shape[1]
        # OpenVINO's bindings set themselves up on first use, and can deadlock if two threads get there together.
        self.encode(np.zeros((1, 8, 8, 3), np.uint8))

    def encode(self, tiles: Pixels) -> Floats:
        if not hasattr(self._local, "request"):
            self._local.request = self._model.create_infer_request()
        request = self._local.request
        features = np.empty((len(tiles), self.width), np.float32)
        for row, tile in enumerate(tiles):
            request.start_async([network_input(tile, self._preprocessing)])
            request.wait()
            features[row] = request.get_output_tensor().data
        return features


def network_input(tile: Pixels, preprocessing: Preprocessing) -> Pixels:
    """Pillow's resize is PyTorch's antialiased one, rounded to 8 bits, and far cheaper."""
    resample = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(Image.fromarray(tile).resize((preprocessing.size_px,) * 2, resample))[None]


def convert(network: "TileNetwork", name: str) -> Any:
    """The network as an OpenVINO model of one uint8 tile."""
    import torch

    shape = (1, network.preprocessing.size_px, network.preprocessing.size_px, 3)
    example = torch.zeros(shape, dtype=torch.uint8)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            traced = torch.jit.trace(network, example, check_trace=False)
            return openvino.convert_model(traced, example_input=example, input=list(shape))
    except Exception as error:
        raise InputError(
            name,
            f"cannot be compiled for OpenVINO ({' '.join(str(error).split())[:300]})",
            "Run it in PyTorch with --runtime reference",
        ) from error


def _compiled(encoder: Encoder, precision: str, calibration: Path | None) -> Any:
    config = {
        "PERFORMANCE_HINT": "THROUGHPUT",
        "INFERENCE_PRECISION_HINT": "bf16" if precision != "fp32" and has_bf16() else "f32",
    }
    machine = [core().get_property("CPU", name) for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")]
    key = hash_values(
        _GRAPH_VERSION,
        encoder.identity,
        calibration and hash_file(calibration),
        config,
        machine,
        openvino.get_version(),
    )
    cached = cache_folder() / f"{key[:32]}.blob"
    try:
        return core().import_model(io.BytesIO(cached.read_bytes()), "CPU", config)
    except (OSError, RuntimeError):
        log.info("Compiling %s for this processor; later runs reuse it", encoder.entry.name)
    if calibration is None:
        from histograph.encoders.networks import build_network
        from histograph.encoders.shortcuts import take_shortcuts

        model = convert(take_shortcuts(build_network(encoder)), encoder.entry.name)
    else:
        from histograph.encoders.quantisation import read_calibrated

        model = read_calibrated(calibration, encoder)
    compiled = core().compile_model(model, "CPU", config)
    try:
        write_bytes(cached, compiled.export_model().getvalue())
    except OSError as error:
        log.warning("The compiled encoder was not cached (%s). Set HISTOGRAPH_CACHE to a writable folder.", error)
    return compiled
