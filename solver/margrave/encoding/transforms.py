"""Fitted column transforms: asinh for skewed numbers, min-max scaling for dates, and TF-IDF for texts."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix, to_dense
from margrave.encoding import text
from margrave.encoding.imputation import ColumnStatistics
from margrave.encoding.layout import FeatureLayout
from margrave.jit.compiler import jit, jit_inline
from margrave.parsing.dates import SECONDS_PER_DAY, SECONDS_PER_YEAR

ColumnParameters = dict[int, tuple[float, float]]

_SKEWNESS_THRESHOLD = 1.0
_MAX_SAMPLE_ROWS = 4096
# In unnamed sparse data, a column with a lower nonzero fraction is typically one of thousands, such as a term
# count, and is not tested for skew.
_MIN_NONZERO_FRACTION = 0.05
# Sentinel dates such as 9999-12-31 mean "never". Including them in the range would scale all real dates to
# nearly the same value.
_MAX_ABS_TIMESTAMP = 250 * SECONDS_PER_YEAR
# Sentinels that databases and spreadsheets use for "unknown" or "never". They can also be real dates.
_SENTINEL_TIMESTAMPS = np.array(
    ["1753-01-01", "1800-01-01", "1899-12-31", "1900-01-01", "1970-01-01", "2099-12-31", "2199-12-31"],
    "M8[s]",
).astype(np.float64)
# In multiples of the distance between an interval's 2nd and 98th percentiles.
_OUTLIER_MARGIN = 3
_IDENTITY, _ASINH, _MIN_MAX = range(3)
_NORM_CODES = {None: 0, "l1": 1, "l2": 2}


def select_columns(matrix: Matrix, column_indices: Sequence[int] | Indices) -> Matrix:
    """Select the ascending `column_indices`. scipy's indexing would allocate memory for every column."""
    if isinstance(matrix, np.ndarray):
        return matrix[:, column_indices]
    new_indices = np.searchsorted(column_indices, matrix.indices)
    keep_mask = np.append(column_indices, -1)[new_indices] == matrix.indices
    indptr = np.append(0, keep_mask.cumsum())[matrix.indptr]
    return csr_array(
        (matrix.data[keep_mask], new_indices[keep_mask], indptr), shape=(matrix.shape[0], len(column_indices))
    )


def sample_row_indices(weights: Floats, max_count: int) -> Indices:
    """Return the sorted indices of the rows with nonzero weight, or a seeded sample of `max_count` of them."""
    row_indices = np.flatnonzero(weights)
    if len(row_indices) <= max_count:
        return row_indices
    return np.sort(np.random.default_rng(0).choice(row_indices, max_count, replace=False, shuffle=False))


def fit_skew_parameters(
    matrix: Matrix, weights: Floats, layout: FeatureLayout, statistics: ColumnStatistics, has_names: bool
) -> ColumnParameters:
    """Return (median, scale) by skewed column. The scale is the median nonzero absolute deviation."""
    min_fraction = 0 if isinstance(matrix, np.ndarray) else _MIN_NONZERO_FRACTION
    columns = (
        [span.start for span in layout.get_column_slices("number")]
        if has_names
        else np.flatnonzero(statistics.nonzero_fractions >= min_fraction).tolist()
    )
    row_indices = sample_row_indices(weights, _MAX_SAMPLE_ROWS)
    skew_parameters = {}
    for column, column_values in zip(
        columns, to_dense(select_columns(matrix[row_indices], columns)).T, strict=True
    ):
        present_mask = ~np.isnan(column_values)
        values, value_weights = column_values[present_mask], weights[row_indices][present_mask]
        if len(values) and _is_skewed(values, value_weights):
            median = _compute_weighted_median(values, value_weights)
            off_median_mask = values != median
            scale = _compute_weighted_median(
                abs(values[off_median_mask] - median), value_weights[off_median_mask]
            )
            skew_parameters[column] = median, scale
    return skew_parameters


