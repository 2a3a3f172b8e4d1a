"""Column statistics, and the values imputed for missing data."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Matrix
from margrave.encoding.layout import FeatureLayout

_MAX_BLOCK_VALUES = 2**16


class ColumnStatistics(NamedTuple):
    """The weighted mean and nonzero fraction of each column's non-missing values."""

    means: Floats
    nonzero_fractions: Floats


def compute_column_statistics(matrix: Matrix, weights: Floats) -> ColumnStatistics:
    # Scale `weights` to a sum of at most 1 to prevent overflow. Scaling by a power of two is exact.
    weights = np.ldexp(weights, -math.frexp(weights.sum())[1])
    compute_totals = _compute_dense_totals if isinstance(matrix, np.ndarray) else _compute_sparse_totals
    sums, nonzero_weights, missing_weights = compute_totals(matrix, weights)
    present_weights = np.where(nonzero_weights > 0, weights.sum() - missing_weights, 1)
    return ColumnStatistics(sums / present_weights, nonzero_weights / present_weights)


def _compute_sparse_totals(matrix: csr_array, weights: Floats) -> list[Array]:
    """Return each column's weighted sum, and the total weights of its nonzero and its missing values."""
    values, missing_weights = matrix.data, np.zeros(matrix.shape[1])

    def sum_by_column(entries: Array) -> Array:
        return weights @ csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)

    if (missing_mask := np.isnan(values)).any():
        values, missing_weights = np.where(missing_mask, 0, values), sum_by_column(missing_mask)
    return [sum_by_column(values), sum_by_column(values != 0), missing_weights]


def _compute_dense_totals(matrix: Floats, weights: Floats) -> list[Array]:
    sums, nonzero_weights, missing_weights = np.zeros((3, matrix.shape[1]))
    block_size = max(1, _MAX_BLOCK_VALUES // max(matrix.shape[1], 1))
    for start in range(0, len(matrix), block_size):
        block, block_weights = matrix[start : start + block_size], weights[start : start + block_size]
        if np.isnan(block_sums := block_weights @ block).any():
            missing_mask = np.isnan(block)
            block = np.where(missing_mask, 0, block)
            missing_weights += block_weights @ missing_mask
            block_sums = block_weights @ block
        sums += block_sums
        nonzero_weights += block_weights @ (block != 0).astype(np.float64)
    return [sums, nonzero_weights, missing_weights]


def compute_imputation_values(statistics: ColumnStatistics, layout: FeatureLayout) -> dict[int, float]:
    """Return the nonzero imputation values by column.

    The value is the mean, or 0 if the column is mostly zero. Booleans get the mode, categories and texts 0.
    """
    imputation_values = np.where(statistics.nonzero_fractions > 0.5 - 1e-9, statistics.means, 0)
    for index, feature in [*layout.categorical_features, *layout.get_features_of_type("text")]:
        span = layout.get_column_slice(index)
        imputation_values[span] = imputation_values[span] != 0 if feature.type == "boolean" else 0
    nonzero_columns = np.flatnonzero(imputation_values)
    return dict(zip(nonzero_columns.tolist(), imputation_values[nonzero_columns].tolist(), strict=True))
