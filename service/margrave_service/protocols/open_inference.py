"""The Open Inference Protocol (KServe v2): model metadata, and infer with JSON or binary tensors."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.json import Decoder

from margrave.arrays import Array, to_dense
from margrave.encoding import EncodedRows
from margrave.errors import InputError
from margrave_service.errors import RequestError
from margrave_service.inference.admission import Reservation
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.request import CHUNK_BYTES, Body, InferenceRequest, SerializedResponse
from margrave_service.protocols.json_io import (
    JSON_CONTENT_TYPE_HEADER,
    decode_json,
    encode_in_chunks,
    split_by_row_count,
    to_json,
    to_json_array,
)
from margrave_service.protocols.rows import (
    CHUNK_ROWS,
    compute_rows_per_chunk,
    estimate_tokenizer_bytes,
    split_by_byte_size,
)
from margrave_service.protocols.tensors import (
    Tensor,
    TensorParameters,
    TensorShape,
    encode_binary_tensor,
    get_datatype,
    read_tensor_values,
    split_binary_data,
)

JSON_LENGTH_HEADER = b"inference-header-content-length"
MATRIX_INPUT_NAME = "input"
COLUMN_DATATYPES = {"number": "FP64", "vector": "FP64", "boolean": "BOOL"}  # The other types are BYTES.
OUTPUT_ALIASES = {"predict_proba": "probabilities"}  # The name that MLServer clients use.
BYTES_PER_JSON_OBJECT = 320
# Encoding one decoded cell takes as long as encoding this many bytes of text.
TEXT_BYTES_PER_CELL = 2


class _Parameters(Struct):
    binary_data_output: bool | None = None


class _RequestedOutput(Struct):
    name: Literal["predict", "decision", "pairwise", "probabilities", "predict_proba"]
    parameters: TensorParameters | None = None


class _InferBody(Struct):
    inputs: Annotated[list[Tensor], Meta(min_length=1)]
    id: Annotated[str, Meta(max_length=2**16)] | None = None
    outputs: Annotated[list[_RequestedOutput], Meta(max_length=8)] | None = None
    parameters: _Parameters | None = None


_INFER_BODY_DECODER = Decoder(_InferBody)


def _has_only_numeric_features(loaded_model: LoadedModel) -> bool:
    return all(feature.type == "number" for feature in loaded_model.model.encoder.named)


def _build_input_metadata(loaded_model: LoadedModel) -> list[dict[str, Any]]:
    """Describe the inputs: one matrix if all features are numeric, otherwise one tensor per feature."""
    encoder = loaded_model.model.encoder
    if _has_only_numeric_features(loaded_model):
        column_metadata = {"parameters": {"columns": encoder.layout.names}} if encoder.named else {}
        return [
            {
                "name": MATRIX_INPUT_NAME,
                "datatype": "FP64",
                "shape": [-1, len(encoder.features)],
                **column_metadata,
            }
        ]
    return [
        {
            "name": feature.name,
            "datatype": COLUMN_DATATYPES.get(feature.type, "BYTES"),
            "shape": [-1, feature.size] if feature.size else [-1],
        }
        for feature in encoder.named
    ]


def build_example_request(loaded_model: LoadedModel) -> dict[str, Any]:
    row, encoder = loaded_model.public_schema.example, loaded_model.model.encoder
    cells = (
        list(row.values())
        if encoder.named
        else to_dense(encoder.encode_without_skew_transform([row]))[0].tolist()
    )
    inputs = zip(
        _build_input_metadata(loaded_model),
        [cells] if _has_only_numeric_features(loaded_model) else cells,
        strict=True,
    )
    return {
        "inputs": [
            metadata | {"shape": [1, *metadata["shape"][1:]], "data": [row]} for metadata, row in inputs
        ]
    }


def build_model_metadata(loaded_model: LoadedModel) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "name": loaded_model.name,
        "versions": [loaded_model.version],
        "platform": "margrave",
        "inputs": _build_input_metadata(loaded_model),
        "outputs": [
            {"name": name, "datatype": get_datatype(sample), "shape": [-1, *sample.shape[1:]]}
            for name, sample in loaded_model.sample_outputs.items()
        ],
    }
    if columns := loaded_model.public_schema.column_names:
        metadata["parameters"] = {"encoded_columns": columns}
    return metadata


class InferRequest(InferenceRequest):
    def __init__(
        self, loaded_model: LoadedModel, reservation: Reservation, body: Body, headers: dict[bytes, bytes]
    ) -> None:
        super().__init__(loaded_model, reservation, body, headers)
        self._encoder = loaded_model.model.encoder
        # Binary tensor data follows the JSON.
        if (json_length := headers.get(JSON_LENGTH_HEADER)) is not None:
            if not json_length.isdigit() or len(json_length) > 18 or int(json_length) > len(body):
                raise RequestError(
                    "malformed", "Inference-Header-Content-Length must be the length of the JSON."
                )
            self.json_size = int(json_length)

    def parse(self) -> None:
        body, size = memoryview(self.body), self.json_size
        if size > CHUNK_BYTES:
            self.reservation.reserve_memory(self.body.count(b"{", 0, size) * BYTES_PER_JSON_OBJECT)
        self._decoded_body = decoded_body = decode_json(_INFER_BODY_DECODER, body[:size])
        self._inputs = list(
            zip(decoded_body.inputs, split_binary_data(decoded_body.inputs, body[size:]), strict=True)
        )
        first_input = decoded_body.inputs[0]
        self._is_matrix = len(decoded_body.inputs) == 1 and not self._is_feature_column(first_input)
        # A 1-D tensor is a column if the model has one feature, and otherwise a row.
        if self._is_matrix and first_input.shape.width is None:
            size = first_input.shape.rows
            first_input.shape = (
                TensorShape(size, 1) if len(self._encoder.features) == 1 else TensorShape(1, size)
            )
        self.row_count = first_input.shape.rows
        self._requested_outputs = decoded_body.outputs or [
            _RequestedOutput(name)  # type: ignore[arg-type]
            for name in self.loaded_model.sample_outputs
        ]
        outputs = [OUTPUT_ALIASES.get(output.name, output.name) for output in self._requested_outputs]
        self.operation = self.loaded_model.get_score_operation(tuple(outputs))

    def encode_chunks(self) -> Iterator[EncodedRows | None]:
        return self._encode_matrix(*self._inputs[0]) if self._is_matrix else self._encode_columns()

    def build_response(self, arrays: list[Array], warnings: list[str]) -> SerializedResponse:
        decoded_body = self._decoded_body
        outputs, binary_parts = [], []
        is_binary_default = decoded_body.parameters.binary_data_output if decoded_body.parameters else None
        for requested_output, array in zip(self._requested_outputs, arrays, strict=True):
            output: dict[str, Any] = {
                "name": requested_output.name,
                "datatype": get_datatype(array),
                "shape": array.shape,
            }
            is_binary = requested_output.parameters.binary_data if requested_output.parameters else None
            if is_binary_default if is_binary is None else is_binary:
                binary_parts.append(encode_binary_tensor(array))
                output["parameters"] = {"binary_data_size": len(binary_parts[-1])}
            else:
                output["data"] = to_json_array(array.ravel())
            outputs.append(output)
        response: dict[str, Any] = {
            "model_name": self.loaded_model.name,
            "model_version": self.loaded_model.version,
        }
        response["outputs"] = outputs
        if decoded_body.id is not None:
            response["id"] = decoded_body.id
        if warnings:
            response["parameters"] = {"warnings": " ".join(warnings)}
        json_part = to_json(response)
        if not binary_parts:
            return json_part, [JSON_CONTENT_TYPE_HEADER]
        headers = [
            (b"content-type", b"application/octet-stream"),
            (JSON_LENGTH_HEADER, b"%d" % len(json_part)),
        ]
        return b"".join([json_part, *binary_parts]), headers

    def _is_feature_column(self, tensor: Tensor) -> bool:
        return any(
            tensor.name == feature.name and tensor.shape.row_size == (feature.size or 1)
            for feature in self._encoder.named
        )

    def _encode_matrix(self, tensor: Tensor, binary: memoryview | None) -> Iterator[EncodedRows | None]:
        encoder, column_count = self._encoder, tensor.shape.row_size
        feature_count, layout = len(encoder.features), encoder.layout
        if column_count not in (encoder.width, feature_count):
            raise InputError(
                f"The input {tensor.name!r} has shape {tensor.shape}, but the model expects [rows, {feature_count}]."
            )
        values = yield from read_tensor_values(tensor, binary, self.reservation)
        is_expanded = encoder.is_expanded_input(column_count, prefer_expanded=True)

        def encode_chunk(row_slice: slice) -> EncodedRows:
            if isinstance(values, list):
                return encoder.encode(
                    _reshape_to_rows(
                        values[row_slice.start * column_count : row_slice.stop * column_count], column_count
                    )
                )
            block = _reshape_to_rows(values, column_count)[row_slice]
            return encoder.encode_expanded(block) if is_expanded else encoder.encode(block)

        text_columns = [values[index::column_count] for index, _ in layout.get_features_of_type("text")]
        yield from self._encode_by_size(encode_chunk, column_count, text_columns)

    def _encode_columns(self) -> Iterator[EncodedRows | None]:
        vector_sizes = {feature.name: feature.size for feature in self._encoder.named if feature.size}
        columns: dict[str, Any] = {}
        for tensor, binary in self._inputs:
            vector_size = vector_sizes.get(tensor.name, 0)
            is_shape_valid = (tensor.shape.rows, tensor.shape.row_size) == (self.row_count, vector_size or 1)
            if not is_shape_valid or tensor.name in columns:
                expected_shape = [self.row_count, vector_size] if vector_size else [self.row_count]
                raise InputError(
                    f"The input {tensor.name!r} has shape {tensor.shape}. Send one matrix, "
                    f"or one tensor per feature, this one with shape {expected_shape}."
                )
            values = yield from read_tensor_values(
                tensor, binary, self.reservation, as_numbers=bool(vector_size)
            )
            columns[tensor.name] = _reshape_to_rows(values, vector_size) if vector_size else values
            if self.row_count > CHUNK_ROWS:
                yield None

        def encode_chunk(row_slice: slice) -> EncodedRows:
            return self._encoder.encode_columns({name: values[row_slice] for name, values in columns.items()})

        text_columns = list(columns.values()) if self._encoder.layout.get_features_of_type("text") else []
        yield from self._encode_by_size(encode_chunk, len(columns) + sum(vector_sizes.values()), text_columns)

    def _encode_by_size(
        self, encode: Callable[[slice], EncodedRows], column_count: int, text_columns: list[Any]
    ) -> Iterator[EncodedRows]:
        """Encode the rows in chunks. `text_columns` may be tokenized, at a cost per character."""
        if len(self.body) <= CHUNK_BYTES:
            return encode_in_chunks(
                split_by_row_count(self.row_count, compute_rows_per_chunk(self.loaded_model)), encode
            )
        row_sizes = np.full(self.row_count, column_count * TEXT_BYTES_PER_CELL)
        for column in text_columns:
            row_sizes += [len(cell) if type(cell) is str else 0 for cell in column] or 0

        def encode_with_reservation(row_slice: slice) -> EncodedRows:
            with self.reservation.reserve_temporarily(
                estimate_tokenizer_bytes(self.loaded_model, int(row_sizes[row_slice].sum()))
            ):
                return encode(row_slice)

        return encode_in_chunks(split_by_byte_size(self.loaded_model, row_sizes), encode_with_reservation)


def _reshape_to_rows(values: Array | list[Any], column_count: int) -> Any:
    if isinstance(values, list):
        return [values[start : start + column_count] for start in range(0, len(values), column_count)]
    return values.reshape(-1, column_count)
