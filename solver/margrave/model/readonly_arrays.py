"""Validation of a model's arrays, and their conversion to read-only float64."""

from copy import copy
from typing import Any

import numpy as np
from scipy.sparse import issparse

from margrave.arrays import Array
from margrave.encoding.sparse_rows import to_canonical_csr
from margrave.errors import InputError


def _make_readonly_view(array: Array) -> Array:
    view = array.view()  # the caller's array stays writable
    view.setflags(write=False)
    return view


def freeze_array(name: str, array: Any) -> Any:
    """Return a dense or sparse `array` as read-only float64, sharing its memory where possible.

    Raise InputError, citing `name`, if it has a non-finite value or a malformed CSR structure.
    """
    if issparse(array):
        try:
            matrix = copy(to_canonical_csr(array))
        except InputError:
            raise InputError(f"the model's {name} are not a well-formed CSR matrix") from None
        matrix.data = freeze_array(name, matrix.data)
        matrix.indices = _make_readonly_view(matrix.indices)
        matrix.indptr = _make_readonly_view(matrix.indptr)
        return matrix
    array = np.asarray(array, np.float64)
    if np.count_nonzero(np.isfinite(array)) != array.size:
        raise InputError(
            f"the model's {name} overflow or are NaN; scale the data, or lower gamma or the degree"
        )
    return _make_readonly_view(array)
