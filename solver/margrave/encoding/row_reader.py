"""Parsing of Python values: rows decoded from JSON, or one list per column.

The fast path uses `struct`, which checks lengths and types and converts in C. Input that it rejects takes
the slow path, column by column, which handles missing values and reports the row and field of an error.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cached_property, partial
from itertools import chain, starmap
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Floats
from margrave.encoding.bands import parse_band
from margrave.encoding.features import UNSEEN_CODE, Feature
from margrave.encoding.layout import FeatureBlocks, FeatureLayout
from margrave.encoding.text import count_terms
from margrave.errors import InputError, RowError
from margrave.formatting import format_count, format_list, format_value
from margrave.parsing.normalization import (
    MISSING_CATEGORY_TOKENS,
    MISSING_TEXT_TOKENS,
    is_null_value,
    normalize_name,
)
from margrave.parsing.numbers import INVALID_NUMBER_MESSAGE, parse_number, parse_number_list

PACKING_ERRORS = (struct.error, TypeError, LookupError, OverflowError)
_SEQUENCE_TYPES = {list, tuple}
_LIST_LIKE_TYPES = (list, tuple, np.ndarray)


def match_names(expected_names: Sequence[str], actual_names: Iterable[Any], location: str | int) -> list[Any]:
    """Return the actual name for each expected one: an exact match, or one that ignores case and padding.

    `location` is the row index or table name for error messages.
    """

    def make_error(problem: str) -> InputError:
        return (
            RowError(location, None, problem)
            if isinstance(location, int)
            else InputError(f"{location} {problem}.")
        )

    available_names = dict.fromkeys(actual_names)
    if all(name in available_names for name in expected_names):
        return list(expected_names)
    names_by_key: dict[str, list[Any]] = {}
    expected_set = set(expected_names)
    for name in available_names:
        if name not in expected_set:
            names_by_key.setdefault(normalize_name(name), []).append(name)
    matches = [
        [name] if name in available_names else names_by_key.get(normalize_name(name), [])
        for name in expected_names
    ]
    if missing_names := [
        name for name, candidates in zip(expected_names, matches, strict=True) if not candidates
    ]:
        raise make_error(
            f"lacks {format_list(missing_names)}, which the model requires. Add it, with null for a missing value"
        )
    for name, candidates in zip(expected_names, matches, strict=True):
        if len(candidates) > 1:
            raise make_error(
                f"has {format_list(candidates)}, which could each be {format_value(name)}. Keep one"
            )
    return [candidates[0] for candidates in matches]


def pack_floats(values: Sequence[Any]) -> Floats:
    """Convert numbers to a float64 array. Unlike `np.array`, this rejects strings and None."""
    return np.frombuffer(bytearray(struct.pack(f"{len(values)}d", *values)))


class ParsedRows(NamedTuple):
    """Parsed `values` of shape (row_count, feature_count), and the `blocks` of text and vector features."""

    values: Floats
    blocks: FeatureBlocks | None = None


class RowReader:
    """Parses Python rows or columns into `ParsedRows` for one feature layout."""

    def __init__(self, layout: FeatureLayout) -> None:
        self._layout = layout
        self._pack_row = struct.Struct(f"{layout.feature_count}d").pack
        self._converters: list[tuple[int, Any]] = [
            (feature_index, feature.codes.__getitem__)
            for feature_index, feature in layout.categorical_features
        ]
        self._converters += [
            (index, feature.parse_timestamp) for index, feature in layout.get_features_of_type("date")
        ]
        self._single_feature_type = layout.features[0].type if layout.feature_count == 1 else None

    def parse_rows(self, rows: Sequence[Any]) -> ParsedRows:
        # Each row may be the feature's value itself, without an enclosing list.
        if self._single_feature_type in ("text", "vector"):
            rows = [[row] if _is_unwrapped_value(row, self._single_feature_type) else row for row in rows]
        try:
            return self._parse_rows_fast(rows)
        except (*PACKING_ERRORS, ValueError):
            columns = (
                list(zip(*self._iter_ordered_rows(rows), strict=True)) or [()] * self._layout.feature_count
            )
        return self._parse_ordered_columns(columns, len(rows))

    def parse_columns(self, columns: Mapping[str, Any]) -> ParsedRows:
        names = match_names(self._layout.names, columns, "The input")
        lengths = {len(columns[name]) for name in names}
        if len(lengths) > 1:
            raise InputError(
                f"The columns have {min(lengths)} to {max(lengths)} values. Each must have one value per row."
            )
        return self._parse_ordered_columns([columns[name] for name in names], lengths.pop())

    @cached_property
    def _feature_getter(self) -> Any:
        return _make_tuple_getter(self._layout.names)

    def _parse_rows_fast(self, rows: Sequence[Any]) -> ParsedRows:
        """Parse well-formed `rows`. Raise ValueError or one of `PACKING_ERRORS` if they need the slow path."""
        feature_count = self._layout.feature_count
        types = set(map(type, rows))
        if types <= _SEQUENCE_TYPES:
            ordered_rows: Iterable[Any] = rows
        elif types == {dict} and len(rows[0]) >= feature_count:
            ordered_rows = map(self._feature_getter, rows)
        else:
            raise TypeError
        if not self._converters and not self._layout.block_features:
            packed = bytearray().join(starmap(self._pack_row, ordered_rows))
            return ParsedRows(np.ndarray((len(rows), feature_count), np.float64, packed))
        if ordered_rows is rows and set(map(len, rows)) != {feature_count}:
            raise TypeError
        flat_values = list(chain.from_iterable(ordered_rows))
        if len(rows) == 1:
            for index, convert in self._converters:
                flat_values[index] = convert(flat_values[index])
        else:
            for index, convert in self._converters:
                flat_values[index::feature_count] = map(convert, flat_values[index::feature_count])
        blocks = {}
        for index, feature in self._layout.block_features:
            flat_values[index::feature_count], blocks[index] = parse_block(
                flat_values[index::feature_count], feature
            )
        return ParsedRows(pack_floats(flat_values).reshape(len(rows), feature_count), blocks)

    def _iter_ordered_rows(self, rows: Sequence[Any]) -> Iterable[Sequence[Any]]:
        """Validate each row's shape and yield its values in feature order."""
        feature_count = self._layout.feature_count
        getters: dict[tuple[Any, ...], Any] = {}
        for row_index, row in enumerate(rows):
            if isinstance(row, Mapping):
                if (keys := tuple(row)) not in getters:
                    getters[keys] = _make_tuple_getter(match_names(self._layout.names, keys, row_index))
                yield getters[keys](row)
            elif not isinstance(row, list | tuple) and np.ndim(row) != 1:
                raise RowError(
                    row_index,
                    None,
                    f"is {format_value(row)}. Pass a list of {feature_count} values, "
                    "or an object keyed by feature name",
                )
            elif len(row) != feature_count:
                raise RowError(
                    row_index,
                    None,
                    f"has {len(row)} values, but the model takes {feature_count}. Pass one value per feature",
                )
            else:
                yield row

    def _parse_ordered_columns(self, columns: Sequence[Any], row_count: int) -> ParsedRows:
        parsed_values, blocks = np.empty((row_count, self._layout.feature_count)), {}
        for index, values in enumerate(columns):
            feature = self._layout.features[index]
            if isinstance(values, np.ndarray) and feature.type != "vector":
                if values.ndim != 1:
                    raise InputError(
                        f"Column {format_value(feature.name)} has shape {values.shape}. Pass one value per row."
                    )
                if feature.type == "number" and values.dtype.kind in "biuf":
                    parsed_values[:, index] = values
                    continue
                values = list(values) if values.dtype.kind in "mM" else values.tolist()
            if feature.type in ("text", "vector"):
                parsed_values[:, index], blocks[index] = parse_block(values, feature)
            elif feature.type == "date":
                parsed_values[:, index] = _parse_each(feature.parse_timestamp, values, feature)
            else:
                parse_column = _parse_numbers if feature.type == "number" else _parse_categories
                parsed_values[:, index] = parse_column(values, feature)
        return ParsedRows(parsed_values, blocks)


