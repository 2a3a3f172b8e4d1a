"""Detect the header row, title rows and units row among the first rows of a table."""

import re
from collections.abc import Collection
from enum import Enum, auto
from itertools import pairwise, zip_longest
from typing import NamedTuple

from margrave.parsing.normalization import (
    MISSING_NUMBER_TOKENS,
    MISSING_TEXT_TOKENS,
    normalize_category,
    normalize_name,
)

Row = list[str]
_NUMBER_LIKE = re.compile(r"[-+\u2212($€£]{0,2}[.,]?\d[\d.,:/'\s-]*(?:[eE][-+]?\d+)?[)%€]?")
_UNIT_LABEL = re.compile(r"[(\[].*[)\]]|-?")
_MAX_TITLE_ROWS = 50
# An arithmetic sequence of at least this length is taken to be column names rather than data.
_MIN_SEQUENCE_LENGTH = 6


class SchemaHints(NamedTuple):
    """Column names and category values that a table is expected to contain, used for header detection."""

    names: Collection[str] = ()
    categories: Collection[str] = ()
    # The model's feature names, if they were read from a header.
    training_header: Collection[str] = ()


class HeaderAmbiguity(Enum):
    """How an all-numeric first row, which could be a header or data, was interpreted."""

    ASSUMED_HEADER = auto()
    ASSUMED_DATA = auto()
    UNRESOLVED = auto()


class HeaderLayout(NamedTuple):
    """Indices, among the sampled rows, of the header row (None if absent) and the first data row."""

    header_index: int | None
    data_index: int
    ambiguity: HeaderAmbiguity | None = None

    @property
    def start_index(self) -> int:
        return self.data_index if self.header_index is None else self.header_index


def is_number_like(cell: str) -> bool:
    """Return whether `cell` resembles a number, date or time rather than a name."""
    return _NUMBER_LIKE.fullmatch(cell) is not None


def detect_header(rows: list[Row], hints: SchemaHints, has_header: bool | None) -> HeaderLayout:
    """Locate the header and the first data row. `rows` must be nonblank, with stripped cells.

    If `has_header` is None, the presence of a header is inferred.
    """
    sample = _RowSample(rows)
    full_row_indices = [
        row_index
        for row_index, row in enumerate(rows[:_MAX_TITLE_ROWS])
        if _count_nonempty(row) > sample.full_row_cell_count / 2
    ]
    full_row_indices = full_row_indices or [0]
    header_index = (
        None if has_header is False else _find_header_index(sample, full_row_indices, hints, bool(has_header))
    )
    if header_index is None:
        layout = HeaderLayout(
            None,
            next(
                (row_index for row_index in range(full_row_indices[0]) if not sample.is_title(row_index)),
                full_row_indices[0],
            ),
        )
    else:
        layout = HeaderLayout(
            header_index,
            header_index + 2 if sample.is_units_row(header_index + 1, header_index) else header_index + 1,
        )
    return (
        layout._replace(ambiguity=_classify_ambiguity(sample, layout, hints))
        if has_header is None
        else layout
    )


def _find_header_index(
    sample: _RowSample, full_row_indices: list[int], hints: SchemaHints, requires_header: bool
) -> int | None:
    """Return the header's index, or None. `full_row_indices` are rows with too many cells to be titles."""
    rows = sample.rows
    expected_keys = {normalize_name(name) for name in hints.names if not is_number_like(name)}
    # A pandas Series saved with its index has an empty first header cell.
    is_series = (
        full_row_indices[0] > 0
        and len(rows[0]) == 2
        and not rows[0][0]
        and not sample.has_text_in_numeric_columns(1)
    )
    if is_series and (sample.has_expected_name(0, expected_keys) or sample.has_text_in_numeric_columns(0)):
        full_row_indices = [0, *full_row_indices]
    first_index = full_row_indices[0]
    for row_index in full_row_indices[:6]:
        if sample.has_expected_name(row_index, expected_keys) and (
            row_index == first_index or sample.is_header(row_index)
        ):
            return row_index
    if requires_header or (
        sample.is_header(first_index) and not sample.has_known_category(first_index, hints.categories)
    ):
        header_index = first_index
        # A later row of names with more cells implies that the earlier row was a title.
        for row_index in full_row_indices[1:]:
            if not sample.has_text_in_numeric_columns(row_index):
                break
            if _count_nonempty(rows[row_index]) > _count_nonempty(
                rows[header_index]
            ) and not sample.is_units_row(row_index, header_index):
                header_index = row_index
        return header_index
    if first_index > 0 and sample.is_header(first_index - 1) and _count_nonempty(rows[first_index - 1]) > 1:
        return first_index - 1
    return None


def _classify_ambiguity(
    sample: _RowSample, layout: HeaderLayout, hints: SchemaHints
) -> HeaderAmbiguity | None:
    row = sample.rows[layout.start_index]
    cells = [cell for cell in row if cell]
    if not all(map(is_number_like, cells)):
        return None
    if layout.header_index is None:
        is_index_sequence = len(cells) > 1 and cells == [str(number) for number in range(len(cells))]
        return HeaderAmbiguity.ASSUMED_DATA if is_index_sequence else None
    if hints.training_header and set(cells) >= set(hints.training_header):
        return None
    # pandas writes 1.0 in a float column, so an integer literal suggests a column name, unless the column
    # contains other integer literals.
    data_columns = (
        column[layout.data_index :] for cell, column in zip(row, sample.columns, strict=False) if cell
    )
    resembles_data = all(any(cell.lstrip("-").isdecimal() for cell in column) for column in data_columns)
    return (
        HeaderAmbiguity.UNRESOLVED
        if resembles_data and len(cells) < _MIN_SEQUENCE_LENGTH
        else HeaderAmbiguity.ASSUMED_HEADER
    )


