"""Column statistics and imputation values that exclude extreme outliers, such as a 99999 sentinel."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding.transforms import sample_row_indices, select_columns
from margrave.model import Encoder
from margrave.training.scaling.column_statistics import (
    ColumnStatistics,
    add_mean_absolute_deviations,
    compute_column_statistics,
)

# An outlier's distance from the median exceeds _THRESHOLD_FACTOR times this quantile of the non-zero distances.
_DISTANCE_QUANTILE, _THRESHOLD_FACTOR = 0.9, 5
# It also exceeds this multiple of every inlier's distance, so a continuous heavy tail has no outliers.
_MIN_GAP_RATIO = 2
# The limit on distinct outlier values: a fraction of the row count, with a minimum. A local kernel is near 0
# between two of them, so their rows are predicted by the bias alone.
_MAX_DISTINCT_FRACTION, _MIN_DISTINCT_LIMIT = 0.02, 5
# A column's statistics change only if its outliers multiply its variance by more than this.
_MAX_VARIANCE_RATIO = 4
_MIN_VARIANCE = 1e-290  # smaller variances lose precision to underflow
# Sparser columns have too few values in the sample for a quantile.
_MIN_NONZERO_FRACTION = 0.02
_SAMPLE_SIZE, _COLUMNS_PER_CHUNK = 2048, 256


def _compute_quantiles(values: Floats, weights: Floats, quantile: float) -> Floats:
    """Return the weighted quantile of each row of `values`, ignoring NaN. An all-NaN row yields NaN."""
    order = values.argsort(axis=1)
    cumulative = (weights[order] * ~np.take_along_axis(np.isnan(values), order, axis=1)).cumsum(axis=1)
    # The tolerance makes the rank independent of rounding in the cumulative weights.
    ranks = (cumulative >= (quantile - 1e-9) * cumulative[:, -1:]).argmax(axis=1)
    row_indices = np.arange(len(values))
    return values[row_indices, order[row_indices, ranks]]


def _estimate_thresholds(matrix: Matrix, weights: Floats, column_indices: Indices) -> tuple[Floats, Floats]:
    """Return each column's median and outlier distance threshold in a row sample. A constant's threshold is NaN."""
    row_indices = sample_row_indices(weights, _SAMPLE_SIZE)
    sample, weights = matrix[row_indices], weights[row_indices] / weights.max()
    medians, thresholds = np.empty((2, len(column_indices)))
    for start in range(0, len(column_indices), _COLUMNS_PER_CHUNK):
        chunk = slice(start, start + _COLUMNS_PER_CHUNK)
        values = np.ascontiguousarray(to_dense(select_columns(sample, column_indices[chunk])).T)
        medians[chunk] = _compute_quantiles(values, weights, 0.5)
        distances = np.abs(values - medians[chunk, None])
        distances[distances == 0] = np.nan
        thresholds[chunk] = _THRESHOLD_FACTOR * _compute_quantiles(distances, weights, _DISTANCE_QUANTILE)
    return medians, thresholds


def _find_outliers(
    matrix: Matrix, weights: Floats, statistics: ColumnStatistics, column_mask: Array
) -> Iterator[tuple[int, Floats, Array]]:
    """Yield the index, values and outlier mask of each column in `column_mask` that has outliers."""
    indices = np.flatnonzero(
        column_mask & ~statistics.binary_mask & (statistics.nonzero_fraction >= _MIN_NONZERO_FRACTION)
    )
    medians, thresholds = _estimate_thresholds(matrix, weights, indices)
    mask = (
        np.maximum(statistics.maximum[indices] - medians, medians - statistics.minimum[indices]) > thresholds
    )
    distinct_limit = max(_MIN_DISTINCT_LIMIT, int(_MAX_DISTINCT_FRACTION * len(weights)))
    if mask.any() and not isinstance(matrix, np.ndarray):
        matrix = matrix.tocsc()
    for index, median, threshold in zip(indices[mask].tolist(), medians[mask], thresholds[mask], strict=True):
        values = to_dense(matrix[:, [index]]).ravel()
        distances = np.abs(values - median)
        tail = np.append(distances[distances <= threshold].max(), np.unique(distances[distances > threshold]))
        tail = tail[-distinct_limit - 1 :]
        if len(gap_indices := np.flatnonzero(tail[1:] > _MIN_GAP_RATIO * tail[:-1])):
            yield index, values, distances > tail[gap_indices[0]]


def compute_inlier_statistics(
    matrix: Matrix, weights: Floats, statistics: ColumnStatistics, encoder: Encoder
) -> dict[int, ColumnStatistics]:
    """Return, by column index, the inliers' statistics for each column whose variance outliers dominate.

    `matrix` has NaN for missing values, and `statistics` describes `encoder.transform(matrix)`. Columns that the
    encoder transforms are skipped. Those that it imputes with a mean are imputed with their inliers' mean.
    """
    column_mask = np.ones(encoder.width, bool)
    column_mask[list(encoder.skewed)] = False
    for span in encoder.layout.get_column_slices("date", "text"):
        column_mask[span] = False
    statistics_by_column = {}
    for index, values, is_outlier in _find_outliers(matrix, weights, statistics, column_mask):
        inliers, inlier_weights = values[~is_outlier, None], weights[~is_outlier]
        is_missing = np.isnan(inliers[:, 0])
        observed_mean = np.average(inliers[~is_missing, 0], weights=inlier_weights[~is_missing])
        inliers[is_missing] = observed_mean if index in (encoder.fills or {}) else 0.0
        inlier_statistics = compute_column_statistics(inliers, inlier_weights)
        if _MIN_VARIANCE < inlier_statistics.variance[0] < statistics.variance[index] / _MAX_VARIANCE_RATIO:
            statistics_by_column[index] = add_mean_absolute_deviations(
                inlier_statistics, inliers, inlier_weights
            )
    return statistics_by_column


def compute_target_inlier_statistics(targets: Floats, weights: Floats) -> ColumnStatistics | None:
    """Return the statistics of a regression target's inliers, or None unless outliers dominate its variance."""
    matrix = targets[:, None]
    return compute_inlier_statistics(
        matrix, weights, compute_column_statistics(matrix, weights), Encoder.create_numeric(1)
    ).get(0)


def merge_statistics(
    statistics: ColumnStatistics, inlier_statistics: dict[int, ColumnStatistics]
) -> ColumnStatistics:
    """Return a copy of `statistics` in which the columns in `inlier_statistics` are replaced."""
    merged = ColumnStatistics._make(field if field is None else field.copy() for field in statistics)
    for index, column_statistics in inlier_statistics.items():
        for field, column_field in zip(merged, column_statistics, strict=True):
            if field is not None and column_field is not None:
                field[index] = column_field[0]
    return merged


def update_encoder(
    encoder: Encoder, inlier_statistics: dict[int, ColumnStatistics], use_asinh: bool
) -> Encoder:
    """Return `encoder` with these columns' imputation means taken from their inliers.

    With `use_asinh`, the columns are also transformed like skewed ones, about the inliers' mean.
    """
    moments = {
        index: (float(statistics.mean[0]), float(np.sqrt(statistics.variance[0])))
        for index, statistics in inlier_statistics.items()
    }
    fills = encoder.fills or {}
    return replace(
        encoder,
        fills=fills | {index: mean for index, (mean, _) in moments.items() if index in fills},
        skewed=encoder.skewed | moments if use_asinh else encoder.skewed,
    )
