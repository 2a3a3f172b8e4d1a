"""Row hashes that are identical for dense and sparse storage."""

import numpy as np

from margrave.arrays import Array, Matrix
from margrave.jit.compiler import jit
from margrave.kernels.hybrid_rows import FlatMatrix, flatten_matrix, get_row_bounds

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@jit
def _fill_hashes(source: FlatMatrix, column_count: int, hashes: Array) -> None:
    """Sum each row's (value, column) hashes. Zero hashes to zero, so it does not matter whether it is stored."""
    for row in range(len(hashes)):
        start, stop = get_row_bounds(source, column_count, row)
        values, columns, total = source.values[start:stop], source.indices[start:stop], np.uint64(0)
        for i in range(len(values)):
            column = np.int64(columns[i]) if len(source.indptr) else i
            bits = np.float64(values[i] + 0.0).view(np.uint64)  # adding zero turns -0.0 into 0.0
            bits = (bits ^ (bits >> np.uint64(32))) * (_HASH_MULTIPLIER * np.uint64(2 * column + 1))
            total += bits ^ (bits >> np.uint64(29))
        hashes[row] = total * _HASH_MULTIPLIER


def hash_rows(matrix: Matrix) -> Array:
    """Return one uint64 hash per row."""
    hashes = np.empty(matrix.shape[0], np.uint64)
    _fill_hashes(flatten_matrix(matrix), matrix.shape[1], hashes)
    return hashes
