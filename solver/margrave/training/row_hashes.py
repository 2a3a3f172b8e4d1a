"""Row hashes that match data rows with a model's support vectors."""

import math

import numpy as np

from margrave.arrays import Array, Matrix
from margrave.kernels.column_layout import scale_matrix
from margrave.kernels.row_hashes import hash_rows
from margrave.model import Model

# About 1e9. Irrational, so that no round number falls on a bin boundary.
_BINS_PER_KERNEL_WIDTH = math.exp(21)


def hash_quantized_rows(model: Model, matrix: Matrix) -> Array:
    """Hash rows after rounding, because unscaling changes the low bits of an imported model's vectors."""
    with np.errstate(over="ignore", invalid="ignore"):
        scale = model.scaler.pad_to(matrix.shape[1]).scale * model.kernel.row_factor * _BINS_PER_KERNEL_WIDTH
        return hash_rows(np.rint(scale_matrix(matrix, np.zeros(len(scale)), scale)))
