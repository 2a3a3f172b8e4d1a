"""The mapping from features to encoded columns, and the expansion of parsed values into those columns."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.encoding.features import UNSEEN_CODE, Feature, FeatureType
from margrave.jit.compiler import jit, jit_inline
from margrave.parsing.dates import SECONDS_PER_DAY, SECONDS_PER_YEAR

# By feature index: a (row_count, size) array for a vector, or `TermCounts` for a text.
FeatureBlocks = Mapping[int, Any]

_MAX_BLOCK_VALUES = 2**16
_COPY, _ONE_HOT, _IS_MISSING, _TREND, _INTERVAL, _SINE, _COSINE = range(7)
PERIOD_SECONDS = {"season": SECONDS_PER_YEAR, "weekday": 7 * SECONDS_PER_DAY, "hour": SECONDS_PER_DAY}


class NumberedFeatures(Sequence[Feature]):
    """The features of a matrix without column names, created lazily because there can be millions."""

    def __init__(self, column_indices: Sequence[int], index_base: int) -> None:
        self._column_indices, self._index_base = column_indices, index_base

    def __len__(self) -> int:
        return len(self._column_indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [Feature(f"x{column + self._index_base}") for column in self._column_indices[index]]
        return Feature(f"x{self._column_indices[index] + self._index_base}")


class _ExpansionEntry(NamedTuple):
    """The rule that computes one encoded value from a parsed value. Compiled code reads fields by position."""

    feature: int
    column: int
    rule: int
    # For sine and cosine: the period, and the multiple that the timestamp is first rounded down to, in
    # seconds.
    period: float = 0.0
    resolution: float = 0.0
    # The codes substituted for a missing and an unseen category.
    missing_code: float = UNSEEN_CODE
    unseen_code: float = UNSEEN_CODE
    # For an interval: the index of the subtracted feature, and the difference of the UTC offsets.
    reference_index: int = 0
    offset: float = 0.0


class DateInterval(NamedTuple):
    """An encoded column that holds `feature`'s date minus `reference`'s. Both are feature indices."""

    feature: int
    reference: int
    column: int


def _build_expansion_entries(
    feature_index: int, feature: Feature, start_column: int
) -> list[_ExpansionEntry]:
    entries = []
    if feature.type in ("number", "boolean"):
        entries.append(_ExpansionEntry(feature_index, start_column, _COPY))
    elif feature.type == "category":
        missing_code = feature.get_category_index(feature.missing_as)
        unseen_code = feature.get_category_index(feature.unseen_as)
        entries.append(
            _ExpansionEntry(
                feature_index, start_column, _ONE_HOT, missing_code=missing_code, unseen_code=unseen_code
            )
        )
    elif feature.type == "date":
        for part in feature.parts:
            resolution = SECONDS_PER_DAY if part in ("season", "weekday") else 0
            for rule in [_TREND] if part == "trend" else [_SINE, _COSINE]:
                entries.append(
                    _ExpansionEntry(
                        feature_index,
                        start_column + len(entries),
                        rule,
                        PERIOD_SECONDS.get(part, 0),
                        resolution,
                    )
                )
    if feature.indicator:
        entries.append(
            _ExpansionEntry(feature_index, start_column + feature.width - feature.extra_width, _IS_MISSING)
        )
    return entries


@jit_inline
def _evaluate_entry(parsed_values: Floats, row: int, entries: Floats, entry_index: int) -> tuple[int, float]:
    """Return the encoded column index and value of entry `entry_index` for `row`."""
    value = parsed_values[row, int(entries[entry_index, 0])]
    column, rule = int(entries[entry_index, 1]), entries[entry_index, 2]
    period, resolution = entries[entry_index, 3], entries[entry_index, 4]
    missing_code, unseen_code = entries[entry_index, 5], entries[entry_index, 6]
    if rule == _ONE_HOT:
        code = missing_code if math.isnan(value) else unseen_code if value == UNSEEN_CODE else value
        return (column + int(code), 1.0) if code >= 0 else (column, 0.0)
    if rule == _IS_MISSING:
        return column, 1.0 if math.isnan(value) else 0.0
    if rule == _INTERVAL:
        return column, value - parsed_values[row, int(entries[entry_index, 7])] - entries[entry_index, 8]
    if rule >= _SINE:
        seconds = value - value % resolution if resolution else value
        angle = 2 * math.pi * (seconds % period / period)
        return column, math.sin(angle) if rule == _SINE else math.cos(angle)
    return column, value


@jit
def _expand_dense(parsed_values: Floats, entries: Floats, matrix: Floats) -> None:
    for row in range(len(parsed_values)):
        for entry_index in range(len(entries)):
            column, value = _evaluate_entry(parsed_values, row, entries, entry_index)
            matrix[row, column] = value


@jit
def _expand_sparse(
    parsed_values: Floats, entries: Floats, rows: Indices, columns: Indices, values: Floats
) -> int:
    """Write COO entries to `rows`, `columns` and `values`, and return their count.

    A trend or interval of 0 is stored explicitly, because the range transform can make it nonzero.
    """
    stored_count = 0
    for row in range(len(parsed_values)):
        for entry_index in range(len(entries)):
            rows[stored_count] = row
            columns[stored_count], values[stored_count] = _evaluate_entry(
                parsed_values, row, entries, entry_index
            )
            stored_count += values[stored_count] != 0 or _TREND <= entries[entry_index, 2] <= _INTERVAL
    return stored_count


class FeatureLayout:
    """Precomputed column offsets and index lists for a sequence of features."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = features
        self.feature_count = len(features)
        self._named_features = named_features = () if isinstance(features, NumberedFeatures) else features
        self.categorical_features = self.get_features_of_type("boolean", "category")
        self.one_hot_indices = np.array(
            [index for index, _ in self.get_features_of_type("category")], dtype=np.int64
        )
        self.block_features = self.get_features_of_type("text", "vector")
        self.required_indices = [index for index, feature in enumerate(named_features) if feature.required]
        self.width = self.feature_count + sum(feature.width - 1 for feature in named_features)
        # `is_one_to_one`: the parsed values equal the encoded columns. `is_all_numeric`: none is a boolean
        # either.
        self.is_one_to_one = all(f.type in ("number", "boolean") and not f.indicator for f in named_features)
        self.is_all_numeric = self.is_one_to_one and not self.categorical_features
        sparse_features = self.get_features_of_type("category", "text")
        entries_per_row = self.width - sum(
            feature.width - feature.indicator - 1 for _, feature in sparse_features
        )
        self.is_sparse = bool(self.get_features_of_type("text")) or self.width > max(256, 8 * entries_per_row)
        # The number of stored values per row, counting a text as one.
        self.stored_width = entries_per_row if self.is_sparse else self.width

    def get_features_of_type(self, *types: FeatureType) -> list[tuple[int, Feature]]:
        """Return (index, feature) for each named feature whose type is in `types`."""
        return [
            (index, feature) for index, feature in enumerate(self._named_features) if feature.type in types
        ]

    def get_column_slices(self, *types: FeatureType) -> list[slice]:
        """Return the column slice of each feature whose type is in `types`."""
        return [self.get_column_slice(index) for index, _ in self.get_features_of_type(*types)]

    def get_column_slice(self, feature_index: int) -> slice:
        """Return a feature's encoded columns, excluding its missing indicator and its interval."""
        return slice(
            int(self.column_offsets[feature_index]),
            int(self.column_offsets[feature_index + 1]) - self.features[feature_index].extra_width,
        )

    @cached_property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def column_offsets(self) -> Indices:
        """The first encoded column of each feature, followed by `width`."""
        if self.is_one_to_one:
            return np.arange(self.feature_count + 1)
        return np.cumsum([0, *(feature.width for feature in self.features)])

    @cached_property
    def intervals(self) -> list[DateInterval]:
        return [
            DateInterval(index, self.names.index(feature.reference), int(self.column_offsets[index + 1]) - 1)
            for index, feature in self.get_features_of_type("date")
            if feature.reference is not None
        ]

    @cached_property
    def slices_with_indicator(self) -> list[slice]:
        """The column slices of the features that have a missing indicator, which is at `slice.stop`."""
        return [
            self.get_column_slice(index)
            for index, feature in enumerate(self._named_features)
            if feature.indicator
        ]

    @cached_property
    def requires_non_numeric_input(self) -> bool:
        """Whether some feature has no valid value that a numeric array could hold."""
        if self.block_features or any(
            not feature.numeric for _, feature in self.get_features_of_type("date")
        ):
            return True
        return any(
            not any(re.fullmatch(r"[-+.\d]+(e[-+]?\d+)?", name) for name in self.features[index].categories)
            for index in self.one_hot_indices
        )

    def get_feature_at_column(self, column_index: int) -> Feature:
        if self.is_one_to_one:
            return self.features[column_index]
        return self.features[int(np.searchsorted(self.column_offsets, column_index, side="right")) - 1]

    def expand(self, parsed_values: Floats, blocks: FeatureBlocks | None = None) -> Matrix:
        """Expand `parsed_values` of shape (row_count, feature_count) to `width` columns.

        No fitted transform is applied: missing values stay NaN, and texts become term counts.
        """
        parsed_values = np.ascontiguousarray(parsed_values, dtype=np.float64)
        if self.is_one_to_one:
            return parsed_values
        if self.is_sparse:
            return self._expand_to_csr(parsed_values, blocks or {})
        matrix = np.zeros((len(parsed_values), self.width))
        _expand_dense(parsed_values, self._expansion_entries, matrix)
        for index, vectors in (blocks or {}).items():
            matrix[:, self.get_column_slice(index)] = vectors
        return matrix

    @cached_property
    def _expansion_entries(self) -> Floats:
        start_columns = self.column_offsets.tolist()
        entries = [
            entry
            for index, feature in enumerate(self.features)
            for entry in _build_expansion_entries(index, feature, start_columns[index])
        ]
        for index, reference, column in self.intervals:
            offset = (self.features[index].utc_offset or 0) - (self.features[reference].utc_offset or 0)
            entries.append(
                _ExpansionEntry(index, column, _INTERVAL, reference_index=reference, offset=offset)
            )
        entries.sort(key=attrgetter("column"))
        return np.array(entries, dtype=np.float64).reshape(-1, len(_ExpansionEntry._fields))

    def _expand_to_csr(self, parsed_values: Floats, blocks: FeatureBlocks) -> csr_array:
        coo_parts = []
        if len(self._expansion_entries) or not blocks:
            max_entries = len(parsed_values) * len(self._expansion_entries)
            rows, columns = np.empty(max_entries, np.int64), np.empty(max_entries, np.int64)
            values = np.empty(max_entries)
            stored_count = _expand_sparse(parsed_values, self._expansion_entries, rows, columns, values)
            coo_parts.append((rows[:stored_count], columns[:stored_count], values[:stored_count]))
        for index, block in blocks.items():
            if self.features[index].type == "text":
                rows, columns, values = block
            else:
                rows, columns = block.nonzero()
                values = block[rows, columns]
            coo_parts.append((rows, columns + self.column_offsets[index], values))
        rows, columns, values = coo_parts[0]
        if len(coo_parts) > 1:
            rows, columns, values = map(np.concatenate, zip(*coo_parts, strict=True))
            order = np.argsort(rows * self.width + columns, kind="stable")
            rows, columns, values = rows[order], columns[order], values[order]
        indptr = rows.searchsorted(np.arange(len(parsed_values) + 1))
        return csr_array((values, columns, indptr), shape=(len(parsed_values), self.width))


def stack_columns(columns: Sequence[Array]) -> Floats:
    """Stack `columns` into a C-contiguous matrix, copying in cache-sized blocks."""
    row_count = len(columns[0])
    matrix = np.empty((row_count, len(columns)))
    block_size = max(1024, _MAX_BLOCK_VALUES // len(columns))
    for start in range(0, row_count, block_size):
        matrix[start : start + block_size] = np.array(
            [column[start : start + block_size] for column in columns]
        ).T
    return matrix
