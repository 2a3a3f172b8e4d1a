"""Delimited text reader. Detects the dialect and header from the first lines, then parses in blocks."""

import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
import polars as pl

from margrave.arrays import Indices
from margrave.errors import InputError
from margrave.formatting import format_count
from margrave.io import dialect
from margrave.io.block_parser import BlockParser, count_character_per_row
from margrave.io.header import SchemaHints, detect_header, is_number_like
from margrave.io.options import ReadOptions
from margrave.io.table import Table, TableSource, drop_blank_rows, make_unique_names
from margrave.io.text_blocks import HEAD_BYTES, TextBlock

_SAMPLE_ROW_COUNT = 200
_REPEATED_HEADER_NOTE = "Skipped the lines that repeat the header."
# Excludes zero-padded codes such as 00017 and phone numbers, which must remain strings.
_PLAIN_NUMBER = re.compile(r"(?!(0\d+|\+\d{8,})$)[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|", re.ASCII)
_ID_COLUMN_NAME = re.compile(r"(?i:(^|[\W_])(id|no|nr|n|number|index|idx|row|key|name|#)\.?$)|[a-z]I[dD]$")
_MARKUP_PREFIX = re.compile(r'\s*(\[?\s*\{\s*["\n]|\[\s*\[|<\?xml|<!doctype|<html)', re.IGNORECASE)


class DelimitedSource(TableSource):
    """A CSV, TSV or other delimited text file."""

    separator: str

    def __init__(
        self, blocks: Iterator[TextBlock], origin: str, options: ReadOptions, hints: SchemaHints
    ) -> None:
        super().__init__(origin, options)
        first_block = next(blocks)
        lines = _decode_first_lines(first_block.text)
        if _MARKUP_PREFIX.match("\n".join(lines[:3])):
            raise InputError(f"{origin} is JSON, XML or HTML. Use CSV, Parquet, xlsx or LIBSVM text.")
        quote = dialect.detect_quote_character(lines)
        self.separator = options.separator or dialect.detect_separator(lines, hints.names, quote)
        records = dialect.sample_records(lines, self.separator, _SAMPLE_ROW_COUNT, quote)
        if not records:
            raise InputError(
                f"{origin} has no rows, or starts with a quote that is not closed. Check the file."
            )
        layout = detect_header([record.cells for record in records], hints, options.header)
        self.apply_header_layout(layout, [record.first_line for record in records], "line")
        data_rows = [record.cells for record in records[layout.data_index :]]
        header = [] if layout.header_index is None else records[layout.header_index].cells
        field_count = Counter(map(len, data_rows)).most_common(1)[0][0] if data_rows else len(header)
        first_table_line = records[layout.start_index].first_line
        is_quoted = all(
            lines[record.first_line - 1].startswith(quote) for record in records[layout.start_index :]
        )
        header = _align_header(
            header, data_rows, field_count, is_quoted, f"{origin}, line {first_table_line}"
        )
        self.header_cells = set(header)
        self.names = _build_column_names(header, data_rows, field_count)
        full_rows = [row for row in data_rows if len(row) >= len(self.names)]
        has_comma_numbers = options.decimal == "," or any(
            "," in cell and is_number_like(cell) for row in data_rows for cell in row
        )
        self._parser = BlockParser(
            origin,
            self.separator,
            quote,
            self.names,
            field_count=max(field_count, len(self.names)),
            numeric_columns=set() if has_comma_numbers else _find_numeric_columns(self.names, full_rows),
            allows_comments=not any(row[0].startswith("#") for row in data_rows if len(row) == field_count),
        )
        self._is_double_spaced = len(records) > 2 and not any(lines[1::2])
        header_end_line = records[layout.data_index - 1].last_line if layout.data_index else 0
        if self.has_header:  # Polars cannot parse a block that starts with a blank line.
            remaining_lines = enumerate(lines[header_end_line:], header_end_line + 1)
            nonblank_lines = (
                (line_number, line.split(self.separator))
                for line_number, line in remaining_lines
                if line.strip()
            )
            first_data_line = next(
                (
                    line_number
                    for line_number, cells in nonblank_lines
                    if not dialect.is_ruler_or_footer(cells)
                ),
                len(lines) + 1,
            )
        else:
            first_data_line = records[layout.data_index].first_line
        self._blocks = chain([first_block.slice_from_line(first_data_line)], blocks)
        if self.has_header or not layout.data_index:
            skipped_lines = [line.encode() for line in lines[header_end_line : first_data_line - 1]]
            self.empty_row_numbers = self._find_empty_rows(skipped_lines, header_end_line + 1)

    def iter_batches(self, string_columns: Collection[str] = ()) -> Iterator[Table]:
        self._parser.numeric_columns -= set(string_columns)
        # Buffer one batch, because only the last batch can end in a totals row.
        pending_batch: Table | None = None
        partial_record: TextBlock | None = None
        for block in self._blocks:
            if partial_record:
                block = partial_record.concatenate(block)
            table, partial_record = self._parser.parse(block)
            table = drop_blank_rows(table)
            if self.keeps_empty_rows and len(table) < block.line_count:
                self._record_empty_rows(block, table, partial_record)
            table = self._drop_repeated_headers(table)
            if pending_batch is None or len(table):
                if pending_batch is not None and len(pending_batch):
                    yield self.restore_empty_rows(pending_batch, is_last=False)
                pending_batch = table
        if partial_record:
            raise dialect.build_unclosed_quote_error(self.origin, partial_record.first_line)
        if comment_count := self._parser.comment_count:
            self.notes.append(
                f"Skipped {format_count(comment_count, 'comment')} among the rows, "
                f"from line {self._parser.first_comment_line}."
            )
        if pending_batch is not None:
            yield replace(
                self.restore_empty_rows(self.drop_totals_row(pending_batch), is_last=True), progress=1.0
            )

    def _find_empty_rows(self, lines: list[bytes], first_line: int) -> Indices:
        """Return the line numbers of rows whose fields are all present and empty. A blank line has one field."""
        separator = self.separator.encode()
        min_separator_count = len(self.names) - 1
        if (min_separator_count and self.separator == " ") or (
            not min_separator_count and self._is_double_spaced
        ):
            lines = []
        ignored_bytes = separator + b'" \t\r'
        line_indices = [
            index
            for index, line in enumerate(lines)
            if not line.strip(ignored_bytes) and line.count(separator) >= min_separator_count
        ]
        return np.array(line_indices, dtype=np.int64) + first_line

    def _record_empty_rows(self, block: TextBlock, table: Table, partial_record: TextBlock | None) -> None:
        line_count = block.line_count - (partial_record.line_count if partial_record else 0)
        empty_line_numbers = self._find_empty_rows(block.text.split(b"\n")[:line_count], block.first_line)
        # An empty line inside a quoted field is part of a multiline record, not an empty row.
        row_end_lines = np.append(0, table.row_numbers + count_character_per_row(table.frame, "\n"))
        outside_quotes_mask = (
            empty_line_numbers
            > row_end_lines[np.searchsorted(table.row_numbers, empty_line_numbers, side="right")]
        )
        self.empty_row_numbers = np.append(self.empty_row_numbers, empty_line_numbers[outside_quotes_mask])

    def _drop_repeated_headers(self, table: Table) -> Table:
        """Drop rows that equal the header, as occur in concatenated files."""
        header_names = [name for name in self.names if name in self.header_cells]
        if len(header_names) < 2 or all(map(is_number_like, header_names)):
            return table
        repeated_mask = np.ones(len(table), dtype=bool)
        for name in sorted(header_names, key=lambda name: table.get_column(name).dtype == pl.String):
            if (column := table.get_column(name)).dtype != pl.String:
                return table
            repeated_mask &= (column.str.strip_chars(' \t"') == name).fill_null(False).to_numpy()
            if not repeated_mask.any():
                return table
        if _REPEATED_HEADER_NOTE not in self.notes:
            self.notes.append(_REPEATED_HEADER_NOTE)
        return table.filter_rows(~repeated_mask)


