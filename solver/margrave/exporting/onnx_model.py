"""The public `margrave.export` function."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from margrave.errors import InputError
from margrave.extras import require_extra
from margrave.model import Model
from margrave.model.model import resolve_model
from margrave.storage.atomic_write import write_atomically
from margrave.storage.output_paths import check_output_paths

if TYPE_CHECKING:
    from onnx import ModelProto

# The versions of ONNX 1.15, the first release with RegexFullMatch, so that older runtimes can read the file.
_OPSETS, _IR_VERSION = {"": 20, "ai.onnx.ml": 3}, 9


def build_onnx_model(model: Model) -> ModelProto:
    """Return `model` as an ONNX ModelProto, with its version, classes and feature names as metadata."""
    if type(model) is not Model:
        raise InputError(
            "A callable kernel cannot be exported, because ONNX cannot run Python. Use a built-in kernel."
        )
    with require_extra("onnx", "Exporting"):
        from onnx import helper
    from margrave.exporting.decision_rule import add_outputs
    from margrave.exporting.encoding import build_encoded_matrix
    from margrave.exporting.graph import GraphBuilder
    from margrave.exporting.margins import build_margins

    graph = GraphBuilder()
    add_outputs(build_margins(build_encoded_matrix(graph, model.encoder), model), model)
    proto = helper.make_model(
        graph.to_proto("margrave"),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="margrave",
    )
    feature_names = [feature.name for feature in model.encoder.named]
    metadata = {
        "version": model.version,
        "classes": json.dumps(model.classes),
        "features": json.dumps(feature_names),
    }
    helper.set_model_props(proto, metadata)
    return proto


def export(model: Model | str | os.PathLike[str], output: str | os.PathLike[str]) -> None:
    """Write a model, including its encoder and scaler, as an ONNX file. Requires the `onnx` extra.

    Args:
        model: A Model, or the path of a model file.
        output: The path of the ONNX file, which is written atomically.

    Raises:
        InputError: ONNX cannot express part of the model. The message names that part.
    """
    check_output_paths({"the export": Path(output)}, model)
    content = build_onnx_model(resolve_model(model)).SerializeToString()
    with write_atomically(output) as output_file:
        output_file.write(content)
