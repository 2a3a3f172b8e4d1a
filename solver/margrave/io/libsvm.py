"""LIBSVM text reader. Rewrites each `index:value` pair as a CSV line, so that polars parses in parallel."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from margrave.arrays import Floats, Indices
from margrave.errors import InputError
from margrave.formatting import format_value
from margrave.io.text_blocks import TextBlock, count_byte
from margrave.parsing.normalization import MAX_COLUMNS

_SUFFIXES = {".svm", ".libsvm", ".svmlight"}
_COMMENT_OR_QID = re.compile(rb"#[^\n]*|qid:\S*")
_WHITESPACE_TO_NEWLINE = bytes.maketrans(b" \t\r", b"\n\n\n")
_NUMBER = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan))"
_PAIR = re.compile(rb"(\d+):(" + _NUMBER + rb")")
_LABEL_WITH_COMMA = re.compile(rb"(?:-?\d+,)+")
_LABEL_LIST = re.compile(rb"(?:-?\d+,)+-?\d*")
_LABEL_TOKEN = re.compile(rb"^[ \t]*[^\s:]+(?:(?<=,) +[^\s:]+)*(?=\s)", re.MULTILINE)
WEIGHTED_LABEL_MESSAGE = (
    "lines start with label:weight, as XGBoost allows. Start each line with the label alone, "
    "or save a table and use --weight"
)
_LINE_MARKER_INDEX = -1


@dataclass(frozen=True)
class SparseRows:
    """LIBSVM rows in CSR layout, with the file's own column indices. A row without a label has label NaN."""

    labels: Floats
    values: Floats
    indices: Indices
    indptr: Indices
    line_numbers: Indices
    origin: str
    progress: float = 1.0

    @property
    def inferred_index_base(self) -> int:
        return 0 if len(self.indices) and self.indices.min() == 0 else 1

    def to_csr(self, index_base: int, min_columns: int = 1, max_columns: int = MAX_COLUMNS) -> csr_array:
        """Build a matrix of `min_columns` to `max_columns` columns, whose column 0 is file index `index_base`."""
        column_indices = self.indices - index_base
        if (out_of_range_mask := (column_indices < 0) | (column_indices >= max_columns)).any():
            entry_index = int(out_of_range_mask.argmax())
            line_number = self.line_numbers[np.searchsorted(self.indptr, entry_index, side="right") - 1]
            raise InputError(
                f"{self.origin}, line {line_number}: index {self.indices[entry_index]} is outside the range "
                f"{index_base} to {index_base + max_columns - 1}. "
                "Use the indices of the training data, or set --index-base."
            )
        shape = len(self.labels), max(min_columns, int(column_indices.max(initial=0)) + 1)
        index_dtype = np.int32 if len(column_indices) < 2**31 else np.int64
        matrix = csr_array(
            (self.values.copy(), column_indices.astype(index_dtype), self.indptr.astype(index_dtype)),
            shape=shape,
        )
        matrix.sum_duplicates()
        return matrix


def is_libsvm(head: bytes, suffixes: list[str]) -> bool:
    """Return whether most lines of `head` have index:value pairs. Lines of one number are ambiguous."""
    lines = [_COMMENT_OR_QID.sub(b"", line).split(maxsplit=20)[:20] for line in head.split(b"\n", 200)[:200]]
    informative_lines = [
        tokens for tokens in lines if tokens and not re.fullmatch(_NUMBER, b" ".join(tokens))
    ]
    sparse_line_count = sum(map(_is_sparse_line, informative_lines))
    if _SUFFIXES.intersection(suffix.lower() for suffix in suffixes):
        return sparse_line_count > 0 or not informative_lines
    return sparse_line_count > len(informative_lines) / 2 and b":" in b"".join(informative_lines[0])


def _is_sparse_line(tokens: list[bytes]) -> bool:
    """Accept multi-label lines too, so that the parser can reject them with a specific error."""
    extra_label_count = len(list(takewhile(_LABEL_WITH_COMMA.fullmatch, tokens)))
    return bool(_PAIR.fullmatch(tokens[-1])) and all(
        b":" in token for token in tokens[extra_label_count + 1 :]
    )


class LibsvmSource:
    """An open LIBSVM text file, to be read once."""

    # False when scoring, where the label field often contains "?" or a row id.
    requires_labels = True

    def __init__(self, blocks: Iterator[TextBlock], origin: str) -> None:
        self._blocks = blocks
        self.origin = origin

    def iter_batches(self) -> Iterator[SparseRows]:
        for block in self._blocks:
            text = (
                _COMMENT_OR_QID.sub(b"", block.text)
                if b"#" in block.text or b"q" in block.text
                else block.text
            )
            rows = _parse_block(text, block, self.origin)
            if rows is None and not self.requires_labels:
                text = _LABEL_TOKEN.sub(b"nan", text)
                rows = _parse_block(text, block, self.origin)
            if rows is None:
                raise _build_syntax_error(text, block.first_line, self.origin)
            _reject_weighted_labels(rows)
            yield rows

    def read_all(self) -> SparseRows:
        batches = list(self.iter_batches())
        labels, values, indices, line_numbers = (
            np.concatenate([getattr(batch, field) for batch in batches])
            for field in ("labels", "values", "indices", "line_numbers")
        )
        indptr = np.concatenate([[0], *(np.diff(batch.indptr) for batch in batches)]).cumsum()
        return SparseRows(labels, values, indices, indptr, line_numbers, self.origin)