def _decode_first_lines(text: bytes) -> list[str]:
    lines: list[str] = []
    byte_count = nonblank_count = 0
    for line in io.BytesIO(text):
        lines.append(line.decode().rstrip("\r\n"))
        byte_count += len(line)
        if line.strip(b",;| \t\r\n"):
            nonblank_count += 1
        if nonblank_count >= _SAMPLE_ROW_COUNT or (nonblank_count >= 8 and byte_count > HEAD_BYTES // 4):
            break
    return lines


def _align_header(
    header: list[str], data_rows: list[list[str]], field_count: int, is_quoted: bool, location: str
) -> list[str]:
    """Return `header` with one name per data column, or raise InputError if it lacks a name.

    `is_quoted` is whether the first field of every line is quoted.
    """
    # numpy.savetxt writes the header as a comment.
    if header[:1] == ["#"] and len(header) == field_count + 1:
        header = header[1:]
    elif header and re.fullmatch(r"# \S+", header[0]):
        header = [header[0][2:], *header[1:]]
    if not header or _count_used_columns(data_rows, field_count) != len(header) + 1:
        return header
    if _is_row_name_column([row[0] for row in data_rows], header[0], is_quoted):
        return ["", *header]  # R writes no header for the row-name column.
    raise InputError(
        f"{location}: the header is short. It has {format_count(len(header), 'name')}, but the rows have "
        f"{format_count(len(header) + 1, 'cell')}. Add the missing name: first if the rows start with row "
        "names, otherwise last."
    )


def _build_column_names(header: list[str], data_rows: list[list[str]], field_count: int) -> list[str]:
    """Return unique column names, omitting trailing columns that have neither a name nor a value."""
    column_count = _count_used_columns(data_rows, field_count)
    if not header:
        return make_unique_names([""] * column_count)
    return make_unique_names(header[: max(_get_trimmed_length(header), column_count)])


def _find_numeric_columns(names: list[str], rows: list[list[str]]) -> set[str]:
    columns = zip(names, *rows, strict=False)
    return {name for name, *cells in columns if any(cells) and all(map(_PLAIN_NUMBER.fullmatch, set(cells)))}


def _count_used_columns(data_rows: list[list[str]], field_count: int) -> int:
    return max((_get_trimmed_length(row) for row in data_rows if len(row) == field_count), default=0)


def _get_trimmed_length(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _is_row_name_column(cells: list[str], first_name: str, is_quoted: bool) -> bool:
    """Return whether `cells` are quoted and distinct, as R's write.table writes row names.

    Unquoted, they are indistinguishable from an id column under a header that lacks its last name.
    """
    if not is_quoted or len(set(cells)) < len(cells) or len(cells) <= 2:
        return False
    return all(map(str.isdecimal, cells)) or not (
        _ID_COLUMN_NAME.search(first_name) or any(map(is_number_like, cells))
    )
