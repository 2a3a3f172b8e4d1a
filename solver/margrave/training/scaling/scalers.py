"""Fit the feature scaler, and compute `gamma="scale"` for the scaled data."""

import numpy as np

from margrave.arrays import Array, Floats
from margrave.choices import ScaleChoice
from margrave.encoding.layout import FeatureLayout
from margrave.errors import InputError
from margrave.model import Scaler
from margrave.training.scaling.column_statistics import ColumnStatistics

_MIN_RANGE = 1e-150
# Data with at least this many columns and a lower density than this is sparse: a zero means "absent".
_MIN_SPARSE_COLUMN_COUNT, _MAX_SPARSE_DENSITY = 32, 0.25
# A column with a lower nonzero fraction is rare. If most columns are rare, the data is treated as a bag of
# words.
_RARE_DENSITY = 0.02
# A column has a larger unit if the RMS of its nonzeros exceeds the median RMS by this ratio, and its variance
# exceeds this fraction of the total variance of the typical columns.
_LARGE_MAGNITUDE_RATIO, _MIN_VARIANCE_FRACTION = 3, 0.1
# It has a smaller unit if its RMS is below the median by this ratio. The ratio is larger for a bag of words,
# because IDF strongly downweights frequent terms.
_SMALL_MAGNITUDE_RATIO, _SMALL_MAGNITUDE_RATIO_FOR_TEXT = 10, 100
_MIN_VARIANCE_DIVISOR = 4
# A feature is near-constant if a smaller fraction of the rows than this differs from its median.
_NEAR_CONSTANT_FRACTION = 0.15
# The lower bound on its squared distance is 1, clipped to these fractions of the total scaled variance.
_MIN_DISTANCE_FRACTION, _MAX_DISTANCE_FRACTION = 0.1, 0.25


def _check_variance_underflow(statistics: ColumnStatistics, check_mask: Array | bool) -> None:
    ranges = statistics.maximum - statistics.minimum
    if (underflow_mask := check_mask & (ranges > 0) & (ranges < _MIN_RANGE)).any():
        raise InputError(
            f"column {underflow_mask.argmax()} varies so little that its variance underflows; rescale it"
        )


def _compute_reciprocals(divisors: Floats, mask: Array) -> Floats:
    """Return 1 / `divisors` where `mask` is set and the divisor is positive, and 1 elsewhere."""
    return np.divide(1, divisors, out=np.ones(len(divisors)), where=mask & (divisors > 0))


def _fit_standard_scaler(statistics: ColumnStatistics, scale_mask: Array) -> Scaler:
    _check_variance_underflow(statistics, scale_mask)
    return Scaler(
        "standard",
        statistics.mean * scale_mask,
        _compute_reciprocals(np.sqrt(statistics.variance), scale_mask),
    )


def _fit_minmax_scaler(statistics: ColumnStatistics) -> Scaler:
    half_range = (statistics.maximum - statistics.minimum) / 2
    # A constant column gets scale 0, which removes it, as svm-scale does.
    return Scaler(
        "minmax",
        statistics.minimum + half_range,
        _compute_reciprocals(half_range, half_range > 0) * (half_range > 0),
    )


def _fit_sparse_scaler(statistics: ColumnStatistics, numeric_mask: Array) -> Scaler:
    """Fit a scaler to sparse data. Columns that share a unit, such as word counts or pixels, are not scaled.

    Standardizing them would amplify the rare columns.
    """
    density, variance = statistics.nonzero_fraction, statistics.variance
    nonzero_mask = numeric_mask & (density > 0)
    rms = np.hypot(np.sqrt(variance), statistics.mean)
    nonzero_rms = rms * _compute_reciprocals(np.sqrt(density), nonzero_mask)  # over the nonzero entries only
    median_rms = float(np.median(nonzero_rms[nonzero_mask]))
    is_bag_of_words = np.median(density[nonzero_mask]) < _RARE_DENSITY
    small_ratio = _SMALL_MAGNITUDE_RATIO_FOR_TEXT if is_bag_of_words else _SMALL_MAGNITUDE_RATIO
    large_mask = nonzero_mask & (nonzero_rms > _LARGE_MAGNITUDE_RATIO * median_rms)
    small_mask = nonzero_mask & (nonzero_rms < median_rms / small_ratio) & (density > _RARE_DENSITY)
    typical_variance = variance[nonzero_mask & ~large_mask & ~small_mask].sum()
    scale_mask = ~statistics.binary_mask & (
        small_mask | (large_mask & (variance > _MIN_VARIANCE_FRACTION * typical_variance))
    )
    if not scale_mask.any():
        return Scaler.make_identity(len(nonzero_rms))
    if not is_bag_of_words:
        scale_mask = nonzero_mask & ~statistics.binary_mask
    _check_variance_underflow(statistics, scale_mask)
    divisors = np.where(density < _RARE_DENSITY, np.sqrt(_RARE_DENSITY) * nonzero_rms, np.sqrt(variance))
    # Limit the total variance of the rescaled columns to that of the word columns.
    if is_bag_of_words:
        divisors *= np.sqrt(max(int(scale_mask.sum()), _MIN_VARIANCE_DIVISOR) / (typical_variance or 1))
    return Scaler(
        "standard",
        statistics.mean * (scale_mask & (density > 0.5)),
        _compute_reciprocals(divisors, scale_mask),
    )


