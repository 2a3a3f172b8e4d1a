"""Sparse input: any scipy matrix, and rows given as {"indices": [...], "values": [...]}."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Indices
from margrave.encoding.row_reader import PACKING_ERRORS, RowReader, is_number, pack_floats
from margrave.errors import InputError, RowError
from margrave.formatting import format_value
from margrave.parsing.normalization import MAX_COLUMNS

_get_indices, _get_values = itemgetter("indices"), itemgetter("values")
_LIST_LIKE_TYPES = (list, tuple, np.ndarray)


def check_sparse_structure(matrix: Any) -> None:
    """Raise InputError if the index arrays are malformed. Neither scipy nor our compiled code checks bounds."""
    if matrix.format in ("csr", "csc", "bsr"):
        is_valid = _is_valid_compressed(matrix)
    elif matrix.format == "coo":
        pairs = zip(matrix.coords, matrix.shape, strict=True)
        is_valid = all(
            axis.shape == matrix.data.shape and _is_valid_index_array(axis, size) for axis, size in pairs
        )
    elif matrix.format == "lil":
        lengths = list(map(len, matrix.rows))
        is_valid = len(lengths) == matrix.shape[0] and lengths == list(map(len, matrix.data))
        is_valid = is_valid and _is_valid_index_array(
            np.fromiter(chain.from_iterable(matrix.rows), np.int64), matrix.shape[1]
        )
    else:
        is_valid = matrix.format != "dia" or matrix.data.shape[:-1] == matrix.offsets.shape
    if not is_valid:
        raise InputError(
            f"The sparse matrix is malformed: its indices are out of range for the shape {matrix.shape}, or "
            "its indptr does not match its entries. Rebuild the matrix."
        )


def _is_valid_compressed(matrix: Any) -> bool:
    major, minor = (1, *matrix.shape)[-2:]
    if matrix.format == "csc":
        major, minor = minor, major
    elif matrix.format == "bsr":
        major, minor = major // matrix.blocksize[0], minor // matrix.blocksize[1]
    indptr, indices = matrix.indptr, matrix.indices
    return bool(
        indptr.shape == (major + 1,)
        and indptr.dtype.kind == "i"
        and indices.ndim == 1
        and matrix.data.ndim == (3 if matrix.format == "bsr" else 1)
        and indptr[0] == 0
        and indptr[-1] <= len(indices) == len(matrix.data)
        and not np.count_nonzero(indptr[1:] < indptr[:-1])
        and _is_valid_index_array(indices[: indptr[-1]], minor)
    )


def _is_valid_index_array(indices: Array, limit: int) -> bool:
    return indices.dtype.kind == "i" and (not len(indices) or (indices.min() >= 0 and indices.max() < limit))


def to_canonical_csr(matrix: Any) -> csr_array:
    """Convert to float64 CSR with sorted indices and summed duplicates, without modifying `matrix`."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"The sparse matrix is {matrix.ndim}-D of {matrix.dtype}. Pass a real-valued 2-D matrix."
        )
    if matrix.shape[1] > MAX_COLUMNS:
        raise InputError(f"The matrix has {matrix.shape[1]:,} columns. Reduce it to at most {MAX_COLUMNS:,}.")
    check_sparse_structure(matrix)
    if matrix.format == "csr" and (len(matrix.data) > matrix.nnz or not _is_contiguous(matrix)):
        csr_arrays = matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz], matrix.indptr
        matrix = csr_array(tuple(map(np.ascontiguousarray, csr_arrays)), shape=matrix.shape)
    if not isinstance(matrix, csr_array) or matrix.dtype != np.float64:
        matrix = csr_array(matrix.astype(np.float64, copy=False))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def _is_contiguous(matrix: Any) -> bool:
    return all(array.flags.c_contiguous for array in (matrix.data, matrix.indices, matrix.indptr))


