"""Encoding of files and data frames, at once or as a stream of batches."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl
from scipy.sparse import csr_array

from margrave.arrays import Floats
from margrave.encoding.base import BaseEncoder, EncodedRows
from margrave.encoding.layout import stack_columns
from margrave.encoding.row_reader import ParsedRows, match_names
from margrave.encoding.table_columns import (
    DateReader,
    parse_block_column,
    parse_category_column,
    resolve_bands,
)
from margrave.errors import InputError, RowError
from margrave.formatting import format_value
from margrave.io.header import SchemaHints
from margrave.io.libsvm import LibsvmSource, SparseRows
from margrave.io.numeric_columns import (
    NumberFormat,
    NumericColumnParser,
    reject_invalid_numbers,
    to_string_series,
)
from margrave.io.options import ReadOptions
from margrave.io.source import open_data
from margrave.io.table import Table, TableSource, resolve_column_name
from margrave.parsing.normalization import BOOLEAN_LITERALS, DEFAULT_TARGET_NAMES, normalize_name

_MAX_BATCH_VALUES = 2**21


class EncodedBatch(NamedTuple):
    """Encoded rows, their unmodified `--keep` columns, and the fraction of the file read so far."""

    encoded: EncodedRows
    passthrough_columns: pl.DataFrame
    progress: float


def encode_batches(
    encoder: BaseEncoder,
    data: Any,
    keep: Sequence[str] = (),
    *,
    read_options: ReadOptions | None = None,
    max_rows: int = 2**16,
    notes: list[str] | None = None,
) -> Iterator[EncodedBatch]:
    """Encode a file in row order and bounded memory, yielding at least one (possibly empty) batch.

    `keep` names the columns to pass through. The reader's diagnostic messages are appended to `notes`.
    """
    with open_data(data, read_options, build_header_hints(encoder), streaming=True) as source:
        if isinstance(source, LibsvmSource):
            yield from _stream_libsvm(encoder, source, keep, read_options, max_rows)
            return
        source.keeps_empty_rows = True
        table_encoder = TableEncoder(encoder, source)
        keep_columns = list(dict.fromkeys(source.resolve_column(column, "--keep") for column in keep))
        source.unused_columns = set(source.unused_columns).difference(keep_columns)
        batch_size = min(max_rows, max(1, _MAX_BATCH_VALUES // encoder.layout.stored_width))
        for table in source.iter_batches({*table_encoder.text_columns, *keep_columns}):
            for start in range(0, max(len(table), 1), batch_size):
                batch = table.slice_rows(start, batch_size)
                yield EncodedBatch(
                    table_encoder.encode(batch),
                    pl.DataFrame([batch.get_column(name).alias(name) for name in keep_columns]),
                    table.progress,
                )
        if notes is not None:
            notes.extend(source.notes)


def encode_all(encoder: BaseEncoder, data: Any, encoding: str | None = None) -> EncodedRows:
    """Encode all rows of a file or data frame at once."""
    with open_data(data, ReadOptions(encoding=encoding), build_header_hints(encoder)) as source:
        if isinstance(source, LibsvmSource):
            source.requires_labels = False
            return encode_libsvm(encoder, source.read_all())
        source.keeps_empty_rows = True
        table_encoder = TableEncoder(encoder, source)
        # Header detection changes the row count, and this call has no summary to report it in.
        if source.header_warning:
            warnings.warn(f"{source.origin}: {source.header_warning}", stacklevel=2)
        return table_encoder.encode(source.read_all(table_encoder.text_columns))


def build_header_hints(encoder: BaseEncoder) -> SchemaHints:
    """Return the feature names and categories that the reader uses to detect a header row."""
    categories = [category for feature in encoder.named for category in (*feature.categories, *feature.rare)]
    if any(feature.type == "boolean" for feature in encoder.named):
        categories += BOOLEAN_LITERALS
    names = [feature.name for feature in encoder.named]
    return SchemaHints(names, categories, training_header=names if encoder.source_has_header else ())


def _resolve_index_base(encoder: BaseEncoder, rows: SparseRows, read_options: ReadOptions | None) -> int:
    """Return the index base from `read_options`, else a sparse model's, else the one inferred from `rows`."""
    if read_options and read_options.index_base is not None:
        return read_options.index_base
    return encoder.index_base if encoder.sparse else rows.inferred_index_base


def encode_libsvm(
    encoder: BaseEncoder, rows: SparseRows, read_options: ReadOptions | None = None
) -> EncodedRows:
    return _encode_sparse(
        encoder, _build_sparse_matrix(encoder, rows, _resolve_index_base(encoder, rows, read_options))
    )


def _build_sparse_matrix(encoder: BaseEncoder, rows: SparseRows, index_base: int) -> csr_array:
    if encoder.sparse:
        return rows.to_csr(index_base, encoder.width)
    width = len(encoder.source_input_names) or encoder.layout.feature_count
    return rows.to_csr(index_base, width, max_columns=width)


def _encode_sparse(encoder: BaseEncoder, matrix: csr_array) -> EncodedRows:
    if not encoder.source_input_names:
        return encoder.encode_sparse(matrix)
    return encoder.encode_columns(dict(zip(encoder.source_input_names, matrix.toarray().T, strict=True)))


