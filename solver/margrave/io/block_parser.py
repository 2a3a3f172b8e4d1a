"""Parse blocks of delimited text into tables.

Polars parses well-formed blocks. Any other block falls back to the csv module, which can locate the error.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from margrave.arrays import Indices
from margrave.errors import InputError
from margrave.formatting import format_count
from margrave.io import dialect
from margrave.io.table import Table, escape_column_name
from margrave.io.text_blocks import TextBlock, count_byte

# Cell values such as "#1042" and "#N/A" must not match.
_COMMENT_PREFIX = re.compile(r"#(?!\w)|```")
_ROW_COUNT_FOOTER = re.compile(
    rb"^\s*\(\d+ rows?( affected)?\)[\s,;]*(Completion time: .*\s*)?\Z", re.MULTILINE
)


@dataclass
class BlockParser:
    """Parser for consecutive blocks of one file. It tracks numeric columns and skipped comment lines."""

    origin: str
    separator: str
    quote: str
    names: list[str]
    # Fields per line. Exceeds len(names) if lines have trailing separators.
    field_count: int
    # Columns with only plain numbers so far. The CSV reader parses them directly as Float64.
    numeric_columns: set[str]
    # False if data rows start with "#". A line with the wrong field count is then ambiguous, and is rejected.
    allows_comments: bool
    comment_count: int = field(default=0, init=False)
    first_comment_line: int | None = field(default=None, init=False)

    def parse(self, block: TextBlock) -> tuple[Table, TextBlock | None]:
        """Return the rows of `block`, and its trailing partial record if it ends inside a quoted field."""
        block = _strip_row_count_footer(block)
        table = self._parse_with_polars(block)
        return self._parse_with_csv_module(block) if table is None else (table, None)

    def _parse_with_polars(self, block: TextBlock) -> Table | None:
        """Parse `block` with polars. Return None unless every line belongs to a row of `field_count` fields."""
        text = block.text
        has_quotes = self.quote.encode() in text
        if self.separator == " " and (b"  " in text or b"\t" in text or b"\n " in text or text[:1] == b" "):
            return None
        if not text or (has_quotes and count_byte(text, self.quote) % 2):
            return None
        frame = self._read_csv(text, self.numeric_columns) if self.numeric_columns else None
        is_typed = frame is not None
        if frame is None and (frame := self._read_csv(text, set())) is None:
            return None
        if has_quotes and any(
            column.dtype == pl.String and column.str.contains(f"^ +{self.quote}").any() for column in frame
        ):
            return None
        line_numbers = np.arange(block.first_line, block.first_line + frame.height)
        if frame.height != block.line_count:
            newline_counts = count_character_per_row(frame, "\n")
            if frame.height + newline_counts.sum() != block.line_count:
                return None
            line_numbers += np.cumsum(newline_counts) - newline_counts
        columns = frame.get_columns()
        if columns[-1].has_nulls():  # Polars silently pads a short row with nulls.
            quoted_separator_count = count_character_per_row(frame, self.separator).sum() if has_quotes else 0
            row_count = frame.height - (_count_empty_lines(text) if frame.height == block.line_count else 0)
            if count_byte(text, self.separator) - quoted_separator_count != row_count * (
                self.field_count - 1
            ):
                return None
        if any(column.null_count() < frame.height for column in columns[len(self.names) :]):
            return None
        columns = [
            column.alias(escape_column_name(name)) for column, name in zip(columns, self.names, strict=False)
        ]
        frame = pl.DataFrame(columns if is_typed else [self._cast_if_numeric(column) for column in columns])
        return Table(frame, line_numbers, self.origin, progress=block.progress)

    def _read_csv(self, text: bytes, numeric_columns: set[str]) -> pl.DataFrame | None:
        dtypes = [pl.Float64 if name in numeric_columns else pl.String for name in self.names]
        dtypes += [pl.String] * (self.field_count - len(dtypes))
        schema = {f"column_{number}": dtype for number, dtype in enumerate(dtypes, 1)}
        with suppress(pl.exceptions.PolarsError):
            return pl.read_csv(
                io.BytesIO(text),
                has_header=False,
                separator=self.separator,
                quote_char=self.quote,
                schema=schema,
            )
        return None

    def _cast_if_numeric(self, column: pl.Series) -> pl.Series:
        """Cast a column in `numeric_columns` to Float64, or remove it from that set if a cell does not parse."""
        if (name := column.name.lstrip()) in self.numeric_columns:
            numbers = column.cast(pl.Float64, strict=False)
            if numbers.null_count() == column.null_count():
                return numbers
            self.numeric_columns.remove(name)
        return column

    def _parse_with_csv_module(self, block: TextBlock) -> tuple[Table, TextBlock | None]:
        column_count = len(self.names)
        lines = block.text.decode().replace("\r", "").split("\n")[:-1]
        rows, line_numbers = [], []
        partial_record = None
        try:
            for line_number, _, cells in dialect.iter_records(
                lines, block.first_line, self.separator, self.origin, self.quote
            ):
                if len(cells) < column_count and dialect.is_ruler_or_footer(cells):
                    continue
                if len(cells) == column_count or (
                    len(cells) > column_count and not "".join(cells[column_count:]).strip()
                ):
                    rows.append(cells[:column_count])
                    line_numbers.append(line_number)
                elif self.allows_comments and _COMMENT_PREFIX.match(cells[0]):
                    self.comment_count += 1
                    self.first_comment_line = self.first_comment_line or line_number
                else:
                    raise self._build_field_count_error(line_number, cells)
        except dialect.IncompleteRecordError as error:
            partial_record = block.slice_from_line(error.line_number)
        columns = zip(*rows, strict=True) if rows else [()] * column_count
        frame = pl.DataFrame(
            [
                self._cast_if_numeric(pl.Series(escape_column_name(name), cells, pl.String).replace("", None))
                for name, cells in zip(self.names, columns, strict=True)
            ]
        )
        table = Table(frame, np.array(line_numbers, dtype=np.int64), self.origin, progress=block.progress)
        return table, partial_record

    def _build_field_count_error(self, line_number: int, cells: list[str]) -> InputError:
        hint = f"Every row needs one cell per column; quote cells that contain {self.separator!r}."
        if cells[0].startswith("#"):
            hint += " If the line is a comment, remove it."
        return InputError(
            f"{self.origin}, line {line_number}: {format_count(len(cells), 'cell')}, but the table has "
            f"{format_count(len(self.names), 'column')}. {hint}"
        )


def _strip_row_count_footer(block: TextBlock) -> TextBlock:
    """Remove a database client's "(N rows)" footer, which would parse as a row of a one-column table."""
    match = _ROW_COUNT_FOOTER.search(block.text, max(0, len(block.text) - 200))
    if match is None:
        return block
    return block._replace(
        text=block.text[: match.start()], line_count=block.line_count - match[0].count(b"\n")
    )


def count_character_per_row(frame: pl.DataFrame, character: str) -> Indices:
    """Return the number of occurrences of `character` in the string cells of each row."""
    counts = np.zeros(frame.height, dtype=np.int64)
    for column in frame:
        if column.dtype == pl.String:
            counts += column.str.count_matches(character, literal=True).fill_null(0).to_numpy()
    return counts


def _count_empty_lines(text: bytes) -> int:
    characters = np.frombuffer(text, np.uint8)
    newline_offsets = np.flatnonzero(characters == ord("\n"))
    line_lengths = np.diff(newline_offsets, prepend=-1) - 1
    return int(np.count_nonzero(line_lengths <= (characters[newline_offsets - 1] == ord("\r"))))
