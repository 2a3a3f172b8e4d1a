"""Parsing of a table's category, boolean, band, date, text and vector columns."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from margrave.arrays import Array, Floats
from margrave.encoding.bands import parse_band
from margrave.encoding.features import UNSEEN_CODE, Feature
from margrave.encoding.row_reader import parse_block
from margrave.errors import RowError
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.numeric_columns import ParsedNumbers, factorize, to_string_series
from margrave.io.table import Table
from margrave.parsing import dates


def parse_category_column(
    table: Table, name: str, feature: Feature, factorization: tuple[pl.Series, Array] | None = None
) -> Floats:
    """Return each row's code for a category or boolean column. `factorization` is reused if given."""
    unique_values, inverse_indices = factorization or factorize(to_string_series(table.get_column(name)))
    codes = np.array([*map(feature.get_code, unique_values.to_list()), np.nan])[inverse_indices]
    if feature.type == "boolean" and (invalid_mask := codes == UNSEEN_CODE).any():
        raise table.build_cell_error(
            int(invalid_mask.argmax()), name, "is not a boolean. Write true or false, or empty the cell"
        )
    return codes


def resolve_bands(
    column: pl.Series, numbers: ParsedNumbers, step: float, grouping: str | None
) -> ParsedNumbers:
    """Return `numbers` with the invalid cells that are open-ended bands parsed. `step=0` disables this."""
    if numbers.invalid_mask is None or not step:
        return numbers
    unique_texts, inverse_indices = factorize(to_string_series(column.filter(numbers.invalid_mask)))
    band_values = np.array([parse_band(text, step, grouping) for text in unique_texts.to_list()])
    values = numbers.values.copy()
    values[numbers.invalid_mask] = band_values[inverse_indices]
    invalid_mask = numbers.invalid_mask & np.isnan(values)
    return numbers._replace(values=values, invalid_mask=invalid_mask if invalid_mask.any() else None)


def infer_day_first(texts: Iterable[str]) -> bool | None:
    """Return whether the day precedes the month in the first unambiguous date, or None if there is none."""
    return next(
        (day_first for text in texts if (day_first := dates.detect_day_first(text)) is not None), None
    )


def factorize_date_column(column: pl.Series) -> tuple[list[str], Array]:
    """Return the unique cells as strings in order of appearance, and each row's index into them."""
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        column = column.dt.to_string("%Y-%m-%dT%H:%M:%S%.6f%:z")
    texts = to_string_series(column).fill_null("")
    unique_texts = texts.unique(maintain_order=True)
    return unique_texts.to_list(), texts.cast(pl.Enum(unique_texts)).to_physical().to_numpy()


class DateReader:
    """Parses one date column, batch by batch.

    The day/month order is `day_first` if given, else inferred from the column, else the training order.
    """

    def __init__(self, feature: Feature, day_first: bool | None) -> None:
        self._feature, self._day_first = feature, day_first

    def read_timestamps(self, table: Table, name: str) -> Floats:
        """Return column `name` in seconds since the Unix epoch, with NaN for missing values."""
        texts, inverse_indices = factorize_date_column(table.get_column(name))
        if self._day_first is None:
            self._day_first = infer_day_first(texts)
        if self._day_first is None and any(map(dates.has_day_month_order, texts)):
            # Fix the order, so that later batches cannot change it.
            self._day_first = self._feature.day_first
        timestamps = np.empty(len(texts))
        for index, text in enumerate(texts):
            try:
                timestamps[index] = self._feature.parse_timestamp(text, self._day_first)
            except ValueError as error:
                raise table.build_cell_error(
                    int(np.argmax(inverse_indices == index)), name, _format_date_error(text, error)
                ) from None
        return timestamps[inverse_indices]


def _format_date_error(text: str, error: ValueError) -> str:
    if isinstance(error.__context__, dates.AmbiguousDateError):
        return "could have the day or the month first. Pass --day-first or --month-first"
    if isinstance(error.__context__, ValueError) and _is_unambiguous_date(text):
        return "has a different day/month order than other rows. Use one order, or pass --day-first or --month-first"
    return str(error)


def _is_unambiguous_date(text: str) -> bool:
    try:
        dates.parse_datetime(text.strip())
    except ValueError, OverflowError:
        return False
    return dates.detect_day_first(text) is not None


def parse_block_column(table: Table, name: str, feature: Feature) -> tuple[Floats, Any]:
    """Return the parsed values (0, or NaN if missing) and the block of a text or vector column."""
    column = table.get_column(name)
    try:
        parsed_values, block = parse_block(
            to_string_series(column).to_list() if feature.type == "text" else extract_vectors(column), feature
        )
    except RowError as error:
        raise table.build_cell_error(error.row, name, f"cannot be used: {error.problem}") from None
    if feature.type == "vector" and (infinite_mask := np.isinf(block).any(axis=1)).any():
        raise table.build_cell_error(
            int(infinite_mask.argmax()), name, "contains an infinite value. Use finite numbers"
        )
    return np.array(parsed_values), block


def extract_vectors(column: pl.Series) -> Any:
    """Return a matrix if `column` holds numeric lists of equal length, else a list of one value per row."""
    if not is_vector_column(column):
        return to_string_series(column).to_list()
    check_polars_thread_pool()
    lists = column.cast(pl.List(pl.Float64))
    lengths = lists.list.len()
    if lengths.has_nulls() or lengths.n_unique() != 1 or not lengths[0]:
        return lists.to_list()
    return lists.list.to_array(lengths[0]).to_numpy()


def is_vector_column(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.List | pl.Array) and column.dtype.inner.is_numeric()