def _stream_libsvm(
    encoder: BaseEncoder,
    source: LibsvmSource,
    keep: Sequence[str],
    read_options: ReadOptions | None,
    max_rows: int,
) -> Iterator[EncodedBatch]:
    keep_columns = list(
        dict.fromkeys(
            resolve_column_name(DEFAULT_TARGET_NAMES, column, "--keep", source.origin) for column in keep
        )
    )
    batch_size = min(max_rows, max(1, _MAX_BATCH_VALUES // max(1, len(encoder.source_input_names))))
    index_base = None
    source.requires_labels = bool(keep_columns)
    for rows in source.iter_batches():
        index_base = _resolve_index_base(encoder, rows, read_options) if index_base is None else index_base
        matrix = _build_sparse_matrix(encoder, rows, index_base)
        for start in range(0, max(len(rows.labels), 1), batch_size):
            labels = [
                to_string_series(pl.Series(name, rows.labels[start : start + batch_size]))
                for name in keep_columns
            ]
            yield EncodedBatch(
                _encode_sparse(encoder, matrix[start : start + batch_size]),
                pl.DataFrame(labels),
                rows.progress,
            )


class TableEncoder:
    """Encodes the batches of one table. `target`, if given, names a column to exclude from the features."""

    def __init__(self, encoder: BaseEncoder, source: TableSource, target: str | None = None) -> None:
        self._encoder = encoder
        self._vector_columns = _find_vector_columns(encoder, source, target)
        self._feature_columns = self._vector_columns[:1] or _match_feature_columns(encoder, source, target)
        column_features = list(zip(self._feature_columns, encoder.features, strict=True))
        number_formats = {
            column: NumberFormat(feature.decimal, feature.grouping)
            for column, feature in column_features
            if feature.type == "number"
        }
        self.number_reader = NumericColumnParser(source, number_formats)
        self._numeric_columns = self._vector_columns or list(number_formats)
        self._band_features = {column: feature for column, feature in column_features if feature.band_step}
        self._date_readers = {
            column: DateReader(feature, source.options.day_first)
            for column, feature in column_features
            if feature.type == "date"
        }
        source.unused_columns = set(source.names).difference(
            self._feature_columns, self._vector_columns, [target]
        )
        grouped_columns = (column for column, feature in column_features if feature.grouping)
        self.text_columns = set(source.names).difference(self._numeric_columns).union(grouped_columns)

    def _read_numbers(self, table: Table) -> dict[str, Floats]:
        values = {}
        for name, numbers in self.number_reader.parse(table, self._numeric_columns).items():
            if feature := self._band_features.get(name):
                numbers = resolve_bands(table.get_column(name), numbers, feature.band_step, feature.grouping)
            reject_invalid_numbers(table, name, numbers, "Correct or empty the cell")
            values[name] = numbers.values
        return values

    def encode(self, table: Table) -> EncodedRows:
        layout = self._encoder.layout
        parsed_columns, blocks = self._read_numbers(table), {}
        if self._vector_columns:
            return self._encoder.encode_array(
                stack_columns([parsed_columns[name] for name in self._vector_columns])
            )
        for feature_index, feature in layout.categorical_features:
            name = self._feature_columns[feature_index]
            parsed_columns[name] = parse_category_column(table, name, feature)
        for name, date_reader in self._date_readers.items():
            parsed_columns[name] = date_reader.read_timestamps(table, name)
        for feature_index, feature in layout.block_features:
            name = self._feature_columns[feature_index]
            parsed_columns[name], blocks[feature_index] = parse_block_column(table, name, feature)
        try:
            return self._encoder.encode_parsed(
                ParsedRows(stack_columns([parsed_columns[name] for name in self._feature_columns]), blocks)
            )
        except RowError as error:
            column = self._feature_columns[layout.names.index(str(error.field))]
            raise table.build_cell_error(error.row, column, f"cannot be used: {error.problem}") from None


def _find_vector_columns(encoder: BaseEncoder, source: TableSource, target: str | None) -> list[str]:
    """Return the columns of a headerless table that form the model's single vector feature, if any."""
    input_names = [name for name in source.names if name != target]
    is_single_vector = encoder.layout.feature_count == 1 and len(input_names) == encoder.features[0].size > 1
    return input_names if is_single_vector and not source.has_header else []


def _check_duplicate_columns(columns: list[str], encoder: BaseEncoder, source: TableSource) -> None:
    """Raise InputError for a duplicate feature column. Names also duplicated in training match in order."""
    if not source.header_cells:
        return
    deduplicated_names = set(source.names).difference(source.header_cells, encoder.source_columns)
    for name in columns:
        if f"{name}_2" in deduplicated_names:
            raise InputError(
                f"{source.origin} has more than one column {format_value(name)}. Remove the duplicate."
            )


def _match_feature_columns(encoder: BaseEncoder, source: TableSource, target: str | None) -> list[str]:
    """Return each feature's source column: by name if both model and source have names, else by position."""
    names = source.names
    feature_count = encoder.layout.feature_count
    if source.has_header and encoder.named and encoder.source_has_header:
        if source.header_warning and not set(names).issuperset(encoder.layout.names):
            raise InputError(
                f"{source.origin} starts with numbers that look like column names, but are not the model's. "
                "If they are data, pass --no-header; otherwise replace them with the model's feature names."
            )
        columns = match_names(encoder.layout.names, names, source.origin)
        _check_duplicate_columns(columns, encoder, source)
        return columns
    if source.has_header and feature_count <= len(names) and set(names).issuperset(encoder.layout.names):
        return encoder.layout.names
    if target is None and source.has_header and len(names) > feature_count:
        target = next((name for name in names if normalize_name(name) in DEFAULT_TARGET_NAMES), None)
    input_names = [name for name in names if name != target]
    if (training_names := encoder.infer_column_names(len(input_names))) is not None:
        column_by_training_name = dict(zip(training_names, input_names, strict=True))
        return [column_by_training_name[name] for name in encoder.layout.names]
    if len(input_names) == feature_count:
        return input_names
    raise InputError(
        f"{source.origin} has {len(input_names)} columns to match by position, but the model takes {feature_count}. "
        "Provide the training columns in their original order, or with a header row."
    )
