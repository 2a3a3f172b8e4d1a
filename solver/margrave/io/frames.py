"""Typed table sources: in-memory data frames, .npy arrays and Parquet files."""

import io
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from tokenize import TokenError
from typing import Any

import numpy as np
import polars as pl
from numpy.lib import format as npy

from margrave.arrays import Array
from margrave.errors import InputError
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.options import ReadOptions
from margrave.io.parquet import exclude_wide_decimals
from margrave.io.table import Table, TableSource, escape_column_name, make_unique_names
from margrave.parsing.normalization import cell_to_string, is_null_value

_NUMPY_SCALAR_TYPES = (np.number, np.bool_)
_DTYPES_BY_PYTHON_TYPES = (
    ({str}, pl.String),
    ({bool}, pl.Boolean),
    ({int}, pl.Int64),
    ({int, float}, pl.Float64),
)
_CELLS_PER_BATCH = 2**19
# polars cannot import these Arrow types, so they are converted through Python objects.
_UNSUPPORTED_ARROW_TYPE = re.compile(r"decimal256|tz=[+-]")
# Maps a pandas period frequency to a polars offset unit. pandas stores the number of periods since 1970.
_PERIOD_UNITS = {
    "Y-DEC": "y",
    "A-DEC": "y",
    "Q-DEC": "q",
    "M": "mo",
    "D": "d",
    "h": "h",
    "min": "m",
    "s": "s",
}


class FrameSource(TableSource):
    """An in-memory table."""

    has_types = True

    def __init__(self, table: Table, options: ReadOptions) -> None:
        super().__init__(table.origin, options)
        self.names = [name.lstrip() for name in table.frame.columns]
        self.table = table
        if not self.names:
            raise InputError(f"{table.origin} has no columns. Pass a table with at least one column.")

    def iter_batches(self, string_columns: Collection[str] = ()) -> Iterator[Table]:
        yield self.restore_empty_rows(self.table, is_last=True)


class ArraySource(FrameSource):
    """A .npy file. Its columns have no names."""

    has_header = False

    def __init__(self, content: bytes, origin: str, options: ReadOptions) -> None:
        self.array = parse_npy(content, origin)
        if self.array.ndim == 1 and not self.array.dtype.names:
            self.array = self.array[:, None]
        if self.array.ndim != 2 or self.array.dtype.kind not in "biufU":
            raise InputError(
                f"{origin} has shape {self.array.shape} and type {self.array.dtype}. "
                "Save a real-valued array of shape (rows, columns)."
            )
        super().__init__(replace(to_table(self.array), origin=origin), options)


def parse_npy(content: bytes, origin: str) -> Array:
    """Return the array in `content`. The header's shape is validated against its size before any allocation."""
    file = io.BytesIO(content)
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, is_fortran_order, dtype = read_header(file)
        if 0 in shape or not dtype.itemsize:
            raise ValueError("it is empty")
        flat_array = np.frombuffer(content, dtype, math.prod(shape), file.tell())
        return flat_array.reshape(shape, order="F" if is_fortran_order else "C")
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(
            f"{origin} cannot be read as an array ({error}). "
            "Save a numeric array with numpy.save; object arrays are not supported."
        ) from error


