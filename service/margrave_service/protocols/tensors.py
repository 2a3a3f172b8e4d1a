"""Conversion between Open Inference Protocol tensors and arrays."""

import re
import struct
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from margrave.arrays import Array
from margrave.errors import InputError
from margrave_service.inference.admission import Reservation
from margrave_service.inference.request import CHUNK_BYTES
from margrave_service.protocols.json_io import DECODED_BYTES_PER_VALUE, decode_json, estimate_decoded_bytes

DTYPE_BY_DATATYPE = {
    "BOOL": np.dtype("?"),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
DATATYPES = [*DTYPE_BY_DATATYPE, "BYTES"]
_DATATYPE_BY_DTYPE_KIND = {"b": "BOOL", "i": "INT64", "u": "UINT64", "f": "FP64"}
_LENGTH_PREFIX = struct.Struct("<I")
_LIST_DECODER = Decoder(list)
_NUMBER_LIST_DECODER = Decoder(list[float | bool | None])
_NESTED_LIST_PATTERN = re.compile(rb"\[\s*\[")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[],{"'))

Size = Annotated[int, Meta(ge=0, le=2**31)]


class TensorParameters(Struct):
    binary_data_size: Size | None = None
    binary_data: bool | None = None


class TensorShape(Struct, array_like=True, forbid_unknown_fields=True):
    rows: Size
    width: Size | None = None

    def __str__(self) -> str:
        return str([self.rows] if self.width is None else [self.rows, self.width])

    @property
    def row_size(self) -> int:
        return 1 if self.width is None else self.width

    @property
    def size(self) -> int:
        return self.rows * self.row_size


class Tensor(Struct):
    name: Annotated[str, Meta(max_length=1024)]
    shape: TensorShape
    datatype: str
    data: Raw = Raw(b"null")
    parameters: TensorParameters | None = None


def read_tensor_values(
    tensor: Tensor, binary: memoryview | None, reservation: Reservation, as_numbers: bool = True
) -> Generator[None, None, Array | list[Any]]:
    """Return the flattened values of `tensor`. This generator yields after each chunk of work.

    If `as_numbers`, JSON with only numbers and nulls becomes floats, with NaN for null. It must be False
    for categorical features.
    """
    if binary is not None:
        if tensor.datatype == "BYTES":
            reservation.reserve_memory(
                min(tensor.shape.size, len(binary)) * DECODED_BYTES_PER_VALUE + 4 * len(binary)
            )
        return _decode_binary_tensor(tensor, binary)
    reservation.reserve_memory(len(tensor.data))
    text = bytes(tensor.data)
    values: Any = (yield from _parse_numeric_array(text, tensor.shape, reservation)) if as_numbers else None
    if values is None:
        reservation.reserve_memory(estimate_decoded_bytes(text))
        values = decode_json(_LIST_DECODER, text)
        if _NESTED_LIST_PATTERN.match(text):
            values = _flatten_rows(tensor, values)
    if len(values) != tensor.shape.size:
        raise InputError(
            f"The input {tensor.name!r} has {len(values)} values, "
            f"but its shape {tensor.shape} needs {tensor.shape.size}."
        )
    return values


def _parse_numeric_array(
    text: bytes, shape: TensorShape, reservation: Reservation
) -> Generator[None, None, Array | None]:
    """Parse `text` as a flat or `shape`-nested list of finite numbers and nulls, or return None."""
    structure = text.translate(None, _NON_STRUCTURAL_BYTES)
    if structure[1:-1].strip(b","):  # Not a flat list of scalars.
        if not 0 < shape.size <= len(structure):
            return None
        row_structure = b"[%b]" % (b"," * (shape.row_size - 1))
        if structure != b"[%b%b]" % ((row_structure + b",") * (shape.rows - 1), row_structure):
            return None
        reservation.reserve_memory(2 * len(text))
        text = b"[%b]" % text.replace(b"[", b"").replace(b"]", b"")
    reservation.reserve_memory(2 * 8 * len(structure))  # For the chunks and their concatenation.
    chunks = []
    for chunk in _split_json_list(text):
        try:
            chunks.append(np.array(decode_json(_NUMBER_LIST_DECODER, chunk), dtype=np.float64))
        # Fall back to Python values, so that the encoder can report the row and field.
        except InputError:
            return None
        yield
    return np.concatenate(chunks)


def _flatten_rows(tensor: Tensor, rows: list[Any]) -> list[Any]:
    for row_index, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != tensor.shape.row_size:
            raise InputError(
                f"Row {row_index} of the input {tensor.name!r} does not match its shape {tensor.shape}."
            )
    return list(chain.from_iterable(rows))


def _split_json_list(text: bytes) -> Iterator[bytes]:
    """Split a flat JSON list without strings into lists of about `CHUNK_BYTES`."""
    start, prefix = 0, b""
    while (stop := text.find(b",", start + CHUNK_BYTES)) > 0:
        yield b"%b%b]" % (prefix, text[start:stop])
        start, prefix = stop + 1, b"["
    yield prefix + text[start:]


def split_binary_data(tensors: list[Tensor], binary: memoryview) -> list[memoryview | None]:
    """Return each tensor's slice of `binary` (the bytes after the JSON), or None for JSON data."""
    parts: list[memoryview | None] = []
    stop = 0
    for tensor in tensors:
        if tensor.datatype not in DATATYPES:
            raise InputError(
                f"The datatype of the input {tensor.name!r} must be one of {', '.join(DATATYPES)}."
            )
        size = None if tensor.parameters is None else tensor.parameters.binary_data_size
        parts.append(None if size is None else binary[stop : stop + size])
        stop += size or 0
    if stop != len(binary):
        raise InputError(
            f"The inputs' binary_data_size add up to {stop} bytes, but {len(binary)} follow the JSON. "
            "Inference-Header-Content-Length must give the length of the JSON."
        )
    return parts


def _decode_binary_tensor(tensor: Tensor, data: memoryview) -> Array | list[str]:
    """Decode `data`. A numeric result is a view of `data`, and may be unaligned."""
    if tensor.datatype == "BYTES":
        return _decode_strings(tensor, data)
    dtype = DTYPE_BY_DATATYPE[tensor.datatype]
    if len(data) != tensor.shape.size * dtype.itemsize:
        raise InputError(
            f"The input {tensor.name!r} has {len(data)} bytes, "
            f"but {tensor.shape} of {tensor.datatype} takes {tensor.shape.size * dtype.itemsize}."
        )
    return np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)


def _decode_strings(tensor: Tensor, data: memoryview) -> list[str]:
    strings = []
    stop = 0
    try:
        for _ in range(tensor.shape.size):
            start = stop + _LENGTH_PREFIX.size
            stop = start + _LENGTH_PREFIX.unpack_from(data, stop)[0]
            strings.append(str(data[start:stop], "utf-8"))
    except struct.error, UnicodeError:
        stop = -1
    if stop != len(data):
        raise InputError(
            f"The input {tensor.name!r} must contain {tensor.shape.size} UTF-8 strings, "
            "each prefixed with its 4-byte length."
        )
    return strings


def get_datatype(array: Array) -> str:
    return _DATATYPE_BY_DTYPE_KIND.get(array.dtype.kind, "BYTES")


def encode_binary_tensor(array: Array) -> bytes:
    if (datatype := get_datatype(array)) != "BYTES":
        return array.astype(DTYPE_BY_DATATYPE[datatype], copy=False).tobytes()
    labels: list[Any] = array.tolist()
    encoded_labels = {label: str(label).encode() for label in set(labels)}
    prefixed_labels = {label: _LENGTH_PREFIX.pack(len(text)) + text for label, text in encoded_labels.items()}
    return b"".join(map(prefixed_labels.__getitem__, labels))