def _is_skewed(values: Floats, weights: Floats) -> bool:
    low, high = values.min(), values.max()
    # After scaling, no monotonic transform changes a column with two values.
    if not ((values > low) & (values < high)).any():
        return False
    deviations = values / max(-low, high)
    deviations -= np.average(deviations, weights=weights)
    squares = deviations * deviations
    second_moment = np.average(squares, weights=weights)
    third_moment = np.average(squares * deviations, weights=weights)
    return bool(abs(third_moment) > _SKEWNESS_THRESHOLD * second_moment**1.5)


def _compute_weighted_median(values: Floats, weights: Floats) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))


def fit_date_ranges(matrix: Matrix, weights: Floats, layout: FeatureLayout) -> ColumnParameters:
    """Return (min, max) in seconds for each date trend and interval, by column."""
    ranges, in_range_masks = {}, {}
    for index, feature in layout.get_features_of_type("date"):
        if "trend" in feature.parts:
            column = int(layout.column_offsets[index])
            seconds = to_dense(matrix[:, [column]])[weights > 0, 0]
            plausible_seconds = seconds[abs(seconds) < _MAX_ABS_TIMESTAMP]
            valid_seconds = (
                plausible_seconds
                if len(plausible_seconds) > len(seconds) / 100
                else seconds[~np.isnan(seconds)]
            )
            ranges[column] = _compute_date_range(valid_seconds) if len(valid_seconds) else (0.0, 0.0)
            in_range_masks[index] = (seconds >= ranges[column][0]) & (seconds <= ranges[column][1])
    for index, reference, column in layout.intervals:
        seconds = to_dense(matrix[:, [column]])[weights > 0, 0][
            in_range_masks[index] & in_range_masks[reference]
        ]
        ranges[column] = _compute_interval_range(seconds) if len(seconds) else (0.0, 0.0)
    return ranges


def _compute_interval_range(seconds: Floats) -> tuple[float, float]:
    """Return the minimum and maximum, excluding outliers such as those from a mistyped year."""
    low, high = np.quantile(seconds, [0.02, 0.98], method="nearest")
    if margin := _OUTLIER_MARGIN * (high - low):
        seconds = seconds[(seconds >= low - margin) & (seconds <= high + margin)]
    return float(seconds.min()), float(seconds.max())


def compute_interval_medians(
    matrix: Matrix, weights: Floats, layout: FeatureLayout, ranges: ColumnParameters
) -> dict[int, float]:
    """Return each interval's weighted median, by column."""
    medians = {}
    for _, _, column in layout.intervals:
        seconds = to_dense(matrix[:, [column]])[:, 0]
        valid_mask = (weights > 0) & (seconds >= ranges[column][0]) & (seconds <= ranges[column][1])
        medians[column] = (
            _compute_weighted_median(seconds[valid_mask], weights[valid_mask]) if valid_mask.any() else 0.0
        )
    return medians


def _compute_date_range(seconds: Floats) -> tuple[float, float]:
    """Return (min, max), excluding sentinels farther from the other dates than the span of those dates."""
    non_sentinel_mask = np.ones(len(seconds), bool)
    for sentinel in _SENTINEL_TIMESTAMPS:
        non_sentinel_mask &= abs(seconds - sentinel) > SECONDS_PER_DAY
    non_sentinels = seconds[non_sentinel_mask]
    if len(non_sentinels) and (span := np.ptp(non_sentinels)) > 0:
        seconds = seconds[(seconds >= non_sentinels.min() - span) & (seconds <= non_sentinels.max() + span)]
    return float(seconds.min()), float(seconds.max())


def is_sentinel_date(seconds: Floats) -> Array:
    """Return a mask of the timestamps that commonly mean "unknown" or "never"."""
    is_listed = (abs(seconds[..., None] - _SENTINEL_TIMESTAMPS) <= SECONDS_PER_DAY).any(axis=-1)
    return is_listed | (abs(seconds) >= _MAX_ABS_TIMESTAMP)


def fit_idf(matrix: Matrix, weights: Floats, layout: FeatureLayout) -> dict[int, tuple[float, ...]]:
    """Return the IDF weights of each text feature, keyed by its first column."""
    if not (spans := layout.get_column_slices("text")):
        return {}
    counts = csr_array(matrix)
    entry_weights = np.repeat(weights, np.diff(counts.indptr)) * (counts.data > 0)
    idf = text.compute_idf(
        np.bincount(counts.indices, entry_weights, layout.width).astype(float), weights.sum()
    )
    return {span.start: tuple(idf[span].tolist()) for span in spans}


