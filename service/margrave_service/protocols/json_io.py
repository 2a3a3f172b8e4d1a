"""JSON decoding and serialization, in chunks so that no request holds the GIL for long."""

import codecs
import math
import re
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, cast

import msgspec
from msgspec import Raw
from msgspec.json import Decoder

from margrave.arrays import Array
from margrave.encoding import EncodedRows
from margrave.errors import InputError, RowError
from margrave_service.errors import RequestError
from margrave_service.inference.request import CHUNK_VALUES, Body
from margrave_service.protocols.body_schemas import RequestBody, build_unknown_key_error

DECODED_BYTES_PER_VALUE = 64
DECODED_BYTES_PER_CONTAINER = 192
JSON_CONTENT_TYPE_HEADER = (b"content-type", b"application/json")
# Group 1 is the text before the next NaN or Infinity outside a string. If there is none, group 2 is the rest.
_NON_FINITE_LITERAL_PATTERN = re.compile(
    rb'((?:[^"NI]++|"(?:[^"\\]++|\\.)*+"?)*+)(?:NaN|Infinity|(.*))', re.DOTALL
)
_UNKNOWN_KEY_MESSAGE = re.compile("Object contains unknown field `(.*)`", re.DOTALL)

to_json = msgspec.json.Encoder().encode


class _NonFiniteNumber(UserDict[str, Any]):
    """A placeholder for NaN or infinity. No feature accepts it, so the encoder reports its row and field."""

    def __repr__(self) -> str:
        return "NaN or infinity"


def _parse_float(text: str) -> float | _NonFiniteNumber:
    return value if math.isfinite(value := float(text)) else _NonFiniteNumber()


def decode_json[T](decoder: Decoder[T], text: Body | Raw | memoryview) -> T:
    """Decode `text`. Raise `InputError` for a schema mismatch and `RequestError` for malformed JSON."""
    try:
        with suppress(msgspec.DecodeError):
            return decoder.decode(text)
        # Some editors start with a byte-order mark, and Python's json module writes NaN and Infinity.
        text = bytes(text).removeprefix(codecs.BOM_UTF8)
        if b"NaN" in text or b"Infinity" in text:
            text = _NON_FINITE_LITERAL_PATTERN.sub(
                lambda match: match[0] if match[2] is not None else match[1] + b"1e999", text
            )
        return Decoder(decoder.type, float_hook=_parse_float).decode(text)
    except msgspec.ValidationError as error:
        if unknown_key_match := _UNKNOWN_KEY_MESSAGE.fullmatch(str(error)):
            raise build_unknown_key_error(
                unknown_key_match[1], cast(type[RequestBody], decoder.type)
            ) from None
        raise InputError(f"The request does not match the schema in /docs: {error}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError("malformed", f"The body is not valid UTF-8 JSON: {error}.") from None
    except RecursionError:
        raise RequestError("malformed", "The JSON is nested too deeply. Send a list of flat rows.") from None


def estimate_decoded_bytes(text: bytes) -> int:
    """Return an approximate upper bound on the memory of `text` as Python objects, without decoding it."""
    value_count, container_count = text.count(b",") + text.count(b":"), text.count(b"[") + text.count(b"{")
    return (
        value_count * DECODED_BYTES_PER_VALUE
        + container_count * DECODED_BYTES_PER_CONTAINER
        + len(text) * (1 if text.isascii() else 4)
    )


def split_by_row_count(row_count: int, rows_per_chunk: int) -> list[slice]:
    """Return slices of `rows_per_chunk` rows. There is one slice even if `row_count` is 0."""
    return [slice(start, start + rows_per_chunk) for start in range(0, max(row_count, 1), rows_per_chunk)]


def encode_in_chunks(chunks: list[slice], encode: Callable[[slice], EncodedRows]) -> Iterator[EncodedRows]:
    """Yield `encode(row_slice)` for each chunk. A `RowError` gets the row's index in the whole request."""
    for row_slice in chunks:
        try:
            yield encode(row_slice)
        except RowError as error:
            raise error.offset_row(row_slice.start) from None


def to_json_array(array: Array, values_per_item: int = 1) -> Any:
    """Convert `array` to a value that `to_json` writes as nested lists, in chunks if it is large."""
    if (value_count := array.size * values_per_item) <= CHUNK_VALUES:
        return array.tolist()
    text = bytearray(b"[")
    if array.ndim == 2 and array.shape[1] > CHUNK_VALUES:
        for row in array:
            text += to_json_array(row)
            text += b","
    else:
        for row_slice in split_by_row_count(len(array), max(1, CHUNK_VALUES * len(array) // value_count)):
            text += to_json(array[row_slice].tolist())[1:-1] + b","
    text[-1:] = b"]"
    return Raw(text)
