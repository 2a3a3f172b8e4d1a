"""The hybrid dense and sparse row format that tiles read, whether the input was dense or CSR.

Columns are classified by how often they differ from their origin. Dense columns go through the register tile.
Frequent columns cost one vector operation per nonzero. Rare columns are matched through a hash table.
"""

from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.jit.compiler import as_int, jit, jit_inline
from margrave.jit.simd import add_reassociable
from margrave.parallel.thread_pool import choose_thread_count, parallel_map, split_range

RARE_COLUMN = -1
_EMPTY_INDICES = np.empty(0, np.int32)
_EMPTY_INDPTR = np.empty(0, np.int64)


class ColumnLayout(NamedTuple):
    """The map from input columns to packed columns.

    Packed order is dense columns, frequent columns with a nonzero origin, then the other frequent columns.
    Rare columns are not packed.
    """

    packed_indices: Array  # per input column; RARE_COLUMN if it is not packed
    input_columns: Array  # per packed column
    scales: Floats  # per input column, plus one for columns beyond the layout's
    packed_origins: Floats  # per packed column; a rare column's origin is zero
    packed_scales: Floats
    dense_count: int
    shifted_count: int  # packed columns from this index on have a zero origin
    norms_include_dense: bool  # False in MODE_DIFFERENCES
    power: int  # of the norms: see `formula.py`

    @property
    def has_rare_columns(self) -> bool:
        return len(self.packed_origins) < len(self.packed_indices)


class HybridRows(NamedTuple):
    """Shifted and scaled rows: a dense block, and sparse entries for the rare and frequent columns."""

    dense: Array  # shape (row_count, dense_count)
    norms: Floats
    entry_bounds: Array  # shape (row_count, 3): rare start, frequent start, frequent stop
    entry_columns: Array  # input column of a rare entry, packed index of a frequent one
    entry_values: Array

    def astype(self, dtype: Any) -> HybridRows:
        # the padding between entries is uninitialized
        with np.errstate(over="ignore", invalid="ignore"):
            return self._replace(dense=self.dense.astype(dtype), entry_values=self.entry_values.astype(dtype))


class FlatMatrix(NamedTuple):
    """A CSR matrix's arrays or, with `indices` and `indptr` empty, a dense matrix's row-major values."""

    values: Floats
    indices: Array
    indptr: Array


def flatten_matrix(matrix: Matrix) -> FlatMatrix:
    """Return `matrix` with aligned, read-only values, so that every input has the same numba type."""
    values = np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.data, np.float64).ravel()
    values = values if values.flags.aligned else values.copy()
    values.setflags(write=False)
    if isinstance(matrix, np.ndarray):
        return FlatMatrix(values, _EMPTY_INDICES, _EMPTY_INDPTR)
    return FlatMatrix(values, np.array(matrix.indices, np.int32), np.array(matrix.indptr, np.int64))


@jit_inline
def get_row_bounds(source: FlatMatrix, column_count: int, row: int) -> tuple[int, int]:
    """Return the start and stop offsets of `row` in `source.values`."""
    if len(source.indptr):
        return source.indptr[row], source.indptr[row + 1]
    return row * column_count, (row + 1) * column_count


@jit_inline
def skip_rows(source: FlatMatrix, column_count: int, first_row: int) -> FlatMatrix:
    offset = 0 if len(source.indptr) else first_row * column_count
    return FlatMatrix(source.values[offset:], source.indices, source.indptr[first_row:])


@jit_inline
def _append_entry(rows: HybridRows, entry: int, column: int, value: float) -> int:
    """Write an entry and return the next entry index. A zero is overwritten later, which avoids a branch."""
    rows.entry_columns[np.uint64(entry)], rows.entry_values[np.uint64(entry)] = column, value
    return entry + (value != 0)


@jit_inline
def _compute_sparse_norm_term(layout: ColumnLayout, value: float) -> float:
    return value * value if layout.power == 2 else abs(value)


@jit_inline
def append_rare_entries(
    layout: ColumnLayout, source: FlatMatrix, row: int, rows: HybridRows, entry: int
) -> tuple[int, float]:
    """Write the rare entries of `row` to `rows` from index `entry` on.

    Return the next entry index, and the norm over the rare columns and the columns beyond `layout`. The latter
    have no entries, because every center is zero there.
    """
    column_count, is_sparse, norm = len(layout.packed_indices), len(source.indptr) > 0, 0.0
    start, stop = get_row_bounds(source, column_count, row)
    row_values, columns = source.values[start:stop], source.indices[start:stop]
    for i in range(len(row_values) if is_sparse or len(layout.packed_origins) < column_count else 0):
        column = np.uint64(min(columns[i], column_count) if is_sparse else i)
        value = row_values[i] * layout.scales[column]
        value = value if column == column_count or layout.packed_indices[column] == RARE_COLUMN else 0.0
        norm += _compute_sparse_norm_term(layout, value)
        entry = _append_entry(rows, entry, as_int(column), value if column < column_count else 0.0)
    return entry, norm


