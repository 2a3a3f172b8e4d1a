"""Detection of a feature or regression target whose unit differs between two models' training data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from margrave.arrays import Floats
from margrave.formatting import format_value
from margrave.model import Model
from margrave.model.parts import Score
from margrave.parsing.normalization import normalize_name
from margrave.publishing.stored_rows import PairedPredictions

# Miles to kilometers is 1.61. A shift changes the magnitude but not the dispersion, so both must change.
_MIN_MAGNITUDE_RATIO, _MIN_DISPERSION_RATIO = 1.5, 1.3
# Over time, seasons, counters and growth widen a range as a change of unit would.
_MIN_TIME_SERIES_RATIO = 3
# The quantiles of a count with few nonzero values jump between them, so it needs a larger ratio.
_MIN_DISCRETE_RATIO, _MIN_CONTINUOUS_VALUES = 5, 4
# The gap between the ranges, relative to the wider one, that indicates an offset such as Celsius to Kelvin.
# The consecutive windows of a counter have no gap.
_MIN_RELATIVE_GAP = 3
_MIN_Z_SCORE, _ZERO_TOLERANCE = 4.5, 1e-5
_QUANTILES = np.linspace(0.05, 0.95, 11)
_MAX_REPORTED_FEATURES = 3
_ADVICE = "Check its unit in the training data."


class _Histogram(NamedTuple):
    edges: Floats  # two per quantile, in the feature's original unit
    counts: Floats
    imputed_mean: float


def _get_histograms(model: Model) -> dict[str, tuple[str, _Histogram]]:
    """Return the name and the stored histogram of each numeric feature, by normalized name."""
    encoder, distributions, histograms = model.encoder, model.distributions, {}
    if distributions is None:
        return {}
    for feature_index, edges, counts in zip(
        distributions.features.astype(int).tolist(), distributions.edges, distributions.counts, strict=True
    ):
        if (feature := encoder.features[feature_index]).type == "number":
            column_index = encoder.layout.get_column_slice(feature_index).start
            # A skewed column is imputed with its median, which is stable.
            imputed_mean = (
                0.0 if column_index in encoder.skewed else (encoder.fills or {}).get(column_index, 0.0)
            )
            histogram = _Histogram(
                encoder.inverse_transform_column(column_index, edges), counts, imputed_mean
            )
            histograms[normalize_name(feature.name)] = feature.name, histogram
    return histograms


def _compute_max_z_score(live: _Histogram, new: _Histogram) -> float:
    """Return the largest standardized difference between the CDFs, without zeros and imputed values.

    A change of unit preserves zeros, whereas drift may change their frequency. An imputed mean varies with
    outliers.
    """
    all_edges, min_cdfs, max_cdfs, totals = np.append(live.edges, new.edges), [], [], []
    for edges, counts, imputed_mean in live, new:
        is_zero_edge = abs(edges) <= _ZERO_TOLERANCE * abs(edges).max()
        for edge_mask in is_zero_edge, np.isclose(edges, imputed_mean, _ZERO_TOLERANCE, 0):
            counts = counts * ~np.r_[False, edge_mask[:-1] & edge_mask[1:], False]
        totals.append(max(counts.sum(), 1))
        # Beyond the outer edges, only bounds are known.
        cdf = counts.cumsum()[:-1] / totals[-1]
        min_cdfs.append(np.interp(all_edges, edges, cdf, left=0))
        max_cdfs.append(np.interp(all_edges, edges, cdf, right=1))
    differences = np.maximum(min_cdfs[0] - max_cdfs[1], min_cdfs[1] - max_cdfs[0])
    pooled_cdf = np.average(min_cdfs, axis=0, weights=totals).clip(0.01, 0.99)
    variances = pooled_cdf * (1 - pooled_cdf) * (1 / totals[0] + 1 / totals[1])
    return float((differences / np.sqrt(variances)).max())


def _describe_unit_change(
    live: Floats, new: Floats, min_magnitude_ratio: float, dispersion_ratio: float | None = None
) -> str | None:
    """Return the figures if the sorted quantiles `live` and `new` differ as after a change of unit.

    `dispersion_ratio` defaults to the ratio of the quantiles' standard deviations.
    """
    if not (live.any() and new.any()):
        return None
    ranges = f"from {new[0]:.4g} to {new[-1]:.4g}, against the live model's {live[0]:.4g} to {live[-1]:.4g}"
    magnitude_ratio = abs(new).sum() / abs(live).sum()
    with np.errstate(all="ignore"):
        dispersion_ratio = dispersion_ratio or new.std() / live.std()
        direction = 1 if magnitude_ratio > 1 else -1
        if (
            magnitude_ratio**direction >= min_magnitude_ratio
            and dispersion_ratio**direction >= _MIN_DISPERSION_RATIO
        ):
            return f"{ranges}: a factor of {magnitude_ratio:.3g}"
    gap, width = max(new[0] - live[-1], live[0] - new[-1]), max(np.ptp(live), np.ptp(new))
    is_constant = width <= _ZERO_TOLERANCE * abs(live).max()
    return ranges if gap > _MIN_RELATIVE_GAP * width and not is_constant else None


def _find_feature_unit_changes(live: Model, new: Model, min_magnitude_ratio: float) -> Iterator[str]:
    live_histograms = _get_histograms(live)
    for key, (name, histogram) in _get_histograms(new).items():
        if key not in live_histograms:
            continue
        _, live_histogram = live_histograms[key]
        # The midpoint of a pair of edges is the quantile that they bracket.
        live_quantiles, quantiles = (
            _round_zeros(edges.reshape(-1, 2).mean(axis=1))
            for edges in (live_histogram.edges, histogram.edges)
        )
        value_count = min(np.count_nonzero(np.unique(values)) for values in (live_quantiles, quantiles))
        min_ratio = _MIN_DISCRETE_RATIO if value_count < _MIN_CONTINUOUS_VALUES else min_magnitude_ratio
        change = _describe_unit_change(live_quantiles, quantiles, min_ratio)
        if change and _compute_max_z_score(live_histogram, histogram) > _MIN_Z_SCORE:
            yield f"The new model's feature {format_value(name)} mostly ranges {change}. {_ADVICE}"


def _round_zeros(values: Floats) -> Floats:
    return np.where(abs(values) > max(_ZERO_TOLERANCE * abs(values).max(), 1e-200), values, 0.0)


def find_unit_changes(live: Model, new: Model, paired: PairedPredictions | None) -> list[str]:
    """Return a message for the first features that changed unit or, if none did, for the target."""
    is_time_series = new.summary.validation is not None and new.summary.validation.split == "time"
    min_magnitude_ratio = _MIN_TIME_SERIES_RATIO if is_time_series else _MIN_MAGNITUDE_RATIO
    if messages := list(_find_feature_unit_changes(live, new, min_magnitude_ratio)):
        return messages[:_MAX_REPORTED_FEATURES]
    if new.task != "regress" or paired is None:
        return []
    # The RMSE baseline is the target's standard deviation. Unlike the predictions', it does not depend on the
    # regularization.
    live_std, new_std = (model.summary.scores.get("rmse", Score(None)).baseline for model in (live, new))
    change = _describe_unit_change(
        np.quantile(paired.live.outcomes, _QUANTILES),
        np.quantile(paired.new.outcomes, _QUANTILES),
        min_magnitude_ratio,
        np.float64(new_std / live_std) if live_std and new_std else None,
    )
    return [f"The new model's predictions mostly range {change}. Check the target's unit."] if change else []
