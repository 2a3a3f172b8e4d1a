"""Find duplicate rows with a hash table."""

import numpy as np

from margrave.arrays import Floats, Indices, Matrix
from margrave.jit.compiler import jit, jit_internal
from margrave.kernels.hybrid_rows import FlatMatrix, flatten_matrix, get_row_bounds
from margrave.kernels.row_hashes import hash_rows

_MIN_DUPLICATE_FRACTION = 0.04
_MAX_PROBES = 64


@jit_internal
def _are_rows_equal(source: FlatMatrix, column_count: int, row: int, other_row: int) -> bool:
    start, stop = get_row_bounds(source, column_count, row)
    other_start, other_stop = get_row_bounds(source, column_count, other_row)
    if stop - start != other_stop - other_start:
        return False
    for i in range(stop - start):
        if source.values[start + i] != source.values[other_start + i]:
            return False
        if len(source.indptr) and source.indices[start + i] != source.indices[other_start + i]:
            return False
    return True


@jit
def _match_rows(
    source: FlatMatrix, column_count: int, hashes: Indices, hash_table: Indices, first_occurrences: Indices
) -> None:
    """Fill `first_occurrences`. A row unmatched after _MAX_PROBES counts as unique, which bounds the time."""
    for row in range(len(first_occurrences)):
        for probe in range(_MAX_PROBES):
            slot = (hashes[row] + probe) & (len(hash_table) - 1)
            if hash_table[slot] < 0:
                hash_table[slot] = row
                break
            if hashes[hash_table[slot]] == hashes[row] and _are_rows_equal(
                source, column_count, row, hash_table[slot]
            ):
                first_occurrences[row] = hash_table[slot]
                break


def find_first_occurrences(matrix: Matrix, norms: Floats) -> Indices | None:
    """Return, per row, the index of the first equal row; None if there are few duplicates.

    Equal rows must have equal `norms`.
    """
    row_count, column_count = matrix.shape
    if np.count_nonzero(np.diff(np.sort(norms)) == 0) < _MIN_DUPLICATE_FRACTION * row_count:
        return None
    if not isinstance(matrix, np.ndarray) and not matrix.data.all():
        matrix = matrix.copy()
        matrix.eliminate_zeros()
    hashes = (hash_rows(matrix) >> np.uint64(24)).view(np.int64)  # the low bits are the least uniform
    first_occurrences, hash_table = np.arange(row_count), np.full(2 << row_count.bit_length(), -1)
    _match_rows(flatten_matrix(matrix), column_count, hashes, hash_table, first_occurrences)
    duplicate_count = np.count_nonzero(first_occurrences != np.arange(row_count))
    return first_occurrences if duplicate_count >= _MIN_DUPLICATE_FRACTION * row_count else None
