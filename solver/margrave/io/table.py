"""`Table`, a frame with source row numbers for error messages, and the base class of table readers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from margrave.arrays import Array, Indices
from margrave.errors import InputError
from margrave.formatting import format_count, format_list, format_value
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.header import HeaderAmbiguity, HeaderLayout
from margrave.io.options import ReadOptions
from margrave.parsing.normalization import normalize_name, normalize_whitespace

_TOTALS_LABEL = re.compile(r"(grand )?totals?:?|sum:?")


@dataclass(frozen=True)
class Table:
    """A frame and the source location of each row.

    Columns are strings, unless the format stores types or every cell parsed as a number. `row_numbers` are
    line or row numbers in `origin`, as `location_unit` states. `progress` is the fraction of the source read.
    """

    frame: pl.DataFrame
    row_numbers: Indices
    origin: str
    location_unit: str = "line"
    progress: float = 1.0

    def __len__(self) -> int:
        return len(self.row_numbers)

    def get_column(self, name: str) -> pl.Series:
        return self.frame.get_column(escape_column_name(name))

    def build_cell_error(self, row_index: int, column_name: str, reason: str) -> InputError:
        cell = format_value(self.get_column(column_name).slice(row_index, 1).to_list()[0])
        location = f"{self.origin}, {self.location_unit} {self.row_numbers[row_index]}"
        return InputError(f"{location}, column {format_value(column_name)}: {cell} {reason}.")

    def filter_rows(self, keep_mask: Array) -> Table:
        if keep_mask.all():
            return self
        check_polars_thread_pool()
        return replace(self, frame=self.frame.filter(keep_mask), row_numbers=self.row_numbers[keep_mask])

    def slice_rows(self, start: int, row_count: int) -> Table:
        return replace(
            self,
            frame=self.frame.slice(start, row_count),
            row_numbers=self.row_numbers[start : start + row_count],
        )


class TableSource(ABC):
    """An open table, to be read once by `iter_batches` or `read_all`.

    Columns in their `string_columns` argument are not parsed as numbers.
    """

    names: list[str]
    has_header = True
    # The raw header cells, before deduplication.
    header_cells: Collection[str] = ()
    # Set if the first row was all numeric and could have been either a header or data.
    header_warning: str | None = None
    separator: str | None = None
    # Whether stored numbers are converted to strings with a decimal point, regardless of the display locale.
    uses_decimal_point = False
    # Whether the format stores column types, so that a string column is intentionally a string.
    has_types = False
    # Whether to keep empty rows that precede the last nonempty row, so that output rows align with the input.
    keeps_empty_rows = False
    # Columns that the caller will not use. Errors in them are ignored.
    unused_columns: Collection[str] = ()

    def __init__(self, origin: str, options: ReadOptions) -> None:
        self.origin = origin
        self.options = options
        self.notes: list[str] = []
        # Row numbers of the empty rows that were skipped and are not yet restored.
        self.empty_row_numbers: Indices = np.empty(0, dtype=np.int64)

    @abstractmethod
    def iter_batches(self, string_columns: Collection[str] = ()) -> Iterator[Table]:
        """Yield at least one batch, which may have no rows."""

    def read_all(self, string_columns: Collection[str] = ()) -> Table:
        batches = list(self.iter_batches(string_columns))
        if len(batches) == 1:
            return batches[0]
        string_names = {
            name for batch in batches for name, dtype in batch.frame.schema.items() if dtype == pl.String
        }
        frames = [_cast_to_string(batch.frame, string_names) for batch in batches]
        return replace(
            batches[-1],
            frame=pl.concat(frames),
            row_numbers=np.concatenate([batch.row_numbers for batch in batches]),
        )

    def resolve_column(self, column: object, purpose: str) -> str:
        return resolve_column_name(self.names, column, purpose, self.origin)

    def apply_header_layout(
        self, layout: HeaderLayout, row_numbers: Sequence[int], location_unit: str
    ) -> None:
        """Set `has_header` and add notes on skipped rows. `row_numbers` maps the indices in `layout` to the file."""
        self.has_header = layout.header_index is not None
        start_location = f"{location_unit} {row_numbers[layout.start_index]}"
        if layout.start_index:
            self.notes.append(f"The table starts at {start_location}, below a title.")
        if layout.data_index > layout.start_index + 1:
            self.notes.append(
                f"Skipped {location_unit} {row_numbers[layout.start_index + 1]}, a row of units."
            )
        if layout.ambiguity is HeaderAmbiguity.UNRESOLVED:
            raise InputError(
                f"{self.origin}, {start_location}: these numbers could be column names or data. "
                "Pass --header or --no-header, or use non-numeric column names."
            )
        if layout.ambiguity is HeaderAmbiguity.ASSUMED_HEADER:
            self.header_warning = (
                f"Read the numbers in {start_location} as column names. If they are data, pass --no-header."
            )
        elif layout.ambiguity is HeaderAmbiguity.ASSUMED_DATA:
            self.header_warning = (
                f"Read the numbers in {start_location} as data. If they are column names, pass --header."
            )
        if self.header_warning:
            self.notes.append(self.header_warning)

    def restore_empty_rows(self, table: Table, *, is_last: bool) -> Table:
        """Reinsert the empty rows that precede the last row of `table`. Trailing empty rows are dropped."""
        if not self.keeps_empty_rows:
            return table
        preceding_mask = self.empty_row_numbers < table.row_numbers.max(initial=0)
        empty_row_numbers = self.empty_row_numbers[preceding_mask]
        self.empty_row_numbers = self.empty_row_numbers[~preceding_mask]
        if is_last and len(self.empty_row_numbers):
            self.notes.append(f"Skipped {format_count(len(self.empty_row_numbers), 'empty row')} at the end.")
        if not len(empty_row_numbers):
            return table
        row_numbers = np.concatenate([table.row_numbers, empty_row_numbers])
        order = np.argsort(row_numbers)
        frame = pl.concat([table.frame, table.frame.clear(len(empty_row_numbers))])
        return replace(table, frame=frame[order], row_numbers=row_numbers[order])

    def drop_totals_row(self, table: Table) -> Table:
        """Drop the last row of `table` if it is a spreadsheet's totals row."""
        if len(table) < 3:
            return table
        label = next((cell for cell in table.frame.row(-1) if cell is not None), "")
        if not _TOTALS_LABEL.fullmatch(normalize_name(label)) or not any(map(_ends_with_total, table.frame)):
            return table
        self.notes.append(f"Skipped {table.location_unit} {table.row_numbers[-1]}, a row of totals.")
        return table.slice_rows(0, len(table) - 1)


