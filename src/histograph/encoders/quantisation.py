"""int8: calibrating an encoder on tiles, and the file that keeps the result.

The file holds the quantised network, and no pixels. Features record its hash, and a model keeps a copy.
"""

import logging
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from histograph.arrays import Pixels
from histograph.encoders.encoder import Encoder
from histograph.encoders.openvino_import import openvino
from histograph.encoders.openvino_runtime import convert, core, network_input
from histograph.errors import InputError, UsageError

_PARTS = ("xml", "bin")


def calibrate(encoder: Encoder, tiles: Pixels) -> bytes:
    """Quantise `encoder` for tiles like these, and return the calibration file's content."""
    try:
        import nncf
    except ImportError as error:
        raise UsageError('int8 needs an extra. In the Histograph folder, run: pip install ".[int8]"') from error

    nncf.set_log_level(logging.ERROR)
    model = convert(encoder)
    inputs = [network_input(tile, encoder.entry.preprocessing) for tile in tiles]
    with warnings.catch_warnings(action="ignore"):
        quantised = nncf.quantize(model, nncf.Dataset(inputs), subset_size=len(inputs))
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(quantised, Path(folder, "model.xml"), compress_to_fp16=False)
        parts = {part: np.fromfile(Path(folder, f"model.{part}"), np.uint8) for part in _PARTS}
    return safetensors.numpy.save(parts, {"weights_sha256": encoder.weights_hash})


def read_calibrated(path: Path, encoder: Encoder) -> Any:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if file.metadata()["weights_sha256"] != encoder.weights_hash:
                raise InputError(path, f"was not made for {encoder.entry.name}", "Check --encoder and --weights")
            xml, weights = (file.get_tensor(part).tobytes() for part in _PARTS)
        return core().read_model(xml, weights)
    except (safetensors.SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            path,
            f"is not an int8 calibration ({error})",
            "Give the .calibration file of a model or feature folder",
        ) from error