def _is_unwrapped_value(row: Any, feature_type: str) -> bool:
    if feature_type == "text":
        return isinstance(row, str) or is_null_value(row)
    return isinstance(row, _LIST_LIKE_TYPES) and np.iterable(row) and len(row) > 1


def parse_block(values: Sequence[Any], feature: Feature) -> tuple[list[float], Any]:
    """Return the parsed values (0, or NaN if missing) and the block of a text or vector feature."""
    if feature.type == "vector":
        vectors = _parse_vectors(values, feature)
        return np.where(np.isnan(vectors).all(axis=1), np.nan, 0.0).tolist(), vectors
    parsed_values, texts = parse_texts(values, feature)
    return parsed_values, count_terms(texts, feature.tfidf, feature.term_columns)


def parse_texts(values: Sequence[Any], feature: Feature) -> tuple[list[float], list[str]]:
    """Return a text feature's parsed values (0, or NaN if missing) and its strings ("" if missing)."""
    texts = [_parse_text(value, row, feature) for row, value in enumerate(values)]
    return [np.nan if text is None else 0.0 for text in texts], [text or "" for text in texts]


def _parse_text(value: Any, row_index: int, feature: Feature) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        is_missing_token = len(value) < 5 and (
            value in MISSING_CATEGORY_TOKENS or value.lower() in MISSING_TEXT_TOKENS
        )
        return None if is_missing_token and feature.tfidf.tokens != "scikit-learn" else value
    if is_null_value(value):
        return None
    raise RowError(
        row_index,
        feature.name,
        f"{format_value(value)} is not text. Use a string, or null for a missing value",
    )


