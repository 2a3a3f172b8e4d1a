"""Parse table columns as numbers, inferring each column's decimal and thousands separators.

`margrave.parsing.numbers` parses the individual strings.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from margrave.arrays import Array, Floats
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.table import Table, TableSource
from margrave.parsing.normalization import MISSING_NUMBER_TOKENS, cell_to_string
from margrave.parsing.numbers import HMS_PATTERN, parse_duration_seconds, parse_with_point_and_comma

_OTHER_SEPARATOR = {".": ",", ",": "."}
_DECIMAL_BY_FIELD_SEPARATOR = {",": ".", ";": ","}
_SAMPLE_ROW_COUNT = 1000
_DECIMAL_OPTION_HINT = "Set the decimal separator: --decimal ',' or --decimal '.'"
# Fast path for decimal commas. The comma can be a thousands separator only before exactly three digits.
_UNAMBIGUOUS_DECIMAL_COMMA = r"^-?[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})$"


class NumberFormat(NamedTuple):
    """A column's decimal separator (None for plain numbers) and thousands separator (None if unused)."""

    decimal: str | None = None
    grouping: str | None = None


_PLAIN_FORMAT = NumberFormat()


class ParsedNumbers(NamedTuple):
    """A parsed column. `values` is NaN for missing and invalid cells; `invalid_mask` is None if all are valid."""

    values: Floats
    invalid_mask: Array | None
    number_format: NumberFormat = _PLAIN_FORMAT


class _ParseCandidates(NamedTuple):
    """A column's values under each decimal separator, and the mask of its non-missing cells."""

    values_by_separator: dict[str, Floats]
    present_mask: Array

    def count_exclusive(self, decimal_separator: str) -> int:
        """Return the number of cells that parse only with `decimal_separator`."""
        values = self.values_by_separator[decimal_separator]
        other_values = self.values_by_separator[_OTHER_SEPARATOR[decimal_separator]]
        return int(np.count_nonzero(np.isfinite(values) & np.isnan(other_values)))

    def compute_ambiguous_mask(self) -> Array:
        point_values, comma_values = self.values_by_separator["."], self.values_by_separator[","]
        return (point_values < comma_values) | (point_values > comma_values)


def to_string_series(column: pl.Series) -> pl.Series:
    check_polars_thread_pool()
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        return pl.Series(column.name, [cell_to_string(cell) for cell in column.to_list()], pl.String)
    return column.cast(pl.String)


