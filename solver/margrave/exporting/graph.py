"""An ONNX graph builder with NumPy-style tensor arithmetic."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from margrave.errors import InputError

BOOL, DOUBLE, INT64, STRING = TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
BATCH_DIMENSION = "rows"
Shape = Sequence[int | str]

# A protocol buffer is limited to 2 GiB, and a runtime holds several copies of it.
_MAX_CONSTANT_ELEMENTS = 2**27


def check_constant_size(description: str, row_count: int, column_count: int) -> None:
    """Raise InputError if a dense constant of this shape is too large for ONNX. Call before allocating it."""
    if row_count * column_count > _MAX_CONSTANT_ELEMENTS:
        raise InputError(
            f"ONNX stores the {description} as a dense tensor, whose shape ({row_count:,}, {column_count:,}) "
            f"exceeds the limit of {_MAX_CONSTANT_ELEMENTS * 8 / 2**30:g} GiB. "
            "Export a smaller model, or serve this one with `margrave serve`."
        )


class GraphBuilder:
    """Accumulates the nodes, constants, inputs and outputs of an ONNX graph."""

    def __init__(self, name_counter: Iterator[int] | None = None) -> None:
        self._name_counter = name_counter or count()
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def create_subgraph(self) -> GraphBuilder:
        """Return a builder for the body of a Loop or If. It shares the name counter, so that names stay unique."""
        return GraphBuilder(self._name_counter)

    def generate_name(self, label: str) -> str:
        return f"margrave/{label}/{next(self._name_counter)}"

    def add_input(self, name: str, element_type: int, shape: Shape, description: str = "") -> Tensor:
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape, description))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor, element_type: int, shape: Shape) -> None:
        self._nodes.append(helper.make_node("Identity", [tensor.name], [name]))
        self._outputs.append(helper.make_tensor_value_info(name, element_type, shape))

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node and return its output. Non-tensor inputs become float64 or int64 constants."""
        input_names = [
            value.name if isinstance(value, Tensor) else self._add_constant(value) for value in inputs
        ]
        output_name = self.generate_name(operator)
        self._nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return Tensor(self, output_name)

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(object) if array.dtype.kind == "U" else array
        self._constants.append(numpy_helper.from_array(array, self.generate_name("constant")))
        return self._constants[-1].name

    def to_proto(self, name: str) -> GraphProto:
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)


@dataclass(frozen=True)
class Tensor:
    """A symbolic tensor. Its operators and methods add nodes to `graph`, with NumPy's semantics."""

    graph: GraphBuilder
    name: str

    __array_ufunc__ = None  # Makes NumPy defer `array + tensor` to this class.

    def apply(self, operator: str, *other_inputs: Any, **attributes: Any) -> Tensor:
        return self.graph.add_node(operator, self, *other_inputs, **attributes)

    def __add__(self, other: Any) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("Sub", other)

    def __mul__(self, other: Any) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply("Div", other)

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __ge__(self, other: Any) -> Tensor:
        return self.apply("GreaterOrEqual", other)

    def __gt__(self, other: Any) -> Tensor:
        return self.apply("Greater", other)

    def __matmul__(self, other: Any) -> Tensor:
        # Gemm, because ONNX Runtime would fuse a scalar factor into a MatMul and round it to float32.
        return self.apply("Gemm", other)

    def clip(self, low: Any, high: Any) -> Tensor:
        return self.apply("Max", low).apply("Min", high)

    def where(self, if_true: Any, if_false: Any) -> Tensor:
        return self.apply("Where", if_true, if_false)

    def take(self, indices: Any, axis: int) -> Tensor:
        return self.apply("Gather", indices, axis=axis)

    def gather_from(self, values: Any) -> Tensor:
        """Return `values[self]`."""
        return self.graph.add_node("Gather", values, self)

    def expand_dims(self, axis: int) -> Tensor:
        return self.apply("Unsqueeze", [axis])

    def sum(self, axis: int, keepdims: bool = False) -> Tensor:
        return self.apply("ReduceSum", [axis], keepdims=keepdims)

    def astype(self, element_type: int) -> Tensor:
        return self.apply("Cast", to=element_type)


def concatenate(tensors: Sequence[Tensor], axis: int = 1) -> Tensor:
    return tensors[0].apply("Concat", *tensors[1:], axis=axis)