def _parse_vectors(values: Sequence[Any], feature: Feature) -> Floats:
    size = feature.size
    if isinstance(values, np.ndarray) and values.shape[1:] == (size,) and values.dtype.kind in "biuf":
        return values.astype(np.float64)
    vectors = np.full((len(values), size), np.nan)
    for row_index, value in enumerate(values):
        if isinstance(value, str):
            value = parse_number_list(value)
        if is_null_value(value):
            continue
        if not isinstance(value, _LIST_LIKE_TYPES) or not np.iterable(value):
            raise RowError(
                row_index,
                feature.name,
                f"{format_value(value)} is not a vector. Use a list of {size} numbers",
            )
        if len(value) != size:
            raise RowError(
                row_index,
                feature.name,
                f"the list has {format_count(len(value), 'value')}. Use {size} numbers",
            )
        try:
            vectors[row_index] = _parse_numbers(
                value.tolist() if isinstance(value, np.ndarray) else value, feature
            )
        except RowError as error:
            raise RowError(row_index, feature.name, error.problem) from None
    return vectors


def _parse_each(parse_value: Callable[[Any], float], values: Sequence[Any], feature: Feature) -> Floats:
    """Apply `parse_value` to each value, converting its ValueError to a RowError with the same message."""
    parsed_values = np.empty(len(values))
    for row_index, value in enumerate(values):
        try:
            parsed_values[row_index] = parse_value(value)
        except ValueError as error:
            raise RowError(row_index, feature.name, f"{format_value(value)} {error}") from None
    return parsed_values


def _make_tuple_getter(names: list[Any]) -> Any:
    return itemgetter(*names) if len(names) > 1 else lambda row: (row[names[0]],)


def _parse_numbers(values: Sequence[Any], feature: Feature) -> Floats:
    with suppress(*PACKING_ERRORS):
        return pack_floats(values)
    with suppress(*PACKING_ERRORS):
        return pack_floats([np.nan if value is None else value for value in values])
    return _parse_each(partial(_parse_number, feature=feature), values, feature)


def _parse_number(value: Any, feature: Feature) -> float:
    """Parse a string by the rules for a file's cells, and convert a duration to seconds."""
    if isinstance(value, str) and feature.type == "number":
        if feature.band_step and not np.isnan(band := parse_band(value, feature.band_step, feature.grouping)):
            return band
        return parse_number(value, feature.grouping)
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, timedelta):
        return value / timedelta(seconds=1)
    if is_null_value(value):
        return np.nan
    if not is_number(value):
        raise ValueError(INVALID_NUMBER_MESSAGE)
    return value


def is_number(value: object) -> bool:
    with suppress(*PACKING_ERRORS):
        return bool(struct.pack("d", value))
    return False


def _parse_categories(values: Sequence[Any], feature: Feature) -> Floats:
    types = set(map(type, values))
    for value_type in types:
        if issubclass(value_type, list | tuple | Mapping | np.ndarray):
            row_index = [type(value) for value in values].index(value_type)
            raise RowError(
                row_index,
                feature.name,
                f"{format_value(values[row_index])} is not a {feature.type}. Use a single value",
            )
    if bool in types:  # As a dictionary key, True is 1.
        values = [str(value) if isinstance(value, bool) else value for value in values]
    code_by_value = {
        value: feature.get_code(value.decode(errors="replace") if isinstance(value, bytes) else value)
        for value in set(values)
    }
    codes = pack_floats(list(map(code_by_value.__getitem__, values)))
    if feature.type == "boolean" and (codes == UNSEEN_CODE).any():
        row_index = int(np.argmax(codes == UNSEEN_CODE))
        raise RowError(
            row_index,
            feature.name,
            f"{format_value(values[row_index])} is not a boolean. Use true, false or null",
        )
    return codes
