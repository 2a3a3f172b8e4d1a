"""Choose a dataset's `Split` from the `split`, `group` and `time` options and from the data."""

from dataclasses import replace
from datetime import date, datetime
from typing import Any, get_args

import numpy as np
from scipy.sparse import coo_array

from margrave.arrays import Array, Floats, Indices
from margrave.choices import SplitChoice
from margrave.dataset.dataset import Dataset
from margrave.dataset.duplicates import find_copies
from margrave.dataset.labels import to_per_row_array
from margrave.dataset.options import DatasetOptions
from margrave.dataset.split import REQUESTED, Split, encode_groups
from margrave.dataset.splits import resolve_split
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.parsing.dates import to_timestamp


def resolve_split_kind(split: Any, group: Any, time: Any) -> SplitChoice:
    """Validate the three options together. Return `split`, or the kind that `group` or `time` implies."""
    if not isinstance(split, str) or split not in get_args(SplitChoice):
        raise InputError(f"split must be auto, shuffle, group or time, not {format_value(split)}.")
    if group is not None and time is not None:
        raise InputError("--group and --time select different splits. Pass only one of them.")
    implied_kind: Any = "group" if group is not None else "time" if time is not None else split
    if split not in ("auto", implied_kind):
        raise InputError(f"--{implied_kind} conflicts with --split {split}. Remove one of them.")
    return implied_kind


def create_time_split(times: Floats, column: str | None) -> Split:
    """Return the split that the `time` option requests. Rows without a time are never validated."""
    finite_times = times[np.isfinite(times)]
    if not len(finite_times) or not np.ptp(finite_times):
        subject = "The time" if column is None else f"The --time column {format_value(column)}"
        raise InputError(f"{subject} has fewer than two distinct values, so it cannot order the rows.")
    return Split("time", column, REQUESTED, times=np.where(np.isfinite(times), times, finite_times.min()))


def _to_times(values: Array) -> Floats:
    """Convert numbers, datetime64 values, date objects or ISO 8601 strings to floats, with NaN if missing."""
    try:
        if values.dtype.kind == "O":
            # value != value is true for NaN and NaT.
            values = np.array([_to_time(None if value != value else value) for value in values.tolist()])
        if values.dtype.kind in "US":
            values = values.astype("datetime64[us]")
        if values.dtype.kind in "mM":
            return np.where(np.isnat(values), np.nan, values.astype(np.int64))
        return values.astype(np.float64)
    except TypeError, ValueError:
        raise InputError(
            "time must be a column, or an array of numbers, dates or ISO 8601 strings."
        ) from None


def _to_time(value: Any) -> float:
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    return np.nan if value is None else to_timestamp(value) if isinstance(value, date) else float(value)


def create_split_from_array(
    options: DatasetOptions, keep_mask: Array, column: str | None = None
) -> Split | None:
    """Return the split for an array passed as `group` or `time`, or None if neither is set."""
    if options.group is not None:
        groups = to_per_row_array(options.group, len(keep_mask), "group")[keep_mask]
        return Split("group", column, REQUESTED, groups=encode_groups(groups))
    if options.time is not None:
        times = to_per_row_array(options.time, len(keep_mask), "time")[keep_mask]
        return create_time_split(_to_times(times), column)
    return None


def _merge_groups(first: Indices, second: Indices) -> Indices:
    """Return the finest groups in which rows that share a code in `first` or in `second` are together."""
    from scipy.sparse.csgraph import connected_components

    offset = first.max() + 1
    graph = coo_array((np.ones(len(first)), (first, offset + second)), shape=(offset + second.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][first].astype(np.int64)


def _group_copies(dataset: Dataset, split: Split | None) -> Split | None:
    """Return `split` with any copied rows of `dataset` added to its groups."""
    if (copies := find_copies(dataset)) is None:
        return split
    groups, copy_count = copies
    if split is None:
        return Split("group", reason=f"{copy_count:,} of {len(groups):,} rows are copies", groups=groups)
    if split.groups is not None:
        groups = _merge_groups(split.groups, groups)
        # Copies across identifiers can chain most rows into one group, which no fold could hold.
        if np.bincount(groups).max() > len(groups) / 2:
            return split
    return replace(split, groups=groups)


def attach_split(dataset: Dataset, options: DatasetOptions, split: Split | None) -> Dataset:
    """Return `dataset` with its split. `split` is the one by a requested or detected column, if any."""
    if options.split == "shuffle":
        return replace(dataset, split=Split("shuffle", reason=REQUESTED))
    if split is None and options.split == "time":
        raise InputError("--split time found no event time. Choose a column with --time.")
    if options.group is None:
        split = _group_copies(dataset, split)
    if split is None and options.split == "group":
        raise InputError(
            "--split group found no repeating identifier or copied rows. Choose a column with --group."
        )
    split = split or Split("shuffle", reason="no event time, repeating identifier or copied rows found")
    return resolve_split(replace(dataset, split=split))
