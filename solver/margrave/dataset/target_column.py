"""Parse a table's target column into `Labels`."""

from collections import Counter

import numpy as np
import polars as pl

from margrave.arrays import Floats
from margrave.dataset.labels import MAX_INFERRED_CLASSES, MULTI_LABEL_MESSAGE, Labels
from margrave.dataset.type_heuristics import (
    find_canonical_spellings,
    is_clearly_non_numeric,
    is_numeric_with_invalid_cells,
)
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.io.numeric_columns import (
    NumericColumnParser,
    ParsedNumbers,
    factorize,
    reject_invalid_numbers,
    sample_non_missing,
    to_string_series,
)
from margrave.io.table import Table, TableSource
from margrave.parsing.normalization import (
    BOOLEAN_LITERALS,
    MISSING_NUMBER_TOKENS,
    MISSING_TEXT_TOKENS,
    compute_category_keys,
    normalize_whitespace,
)

# A non-numeric label with fewer rows among numeric labels is reported as a typo.
_MIN_TEXT_CLASS_ROWS = 3
_BRACKETED = r"^[\[({].*[\])}]$"
_ADJACENT_QUOTED_ITEMS = r"""['"](?:, ?| )['"]"""


class TargetColumn:
    def __init__(
        self, source: TableSource, table: Table, name: str, number_parser: NumericColumnParser
    ) -> None:
        self._source, self._table, self._name, self._number_parser = source, table, name, number_parser
        self._column = table.get_column(name)
        if self._column.dtype.is_nested() and self._column.count():
            raise self._build_multi_label_error()

    def parse_numeric(self) -> Labels:
        return Labels.from_numbers(self._number_parser.parse_strict(self._table, [self._name])[self._name])

    def infer_labels(self, *, verbatim: bool = False, is_classification: bool = False) -> Labels:
        """Parse as numbers, booleans or strings. With `verbatim`, every distinct spelling is a separate class."""
        column = self._column
        if column.dtype.is_integer() or column.dtype == pl.Boolean:
            return Labels(column.drop_nulls().to_numpy(), column.is_not_null().to_numpy())
        if column.dtype.is_numeric():
            return self.parse_numeric()
        if not verbatim and _contains_serialized_lists(column):
            raise self._build_multi_label_error()
        if not is_clearly_non_numeric(column):
            numbers = self._number_parser.parse(self._table, [self._name])[self._name]
            if numbers.invalid_mask is None and not self._must_remain_strings(numbers.values):
                return Labels.from_numbers(numbers.values)
            if (
                numbers.invalid_mask is not None
                and not verbatim
                and is_numeric_with_invalid_cells(column, numbers)
            ):
                self._validate_mixed_labels(numbers, is_classification)
        return self.parse_strings(merge_spellings=not verbatim, parse_booleans=not self._source.has_types)

    def parse_strings(self, *, merge_spellings: bool = False, parse_booleans: bool = False) -> Labels:
        unique_values, codes = factorize(to_string_series(self._column))
        texts = [normalize_whitespace(text) for text in unique_values.to_list()]
        keys = compute_category_keys(texts)
        present_keys = set(keys) - MISSING_NUMBER_TOKENS
        if parse_booleans and present_keys and present_keys <= BOOLEAN_LITERALS.keys():
            boolean_labels = Labels.from_numbers(
                np.array([*(BOOLEAN_LITERALS.get(key, np.nan) for key in keys), np.nan])[codes]
            )
            return Labels(boolean_labels.values.astype(bool), boolean_labels.present)
        missing_tokens = (
            MISSING_NUMBER_TOKENS
            if present_keys and all(map(str.isdecimal, present_keys))
            else MISSING_TEXT_TOKENS
        )
        key_by_label = {text: key for text, key in zip(texts, keys, strict=True) if key not in missing_tokens}
        if null_like_labels := sorted(
            text for text, key in key_by_label.items() if key in ("na", "nan", "null", "<na>")
        ):
            self._source.notes.append(
                f"The label {format_value(null_like_labels[0])} is treated as a class. "
                "If it marks a missing target, empty those cells."
            )
        class_by_label = {text: text for text in key_by_label}
        if merge_spellings and not _is_case_significant(key_by_label):
            canonical_spellings = find_canonical_spellings(
                texts, np.bincount(codes, minlength=len(texts))[: len(texts)]
            )
            class_by_label = {text: canonical_spellings[key] for text, key in key_by_label.items()}
            if merged_labels := sorted(text for text in key_by_label if class_by_label[text] != text):
                self._source.notes.append(
                    f"Merged spelling variants into one class: {format_value(merged_labels[0])} is "
                    f"{format_value(class_by_label[merged_labels[0]])}. "
                    "To keep them separate, also pass the target to --categorical."
                )
        return Labels.from_strings([*map(class_by_label.get, texts), None], codes)

    def _validate_mixed_labels(self, numbers: ParsedNumbers, is_classification: bool) -> None:
        """Accept classes such as 1, 2, 5, U. Raise InputError for a typo, or for text in a regression target."""
        assert numbers.invalid_mask is not None
        values = np.unique(numbers.values[~np.isnan(numbers.values)])
        is_discrete = is_classification or (len(values) <= MAX_INFERRED_CLASSES and not (values % 1).any())
        counts = Counter(
            compute_category_keys(to_string_series(self._column).filter(numbers.invalid_mask).to_list())
        )
        if not is_discrete or max(counts.values()) < _MIN_TEXT_CLASS_ROWS:
            hint = "Correct or empty the cell, or pass this column to --categorical"
            reject_invalid_numbers(self._table, self._name, numbers, hint)
        example = self._column[int(numbers.invalid_mask.argmax())]
        self._source.notes.append(
            f"The non-numeric label {format_value(example)} is a class. "
            "If it marks a missing target, empty those cells."
        )

    def _build_multi_label_error(self) -> InputError:
        return InputError(
            f"{self._table.origin}, column {format_value(self._name)}: the target contains collections of values. "
            f"{MULTI_LABEL_MESSAGE}."
        )

    def _must_remain_strings(self, values: Floats) -> bool:
        """Return whether integer labels would not round-trip: typed strings, leading zeros, or over 15 digits."""
        if (values % 1 > 0).any():
            return False
        pattern = r"^\s*(0[0-9]+|[0-9]{16,})\s*$"
        return self._source.has_types or bool(
            to_string_series(self._column).unique().str.contains(pattern).any()
        )


def _contains_serialized_lists(column: pl.Series) -> bool:
    """Detect cells such as "['a', 'b']". Intervals such as "[0, 5]" all have two unquoted items, and pass."""
    sample = sample_non_missing(column)
    return sample.str.contains(_BRACKETED).all() and (
        sample.str.contains(_ADJACENT_QUOTED_ITEMS).any() or sample.str.count_matches(",").n_unique() > 1
    )


def _is_case_significant(key_by_label: dict[str, str]) -> bool:
    """Return whether case distinguishes classes, as for the genotypes AA and aa or the letters of an alphabet."""
    keys = set(key_by_label.values())
    is_alphabet = (
        len(keys) > 2 and all(len(key) == 1 for key in keys) and len(key_by_label) >= 1.5 * len(keys)
    )
    return len(keys) == 1 or is_alphabet