def _fit_auto_scaler(statistics: ColumnStatistics, layout: FeatureLayout) -> Scaler:
    numeric_mask = np.ones(layout.width, bool)
    for span in layout.get_column_slices("category", "date", "text", "vector"):
        numeric_mask[span] = False
    scale_mask = numeric_mask & ~statistics.binary_mask
    # Cyclic date features are not scaled: standardizing over a few weeks would make the next month an
    # outlier.
    trend_indices = [
        layout.column_offsets[index]
        for index, feature in layout.get_features_of_type("date")
        if "trend" in feature.parts
    ]
    if (
        numeric_mask.sum() >= _MIN_SPARSE_COLUMN_COUNT
        and statistics.nonzero_fraction[scale_mask].sum() < _MAX_SPARSE_DENSITY * scale_mask.sum()
    ):
        if (scaler := _fit_sparse_scaler(statistics, numeric_mask)).method == "none" and not trend_indices:
            return scaler
        reciprocal_stds = _compute_reciprocals(np.sqrt(statistics.variance), ~numeric_mask)
        scaler.scale[trend_indices] = reciprocal_stds[trend_indices]
        return scaler._replace(method="standard")
    scale_mask[trend_indices] = True
    return (
        _fit_standard_scaler(statistics, scale_mask)
        if scale_mask.any()
        else Scaler.make_identity(layout.width)
    )


def _scale_feature_blocks(scaler: Scaler, statistics: ColumnStatistics, layout: FeatureLayout) -> Scaler:
    """Scale all columns of each text or vector feature by one factor, which preserves relative distances.

    The blocks' total variance then equals that of the other features, with each block's variance clipped to
    between 1 and its column count.
    """
    spans, (method, offset, scale) = layout.get_column_slices("text", "vector"), scaler
    variance = statistics.variance * scale**2
    for span in spans:
        variance[span] = 0.0
    variance_per_block = variance.sum() / len(spans)
    for (_, feature), span in zip(layout.block_features, spans, strict=True):
        # a text vector has unit norm
        block_variance = statistics.variance[span].sum() if feature.type == "vector" else 1.0
        offset[span] = 0.0
        scale[span] = (
            np.sqrt(np.clip(variance_per_block, 1, span.stop - span.start) / block_variance)
            if block_variance
            else 1.0
        )
    if method == "minmax":
        return scaler
    return scaler._replace(method="standard" if offset.any() or (scale != 1).any() else "none")


def limit_near_constant_features(
    scaler: Scaler, statistics: ColumnStatistics, layout: FeatureLayout
) -> Scaler:
    """Reduce the scale of numbers, dates and vectors that have one value, observed or imputed, in most rows.

    If a fraction p of the rows differs from that value, standardization puts them at a mean squared distance
    of 1 / p from all other rows, where a local kernel is near 0. That distance is multiplied by
    (p / _NEAR_CONSTANT_FRACTION)³, with a lower bound near 1, which is the distance in a 0/1 column.
    """
    fractions = statistics.off_median_fraction.copy()
    second_moments = (statistics.variance + (statistics.mean - statistics.median) ** 2) * scaler.scale**2
    total_variance = (statistics.variance * scaler.scale**2).sum()
    # An unscaled column of wide, sparse data qualifies only if its distance exceeds both the total variance and 1.
    mask = (scaler.scale != 1) | (
        ~statistics.binary_mask & (second_moments > max(total_variance, 1) * fractions)
    )
    for span in layout.get_column_slices("date", "vector"):  # the columns of one feature share a factor
        fractions[span], second_moments[span] = fractions[span].max(), second_moments[span].sum()
        mask[span] = True
    for span in layout.get_column_slices("text"):
        mask[span] = False
    mask &= (fractions > 0) & (fractions < _NEAR_CONSTANT_FRACTION) & (second_moments > 0)
    min_distance = np.clip(
        1, _MIN_DISTANCE_FRACTION * total_variance, _MAX_DISTANCE_FRACTION * total_variance
    )
    min_factors = min_distance * fractions[mask] / second_moments[mask]
    scale = scaler.scale.copy()
    scale[mask] *= np.sqrt(np.clip(min_factors, (fractions[mask] / _NEAR_CONSTANT_FRACTION) ** 3, 1))
    return scaler._replace(method="standard", scale=scale) if (scale != scaler.scale).any() else scaler


def fit_scaler(choice: ScaleChoice, statistics: ColumnStatistics, layout: FeatureLayout) -> Scaler:
    if choice == "none":
        return Scaler.make_identity(layout.width)
    if choice == "auto":
        scaler = _fit_auto_scaler(statistics, layout)
    elif choice == "minmax":
        scaler = _fit_minmax_scaler(statistics)
    else:
        scaler = _fit_standard_scaler(statistics, np.ones(layout.width, bool))
    return _scale_feature_blocks(scaler, statistics, layout) if layout.block_features else scaler


def compute_scale_gamma(statistics: ColumnStatistics, scaler: Scaler, zero_column_count: int) -> float:
    """Return scikit-learn's 1 / (n_features * X.var()) for the scaled rows plus `zero_column_count` zero columns.

    If `statistics.mean_absolute_deviation` is set (Laplacian kernel), return 1 / (mean L1 distance from the
    mean row).
    """
    if statistics.mean_absolute_deviation is not None:
        distance = float(statistics.mean_absolute_deviation @ np.abs(scaler.scale))
        return 1 / distance if distance > _MIN_RANGE else 1.0
    means = (statistics.mean - scaler.offset) * scaler.scale
    overall_mean = means.sum() / (len(means) + zero_column_count)
    total_variance = float(
        (statistics.variance * scaler.scale**2 + (means - overall_mean) ** 2).sum()
        + zero_column_count * overall_mean**2
    )
    if total_variance > _MIN_RANGE**2:
        return 1 / total_variance
    _check_variance_underflow(statistics, True)
    return 1.0