@jit_inline
def _transform_value(value: float, parameters: Floats, transform_index: int) -> float:
    """Apply the row (kind, first, second, shift) of `parameters` at `transform_index` to `value`.

    `first` and `second` are the median and scale for `_ASINH`, and the minimum and maximum for `_MIN_MAX`.
    """
    first, second = parameters[transform_index, 1], parameters[transform_index, 2]
    if parameters[transform_index, 0] == _ASINH:
        standardized = max(-1e300, min((value - first) / second, 1e300))
        return math.asinh(standardized) + parameters[transform_index, 3]
    return (max(first, min(value, second)) - first) / (second - first) if second > first else 0.0


@jit
def _transform_dense(matrix: Floats, columns: Indices, parameters: Floats) -> None:
    for row in range(len(matrix)):
        for transform_index in range(len(columns)):
            matrix[row, columns[transform_index]] = _transform_value(
                matrix[row, columns[transform_index]], parameters, transform_index
            )


@jit
def _transform_sparse(values: Floats, indices: Array, columns: Indices, parameters: Floats) -> None:
    for entry in range(len(values)):
        transform_index = np.searchsorted(columns, indices[entry])
        if transform_index < len(columns) and columns[transform_index] == indices[entry]:
            values[entry] = _transform_value(values[entry], parameters, transform_index)


class ColumnTransforms:
    """Applies the fitted transforms to encoded columns.

    A skewed number x becomes asinh((x - median) / scale) + asinh(median / scale), which maps 0 to 0. A date
    trend or interval is min-max scaled and clipped to [0, 1]. Term counts become TF-IDF weights.
    """

    def __init__(
        self,
        layout: FeatureLayout,
        skew_parameters: ColumnParameters,
        ranges: ColumnParameters,
        idf: Mapping[int, Sequence[float]],
    ) -> None:
        parameters = {column: (_MIN_MAX, *bounds, 0.0) for column, bounds in ranges.items()}
        for column, (median, scale) in skew_parameters.items():
            parameters[column] = _ASINH, median, scale, math.asinh(max(-1e300, min(median / scale, 1e300)))
        self._parameters_by_column = dict(sorted(parameters.items()))
        self._column_indices = np.array([*self._parameters_by_column], dtype=np.int64)
        self._parameter_table = np.array([*self._parameters_by_column.values()], dtype=np.float64)
        self._text_transforms = [
            (start_column, np.array(weights), layout.get_feature_at_column(start_column).tfidf)
            for start_column, weights in idf.items()
        ]

    def apply(self, matrix: Matrix) -> Matrix:
        """Transform the finite `matrix`, in place unless it is dense and has text columns, and return the result."""
        if isinstance(matrix, np.ndarray):
            if not self._text_transforms:
                _transform_dense(matrix, self._column_indices, self._parameter_table)
                return matrix
            matrix = csr_array(matrix)
        if self._parameters_by_column:
            _transform_sparse(matrix.data, matrix.indices, self._column_indices, self._parameter_table)
        for start_column, idf, tfidf in self._text_transforms:
            csr_arrays = matrix.data, matrix.indices, matrix.indptr
            text.apply_tfidf(
                *csr_arrays, start_column, idf, tfidf.binary, tfidf.sublinear_tf, _NORM_CODES[tfidf.norm]
            )
        if np.count_nonzero(matrix.data) < len(matrix.data):
            matrix.eliminate_zeros()
        return matrix

    def invert(self, column_index: int, values: Floats) -> Floats:
        kind, first, second, shift = self._parameters_by_column.get(column_index, (_IDENTITY, 0.0, 0.0, 0.0))
        if kind == _ASINH:
            # Return exactly 0, without rounding error.
            return np.where(values == 0, 0.0, first + second * np.sinh(values - shift))
        return first + (second - first) * values if kind == _MIN_MAX else values
