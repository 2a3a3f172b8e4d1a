"""ONNX Runtime sessions for exported models."""

import onnx
import pytest

from margrave.exporting.onnx_model import build_onnx_model


def import_onnxruntime():
    """Return the module with telemetry disabled, or skip the calling test."""
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session(model):
    proto = build_onnx_model(model)
    onnx.checker.check_model(proto, full_check=True)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)