class ParquetSource(TableSource):
    has_types = True

    def __init__(self, scan: pl.LazyFrame, origin: str, options: ReadOptions) -> None:
        super().__init__(origin, options)
        self._scan = scan
        self.names = make_unique_names(self._scan.collect_schema().names())
        self._row_count = self._scan.select(pl.len()).collect().item()

    def iter_batches(self, string_columns: Collection[str] = ()) -> Iterator[Table]:
        batch_size = max(1024, _CELLS_PER_BATCH // max(1, len(self.names)))
        scan = self._build_scan()
        for start in range(0, max(self._row_count, 1), batch_size):
            yield self._build_table(scan.slice(start, batch_size).collect(), start)

    def read_all(self, string_columns: Collection[str] = ()) -> Table:
        return self._build_table(self._build_scan().collect(), 0)

    def _build_scan(self) -> pl.LazyFrame:
        unused_indices = {index for index, name in enumerate(self.names) if name in self.unused_columns}
        return exclude_wide_decimals(self._scan, self.origin, unused_indices)

    def _build_table(self, frame: pl.DataFrame, start: int) -> Table:
        if any(isinstance(dtype, pl.BaseExtension) for dtype in frame.dtypes):
            frame = pl.DataFrame([_unwrap_extension_type(column) for column in frame])
        frame.columns = list(map(escape_column_name, self.names))
        end = start + frame.height
        return Table(
            frame, np.arange(start, end) + 1, self.origin, "row", end / self._row_count if end else 1.0
        )


def _unwrap_extension_type(column: pl.Series) -> pl.Series:
    """Return the storage values of an Arrow extension column, or the start times of pandas periods."""
    if not isinstance(dtype := column.dtype, pl.BaseExtension):
        return column
    storage = column.ext.storage()
    is_period = dtype.ext_name() == "pandas.period"
    if not (unit := is_period and _PERIOD_UNITS.get(json.loads(dtype.ext_metadata() or "{}").get("freq"))):
        return storage
    period_start = pl.datetime(1970, 1, 1).dt.offset_by(pl.lit(storage).cast(pl.String) + unit)
    return pl.select(period_start.alias(column.name)).to_series()


def to_table(data: Any) -> Table:
    """Convert a polars, pandas or Arrow frame, an array, a mapping of columns or a list of row mappings."""
    if isinstance(data, pl.LazyFrame):
        check_polars_thread_pool()
        data = data.collect()
    if hasattr(data, "iloc") or isinstance(data, Mapping):
        named_columns = list(data.items())
    elif isinstance(data, np.ndarray):
        named_columns = [(f"x{index}", column) for index, column in enumerate(data.T)]
    elif isinstance(data, Sequence):
        if not all(isinstance(row, Mapping) for row in data):
            raise InputError("Some rows are mappings and some are not. Pass every row as a dict.")
        names = dict.fromkeys(name for row in data for name in row)
        named_columns = [(name, [row.get(name) for row in data]) for name in names]
    elif hasattr(data, "itercolumns"):
        named_columns = [
            (
                name,
                column.to_pylist() if _UNSUPPORTED_ARROW_TYPE.search(str(column.type)) else pl.Series(column),
            )
            for name, column in zip(data.column_names, data.itercolumns(), strict=True)
        ]
    else:
        frame = data if isinstance(data, pl.DataFrame) else pl.DataFrame(data)
        named_columns = [(column.name, column) for column in frame]
    columns = [to_series(values) for _, values in named_columns]
    if len({len(column) for column in columns}) > 1:
        raise InputError("The columns differ in length. Each must have one value per row.")
    escaped_names = map(escape_column_name, make_unique_names([name for name, _ in named_columns]))
    frame = pl.DataFrame([column.alias(name) for column, name in zip(columns, escaped_names, strict=True)])
    return Table(frame, np.arange(frame.height), "The data", "row")


def to_series(values: Any) -> pl.Series:
    """Convert `values` to a Series. Polars' own pandas conversion requires pyarrow and rejects mixed types."""
    if isinstance(values, pl.Series):
        return _unwrap_extension_type(values)
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        array = np.asarray(values)  # A 2-D array becomes a vector column.
        return pl.Series(
            np.ascontiguousarray(array, dtype=np.float64 if dtype.kind == "f" else dtype.newbyteorder("="))
        )
    # At nanosecond resolution, tolist returns integers.
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")
    if hasattr(dtype, "categories") and (labels := to_series(values.astype(object))).dtype == pl.String:
        return labels.cast(pl.Categorical)
    if hasattr(values, "isna"):
        cells = values.to_numpy(dtype=object, copy=True)
        cells[values.isna().to_numpy()] = None
        values = cells
    cells = values.tolist() if isinstance(values, np.ndarray) else list(values)
    if set(map(type, cells)) - {str, type(None)}:
        cells = [
            None if is_null_value(cell) else cell.item() if isinstance(cell, _NUMPY_SCALAR_TYPES) else cell
            for cell in cells
        ]
    non_null_count = sum(cell is not None for cell in cells)
    cell_types = set(map(type, cells)) - {type(None)}
    for python_types, polars_dtype in _DTYPES_BY_PYTHON_TYPES:
        if (
            cell_types <= python_types
            and (column := pl.Series(cells, dtype=polars_dtype, strict=False)).count() == non_null_count
        ):
            return column
    # As a string, a duration under 24 hours would parse as a time of day.
    if cell_types == {timedelta}:
        return pl.Series(cells, dtype=pl.Duration)
    if cell_types <= {list, tuple, np.ndarray} and (vectors := _to_vector_series(cells)) is not None:
        return vectors
    return pl.Series([cell_to_string(cell) for cell in cells], dtype=pl.String)


def _to_vector_series(cells: list[Any]) -> pl.Series | None:
    """Return an Array or List column of Float64, or None unless every non-null cell is flat and numeric."""
    try:
        arrays = [None if cell is None else np.asarray(_replace_none_with_nan(cell)) for cell in cells]
    except ValueError:
        return None
    non_null_arrays = [array for array in arrays if array is not None]
    if not all(array.ndim == 1 and array.dtype.kind in "biuf" for array in non_null_arrays):
        return None
    if (
        len(non_null_arrays) == len(arrays)
        and len(set(map(len, non_null_arrays))) == 1
        and len(non_null_arrays[0])
    ):
        return pl.Series(np.array(non_null_arrays, dtype=np.float64))
    lists = [None if array is None else array.astype(np.float64).tolist() for array in arrays]
    return pl.Series(lists, dtype=pl.List(pl.Float64))


def _replace_none_with_nan(cell: Any) -> Any:
    return cell if isinstance(cell, np.ndarray) else [np.nan if value is None else value for value in cell]
