"""`margrave export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.table import Table

from margrave.cli.options import ModelFile
from margrave.cli.outputs import open_final_output
from margrave.cli.terminal import print_results, to_escaped_text
from margrave.storage.output_paths import check_output_paths

if TYPE_CHECKING:
    from onnx import GraphProto


def export(model: ModelFile, /, *, output: Annotated[Path, Parameter(name=["--output", "-o"])]) -> None:
    """Write a model as ONNX, with its encoder and scaler, to run in Java, C# or a browser.

    Parameters
    ----------
    output
        The ONNX file to write.
    """
    check_output_paths({"-o": output}, model)
    from margrave.exporting.onnx_model import build_onnx_model
    from margrave.model import load

    proto = build_onnx_model(load(model))
    with open_final_output(output) as file:
        file.write(proto.SerializeToString())
    print_results([_build_signature_table(proto.graph), to_escaped_text(f"Saved {output}")])


def _build_signature_table(graph: GraphProto) -> Table:
    from onnx import TensorProto

    table = Table(box=None, show_header=False, pad_edge=False)
    for role, tensors in ("Input", graph.input), ("Output", graph.output):
        for tensor in tensors:
            tensor_type = tensor.type.tensor_type
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor_type.shape.dim)
            type_text = f"{TensorProto.DataType.Name(tensor_type.elem_type).lower()} [{shape}]"
            table.add_row(*map(to_escaped_text, (role, tensor.name, type_text, tensor.doc_string)))
    return table