class NumericColumnParser:
    """Parses the numeric columns of one source, consistently across batches.

    An ambiguous value such as "1,234" is resolved from the column's other cells, then from its format in
    training, then from the other columns.
    """

    def __init__(
        self, source: TableSource, training_formats: Mapping[str, NumberFormat] | None = None
    ) -> None:
        self._source = source
        self._training_formats = training_formats or {}
        self._detected_separators: dict[str, str] = {}
        self._has_sampled_table = False
        # The decimal separator with which each column's earlier values were parsed.
        self._applied_separators: dict[str, str] = {}

    def parse(self, table: Table, names: Iterable[str]) -> dict[str, ParsedNumbers]:
        results: dict[str, ParsedNumbers] = {}
        plain_columns, formatted_columns = {}, {}
        for name in names:
            column = table.get_column(name)
            if column.dtype == pl.Duration:
                results[name] = ParsedNumbers(column.to_numpy() / np.timedelta64(1, "s"), None)
            elif column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
                results[name] = _flag_invalid_values(column.cast(pl.Float64).to_numpy(), None)
            elif (values := self._parse_plain(name, column := to_string_series(column))) is not None:
                results[name] = _flag_invalid_values(values, None)
                plain_columns[name] = column
            else:
                formatted_columns[name] = _parse_candidates(column)
        self._detect_separators(formatted_columns)
        # With decimal commas in the file, "1.234" may mean 1234.
        if "," in self._detected_separators.values() and self._source.separator:
            names_with_point = [
                name for name, column in plain_columns.items() if column.str.contains(".", literal=True).any()
            ]
            reparsed_columns = {name: _parse_candidates(plain_columns[name]) for name in names_with_point}
            self._detect_separators(reparsed_columns)
            formatted_columns |= reparsed_columns
        for name in results.keys() - formatted_columns.keys() - self._applied_separators.keys():
            if (results[name].values > np.floor(results[name].values)).any():
                self._applied_separators[name] = "."
                # Record the point, so that scoring does not mistake it for a change of locale.
                if "," in self._detected_separators.values():
                    results[name] = results[name]._replace(number_format=NumberFormat("."))
        return results | {
            name: self._parse_formatted(table, name, candidates)
            for name, candidates in formatted_columns.items()
        }

    def parse_strict(
        self, table: Table, names: Iterable[str], hint: str = "Correct or empty the cell"
    ) -> dict[str, Floats]:
        """Return the values of each column in `names`. Raise InputError, ending in `hint`, for an invalid cell."""
        results = self.parse(table, names)
        for name, numbers in results.items():
            reject_invalid_numbers(table, name, numbers, hint)
        return {name: numbers.values for name, numbers in results.items()}

    def _parse_formatted(self, table: Table, name: str, candidates: _ParseCandidates) -> ParsedNumbers:
        decimal_separator = self._choose_decimal_separator(table, name, candidates)
        values = candidates.values_by_separator[decimal_separator]
        number_format = _detect_number_format(to_string_series(table.get_column(name)), decimal_separator)
        if (
            number_format.decimal
            and self._applied_separators.setdefault(name, decimal_separator) != decimal_separator
        ):
            conflict_mask = np.isfinite(values) & np.isnan(
                candidates.values_by_separator[self._applied_separators[name]]
            )
            row_index = int(
                (conflict_mask if conflict_mask.any() else candidates.compute_ambiguous_mask()).argmax()
            )
            raise table.build_cell_error(
                row_index,
                name,
                f"has a different decimal separator than the preceding rows. {_DECIMAL_OPTION_HINT}",
            )
        return _flag_invalid_values(values, candidates.present_mask)._replace(number_format=number_format)

    def _parse_plain(self, name: str, text: pl.Series) -> Floats | None:
        had_point_grouping = (
            self._training_formats.get(name, _PLAIN_FORMAT).grouping == "."
            and self._detected_separators.get(name) != "."
        )
        if (
            had_point_grouping or self._source.options.decimal == ","
        ) and not self._source.uses_decimal_point:
            return None
        numbers = text.cast(pl.Float64, strict=False)
        if numbers.null_count() > text.null_count():
            unparsed_cells = text.filter(numbers.is_null()).drop_nulls()
            if not (is_missing(unparsed_cells.head(20)).all() and is_missing(unparsed_cells).all()):
                return None
        return numbers.to_numpy()

    def _detect_separators(self, columns: dict[str, _ParseCandidates]) -> None:
        """Record the decimal separator of each column that has unambiguous values."""
        for name, candidates in columns.items():
            point_count, comma_count = candidates.count_exclusive("."), candidates.count_exclusive(",")
            is_numeric = (
                np.isfinite(candidates.values_by_separator[","]).sum() + point_count
                > candidates.present_mask.sum() / 2
            )
            if is_numeric and (point_count or comma_count):
                self._detected_separators.setdefault(name, "," if comma_count > point_count else ".")

    def _choose_decimal_separator(self, table: Table, name: str, candidates: _ParseCandidates) -> str:
        if decimal_separator := self._source.options.decimal or self._detected_separators.get(name):
            return decimal_separator
        ambiguous_mask = candidates.compute_ambiguous_mask()
        point_values, comma_values = candidates.values_by_separator["."], candidates.values_by_separator[","]
        if not ambiguous_mask.any() or np.isfinite(point_values).sum() <= candidates.present_mask.sum() / 2:
            return self._applied_separators.get(name, ".")
        row_index = int(ambiguous_mask.argmax())
        point_value, comma_value = point_values[row_index], comma_values[row_index]
        cell_separator = "." if abs(point_value) < abs(comma_value) else ","  # 1.234 or 1,234
        table_separators = self._detect_table_separators(table)
        training_separator = self._get_training_separator(name, cell_separator)
        changed_columns = self._find_columns_contradicting(training_separator, table_separators)
        if training_separator and not changed_columns:
            return training_separator
        # Only a feature column of a text file is evidence that the table was saved in another locale.
        is_locale_changed = self._source.separator and changed_columns & self._training_formats.keys()
        if (not training_separator or is_locale_changed) and (
            decimal_separator := self._infer_from_table(
                cell_separator, table_separators, point_values[~ambiguous_mask]
            )
        ):
            return decimal_separator
        raise table.build_cell_error(
            row_index, name, f"could be {comma_value:g} or {point_value:g}. {_DECIMAL_OPTION_HINT}"
        )

    def _get_training_separator(self, name: str, cell_separator: str) -> str | None:
        """Return the column's decimal separator in training, if its format there explains `cell_separator`."""
        training_format = self._training_formats.get(name, _PLAIN_FORMAT)
        may_be_stored_float = (
            cell_separator == training_format.grouping == "." and self._source.uses_decimal_point
        )
        return (
            training_format.decimal if cell_separator in training_format and not may_be_stored_float else None
        )

    def _find_columns_contradicting(
        self, training_separator: str | None, table_separators: set[str]
    ) -> set[str]:
        """Return the columns whose decimal separator differs from training, if no column has `training_separator`."""
        if training_separator in table_separators:
            return set()
        return {
            name
            for name, separator in self._detected_separators.items()
            if separator != self._training_formats.get(name, _PLAIN_FORMAT).decimal
        }

    def _infer_from_table(
        self, cell_separator: str, table_separators: set[str], unambiguous_values: Floats
    ) -> str | None:
        """Return the decimal separator that the other columns, or else the field separator, imply."""
        if cell_separator == ".":
            return "," if table_separators == {","} else "."
        separators = table_separators or {_DECIMAL_BY_FIELD_SEPARATOR.get(self._source.separator or "", "")}
        if separators == {"."}:
            return "."
        # In a column that also contains 954, "1,046" may be 1046, regardless of the other columns.
        return "," if separators == {","} and not (unambiguous_values >= 100).any() else None

    def _detect_table_separators(self, table: Table) -> set[str]:
        """Return the decimal separators that occur unambiguously in the first rows of `table`."""
        if not self._has_sampled_table:
            self._has_sampled_table = True
            sample_columns = dict(zip(self._source.names, table.frame.head(_SAMPLE_ROW_COUNT), strict=True))
            self._detect_separators(
                {
                    name: _parse_candidates(cells)
                    for name, cells in sample_columns.items()
                    if cells.dtype == pl.String
                }
            )
            self._detected_separators |= {
                name: "."
                for name, cells in sample_columns.items()
                if cells.dtype.is_float() and (cells % 1 > 0).any()
            }
        return set(self._detected_separators.values())


