"""Conversion of encoded rows to axis coordinates and to formatted values of the original features."""

from datetime import timedelta
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from margrave.arrays import Array, Floats, Matrix, to_dense
from margrave.encoding import Feature
from margrave.model import Encoder
from margrave.parsing.dates import EPOCH, SECONDS_PER_DAY
from margrave.report import plotting
from margrave.report.formatting import format_number, sanitize_text

_DATE_TICK_COUNT = 3


def get_levels(feature: Feature) -> tuple[object, ...]:
    """Return the levels of a categorical or boolean feature; empty for other types."""
    return (False, True) if feature.type == "boolean" else feature.categories


def is_plottable(feature: Feature) -> bool:
    """Return whether the feature's values map to coordinates on a single axis."""
    return feature.type in ("number", "boolean", "category") or "trend" in feature.parts


def get_full_column_slice(encoder: Encoder, feature_index: int) -> slice:
    """Return the feature's encoded columns, including its missing-value indicator and its interval."""
    first_column = int(encoder.layout.column_offsets[feature_index])
    return slice(first_column, first_column + encoder.features[feature_index].width)


def get_feature_coordinates(encoder: Encoder, feature_index: int, matrix: Matrix) -> Floats:
    """Return each row's encoded number, date trend or category index; NaN for a category with no column."""
    feature = encoder.features[feature_index]
    values = to_dense(matrix[:, encoder.layout.get_column_slice(feature_index)])
    if feature.type != "category":
        return values[:, 0]
    return np.where(values.any(axis=1), values.argmax(axis=1), np.nan)


def get_missing_mask(encoder: Encoder, feature_index: int, matrix: Matrix) -> Array:
    """Return which rows lack the feature; all False if it has no missing-value indicator."""
    if not encoder.features[feature_index].indicator:
        return np.zeros(matrix.shape[0], bool)
    return to_dense(matrix[:, [encoder.layout.get_column_slice(feature_index).stop]])[:, 0] == 1


def decode_interval_days(encoder: Encoder, feature_index: int, matrix: Matrix) -> Floats:
    """Return each row's days since the feature's `reference`."""
    column = get_full_column_slice(encoder, feature_index).stop - 1
    return encoder.inverse_transform_column(column, to_dense(matrix[:, [column]])[:, 0]) / SECONDS_PER_DAY


def _decode_coordinates(encoder: Encoder, feature_index: int, coordinates: Floats) -> Floats:
    return encoder.inverse_transform_column(int(encoder.layout.column_offsets[feature_index]), coordinates)


def _format_date(seconds: float) -> str:
    return (EPOCH + timedelta(seconds=round(seconds))).strftime("%Y-%m-%d")


def format_feature_value(encoder: Encoder, feature_index: int, row: Matrix) -> str | None:
    """Format the feature's value in `row`. Return None for a text, a vector or a time of day."""
    feature = encoder.features[feature_index]
    if get_missing_mask(encoder, feature_index, row)[0]:
        return "missing"
    if not is_plottable(feature):
        return None
    coordinates = get_feature_coordinates(encoder, feature_index, row)
    if levels := get_levels(feature):
        return "other" if np.isnan(coordinates[0]) else sanitize_text(levels[round(coordinates[0])], 24)
    value = float(_decode_coordinates(encoder, feature_index, coordinates)[0])
    if feature.reference is not None:
        days = decode_interval_days(encoder, feature_index, row)[0]
        return f"{_format_date(value)} ({sanitize_text(feature.reference, 24)} {round(days, 2):+g} d)"
    return _format_date(value) if feature.type == "date" else format_number(value)


def set_original_unit_ticks(
    axis: Any, encoder: Encoder, feature_index: int, limits: tuple[float, float]
) -> None:
    """Label the ticks of a date or skew-transformed feature in its original units."""
    if encoder.features[feature_index].type == "date":
        ticks = np.linspace(max(limits[0], 0), min(limits[1], 1), 2 * _DATE_TICK_COUNT + 1)[1::2]
        axis.set_ticks(
            ticks, [_format_date(seconds) for seconds in _decode_coordinates(encoder, feature_index, ticks)]
        )
    elif int(encoder.layout.column_offsets[feature_index]) in encoder.skewed:
        coordinates = np.linspace(*limits, 1000)
        values = _decode_coordinates(encoder, feature_index, coordinates)
        tick_values = _decode_coordinates(
            encoder, feature_index, np.asarray(MaxNLocator(6).tick_values(*limits))
        )
        rounded_ticks = [
            value
            for value in {float(f"{value:.2g}") for value in tick_values}
            if values[0] <= value <= values[-1]
        ]
        axis.set_ticks(
            np.interp(rounded_ticks, values, coordinates), [format_number(value) for value in rounded_ticks]
        )


def configure_axis(axis: Any, feature: Feature, coordinates: Floats) -> tuple[float, float]:
    """Set the limits, label and category ticks of `axis` for `coordinates`, and return the limits."""
    if levels := get_levels(feature):
        plotting.set_tick_labels(axis, np.arange(len(levels)), levels)
    limits = (-0.5, len(levels) - 0.5) if levels else plotting.compute_axis_limits(coordinates)
    axis.axes.set(
        **{f"{axis.axis_name}lim": limits, f"{axis.axis_name}label": sanitize_text(feature.name, 48)}
    )
    return limits