def _parse_block(text: bytes, block: TextBlock, origin: str) -> SparseRows | None:
    """Parse `text`, or return None if it is malformed.

    A marker pair is inserted at the start of each line. A label parses as an index with a null value.
    """
    marker = b" %d:0 " % _LINE_MARKER_INDEX
    pairs = (marker.lstrip() + text.replace(b"\n", marker)).translate(_WHITESPACE_TO_NEWLINE)
    schema = {"index": pl.Float64, "value": pl.Float64}
    try:
        frame = pl.read_csv(
            io.BytesIO(pairs), has_header=False, separator=":", quote_char=None, schema=schema
        )
    except pl.exceptions.PolarsError:
        return None
    frame = frame.drop_nulls("index")
    index, value = frame["index"].to_numpy(), frame["value"].to_numpy()
    has_value = frame["value"].is_not_null().to_numpy()
    is_marker = has_value & (index == _LINE_MARKER_INDEX)
    marker_offsets = np.flatnonzero(is_marker)
    is_entry = has_value & ~is_marker
    column_indices, values = index[is_entry], value[is_entry]
    if len(marker_offsets) != block.line_count + 1 or len(column_indices) != count_byte(text, ":"):
        return None
    token_counts = np.diff(marker_offsets) - 1
    first_token_offsets = marker_offsets[:-1] + 1
    has_label = ~has_value[first_token_offsets]
    labels = np.where(has_label, index[first_token_offsets], np.nan)
    if has_label.sum() != len(index) - has_value.sum() or np.isinf(values).any() or np.isinf(labels).any():
        return None
    if not (
        (column_indices >= 0) & (column_indices <= MAX_COLUMNS) & (column_indices == np.floor(column_indices))
    ).all():
        return None
    nonempty_indices = np.flatnonzero(token_counts)
    indptr = np.concatenate([[0], np.cumsum((token_counts - has_label)[nonempty_indices])])
    line_numbers = nonempty_indices + block.first_line
    return SparseRows(
        labels[nonempty_indices],
        values,
        column_indices.astype(np.int64),
        indptr,
        line_numbers,
        origin,
        block.progress,
    )


def _reject_weighted_labels(rows: SparseRows) -> None:
    """Raise InputError for XGBoost's label:weight prefix, which would parse as an entry of an unlabeled row."""
    has_multiple_entries = np.diff(rows.indptr) > 1
    if not np.isnan(rows.labels).all() or np.count_nonzero(has_multiple_entries) < 2:
        return
    second_entry_offsets = rows.indptr[:-1][has_multiple_entries] + 1
    is_out_of_order = np.diff(rows.indices, prepend=-1) <= 0
    is_out_of_order[rows.indptr[:-1][np.diff(rows.indptr) > 0]] = False
    # With label:weight, only the first pair of a line is out of order, in many lines. Unsorted rows have
    # inversions at other positions too.
    is_first_out_of_order = is_out_of_order[second_entry_offsets]
    is_rest_sorted = np.count_nonzero(is_out_of_order) == np.count_nonzero(is_first_out_of_order)
    if is_rest_sorted and is_first_out_of_order.mean() > 0.1 and np.diff(rows.indptr).max() > 2:
        line_number = rows.line_numbers[has_multiple_entries][is_first_out_of_order.argmax()]
        raise InputError(f"{rows.origin}, line {line_number}: {WEIGHTED_LABEL_MESSAGE}.")


def _build_syntax_error(text: bytes, first_line: int, origin: str) -> InputError:
    for line_number, line in enumerate(text.split(b"\n"), first_line):
        for position, token in enumerate(line.split()):
            if reason := _describe_token_error(token, is_first=position == 0):
                return InputError(f"{origin}, line {line_number}: {format_value(token.decode())} {reason}.")
    return InputError(
        f"{origin} is not LIBSVM text from line {first_line} on. Write 'label index:value ...'."
    )


def _describe_token_error(token: bytes, is_first: bool) -> str | None:
    if is_first and _LABEL_LIST.fullmatch(token):
        return "starts a list of labels: this is multi-label LIBSVM text. Train one model per label"
    if is_first and re.fullmatch(rb"(?:[-+]\d+|[-+]?\d*\.\d*):" + _NUMBER, token):
        return f"is not a label: {WEIGHTED_LABEL_MESSAGE}"
    if is_first and b":" not in token:
        is_label = re.fullmatch(_NUMBER, token) and not np.isinf(float(token))
        return None if is_label else "is not a label. Start each line with one number"
    pair = _PAIR.fullmatch(token)
    if not pair or np.isinf(float(pair[2])):
        return "is not index:value. Use an integer index and a finite value"
    if float(pair[1]) > MAX_COLUMNS:
        return f"has an index above the limit of {MAX_COLUMNS:,} columns. Renumber the columns"
    return None
