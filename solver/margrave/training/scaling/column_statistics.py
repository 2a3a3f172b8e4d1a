"""Weighted moments and range of each column, computed in one pass over the matrix."""

from typing import NamedTuple

import numpy as np

from margrave.arrays import Array, Floats, Matrix
from margrave.errors import InputError
from margrave.jit.compiler import as_int, jit, jit_inline
from margrave.jit.simd import maximum, minimum
from margrave.kernels.column_layout import estimate_medians
from margrave.kernels.hybrid_rows import FlatMatrix, flatten_matrix, get_row_bounds


class ColumnStatistics(NamedTuple):
    mean: Floats
    variance: Floats
    minimum: Floats
    maximum: Floats
    nonzero_fraction: Floats  # weighted by the sample weights
    binary_mask: Array
    median: Floats  # approximate, from a row sample
    off_median_fraction: Floats  # the weighted fraction of rows that differ from `median`
    mean_absolute_deviation: Floats | None = None  # Computed only for the Laplacian kernel.


class _Accumulators(NamedTuple):
    """Per-column accumulators over nonzero entries only, so that dense and sparse inputs round identically."""

    nonzero_weight: Floats
    first_moment: Floats  # moments about the column's approximate median
    second_moment: Floats
    min_nonzero: Floats
    max_nonzero: Floats
    nonzero_count: Floats
    median_weight: Floats


@jit_inline
def _accumulate_entry(
    accumulators: _Accumulators, column_index: int, value: float, weight: float, median: float
) -> None:
    weight, deviation = weight * (value != 0), value - median
    accumulators.nonzero_weight[column_index] += weight
    accumulators.first_moment[column_index] += weight * deviation
    accumulators.second_moment[column_index] += weight * deviation * deviation
    accumulators.min_nonzero[column_index] = minimum(
        value if value != 0 else np.inf, accumulators.min_nonzero[column_index]
    )
    accumulators.max_nonzero[column_index] = maximum(
        value if value != 0 else -np.inf, accumulators.max_nonzero[column_index]
    )
    accumulators.nonzero_count[column_index] += value != 0
    accumulators.median_weight[column_index] += weight * (deviation == 0)


@jit
def _accumulate_entries(
    source: FlatMatrix, weights: Floats, medians: Floats, accumulators: _Accumulators
) -> None:
    for row_index, weight in enumerate(weights):
        if len(source.indptr):
            for entry_index in range(source.indptr[row_index], source.indptr[row_index + 1]):
                column_index = as_int(source.indices[entry_index])
                _accumulate_entry(
                    accumulators, column_index, source.values[entry_index], weight, medians[column_index]
                )
        else:
            values = source.values[row_index * len(medians) :]
            for column_index in range(len(medians)):
                _accumulate_entry(
                    accumulators, column_index, values[column_index], weight, medians[column_index]
                )


def compute_column_statistics(matrix: Matrix, weights: Floats) -> ColumnStatistics:
    medians, accumulators = estimate_medians(matrix), np.zeros((7, matrix.shape[1]))
    accumulators[3], accumulators[4] = np.inf, -np.inf
    weights = weights / weights.max()
    _accumulate_entries(flatten_matrix(matrix), weights, medians, _Accumulators(*accumulators))
    nonzero_weight, first_moment, second_moment, min_values, max_values, nonzero_count, median_weight = (
        accumulators
    )
    has_zeros, total_weight = nonzero_count < len(weights), weights.sum()
    zero_weight = np.maximum(total_weight - nonzero_weight, 0.0) * has_zeros
    with np.errstate(over="ignore", invalid="ignore"):
        shift = (first_moment - zero_weight * medians) / total_weight
        variance = np.maximum(
            (second_moment + zero_weight * medians * medians) / total_weight - shift * shift, 0.0
        )
    if not np.isfinite(variance).all():
        raise InputError(
            f"column {np.isfinite(variance).argmin()} has values so large that they overflow; rescale it"
        )
    binary_mask = (nonzero_count == 0) | ((min_values == 1) & (max_values == 1))
    min_values = np.where(has_zeros, np.minimum(min_values, 0), min_values)
    max_values = np.where(has_zeros, np.maximum(max_values, 0), max_values)
    off_median_fraction = (
        np.where(medians == 0, nonzero_weight, np.maximum(total_weight - median_weight, 0.0)) / total_weight
    )
    return ColumnStatistics(
        medians + shift,
        variance,
        min_values,
        max_values,
        nonzero_weight / total_weight,
        binary_mask,
        medians,
        off_median_fraction,
    )


def add_mean_absolute_deviations(
    statistics: ColumnStatistics, matrix: Matrix, weights: Floats
) -> ColumnStatistics:
    normalized_weights, mean = weights / weights.sum(), statistics.mean
    deviations = np.abs(mean) * (1 - statistics.nonzero_fraction)
    _accumulate_deviations(flatten_matrix(matrix), normalized_weights, mean, deviations)
    return statistics._replace(mean_absolute_deviation=deviations)


@jit
def _accumulate_deviations(
    source: FlatMatrix, normalized_weights: Floats, mean: Floats, deviations: Floats
) -> None:
    for row_index, weight in enumerate(normalized_weights):
        start, stop = get_row_bounds(source, len(mean), row_index)
        for entry_index in range(start, stop):
            column_index = as_int(source.indices[entry_index]) if len(source.indptr) else entry_index - start
            value = source.values[entry_index]
            deviations[column_index] += weight * (value != 0) * abs(value - mean[column_index])
