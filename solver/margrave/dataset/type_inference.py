"""Infer the feature type of each column of a training table, or the reason to exclude it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from margrave.arrays import Array, Floats
from margrave.dataset import excluded_columns
from margrave.dataset.date_inference import find_unknown_zone, infer_date_feature, is_date_column
from margrave.dataset.missing_values import needs_missing_indicator
from margrave.dataset.type_heuristics import (
    MAX_LOW_CARDINALITY,
    MIN_PHRASE_WORDS,
    compute_mean_word_count,
    find_band_step,
    find_canonical_spellings,
    infer_vector_size,
    is_clearly_non_numeric,
    is_free_text,
    is_mostly_unique,
    is_numeric_with_invalid_cells,
    is_ordinal_scale,
    is_zero_padded_code_column,
)
from margrave.encoding import Feature
from margrave.encoding.row_reader import parse_texts
from margrave.encoding.table_columns import (
    parse_block_column,
    parse_category_column,
    resolve_bands,
)
from margrave.encoding.text import Tfidf, fit_vocabulary
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.numeric_columns import (
    NumericColumnParser,
    ParsedNumbers,
    factorize,
    is_hms_duration_column,
    is_missing,
    reject_invalid_numbers,
    to_string_series,
)
from margrave.io.table import Table, TableSource
from margrave.parsing.normalization import (
    BOOLEAN_LITERALS,
    MISSING_CATEGORY_TOKENS,
    MISSING_NUMBER_TOKENS,
    MISSING_TEXT_TOKENS,
    compute_category_keys,
)

_INVALID_NUMBER_HINT = "Correct or empty the cell, or pass this column to --categorical or --drop"
# A category with fewer rows is pooled as rare, except in a small table, where most categories are rare.
_MIN_CATEGORY_ROWS, _MIN_ROWS_FOR_POOLING = 5, 100
# An id column is categorical if it has this many rows per value on average, as plan or store ids do.
_MIN_ROWS_PER_ID = 10


class InferredColumn(NamedTuple):
    """A feature and its parsed values.

    `cells` has one value per row, and `block` the matrix of a text or vector feature. If `exclusion_reason` is
    set, the column is excluded unless no other column is usable.
    """

    feature: Feature
    cells: Floats
    block: Any = None
    exclusion_reason: str | None = None


class UnusableColumn(NamedTuple):
    exclusion_reason: str


class ColumnTypeInferrer:
    """Infers column types from the rows in `positive_weight_mask`. Rows of zero weight do not affect the result."""

    def __init__(
        self,
        source: TableSource,
        table: Table,
        number_parser: NumericColumnParser,
        positive_weight_mask: Array | None,
        keep_all: bool,
    ) -> None:
        self._table, self._number_parser, self._keep_all = table, number_parser, keep_all
        self._notes = source.notes
        self._day_first = source.options.day_first
        # A frame saved with its index has a blank first column name.
        self._unnamed_index_column = (
            "column_1" if source.has_header and "column_2" not in source.names else None
        )
        self._weighted_rows = slice(None) if positive_weight_mask is None else positive_weight_mask
        self._is_single_column = False

    def infer_columns(
        self, names: list[str], type_overrides: Mapping[str, str]
    ) -> dict[str, InferredColumn | UnusableColumn]:
        """Infer each column in `names`. `type_overrides` maps a name to the option that sets its type."""
        self._is_single_column = len(names) == 1
        results = {name: self._infer_non_numeric(name, type_overrides.get(name)) for name in names}
        numeric_candidates = [name for name, column in results.items() if column is None]
        parsed_numbers = self._number_parser.parse(self._table, numeric_candidates)
        return {
            name: self._add_missing_indicator(
                column or self._infer_from_numbers(name, parsed_numbers[name], name in type_overrides)
            )
            for name, column in results.items()
        }

    def _infer_non_numeric(
        self, name: str, type_override: str | None
    ) -> InferredColumn | UnusableColumn | None:
        """Infer the type without parsing numbers, or return None if that is not possible."""
        column = self._table.get_column(name)
        if type_override == "categorical":
            return self._build_categorical_column(name, is_explicit=True)
        if type_override in ("text", "date"):
            return self._build_text_column(name) if type_override == "text" else self._build_date_column(name)
        if type_override == "numeric" or column.dtype.is_numeric() or column.dtype == pl.Duration:
            return None
        check_polars_thread_pool()
        if vector_size := infer_vector_size(column):
            return self._build_vector_column(name, vector_size)
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            return UnusableColumn(excluded_columns.NESTED)
        if is_hms_duration_column(column, excluded_columns.is_duration_name(name)):
            return None
        if is_date_column(column):
            return self._build_date_column(name)
        if not self._keep_all and (zone := find_unknown_zone(column)):
            return UnusableColumn(
                f"ambiguous or unknown time zone {zone!r}; write a UTC offset, such as +05:30"
            )
        if not self._keep_all and (reason := excluded_columns.detect_pii(column)):
            return UnusableColumn(reason)
        if column.dtype in (pl.Boolean, pl.Categorical, pl.Enum) or is_clearly_non_numeric(column):
            return self._build_categorical_column(name)
        return None

    def _infer_from_numbers(
        self, name: str, numbers: ParsedNumbers, is_explicit: bool
    ) -> InferredColumn | UnusableColumn:
        column = self._table.get_column(name)
        is_forced = is_explicit or self._keep_all
        band_step = find_band_step(column, numbers)
        if band_step and not is_explicit and is_ordinal_scale(column, numbers):
            return self._build_categorical_column(name)
        numbers = resolve_bands(column, numbers, band_step, numbers.number_format.grouping)
        if numbers.invalid_mask is not None and not is_explicit:
            if not is_forced and excluded_columns.is_id_name(name) and is_mostly_unique(column):
                return UnusableColumn(excluded_columns.IDENTIFIER)
            if not is_numeric_with_invalid_cells(column, numbers):
                return self._build_categorical_column(name)
        if not is_explicit and is_zero_padded_code_column(column) and not excluded_columns.is_id_name(name):
            return self._build_categorical_column(name)
        reject_invalid_numbers(self._table, name, numbers, _INVALID_NUMBER_HINT)
        values = numbers.values[self._weighted_rows]
        row_numbers = self._table.row_numbers[self._weighted_rows]
        if not is_forced and excluded_columns.is_numeric_date_column(name, values):
            return self._build_date_column(name)
        reason = (
            None
            if is_forced
            else excluded_columns.get_numeric_exclusion_reason(
                name, values, row_numbers, name == self._unnamed_index_column
            )
        )
        if reason == excluded_columns.IDENTIFIER:
            present_values = values[~np.isnan(values)]
            unique_count = len(np.unique(present_values))
            min_rows_per_value = 3 if unique_count <= MAX_LOW_CARDINALITY else _MIN_ROWS_PER_ID
            if len(present_values) >= unique_count * min_rows_per_value:
                return self._build_categorical_column(name)
        feature = Feature(name, band_step=band_step, **numbers.number_format._asdict())
        return InferredColumn(feature, numbers.values, exclusion_reason=reason)

    def _add_missing_indicator(
        self, column: InferredColumn | UnusableColumn
    ) -> InferredColumn | UnusableColumn:
        if isinstance(column, UnusableColumn):
            return column
        feature, missing_mask = column.feature, np.isnan(column.cells[self._weighted_rows])
        # One value or missing, such as 1 or blank.
        if column.exclusion_reason == excluded_columns.CONSTANT and missing_mask.any():
            return column._replace(feature=replace(feature, indicator=True), exclusion_reason=None)
        # An empty text and a missing category encode as all zeros, which makes an indicator redundant unless
        # rare categories also encode as zeros.
        is_indicator_redundant = feature.type == "text" or (feature.type == "category" and not feature.rare)
        if is_indicator_redundant or feature.missing_as or not needs_missing_indicator(missing_mask):
            return column
        return column._replace(feature=replace(feature, indicator=True))

    def _build_date_column(self, name: str) -> InferredColumn | UnusableColumn:
        try:
            feature, seconds = infer_date_feature(self._table, name, self._day_first, self._weighted_rows)
        except InputError as error:
            raise InputError(f"{error} To exclude this column, pass it to --drop.") from None
        if feature.parts:
            return InferredColumn(feature, seconds)
        if np.isnan(seconds[self._weighted_rows]).all():
            return UnusableColumn(excluded_columns.EMPTY)
        return InferredColumn(
            replace(feature, parts=("trend",)), seconds, exclusion_reason=excluded_columns.CONSTANT
        )

    def _build_vector_column(self, name: str, size: int) -> InferredColumn:
        feature = Feature(name, "vector", size=size)
        return InferredColumn(feature, *parse_block_column(self._table, name, feature))

    def _build_text_column(self, name: str) -> InferredColumn | UnusableColumn:
        feature = Feature(name, "text", tfidf=Tfidf(tokens="unicode"))
        cells, texts = parse_texts(to_string_series(self._table.get_column(name)).to_list(), feature)
        terms, term_counts = fit_vocabulary(texts, feature.tfidf)
        if not terms:
            return UnusableColumn(excluded_columns.EMPTY)
        return InferredColumn(replace(feature, terms=terms), np.array(cells), term_counts)

    def _build_categorical_column(
        self, name: str, *, is_explicit: bool = False
    ) -> InferredColumn | UnusableColumn:
        """Build a categorical feature, or a boolean or text feature if the values indicate that type."""
        column = self._table.get_column(name)
        unique_values, codes = factorize(to_string_series(column))
        counts = np.bincount(codes[self._weighted_rows], minlength=len(unique_values) + 1)
        null_count, counts = counts[-1], counts[:-1]
        is_forced = is_explicit or self._keep_all
        if not is_explicit:
            present_counts = counts[~is_missing(unique_values).to_numpy()]
            is_high_cardinality = not is_forced and excluded_columns.has_high_cardinality(present_counts)
            if is_high_cardinality and (reason := excluded_columns.diagnose_malformed_vectors(unique_values)):
                return UnusableColumn(reason)
            if is_free_text(name, column, present_counts, self._is_single_column):
                return self._build_text_column(name)
            if is_high_cardinality:
                if compute_mean_word_count(column) >= MIN_PHRASE_WORDS:
                    self._notes.append(f"To use {format_value(name)} as a text feature, pass it to --text.")
                return UnusableColumn(excluded_columns.HIGH_CARDINALITY_TEXT)
        texts = unique_values.to_list()
        spellings = find_canonical_spellings(texts, counts)
        if spellings.keys() - MISSING_NUMBER_TOKENS == BOOLEAN_LITERALS.keys():
            feature = Feature(name, "boolean")
        else:
            categories = {key: text for key, text in spellings.items() if key not in MISSING_TEXT_TOKENS}
            missing_tokens = [text for text in categories.values() if text in MISSING_CATEGORY_TOKENS]
            if not categories or (len(missing_tokens) == len(categories) and not is_forced):
                return UnusableColumn(excluded_columns.EMPTY)
            if len(spellings) == 1 and not null_count and not is_forced:
                return UnusableColumn(excluded_columns.CONSTANT)
            if is_explicit and len(missing_tokens) + bool(null_count or len(categories) < len(spellings)) > 1:
                # NA is a real category, such as a region, if other cells are empty.
                missing_tokens = []
            rare_categories = (
                set()
                if is_explicit
                else _find_rare_categories(texts, counts, categories).difference(missing_tokens)
            )
            frequent_categories = tuple(
                sorted(set(categories.values()).difference(rare_categories, missing_tokens[1:]))
            )
            # pandas reads NA as missing, so a missing value must encode to the same category.
            feature = Feature(
                name,
                "category",
                frequent_categories,
                rare=tuple(sorted(rare_categories)),
                missing_as=next(iter(missing_tokens), None),
                turkish_case=True,
            )
        return InferredColumn(
            feature, parse_category_column(self._table, name, feature, (unique_values, codes))
        )


def _find_rare_categories(texts: list[str], counts: Array, categories: dict[str, str]) -> set[str]:
    """Return the categories to pool. `categories` maps each normalized key to its canonical spelling."""
    totals: Counter[str] = Counter()
    for key, count in zip(compute_category_keys(texts), counts.tolist(), strict=True):
        totals[key] += count
    rare_categories = {name for key, name in categories.items() if totals[key] < _MIN_CATEGORY_ROWS}
    # If most categories are rare, those just above the threshold exceed it by chance, so raise it.
    min_row_count = min(2 * _MIN_CATEGORY_ROWS, counts.sum() / 500)
    if len(rare_categories) > len(categories) / 2 and max(totals[key] for key in categories) >= min_row_count:
        rare_categories |= {name for key, name in categories.items() if totals[key] < min_row_count}
    return (
        rare_categories
        if 1 < len(rare_categories) < len(categories) and counts.sum() >= _MIN_ROWS_FOR_POOLING
        else set()
    )