def compact_columns(matrix: csr_array, used_columns: Indices) -> csr_array:
    """Renumber the sorted `used_columns` from 0. Others follow them, as they contribute to a row's norm."""
    compact_indices = used_columns.searchsorted(matrix.indices)
    used_mask = used_columns.take(compact_indices, mode="clip") == matrix.indices
    columns = np.where(used_mask, compact_indices, matrix.indices.astype(np.int64) + len(used_columns))
    shape = matrix.shape[0], max(len(used_columns), int(columns.max(initial=0)) + 1)
    result = csr_array((matrix.data.copy(), columns, matrix.indptr.copy()), shape=shape)
    result.sort_indices()
    return result


def resize_columns(matrix: csr_array, width: int) -> csr_array:
    return csr_array((matrix.data, matrix.indices, matrix.indptr), shape=(matrix.shape[0], width))


def is_sparse_row(row: object) -> bool:
    return isinstance(row, dict) and any(
        isinstance(row.get(key), _LIST_LIKE_TYPES) for key in ("indices", "values")
    )


def parse_sparse_rows(
    rows: Sequence[Any], index_base: int, width: int, max_columns: int, row_reader: RowReader
) -> csr_array:
    """Build a CSR matrix of `width` to `max_columns` columns. `row_reader` parses any non-sparse rows."""
    with suppress(*PACKING_ERRORS):
        return _parse_sparse_rows_fast(rows, index_base, width, max_columns)
    validated_rows = []
    for row_index, row in enumerate(rows):
        if is_sparse_row(row):
            validated_rows.append(_validate_sparse_row(row, row_index, index_base, max_columns))
            continue
        try:
            parsed_values = row_reader.parse_rows([row]).values[0]
        except RowError as error:
            raise error.offset_row(row_index) from None
        nonzero_indices = np.flatnonzero(parsed_values)
        validated_rows.append(
            {
                "indices": (nonzero_indices + index_base).tolist(),
                "values": parsed_values[nonzero_indices].tolist(),
            }
        )
    return _parse_sparse_rows_fast(validated_rows, index_base, width, max_columns)


def _parse_sparse_rows_fast(rows: Sequence[Any], index_base: int, width: int, max_columns: int) -> csr_array:
    indices, values = list(map(_get_indices, rows)), list(map(_get_values, rows))
    lengths = list(map(len, indices))
    if lengths != list(map(len, values)) or not set(map(type, chain(indices, values))) <= {list}:
        raise TypeError
    packed = struct.pack(f"{sum(lengths)}q", *chain.from_iterable(indices))
    columns: Indices = np.frombuffer(packed, np.int64) - index_base
    # The unsigned view makes a negative index exceed `max_columns`.
    max_index = int(columns.view(np.uint64).max(initial=0))
    if max_index >= max_columns:
        raise IndexError
    csr_arrays = pack_floats(list(chain.from_iterable(values))), columns, np.cumsum([0, *lengths])
    matrix = csr_array(csr_arrays, shape=(len(rows), max(width, max_index + 1)))
    matrix.sum_duplicates()
    return matrix


def _validate_sparse_row(
    row: dict[str, Any], row_index: int, index_base: int, max_columns: int
) -> dict[str, list[Any]]:
    indices: Any = row.get("indices")
    values: Any = row.get("values")
    if not isinstance(indices, _LIST_LIKE_TYPES):
        raise RowError(row_index, "indices", "this is not a list. Use a list of integers, one per value")
    if not isinstance(values, _LIST_LIKE_TYPES) or len(values) != len(indices):
        raise RowError(
            row_index, "values", f"this is not a list of {len(indices)} numbers. Use one per index"
        )
    for index in indices:
        if not isinstance(index, int | np.integer) or not index_base <= index < index_base + max_columns:
            hint = f"Use integers from {index_base} to {index_base + max_columns - 1}"
            raise RowError(
                row_index, "indices", f"{format_value(index)} is not an index of this model. {hint}"
            )
    values = [np.nan if value is None else value for value in values]
    for value in values:
        if not is_number(value):
            raise RowError(row_index, "values", f"{format_value(value)} is not a valid number. Use numbers")
    return {"indices": list(indices), "values": values}