def _detect_number_format(text: pl.Series, decimal_separator: str) -> NumberFormat:
    if text.str.contains(rf"\d[{_OTHER_SEPARATOR[decimal_separator]}]\d{{3}}").any():
        return NumberFormat(decimal_separator, _OTHER_SEPARATOR[decimal_separator])
    return (
        NumberFormat(decimal_separator)
        if text.str.contains(rf"[{decimal_separator}]\d").any()
        else _PLAIN_FORMAT
    )


def reject_invalid_numbers(table: Table, name: str, numbers: ParsedNumbers, hint: str) -> None:
    if numbers.invalid_mask is not None:
        other_count = int(numbers.invalid_mask.sum()) - 1
        count_suffix = f" ({other_count:,} more in this column)" if other_count else ""
        raise table.build_cell_error(
            int(numbers.invalid_mask.argmax()), name, f"is not a finite number{count_suffix}. {hint}"
        )


def _flag_invalid_values(values: Floats, present_mask: Array | None) -> ParsedNumbers:
    invalid_mask = np.isinf(values) if present_mask is None else present_mask & ~np.isfinite(values)
    return (
        ParsedNumbers(np.where(invalid_mask, np.nan, values), invalid_mask)
        if invalid_mask.any()
        else ParsedNumbers(values, None)
    )


