"""Load training data from a file, a data frame or an array."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, cast, get_args

import numpy as np
from scipy.sparse import issparse

from margrave.arrays import Array
from margrave.dataset.array_loading import build_dataset_from_array, build_dataset_from_matrix
from margrave.dataset.dataset import Dataset
from margrave.dataset.options import DatasetOptions, is_column_selector
from margrave.dataset.split_selection import resolve_split_kind
from margrave.encoding import Encoder
from margrave.encoding.sparse_rows import to_canonical_csr
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.io.options import ReadOptions
from margrave.model.parts import Task

ColumnSelection = str | int | Iterable[str | int]


def load_dataset(
    data: Any,
    target: Any = None,
    *,
    task: str | None = None,
    weight: Any = None,
    split: str = "auto",
    group: Any = None,
    time: Any = None,
    drop: ColumnSelection = (),
    categorical: ColumnSelection = (),
    numeric: ColumnSelection = (),
    text: ColumnSelection = (),
    date: ColumnSelection = (),
    reading: ReadOptions | None = None,
) -> Dataset:
    """Read and encode training data.

    `target`, `weight`, `group` and `time` are each a column or an array. `categorical`, `numeric`, `text` and
    `date` set the type of the given columns, which also prevents their automatic exclusion.
    """
    if task is not None and task not in get_args(Task):
        raise InputError(f"task must be classify, regress or novelty, not {format_value(task)}.")
    type_options = {"categorical": categorical, "numeric": numeric, "text": text, "date": date}
    columns_by_type = {option: to_column_list(columns) for option, columns in type_options.items()}
    reading = reading or ReadOptions()
    options = DatasetOptions(
        resolve_target(target),
        cast("Task | None", task),
        weight,
        group,
        to_column_list(drop),
        columns_by_type,
        reading,
        resolve_split_kind(split, group, time),
        time,
    )
    if issparse(data):
        encoder, matrix = Encoder.create_sparse(to_canonical_csr(data))
        return build_dataset_from_matrix(matrix, encoder, options)
    if not is_table(data):
        data = _to_2d_array(data)
        if data.dtype.kind in "biuf" and not options.referenced_columns:
            return build_dataset_from_array(data, options)
    from margrave.dataset.table_loading import load_table_or_file

    return load_table_or_file(data, options)


def resolve_target(target: Any) -> Any:
    """Load `target` if it is the path of a .npy file; otherwise return it unchanged."""
    if not isinstance(target, str | os.PathLike) or not os.fspath(target).endswith(".npy"):
        return target
    from margrave.io.frames import ArraySource
    from margrave.io.source import open_data

    with open_data(target) as source:
        if not isinstance(source, ArraySource):
            raise InputError(f"{source.origin} is not an array. Save the targets with numpy.save.")
        return source.array


def to_column_list(columns: Any) -> list[str | int]:
    if columns is None:
        return []
    return list(columns) if isinstance(columns, Iterable) and not is_column_selector(columns) else [columns]


def is_table(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping)
    return isinstance(data, str | os.PathLike | Mapping) or hasattr(type(data), "columns")


def _to_2d_array(data: Any) -> Array:
    if isinstance(data, list | tuple) and data and isinstance(data[0], str):
        # A fixed-width string dtype would pad every element to the longest.
        data = np.array(data, dtype=object)
    try:
        array = np.asarray(data) if not np.ma.is_masked(data) else data.astype(np.float64).filled(np.nan)
    except ValueError:
        raise InputError("The rows differ in length. Every row needs the same number of values.") from None
    if array.ndim == 1 and array.dtype.kind in "OUT" and all(isinstance(cell, str) for cell in array[:100]):
        array = array[:, None]  # A single text column.
    if array.ndim != 2 or array.dtype.kind not in "biufOUST":
        raise InputError(
            f"The data has shape {array.shape} and dtype {array.dtype}. Pass a path, a data frame, or real numbers "
            "of shape (rows, features); for one feature, use x.reshape(-1, 1)."
        )
    return array
