"""Tests on a column's values that indicate its type. They apply to features and to the target."""

from collections import Counter

import numpy as np
import polars as pl

from margrave.arrays import Array
from margrave.dataset import excluded_columns
from margrave.encoding.table_columns import (
    is_vector_column,
    resolve_bands,
)
from margrave.encoding.text import UNSPACED_SCRIPTS
from margrave.io.numeric_columns import (
    ParsedNumbers,
    sample_evenly,
    to_string_series,
)
from margrave.parsing.normalization import (
    MISSING_NUMBER_TOKENS,
    compute_category_keys,
    normalize_name,
    normalize_whitespace,
)
from margrave.parsing.numbers import parse_number_list

MAX_LOW_CARDINALITY = 12
MIN_PHRASE_WORDS = 1.5
# In scripts without spaces, a word is about two characters, which a tokenizer may have separated.
_WORD_PATTERN = rf"[{UNSPACED_SCRIPTS}]\s?[{UNSPACED_SCRIPTS}]|[\p{{L}}\p{{M}}]{{2,}}"


def infer_vector_size(column: pl.Series) -> int:
    """Return the length shared by over 80% of the column's numeric lists, or 0 if there is none."""
    sample = sample_evenly(column.drop_nulls(), 20)
    if is_vector_column(column):
        lengths = sample.cast(pl.List(pl.Float64)).list.len().to_list()
    elif column.dtype == pl.String and sample.str.contains(r"^\s*[\[{]").any():
        lists = [cell for cell in map(parse_number_list, sample.to_list()) if cell is not None]
        lengths = [len(cell) if isinstance(cell, list) else 0 for cell in lists]
    else:
        return 0
    size, count = Counter(lengths or [0]).most_common(1)[0]
    return size if count > 0.8 * len(lengths) else 0


def compute_mean_word_count(column: pl.Series) -> float:
    return float(
        to_string_series(sample_evenly(column.drop_nulls(), 200))
        .str.count_matches(_WORD_PATTERN)
        .to_numpy()
        .mean()
    )


def is_free_text(name: str, column: pl.Series, counts: Array, is_single_column: bool) -> bool:
    """Return whether the cells are phrases rather than names or labels. `counts` are per unique value."""
    unique_count = np.count_nonzero(counts)
    has_many_singletons = np.count_nonzero(counts == 1) > max(20, counts.sum() / 10)
    is_high_cardinality = excluded_columns.has_high_cardinality(counts) or has_many_singletons
    if not is_high_cardinality and unique_count <= 32:
        return False
    sample = to_string_series(sample_evenly(column.drop_nulls(), 200))
    mean_word_count = compute_mean_word_count(column)
    mean_capitalized_count = sample.str.count_matches(r"\b\p{Lu}\p{L}").to_numpy().mean()
    if is_single_column and is_high_cardinality:
        return mean_word_count >= MIN_PHRASE_WORDS
    if excluded_columns.is_name_or_address_field(name):
        return False
    is_sentence = mean_word_count - mean_capitalized_count >= 0.4 * mean_word_count
    return mean_word_count >= 6 or (is_sentence and mean_word_count >= (2.5 if is_high_cardinality else 5))


def is_zero_padded_code_column(column: pl.Series) -> bool:
    """Return whether the column has zero-padded integers such as 00017, and repeats values as codes do."""
    if column.dtype != pl.String or not column.str.contains(r"^\s*0[0-9]+\s*$").any():
        return False
    return not column.str.contains(r"[0-9][.,][0-9]").any() and not is_mostly_unique(column)


def find_canonical_spellings(texts: list[str], counts: Array) -> dict[str, str]:
    """Map each normalized category key to its most frequent spelling in `texts`."""
    spellings: dict[str, str] = {}
    for count, text, key in sorted(zip((-counts).tolist(), texts, compute_category_keys(texts), strict=True)):
        if count:
            spellings.setdefault(key, normalize_whitespace(text))
    return spellings


def is_clearly_non_numeric(column: pl.Series) -> bool:
    """Return whether a sample contains phrases, or words and no digits, so that number parsing can be skipped."""
    sample = (
        to_string_series(sample_evenly(column)).drop_nulls().unique().str.strip_chars().str.to_lowercase()
    )
    if sample.str.contains(r"[a-z] [a-z]").sum() > max(MAX_LOW_CARDINALITY, len(sample) / 2):
        return True
    return not sample.str.contains(r"\d").any() and not sample.is_in(MISSING_NUMBER_TOKENS).all()


def find_band_step(column: pl.Series, numbers: ParsedNumbers) -> float:
    """Return the smallest difference between the numbers if open-ended bands are among them, else 0."""
    if numbers.invalid_mask is None or np.isnan(numbers.values).all():
        return 0.0
    resolved = resolve_bands(column, numbers, 1.0, numbers.number_format.grouping)
    if resolved.invalid_mask is not None and resolved.invalid_mask.sum() == numbers.invalid_mask.sum():
        return 0.0
    differences = np.diff(np.unique(numbers.values[~np.isnan(numbers.values)]))
    return float(f"{differences.min():.6g}") if len(differences) else 1.0


def is_ordinal_scale(column: pl.Series, numbers: ParsedNumbers) -> bool:
    """Return whether there are few distinct numbers, and every other value is a band or occurs repeatedly."""
    if len(np.unique(numbers.values[~np.isnan(numbers.values)])) > MAX_LOW_CARDINALITY:
        return False
    invalid_mask = resolve_bands(column, numbers, 1.0, numbers.number_format.grouping).invalid_mask
    return invalid_mask is None or bool(
        to_string_series(column).filter(invalid_mask).unique_counts().ge(3).all()
    )


def is_mostly_unique(column: pl.Series) -> bool:
    return column.n_unique() > len(column) / 2


def is_numeric_with_invalid_cells(column: pl.Series, numbers: ParsedNumbers) -> bool:
    """Return whether the column is numeric with some invalid cells, rather than strings with some numbers."""
    if column.dtype.is_numeric():
        return True
    assert numbers.invalid_mask is not None
    invalid_cells = to_string_series(column).filter(numbers.invalid_mask)
    valid_values = numbers.values[~np.isnan(numbers.values)]
    unique_invalid_count, unique_valid_count = invalid_cells.n_unique(), len(np.unique(valid_values))
    if unique_invalid_count > MAX_LOW_CARDINALITY and _has_common_unit(invalid_cells):
        return True
    invalid_fraction = len(invalid_cells) / (len(invalid_cells) + len(valid_values))
    are_open_ended_bands = invalid_cells.str.contains(r"^\s*([<>]=?\s*\d+|\d+\s*\+)\s*$").all()
    is_frequent = invalid_fraction > (0.02 if are_open_ended_bands else 0.2)
    if (
        unique_valid_count <= MAX_LOW_CARDINALITY
        and len(invalid_cells) >= 3 * unique_invalid_count
        and is_frequent
    ):
        return False  # An ordinal scale such as 0, 1, 2, 3+.
    is_placeholder = unique_invalid_count <= 2 and (
        unique_valid_count > 2 * unique_invalid_count or len(valid_values) >= 2 * len(invalid_cells)
    )  # Such as "unknown".
    return invalid_fraction <= 0.1 or is_placeholder


def _has_common_unit(cells: pl.Series) -> bool:
    units = cells.str.extract(r"^\s*-?[\d.,]+\s*([\p{L}°][\p{L}/²³]{0,5})\s*$")
    return not units.has_nulls() and len({normalize_name(unit) for unit in units.unique()}) == 1
