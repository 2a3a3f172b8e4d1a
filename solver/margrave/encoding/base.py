"""The encoder's serialized fields, and the encoding of in-memory values as a finite matrix."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
from scipy.sparse import csr_array

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.encoding.features import UNSEEN_CODE, Feature
from margrave.encoding.layout import FeatureLayout, NumberedFeatures
from margrave.encoding.row_reader import ParsedRows, RowReader
from margrave.encoding.sparse_rows import compact_columns, is_sparse_row, parse_sparse_rows, resize_columns
from margrave.encoding.transforms import ColumnParameters, ColumnTransforms, is_sentinel_date
from margrave.errors import InputError, RowError
from margrave.parsing.normalization import MAX_COLUMNS

_NO_IMPUTATION_MESSAGE = "the value is missing (NaN), and this model has no imputation value for it"


class EncodedRows(NamedTuple):
    """A finite matrix of encoded rows, with counts by feature name.

    `filled` counts the imputed missing values, and `unseen` the categories not seen in training and the texts
    with no term in the vocabulary. `out_of_range` counts the dates outside the training range.
    """

    matrix: Matrix
    filled: dict[str, int]
    unseen: dict[str, int]
    out_of_range: dict[str, int] = {}  # noqa: RUF012

    @property
    def has_warnings(self) -> bool:
        return bool(self.filled or self.unseen or self.out_of_range)


class BaseEncoder(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """The fields and encoding methods of `Encoder`. Pickles store fields by position, so append new ones."""

    width: int
    named: tuple[Feature, ...] = ()
    sparse: bool = False
    index_base: int = 0
    # Whether to drop columns beyond `width`, as svm-scale drops those absent from its range file.
    ignores_excess: bool = False
    # Imputation values by encoded column, and the example's parsed values by feature index. Both omit zeros.
    fills: dict[int, float] | None = None
    typical: dict[int, float | None] = {}
    # The training table's column names and target name, used to match the columns of a file without a header.
    source_columns: tuple[str, ...] = ()
    source_target: str | None = None
    source_has_header: bool = True
    # By encoded column: the (median, scale) of a skewed number, the (min, max) of a date trend or interval,
    # and the IDF weights of a text feature.
    skewed: ColumnParameters = {}
    ranges: ColumnParameters = {}
    idf: dict[int, tuple[float, ...]] = {}
    # The one-hot columns of the categories that may be published; None if training rows were not counted.
    common: tuple[int, ...] | None = None
    # For sparse data with far more columns than entries: the indices of the used columns, and the original
    # column count.
    kept: tuple[int, ...] = ()
    full_width: int = 0

    def __post_init__(self) -> None:
        # Compiled code has no bounds checks, and a model file is untrusted input.
        if not self._is_consistent():
            raise InputError("the encoder's fields are inconsistent")

    def _is_consistent(self) -> bool:
        if not 0 < self.width <= MAX_COLUMNS or not all(feature.is_consistent for feature in self.named):
            return False
        layout = self.layout
        referenced_columns = [*self.skewed, *self.ranges, *(self.common or ())]
        text_widths = {span.start: span.stop - span.start for span in layout.get_column_slices("text")}
        trend_names = {feature.name for feature in self.named if "trend" in feature.parts}
        return (
            layout.width == self.width
            and all(f.reference is None or {f.name, f.reference} <= trend_names for f in self.named)
            and (not self.kept or (self.sparse and len(self.kept) == self.width <= self.full_width))
            and all(previous < current for previous, current in pairwise((-1, *self.kept, MAX_COLUMNS)))
            and not (self.sparse and not layout.is_all_numeric)
            and all(0 <= column < self.width for column in referenced_columns)
            and all(0 < scale < math.inf for _, scale in self.skewed.values())
            and all(
                text_widths.get(start_column) == len(idf_weights)
                for start_column, idf_weights in self.idf.items()
            )
            and 0 <= min(self.typical, default=0) <= max(self.typical, default=0) < layout.feature_count
            and all(
                self.typical.get(i) in (None, *range(len(f.categories) or 2))
                for i, f in layout.categorical_features
            )
            and (
                self.source_target is None
                or not self.source_columns
                or self.source_target in self.source_columns
            )
        )

    @cached_property
    def layout(self) -> FeatureLayout:
        return FeatureLayout(self.named or NumberedFeatures(self.kept or range(self.width), self.index_base))

    @property
    def features(self) -> Sequence[Feature]:
        return self.layout.features

    @property
    def input_width(self) -> int:
        """The feature count for `gamma="auto"` and `"scale"`, including unused sparse columns."""
        return self.full_width or self.width

    @property
    def is_identity(self) -> bool:
        """Whether encoding leaves a finite array of `width` columns unchanged."""
        return self.layout.is_all_numeric and not self.skewed and not self.kept

    @cached_property
    def source_input_names(self) -> list[str]:
        """The training table's column names without the target, including excluded columns."""
        return [name for name in self.source_columns if name != self.source_target]

    def infer_column_names(self, column_count: int) -> Sequence[str] | None:
        """Return the training table's column names, with or without the target, that match `column_count`.

        Return None if neither list has that length, or if `column_count` does not exceed the feature count.
        """
        candidates = self.source_columns, self.source_input_names
        return next(
            (names for names in candidates if len(names) == column_count > self.layout.feature_count), None
        )

    def is_expanded_input(self, column_count: int, prefer_expanded: bool = False) -> bool:
        """Return whether a numeric matrix of `column_count` columns holds encoded columns, not raw values.

        `prefer_expanded` decides if raw categories, or the training table, have `width` columns too.
        """
        layout = self.layout
        if column_count != self.width:
            return False
        if column_count == layout.feature_count:
            if layout.is_all_numeric:
                return True
            prefer_expanded = prefer_expanded and len(layout.one_hot_indices) > 0
        elif not self.infer_column_names(column_count):
            return True
        return prefer_expanded or layout.requires_non_numeric_input

    def get_feature_name(self, column_index: int) -> str:
        # Columns beyond `width` share one name, to bound the size of the counts by name.
        return self.layout.get_feature_at_column(column_index).name if column_index < self.width else "values"

    def transform(self, matrix: Matrix) -> Matrix:
        """Apply the fitted imputation and transforms to untransformed rows, without modifying `matrix`."""
        return self._impute_and_transform(matrix).matrix

    def inverse_transform_column(self, column_index: int, values: Floats) -> Floats:
        """Invert the skew or range transform that `transform` applied to the `values` of one column."""
        return values if self._transforms is None else self._transforms.invert(column_index, values)

    def encode_expanded(self, matrix: Array) -> EncodedRows:
        """Encode a `matrix` that already has the `width` encoded columns, even if a raw table could be as wide.

        The rows have the format of support vectors, except that skewed numbers are untransformed and NaN is a
        missing value.
        """
        return self._expanded_input_encoder._impute_and_transform(
            np.require(matrix, np.float64, ["C", "A", "E"])
        )

    def encode_columns(self, columns: Mapping[str, Any]) -> EncodedRows:
        """Encode one array or list per feature, by name."""
        return self.encode_parsed(self._row_reader.parse_columns(columns))

    def encode_parsed(self, parsed_rows: ParsedRows) -> EncodedRows:
        """Expand, impute and transform `parsed_rows`. Raise RowError if a required feature is missing."""
        layout, values = self.layout, parsed_rows.values
        for feature_index in layout.required_indices:
            if (missing_mask := np.isnan(values[:, feature_index])).any():
                raise RowError(
                    int(missing_mask.argmax()),
                    layout.names[feature_index],
                    f"{_NO_IMPUTATION_MESSAGE}. Provide a value",
                )
        out_of_range_counts = self._count_out_of_range_dates(values) if self.ranges else {}
        if layout.is_one_to_one:
            encoded = self._impute_and_transform(np.ascontiguousarray(values))
            return encoded._replace(out_of_range=out_of_range_counts) if out_of_range_counts else encoded
        matrix, imputed_counts, _, _ = self._impute_and_transform(layout.expand(*parsed_rows), in_place=True)
        unseen_counts = {}
        if np.count_nonzero(values >= 0) != values.size:
            imputed_counts |= self._count_by_feature_name(np.arange(layout.feature_count), np.isnan(values))
            unseen_counts = self._count_by_feature_name(
                layout.one_hot_indices, values.take(layout.one_hot_indices, axis=1) == UNSEEN_CODE
            )
        if isinstance(matrix, csr_array):
            unseen_counts |= self._count_unknown_texts(matrix, values)
        return EncodedRows(matrix, imputed_counts, unseen_counts, out_of_range_counts)

    def _count_out_of_range_dates(self, values: Floats) -> dict[str, int]:
        """Count, by feature name, the dates whose trend is clipped. Sentinel dates are not counted."""
        feature_indices, minimums, maximums = self._date_bounds
        seconds = values.take(feature_indices, axis=1)
        mask = (seconds < minimums) | (seconds > maximums)
        if not np.count_nonzero(mask):
            return {}
        return self._count_by_feature_name(feature_indices, mask & ~is_sentinel_date(seconds))

    @cached_property
    def _date_bounds(self) -> tuple[Indices, Floats, Floats]:
        """The indices of the date features that have a trend, and their training minimums and maximums."""
        bounds_by_index = {
            feature_index: self.ranges.get(int(self.layout.column_offsets[feature_index]), (-np.inf, np.inf))
            for feature_index, feature in self.layout.get_features_of_type("date")
            if "trend" in feature.parts
        }
        minimums, maximums = np.reshape([*bounds_by_index.values()], (-1, 2)).T
        return np.array([*bounds_by_index], np.int64), minimums, maximums

    def _count_unknown_texts(self, matrix: csr_array, values: Floats) -> dict[str, int]:
        """Count, by feature name, the rows whose text is present but has no term in the vocabulary."""
        counts = {}
        for feature_index, feature in self.layout.block_features:
            if feature.type == "text":
                span = self.layout.get_column_slice(feature_index)
                entry_indices = np.flatnonzero((matrix.indices >= span.start) & (matrix.indices < span.stop))
                known_count = np.count_nonzero(np.diff(entry_indices.searchsorted(matrix.indptr)))
                if unknown_count := np.count_nonzero(values[:, feature_index] == 0) - known_count:
                    counts[feature.name] = int(unknown_count)
        return counts

    def encode_rows(self, rows: Sequence[Any]) -> EncodedRows:
        """Encode rows given as sequences, mappings by feature name, or sparse `indices`/`values` objects."""
        if not self.layout.is_all_numeric or not rows:
            return self.encode_parsed(self._row_reader.parse_rows(rows))
        if self.kept and not all(map(is_sparse_row, rows)):
            row_index = [*map(is_sparse_row, rows)].index(False)
            raise RowError(
                row_index, None, 'is not sparse. This model requires {"indices": [...], "values": [...]}'
            )
        if self.named or not is_sparse_row(rows[0]):
            try:
                return self._impute_and_transform(self._row_reader.parse_rows(rows).values, in_place=True)
            except InputError:
                if not any(map(is_sparse_row, rows)):
                    raise
        max_columns = MAX_COLUMNS if self.sparse else self.width
        matrix = parse_sparse_rows(rows, self.index_base, self.width, max_columns, self._row_reader)
        return self._impute_and_transform(
            compact_columns(matrix, self._used_column_indices) if self.kept else matrix, in_place=True
        )

    def encode_array(self, array: Array) -> EncodedRows:
        """Encode an array of raw features, of the training table's columns, or of already expanded columns."""
        layout = self.layout
        if array.dtype.names:
            return self.encode_columns({name: array[name] for name in array.dtype.names})
        if array.ndim == 1 and layout.feature_count == 1 and layout.features[0].type == "text":
            array = array[:, None]
        if array.ndim != 2:
            raise InputError(
                f"The rows have shape {array.shape}. Pass a 2-D array of shape (rows, {layout.feature_count})."
            )
        if self.kept and array.shape[1] == self.full_width and array.dtype.kind in "biuf":
            return self.encode_sparse(csr_array(array, dtype=np.float64))
        if type(array) is not np.ndarray and np.ma.is_masked(array):
            return self.encode_rows(array.tolist())
        column_count = array.shape[1]
        if layout.feature_count == 1 and column_count == layout.features[0].size:
            return self.encode_columns({layout.names[0]: np.asarray(array)})
        if array.dtype.kind in "biuf" and self.is_expanded_input(column_count):
            # Require 0 or 1 in the missing indicators, to reject a raw table with one extra column.
            if not all(np.isin(array[:, span.stop], (0, 1)).all() for span in layout.slices_with_indicator):
                raise self._make_width_error(column_count)
            return self.encode_expanded(array)
        names = (
            layout.names if column_count == layout.feature_count else self.infer_column_names(column_count)
        )
        if not names:
            raise self._make_width_error(column_count)
        return self.encode_columns(dict(zip(names, np.asarray(array).T, strict=True)))

    def encode_sparse(self, matrix: csr_array) -> EncodedRows:
        if self.kept:
            return self._impute_and_transform(
                compact_columns(matrix, self._used_column_indices), in_place=True
            )
        column_count = matrix.shape[1]
        if not self.layout.is_all_numeric and column_count == self.layout.feature_count:
            return self.encode_array(matrix.toarray())
        if column_count != self.width and not self.sparse:
            raise self._make_width_error(column_count)
        return self._expanded_input_encoder._impute_and_transform(
            resize_columns(matrix, self.width) if column_count < self.width else matrix
        )

    def _make_width_error(self, column_count: int) -> InputError:
        return InputError(
            f"Each row has {column_count} values, but the model takes {self.layout.feature_count}. "
            "Pass one value per feature."
        )

    @property
    def _expanded_input_encoder(self) -> BaseEncoder:
        """The encoder for rows that are already expanded, range-scaled and TF-IDF weighted."""
        return self._encoder_without_scaling if self.ranges or self.idf else self

    @cached_property
    def _encoder_without_scaling(self) -> BaseEncoder:
        imputation_values = (self.fills or {}) | dict.fromkeys(self.ranges, 0.5)
        return msgspec.structs.replace(self, ranges={}, idf={}, fills=imputation_values)

    @cached_property
    def _row_reader(self) -> RowReader:
        return RowReader(self.layout)

    @cached_property
    def _transforms(self) -> ColumnTransforms | None:
        is_needed = self.skewed or self.ranges or self.idf
        return ColumnTransforms(self.layout, self.skewed, self.ranges, self.idf) if is_needed else None

    @cached_property
    def _used_column_indices(self) -> Indices:
        return np.array(self.kept, dtype=np.int64)

    def _count_by_feature_name(self, feature_indices: Array, mask: Array) -> dict[str, int]:
        """Count the true entries in each column of `mask`, by feature name. Zero counts are omitted."""
        if not np.count_nonzero(mask):
            return {}
        counts = zip(feature_indices.tolist(), mask.sum(axis=0).tolist(), strict=True)
        return {self.layout.names[index]: count for index, count in counts if count}

    def _impute_and_transform(self, matrix: Matrix, *, in_place: bool = False) -> EncodedRows:
        """Impute missing values and apply the transforms. `matrix` is modified only if `in_place`."""
        if self.ignores_excess and matrix.shape[1] > self.width:
            matrix = matrix[:, : self.width]
        finite_mask = np.isfinite(_get_stored_values(matrix))
        has_missing = np.count_nonzero(finite_mask) < finite_mask.size
        transforms = self._transforms
        if not in_place and (has_missing or transforms):
            matrix = matrix.copy()
        imputed_counts = self._impute(matrix, np.flatnonzero(~finite_mask)) if has_missing else {}
        return EncodedRows(transforms.apply(matrix) if transforms else matrix, imputed_counts, {})

    def _impute(self, matrix: Matrix, flat_indices: Array) -> dict[str, int]:
        """Impute the stored values at `flat_indices` in place, and return the counts by feature name.

        Raise RowError for an infinite value, or for NaN if the feature is required or the encoder is not fitted.
        """
        values = _get_stored_values(matrix)
        if isinstance(matrix, np.ndarray):
            row_indices, column_indices = np.divmod(flat_indices, matrix.shape[1])
        else:
            row_indices = np.searchsorted(matrix.indptr, flat_indices, side="right") - 1
            column_indices = matrix.indices[flat_indices]
        nonfinite_values = values.flat[flat_indices]
        invalid_mask = np.isinf(nonfinite_values) | (self.fills is None)
        if self.layout.required_indices:
            invalid_mask |= np.isin(column_indices, self.layout.column_offsets[self.layout.required_indices])
        if invalid_mask.any():
            error_index = int(invalid_mask.argmax())
            cause = (
                _NO_IMPUTATION_MESSAGE
                if np.isnan(nonfinite_values[error_index])
                else f"{nonfinite_values[error_index]} is not finite"
            )
            raise RowError(
                int(row_indices[error_index]),
                self.get_feature_name(int(column_indices[error_index])),
                f"{cause}. Use a finite number",
            )
        imputed_columns, inverse, counts = np.unique(column_indices, return_inverse=True, return_counts=True)
        imputation_values = np.array(
            [(self.fills or {}).get(column, 0.0) for column in imputed_columns.tolist()]
        )
        values.flat[flat_indices] = imputation_values[inverse]
        imputed_counts: Counter[str] = Counter()
        for column, count in zip(imputed_columns.tolist(), counts.tolist(), strict=True):
            imputed_counts[self.get_feature_name(column)] += count
        return dict(imputed_counts)


def _get_stored_values(matrix: Matrix) -> Array:
    return matrix if isinstance(matrix, np.ndarray) else matrix.data