@jit
def fill_rows(
    layout: ColumnLayout,
    source: FlatMatrix,
    first_row: int,
    stop_row: int,
    entry: int,
    row_buffer: Floats,
    rows: HybridRows,
) -> None:
    """Convert `source` rows [first_row, stop_row) into `rows`, writing sparse entries from index `entry` on.

    `row_buffer` is scratch space with one element per packed column.
    """
    column_count, is_sparse = len(layout.packed_indices), len(source.indptr) > 0
    origins, scales, is_squared = layout.packed_origins, layout.packed_scales, layout.power == 2
    buffered_count = layout.shifted_count if is_sparse else len(row_buffer)
    for row in range(first_row, stop_row):
        start, stop = get_row_bounds(source, column_count, row)
        row_values, columns = source.values[start:stop], source.indices[start:stop]
        rows.entry_bounds[row, 0] = entry
        entry, norm = append_rare_entries(layout, source, row, rows, entry)
        rows.entry_bounds[row, 1] = entry

        packed_values = row_buffer
        if is_sparse:
            for packed_index in range(buffered_count):
                row_buffer[packed_index] = 0.0
            for i in range(len(row_values) if buffered_count else 0):
                if (
                    columns[i] < column_count
                    and RARE_COLUMN < layout.packed_indices[columns[i]] < buffered_count
                ):
                    row_buffer[layout.packed_indices[columns[i]]] = row_values[i]
        elif layout.dense_count < column_count:
            for packed_index in range(buffered_count):
                row_buffer[packed_index] = row_values[np.uint32(layout.input_columns[packed_index])]
        else:
            packed_values = row_values
        dense, dense_norm = rows.dense[row], 0.0
        for packed_index in range(layout.dense_count):
            dense[packed_index] = (packed_values[packed_index] - origins[packed_index]) * scales[packed_index]
        # A separate loop: one that also stored would be vectorized or not depending on the arrays' addresses,
        # which would change the rounding.
        for packed_index in range(layout.dense_count):
            value = (packed_values[packed_index] - origins[packed_index]) * scales[packed_index]
            dense_norm = add_reassociable(
                dense_norm, value * ((value if is_squared else 1.0) * layout.norms_include_dense)
            )
        norm += dense_norm

        for packed_index in range(np.uint64(layout.dense_count), np.uint64(buffered_count)):
            value = (row_buffer[packed_index] - origins[packed_index]) * scales[packed_index]
            norm += _compute_sparse_norm_term(layout, value)
            entry = _append_entry(rows, entry, as_int(packed_index), value)
        for i in range(len(row_values) if buffered_count < len(row_buffer) else 0):
            column = np.uint64(min(columns[i], column_count - 1))
            packed_index, value = layout.packed_indices[column], row_values[i] * layout.scales[column]
            value = value if (packed_index >= buffered_count) & (columns[i] < column_count) else 0.0
            norm += _compute_sparse_norm_term(layout, value)
            entry = _append_entry(rows, entry, as_int(packed_index), value)
        rows.entry_bounds[row, 2], rows.norms[row] = entry, norm


def compute_magnitudes(layout: ColumnLayout, rows: HybridRows) -> Floats:
    """Return the norms with every term made nonnegative. Rounding errors are proportional to these."""
    if layout.power == 2 or not (layout.norms_include_dense and layout.dense_count):
        return rows.norms
    with np.errstate(all="ignore"):
        return rows.norms - 2 * np.einsum("ij->i", np.minimum(rows.dense, 0), dtype=np.float64)


def compute_entry_capacity(layout: ColumnLayout, source: FlatMatrix, row_count: int) -> int:
    """Bound the entry count of the first `row_count` rows, so that threads need no counting pass."""
    if len(source.indptr) == 0:
        return row_count * (len(layout.packed_indices) - layout.dense_count + 1)
    return int(row_count * (layout.shifted_count - layout.dense_count + 1) + source.indptr[row_count])


def allocate_rows(layout: ColumnLayout, row_count: int, entry_capacity: int, dtype: Any) -> HybridRows:
    dense, entry_bounds = np.empty((row_count, layout.dense_count), dtype), np.empty((row_count, 3), np.int64)
    return HybridRows(
        dense,
        np.empty(row_count),
        entry_bounds,
        np.empty(entry_capacity, np.int32),
        np.empty(entry_capacity, dtype),
    )


def convert_rows(
    layout: ColumnLayout, matrix: Matrix, dtype: Any = np.float64, max_threads: int | None = 1
) -> HybridRows:
    """Shift and scale the rows of `matrix`, and split their columns according to `layout`."""
    row_count, packed_count, source = matrix.shape[0], len(layout.packed_origins), flatten_matrix(matrix)
    rows = allocate_rows(layout, row_count, compute_entry_capacity(layout, source, row_count), dtype)

    def fill_chunk(chunk: slice) -> None:
        entry = compute_entry_capacity(layout, source, chunk.start)
        fill_rows(layout, source, chunk.start, chunk.stop, entry, np.empty(packed_count), rows)

    thread_count = choose_thread_count(2e-9 * row_count * packed_count, max_threads)
    parallel_map(fill_chunk, split_range(row_count, -(-row_count // thread_count) or 1), thread_count)
    return rows
