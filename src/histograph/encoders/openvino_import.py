"""OpenVINO with its telemetry off. Import it from here, never directly."""

import sys

# OpenVINO and NNCF report usage as they are imported, unless this package fails to import.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

__all__ = ["openvino"]
