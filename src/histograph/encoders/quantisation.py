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
from histograph.encoders.openvino_runtime import convert, core
from histograph.encoders.resizing import network_input
from histograph.errors import InputError, require_extra

_PARTS = ("xml", "bin")
_SMOOTHING = 0.7  # how much of the activations' imbalance SmoothQuant moves to the weights


def calibrate(encoder: Encoder, tiles: Pixels) -> bytes:
    """Quantise `encoder` for tiles like these, and return the calibration file's content."""
    require_extra("nncf", "int8", "--precision int8")
    import nncf

    from histograph.encoders.equalising import equalise_channels
    from histograph.encoders.networks import build_network
    from histograph.encoders.shortcuts import take_shortcuts

    logging.getLogger("nncf").setLevel(logging.ERROR)  # nncf.set_log_level also silences handlers that others share
    network = take_shortcuts(build_network(encoder))
    equalise_channels(network, tiles)
    model = convert(network, encoder.entry.preprocessing.size_px, encoder.entry.name)
    inputs = [network_input(tile, encoder.entry.preprocessing) for tile in tiles]
    with warnings.catch_warnings(action="ignore"):
        quantised = nncf.quantize(model, nncf.Dataset(inputs), subset_size=len(inputs), **_settings(model))
    quantised = _without_mean_error(quantised, model, inputs)
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(quantised, Path(folder, "model.xml"), compress_to_fp16=False)
        parts = {part: np.fromfile(Path(folder, f"model.{part}"), np.uint8) for part in _PARTS}
    return safetensors.numpy.save(parts, _made_for(encoder))


def _made_for(encoder: Encoder) -> dict[str, str]:
    """One key, since safetensors writes several in no fixed order and the file is known by its hash."""
    return {"identity": encoder.identity} if encoder.entry.readout else {"weights_sha256": encoder.weights_hash}


def _without_mean_error(quantised: Any, exact: Any, inputs: list[Pixels]) -> Any:
    """Rounding noise passes ReLUs in one direction only, so part of the error is the same for every tile."""
    means = []
    for model in (exact, quantised):
        compiled = core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        means.append(np.mean([compiled(tile)[0] for tile in inputs], axis=0))
    corrected = openvino.opset13.add(quantised.get_result().input_value(0), means[0] - means[1])
    return openvino.Model([corrected], quantised.get_parameters())


def _settings(model: Any) -> dict[str, Any]:
    """Left in floating point: the stem, attention and the class token's last block, which gain little."""
    import nncf
    from nncf.quantization import advanced_parameters as advanced
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    operations = model.get_ordered_ops()
    kinds = {op.get_friendly_name(): op.get_type_name() for op in operations}
    stem = [name for name, kind in kinds.items() if kind == "Convolution"][:1]
    attention = [op.get_friendly_name() for op in operations if _is_attention_or_of_one_token(op)]
    parameters = advanced.AdvancedQuantizationParameters(overflow_fix=advanced.OverflowFix.DISABLE)
    is_transformer = bool(attention) or "Softmax" in kinds.values()
    if is_transformer:
        parameters.smooth_quant_alphas.matmul = _SMOOTHING
    else:
        parameters.activations_range_estimator_params = RangeEstimatorParametersSet.MINMAX  # clipping costs more
    return {
        "model_type": nncf.ModelType.TRANSFORMER if is_transformer else None,
        "ignored_scope": nncf.Scope(names=stem + attention),
        "advanced_parameters": parameters,
    }


def _is_attention_or_of_one_token(operation: Any) -> bool:
    if operation.get_type_name() != "MatMul":
        return operation.get_type_name() == "ScaledDotProductAttention"
    shape = list(operation.get_output_shape(0))
    return len(shape) > 2 and shape[-2] == 1


def read_calibrated(path: Path, encoder: Encoder) -> Any:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if file.metadata() != _made_for(encoder):
                raise InputError(path, f"was not made for {encoder.entry.name}", "Check --encoder and --weights")
            xml, weights = (file.get_tensor(part).tobytes() for part in _PARTS)
        return core().read_model(xml, weights)
    except (safetensors.SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(
            path,
            f"is not an int8 calibration ({error})",
            "Give the .calibration file of a model or feature folder",
        ) from error