def _count_nonempty(row: Row) -> int:
    return len(row) - row.count("")


def _is_text(cell: str) -> bool:
    return not is_number_like(cell) and cell.lower() not in MISSING_NUMBER_TOKENS


class _RowSample:
    """The first rows of a table. Column types are inferred from the later rows, which are assumed to be data."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.columns = list(zip_longest(*rows, fillvalue=""))
        start_index = min(len(rows) // 2, _MAX_TITLE_ROWS)
        self.full_row_cell_count = sorted(map(_count_nonempty, rows[start_index:]))[
            (len(rows) - start_index) * 3 // 4
        ]
        self.numeric_column_mask = [
            sum(map(is_number_like, cells)) > sum(map(_is_text, cells))
            for cells in (column[start_index : start_index + 20] for column in self.columns)
        ]

    def split_row(self, row_index: int) -> tuple[Row, list[tuple[str, bool]]]:
        """Return a row's cells in numeric columns, and (cell, recurs in a later row) for its other nonempty cells."""
        cells = list(zip(self.rows[row_index], self.numeric_column_mask, self.columns, strict=False))
        text_cells = [
            (cell, cell in column[row_index + 1 :])
            for cell, is_numeric, column in cells
            if cell and not is_numeric
        ]
        return [cell for cell, is_numeric, _ in cells if is_numeric], text_cells

    def has_expected_name(self, row_index: int, expected_keys: set[str]) -> bool:
        matches = [
            (cell, column)
            for cell, column in zip(self.rows[row_index], self.columns, strict=False)
            if normalize_name(cell) in expected_keys
        ]
        return any(column[row_index:].count(cell) <= 2 for cell, column in matches)

    def has_known_category(self, row_index: int, categories: Collection[str]) -> bool:
        cells = {normalize_category(cell) for cell, _ in self.split_row(row_index)[1]}
        return not self.has_text_in_numeric_columns(row_index) and not cells.isdisjoint(
            map(normalize_category, categories)
        )

    def is_title(self, row_index: int) -> bool:
        row = self.rows[row_index]
        return (
            _count_nonempty(row) == 1 and _is_text(row[0]) and (len(row) == 1 or self.numeric_column_mask[0])
        )

    def has_text_in_numeric_columns(self, row_index: int) -> bool:
        cells, _ = self.split_row(row_index)
        return sum(map(_is_text, cells)) > sum(map(is_number_like, cells))

    def is_header(self, row_index: int) -> bool:
        if self.has_text_in_numeric_columns(row_index):
            return True
        numeric_cells, text_cells = self.split_row(row_index)
        recurring_count = sum(recurs for _, recurs in text_cells)
        if not any(map(is_number_like, numeric_cells)):
            return recurring_count < len(text_cells) / 2
        return not recurring_count and self._is_numeric_header(row_index, numeric_cells, len(text_cells))

    def _is_numeric_header(self, row_index: int, cells: Row, text_cell_count: int) -> bool:
        """Return whether the numbers are column names: years, wavelengths or a frame's default 0, 1, 2."""
        numbers = _parse_increasing_numbers(cells)
        next_indices = range(row_index + 1, len(self.rows))[:5]
        if not numbers or any(
            _parse_increasing_numbers(self.split_row(next_index)[0]) for next_index in next_indices
        ):
            return False
        if any(map(_is_text, cells)):
            return True
        data_rows = self.rows[row_index + 1 :]
        has_floats = any("." in cell for row in data_rows for cell in row)
        has_integers_above_floats = has_floats and all(cell.isdecimal() for cell in cells if cell)
        if numbers == list(range(len(numbers))):
            return has_integers_above_floats or len(numbers) + text_cell_count >= _MIN_SEQUENCE_LENGTH
        is_evenly_spaced = len(numbers) > 2 and len({round(b - a, 9) for a, b in pairwise(numbers)}) == 1
        if not is_evenly_spaced or len(data_rows) < 2:
            return False
        return len(numbers) >= _MIN_SEQUENCE_LENGTH or (text_cell_count > 0 and has_integers_above_floats)

    def is_units_row(self, row_index: int, header_index: int) -> bool:
        if row_index + 1 >= len(self.rows) or row_index != header_index + 1:
            return False
        numeric_cells, text_cells = self.split_row(row_index)
        units = [cell for cell in numeric_cells if cell]
        if (
            len(units) < 2
            or any(map(is_number_like, units))
            or not all(_UNIT_LABEL.fullmatch(cell) for cell, _ in text_cells)
        ):
            return False
        return any(map(_is_text, units)) and MISSING_TEXT_TOKENS.isdisjoint(units)


def _parse_increasing_numbers(cells: Row) -> list[float]:
    """Return the unsigned decimal numbers in `cells` if there are several, strictly increasing; else []."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    return numbers if len(numbers) > 1 and all(a < b for a, b in pairwise(numbers)) else []
