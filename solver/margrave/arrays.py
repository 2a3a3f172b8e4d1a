"""Shared array type aliases, and helpers that accept both dense and CSR matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Matrix = Floats | csr_array


def to_dense(matrix: Matrix) -> Floats:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def stack_rows(batches: Sequence[Matrix]) -> Matrix:
    """Stack `batches` vertically. Sparse batches may differ in width, and make the result sparse."""
    if all(isinstance(batch, np.ndarray) for batch in batches):
        return np.concatenate(batches)
    column_count, parts = max(batch.shape[1] for batch in batches), map(csr_array, batches)
    return vstack(
        [csr_array((part.data, part.indices, part.indptr), (part.shape[0], column_count)) for part in parts],
        format="csr",
    )


def slice_rows(matrix: Matrix, row_slice: slice) -> Matrix:
    """Return `matrix[row_slice]` without the copy that slicing a CSR matrix makes."""
    if isinstance(matrix, np.ndarray):
        return matrix[row_slice]
    indptr = matrix.indptr[row_slice.start : row_slice.stop + 1]
    view, entry_slice = csr_array((len(indptr) - 1, matrix.shape[1])), slice(indptr[0], indptr[-1])
    view.data = matrix.data[entry_slice]
    view.indices = matrix.indices[entry_slice]
    view.indptr = indptr - indptr[0]
    return view