def _ends_with_total(column: pl.Series) -> bool:
    """Return whether the last value is at least the sum of the others. Earlier batches may add to the total."""
    numbers = column.cast(pl.String).str.strip_chars().str.replace(",", ".").cast(pl.Float64, strict=False)
    preceding_values: Any = numbers.head(-1).drop_nulls()
    last_value = numbers[-1]
    return bool(
        last_value is not None
        and len(preceding_values)
        and last_value >= 0.99 * preceding_values.sum() > preceding_values.max()
    )


def _cast_to_string(frame: pl.DataFrame, string_names: set[str]) -> pl.DataFrame:
    non_string_names = [
        name for name, dtype in frame.schema.items() if name in string_names and dtype != pl.String
    ]
    return frame.with_columns(
        pl.col(name).cast(pl.String).str.strip_suffix(".0") for name in non_string_names
    )


def escape_column_name(name: str) -> str:
    """Prefix a space to a name that polars could interpret as a selector: "*" or "^...$"."""
    return f" {name}" if name.startswith(("*", "^")) else name


def drop_blank_rows(table: Table) -> Table:
    blank_mask = np.ones(len(table), dtype=bool)
    for column in sorted(table.frame, key=lambda column: column.dtype == pl.String):
        empty_mask = column.str.strip_chars() == "" if column.dtype == pl.String else column.is_null()
        blank_mask &= empty_mask.fill_null(True).to_numpy()
        if not blank_mask.any():
            break
    return table.filter_rows(~blank_mask)


def make_unique_names(cells: Sequence[object]) -> list[str]:
    """Return normalized, unique column names. A blank name becomes column_3, and a duplicate name_2."""
    names: dict[str, None] = {}
    occurrence_counts: dict[str, int] = {}
    for column_number, cell in enumerate(cells, 1):
        name = stem = normalize_whitespace(str(cell)) or f"column_{column_number}"
        while name in names:
            occurrence_counts[stem] = occurrence_counts.get(stem, 1) + 1
            name = f"{stem}_{occurrence_counts[stem]}"
        names[name] = None
    return list(names)


def resolve_column_name(names: Sequence[str], column: object, purpose: str, origin: str) -> str:
    """Return the name that `column` selects: a case-insensitive name, a 1-based number or "last"."""
    if str(column) in names:
        return str(column)
    key = normalize_name(column)
    matches = [name for name in names if normalize_name(name) == key]
    if len(matches) == 1:
        return matches[0]
    if key == "last":
        return names[-1]
    if key.isdecimal() and 1 <= int(key[:10]) <= len(names):
        return names[int(key) - 1]
    raise InputError(
        f"{origin} has no column {format_value(column)} for {purpose}. Its columns are {format_list(names, 30)}."
    )
