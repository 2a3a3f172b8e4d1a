"""Decode JSON instances into rows for the model's encoder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from types import GenericAlias
from typing import Any, TypedDict

import numpy as np
from msgspec import DecodeError, Raw, Struct, defstruct
from msgspec.json import Decoder
from msgspec.structs import astuple

from margrave.arrays import Array
from margrave.encoding import EncodedRows
from margrave.errors import InputError
from margrave_service.errors import RequestError
from margrave_service.inference.admission import Reservation
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.request import CHUNK_BYTES, Body
from margrave_service.protocols.body_schemas import KServeBody, RequestBody
from margrave_service.protocols.json_io import decode_json, encode_in_chunks, estimate_decoded_bytes

# msgspec searches a struct's fields linearly when keys are out of order.
MAX_STRUCT_FIELDS = 256
# Row size is limited, because decoding a row blocks the event loop.
MAX_ROW_BASE_BYTES = 2**22
MAX_ROW_BYTES_PER_COLUMN = 128
CHUNK_ROWS, CHUNK_CELLS = 4096, 2**17
BYTES_PER_RAW_ROW = 80
TOKENIZER_BYTES_PER_CHARACTER = 40
MAX_UNCHECKED_VALUES = 2**19


class _SkippedList(Struct, array_like=True, gc=False):
    pass


class _SkippedObject(TypedDict):
    pass


def _build_decoder(row_type: Any, body_type: type[RequestBody]) -> Decoder[RequestBody]:
    names = [name for name in ("instances", "inputs") if name in body_type.__struct_fields__]
    fields = [(name, list[row_type] | None, None) for name in names]
    return Decoder(defstruct("Request", fields, bases=(body_type,), gc=False))


# For row types that do not depend on a model.
_get_shared_decoder = cache(_build_decoder)


def _build_model_decoder(
    loaded_model: LoadedModel, body_type: type[RequestBody]
) -> Decoder[RequestBody] | None:
    """Return a decoder that puts named rows directly in feature order, which halves their cost.

    Return None if the features cannot be the fields of a struct.
    """
    if len(features := loaded_model.model.encoder.features) <= MAX_STRUCT_FIELDS:
        names = {f"field{index}": feature.name for index, feature in enumerate(features)}
        with suppress(ValueError):  # msgspec rejects field names that need JSON escaping.
            row_struct = defstruct("Row", list(names), rename=names, gc=False)
            return _build_decoder(GenericAlias(tuple, (Any,) * len(names)) | row_struct, body_type)
    return None


def _get_instances(decoded_body: RequestBody) -> list[Any]:
    rows = decoded_body.instances
    if rows is None and isinstance(decoded_body, KServeBody):
        rows = decoded_body.inputs
    if rows is None:
        raise InputError('The request has no "instances". Send {"instances": [ROW, ...]}, as /docs shows.')
    return rows


def decode_rows(
    loaded_model: LoadedModel, body: Body, body_type: type[RequestBody]
) -> tuple[RequestBody, list[Any]]:
    """Return the decoded body and its rows. The fast path needs every row to match the features."""
    if body_type not in loaded_model.decoders:
        loaded_model.decoders[body_type] = _build_model_decoder(loaded_model, body_type)
    if (decoder := loaded_model.decoders[body_type]) is not None:
        try:
            decoded_body = decoder.decode(body)
        except DecodeError, UnicodeError, RecursionError:
            pass
        else:
            return decoded_body, [
                row if type(row) is tuple else astuple(row) for row in _get_instances(decoded_body)
            ]
    decoded_body = decode_json(_get_shared_decoder(Any, body_type), body)
    return decoded_body, _get_instances(decoded_body)


def split_raw_rows(
    body: Body, reservation: Reservation, body_type: type[RequestBody]
) -> tuple[RequestBody, list[Raw]]:
    """Return the decoded options of a large body, and its rows as undecoded JSON."""
    max_row_count = body.count(b",") + 1
    if max_row_count > MAX_UNCHECKED_VALUES:
        # Each value of a flat list would become a row. This validation pass allocates little, and fails at
        # the first scalar row.
        max_row_count = body.count(b"[") + body.count(b"{")
        with reservation.reserve_temporarily(max_row_count * BYTES_PER_RAW_ROW):
            decode_json(_get_shared_decoder(_SkippedList | _SkippedObject, body_type), body)
    with reservation.reserve_temporarily(max_row_count * BYTES_PER_RAW_ROW):
        decoded_body = decode_json(_get_shared_decoder(Raw, body_type), body)
    rows = _get_instances(decoded_body)
    reservation.reserve_memory(len(rows) * BYTES_PER_RAW_ROW)
    return decoded_body, rows


def compute_rows_per_chunk(loaded_model: LoadedModel) -> int:
    """Return the rows per chunk, based on the encoded width: a JSON null can expand to a whole vector."""
    encoder = loaded_model.model.encoder
    return (
        max(1, min(CHUNK_ROWS, CHUNK_CELLS // encoder.layout.stored_width)) if encoder.named else CHUNK_ROWS
    )


def split_by_byte_size(loaded_model: LoadedModel, row_sizes: Array) -> list[slice]:
    """Return row slices of about `CHUNK_BYTES` each. `row_sizes` has the size of each row in bytes."""
    max_row_bytes = MAX_ROW_BASE_BYTES + MAX_ROW_BYTES_PER_COLUMN * loaded_model.model.encoder.width
    if row_sizes.max(initial=0) > max_row_bytes:
        raise RequestError(
            "too_large", f"A row exceeds {max_row_bytes:,} bytes. Send each row as a separate instance."
        )
    chunk_indices = (row_sizes + CHUNK_BYTES // compute_rows_per_chunk(loaded_model)).cumsum() // CHUNK_BYTES
    return [
        slice(*bounds)
        for bounds in pairwise([0, *(np.flatnonzero(np.diff(chunk_indices)) + 1).tolist(), len(row_sizes)])
    ]


def estimate_tokenizer_bytes(loaded_model: LoadedModel, text_bytes: int) -> int:
    """Return the memory to tokenize `text_bytes` of text, or 0 if the fixed chunk allowance covers it."""
    return (
        text_bytes * TOKENIZER_BYTES_PER_CHARACTER
        if text_bytes > 2 * CHUNK_BYTES and loaded_model.model.encoder.layout.get_features_of_type("text")
        else 0
    )


def encode_raw_rows(
    loaded_model: LoadedModel, rows: Sequence[Raw], reservation: Reservation
) -> Iterator[EncodedRows]:
    """Decode and encode the JSON `rows`. Only one chunk at a time exists as Python objects."""

    def encode_chunk(row_slice: slice) -> EncodedRows:
        text = b'{"instances":[%b]}' % b",".join(rows[row_slice])
        object_bytes = estimate_decoded_bytes(text) if len(text) > 2 * CHUNK_BYTES else 0
        with reservation.reserve_temporarily(
            object_bytes + estimate_tokenizer_bytes(loaded_model, len(text))
        ):
            return loaded_model.model.encoder.encode(decode_rows(loaded_model, text, RequestBody)[1])

    return encode_in_chunks(
        split_by_byte_size(loaded_model, np.fromiter(map(len, rows), np.int64, len(rows))), encode_chunk
    )
