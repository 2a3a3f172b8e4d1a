"""Find a table's target, weight, group, time and dropped columns, and parse its weights and groups."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from margrave.arrays import Array, Floats
from margrave.dataset.labels import to_per_row_array
from margrave.dataset.options import DatasetOptions, is_column_selector
from margrave.errors import InputError
from margrave.formatting import format_list, format_value
from margrave.io.frames import FrameSource, to_series
from margrave.io.numeric_columns import NumericColumnParser, factorize, to_string_series
from margrave.io.table import Table, TableSource
from margrave.parsing.normalization import DEFAULT_TARGET_NAMES, normalize_category, normalize_name

_MIN_ROWS_FOR_TARGET_MATCH = 30


class ColumnRoles(NamedTuple):
    """The columns that the options select, resolved to the table's column names."""

    target: str | None
    weight: str | None
    group: str | None
    time: str | None
    drop: set[str]
    # Maps a column name to the option that sets its type.
    type_overrides: dict[str, str]


def resolve_column_roles(source: TableSource, options: DatasetOptions) -> ColumnRoles:
    target = find_target_column(source, options.target)
    if target is None and options.target is None and options.task != "novelty":
        raise build_missing_target_error(source)
    target = target or _find_matching_column(options.target, source, _get_target_candidates(source))
    weight = source.resolve_column(options.weight, "--weight") if is_column_selector(options.weight) else None
    group = (
        source.resolve_column(options.group, "--group")
        if is_column_selector(options.group)
        else _find_matching_column(options.group, source)
    )
    time = (
        source.resolve_column(options.time, "--time")
        if is_column_selector(options.time)
        else _find_matching_column(options.time, source)
    )
    roles = ColumnRoles(
        target,
        weight,
        group,
        time,
        drop={source.resolve_column(column, "--drop") for column in options.drop},
        type_overrides=_resolve_type_overrides(source, options),
    )
    if target is not None and target in {roles.weight, *roles.drop}:
        raise InputError(
            f"{format_value(target)} is the target, so it cannot also be --drop or --weight. Choose another column."
        )
    if roles.time is not None and roles.time in (target, weight):
        raise InputError(
            f"{format_value(roles.time)} is the target or --weight, so it cannot also be --time. Choose another column."
        )
    return roles


def _resolve_type_overrides(source: TableSource, options: DatasetOptions) -> dict[str, str]:
    type_overrides: dict[str, str] = {}
    for option, columns in options.columns_by_type.items():
        for column in columns:
            name = source.resolve_column(column, f"--{option}")
            if type_overrides.setdefault(name, option) != option:
                raise InputError(
                    f"{format_value(name)} cannot be both --{type_overrides[name]} and --{option}. Choose one."
                )
    return type_overrides


def is_libsvm_label(target: Any) -> bool:
    """Return whether `target` selects the label field of a LIBSVM file."""
    return target is None or (
        is_column_selector(target) and normalize_name(target) in (*DEFAULT_TARGET_NAMES, "1")
    )


def find_target_column(source: TableSource, target: Any) -> str | None:
    """Return the column that `target` selects or, if it is None, the one named target, label or class."""
    if is_column_selector(target):
        return source.resolve_column(target, "--target")
    matches = (
        [name for name in source.names if normalize_name(name) in DEFAULT_TARGET_NAMES]
        if target is None
        else []
    )
    if len(matches) > 1:
        raise InputError(f"{source.origin} has the columns {format_list(matches)}. Choose one with --target.")
    return matches[0] if matches else None


def build_missing_target_error(source: TableSource, training_target: str | None = None) -> InputError:
    """Return the error for a table with no target column. `training_target` is that of the evaluated model."""
    if training_target is not None:
        return InputError(
            f"{source.origin} lacks the model's target, {format_value(training_target)}. "
            f"Add that column, or choose one with --target. The columns are {format_list(source.names, 30)}."
        )
    return InputError(
        f"{source.origin} has no column called target, label or class. Choose one with --target: its name, "
        f"its number or 'last'. The columns are {format_list(source.names, 30)}."
    )


def _get_target_candidates(source: TableSource) -> list[str]:
    """Return the columns to compare with a target array. With few rows, any column could match by chance."""
    has_enough_rows = isinstance(source, FrameSource) and len(source.table) >= _MIN_ROWS_FOR_TARGET_MATCH
    if has_enough_rows and source.has_header and len(source.names) > 1:
        return list(source.names)
    return [name for name in source.names if normalize_name(name) in DEFAULT_TARGET_NAMES]


def _find_matching_column(
    data: Any, source: TableSource, fallback_candidates: Collection[str] = ()
) -> str | None:
    """Return "y" if `data` is frame["y"] or frame[["y"]] of the source frame, so that "y" is not a feature.

    If `data` has no matching name, it is compared with the columns in `fallback_candidates`.
    """
    if data is None or not isinstance(source, FrameSource):
        return None
    is_frame = isinstance(data, pl.DataFrame) or (hasattr(data, "iloc") and data.ndim == 2)
    if is_frame and len(data.columns) == 1:
        data = data[data.columns[0]]
    if str(getattr(data, "name", None)) in source.names:
        candidates = [str(data.name)]
    elif candidates := list(fallback_candidates):
        data = to_per_row_array(data, len(source.table), "target")
    else:
        return None
    values = to_series(data)
    return next((name for name in candidates if source.table.get_column(name).equals(values)), None)


def parse_weight_column(table: Table, name: str, number_parser: NumericColumnParser) -> Floats:
    weights = number_parser.parse_strict(table, [name], "Correct the cell")[name]
    if (invalid_mask := ~(weights >= 0)).any():
        raise table.build_cell_error(
            int(invalid_mask.argmax()), name, "is not a weight. Every row needs a weight of 0 or more"
        )
    return np.array(weights)


def parse_group_column(table: Table, name: str) -> Array:
    """Return a group index for each row. Rows with a missing group value form one group."""
    unique_values, codes = factorize(to_string_series(table.get_column(name)))
    return np.unique([*map(normalize_category, unique_values.to_list()), ""], return_inverse=True)[1][codes]