def is_missing(text: pl.Series) -> pl.Series:
    return text.str.strip_chars().str.to_lowercase().is_in(MISSING_NUMBER_TOKENS).fill_null(True)


def _parse_candidates(column: pl.Series) -> _ParseCandidates:
    """Parse `column` with both decimal separators. Only unique cells that contain a digit are parsed."""
    unique_cells, codes = factorize(column)
    values = np.full((len(unique_cells) + 1, 2), np.nan)
    is_plain = unique_cells.str.contains(_UNAMBIGUOUS_DECIMAL_COMMA)
    plain_cells = unique_cells.filter(is_plain).str.replace(",", ".", literal=True)
    values[is_plain.arg_true().to_numpy(), 1] = plain_cells.cast(pl.Float64).to_numpy()
    formatted_indices = (unique_cells.str.contains(r"\d") & ~is_plain).arg_true().to_numpy()
    texts = unique_cells.gather(formatted_indices).to_list()
    values[formatted_indices] = np.fromiter(
        map(parse_with_point_and_comma, texts), (np.float64, 2), len(texts)
    )
    has_no_number = np.isnan(values).all(axis=1)
    # In a column with numbers, an H:MM:SS value is invalid.
    allows_hms = bool(has_no_number.all())
    unparsed_indices = formatted_indices[has_no_number[formatted_indices]]
    values[unparsed_indices] = np.c_[
        [parse_duration_seconds(text, allows_hms) for text in unique_cells.gather(unparsed_indices).to_list()]
    ]
    present_mask = np.append(~is_missing(unique_cells).to_numpy(), False)
    return _ParseCandidates({".": values[codes, 0], ",": values[codes, 1]}, present_mask[codes])


def is_hms_duration_column(column: pl.Series, has_duration_name: bool) -> bool:
    """Return whether values such as 3:04:05 are durations: `has_duration_name` is set, or some exceed a day."""
    if column.dtype != pl.String:
        return False
    sample = sample_non_missing(column)
    if sample.str.contains(HMS_PATTERN).sum() <= len(sample) / 2:
        return False
    return (
        has_duration_name or column.str.contains(r"^\s*(-?[0-9]+ day|(2[5-9]|[3-9][0-9]|[0-9]{3,}):)").any()
    )


def factorize(text: pl.Series) -> tuple[pl.Series, Array]:
    """Return the unique non-null values and each row's index into them. A null has index len(unique_values)."""
    unique_values = sample_evenly(text).unique().drop_nulls()
    codes = text.cast(pl.Enum(unique_values), strict=False)
    # The sample usually contains every value, which saves a pass.
    if codes.null_count() > text.null_count():
        unique_values = text.unique().drop_nulls()
        codes = text.cast(pl.Enum(unique_values))
    return unique_values, codes.to_physical().cast(pl.UInt32).fill_null(len(unique_values)).to_numpy()


def sample_non_missing(
    column: pl.Series, missing_tokens: Collection[str] = MISSING_NUMBER_TOKENS
) -> pl.Series:
    """Return evenly spaced cells of `column` as stripped strings, excluding `missing_tokens`."""
    sample = to_string_series(sample_evenly(column.drop_nulls(), 100)).str.strip_chars()
    return sample.filter(~sample.str.to_lowercase().is_in(missing_tokens))


def sample_evenly(column: pl.Series, sample_size: int = _SAMPLE_ROW_COUNT) -> pl.Series:
    """Return `sample_size` evenly spaced cells, or all of `column` if it has under twice that many."""
    if len(column) < 2 * sample_size:
        return column
    return column.gather(np.linspace(0, len(column) - 1, sample_size, dtype=np.int64))
