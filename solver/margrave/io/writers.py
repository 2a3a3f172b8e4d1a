"""Streaming output of data frames as CSV or Parquet, in bounded memory."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import polars as pl
from polars.io.plugins import register_io_source
from xopen import xopen

from margrave.errors import InputError
from margrave.formatting import CONTROL_CHARACTERS, escape_control_characters, format_count
from margrave.io.numeric_columns import to_string_series

_COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
_PARQUET_SUFFIXES = {".parquet", ".pq"}
_UNSUPPORTED_SUFFIXES = {
    ".xlsx",
    ".xls",
    ".ods",
    ".json",
    ".jsonl",
    ".zip",
    ".feather",
    ".arrow",
    ".margrave",
}
_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 2**21, 2**16
_FORMULA_PATTERN = r"^\s*[-+=@]"
# Labels such as -1, +1, 1e-3, +, -- and +ve cannot call a spreadsheet function, and programs need them
# unchanged.
_SAFE_LABEL_PATTERN = r"^\s*(?:[-+=@]+|[-+@][\w. ]*|[-+][\d.,]+(?:[eE][-+]?\d+|%)?)\s*$"


class FrameWriter:
    """Writes frames in the format given by the suffix of `path`, or as CSV if `path` is None (stdout)."""

    def __init__(self, path: Path | None, *, verbatim: bool) -> None:
        name = Path(path.name.lower() if path else "")
        self._compression: Any = name.suffix[1:] if name.suffix in _COMPRESSION_SUFFIXES else None
        self._suffix = Path(name.stem).suffix if self._compression else name.suffix
        self._verbatim = verbatim
        self._escaped_count = 0
        if self._suffix in _UNSUPPORTED_SUFFIXES or (self._suffix in _PARQUET_SUFFIXES and self._compression):
            raise InputError(f"Cannot write predictions as {path}. Use the extension .csv, .tsv or .parquet.")

    def write(self, frames: Iterator[pl.DataFrame], file: BinaryIO) -> None:
        if self._suffix in _PARQUET_SUFFIXES:
            _write_parquet(frames, file)
            return
        is_terminal = file.isatty()
        compression = self._compression
        with xopen(file, "wb", format=compression, threads=0) if compression else nullcontext(file) as stream:
            for frame_index, frame in enumerate(frames):
                # Write the header as a data row, because distinct names may become equal after escaping.
                if frame_index == 0:
                    header = self._escape_column(pl.Series(frame.columns), is_terminal)
                    stream.write(self._serialize_csv(header.to_frame().transpose()))
                stream.write(
                    self._serialize_csv(
                        pl.DataFrame([self._escape_column(column, is_terminal) for column in frame])
                    )
                )

    def get_notes(self) -> Iterator[str]:
        if self._escaped_count:
            yield (
                f"Escaped {format_count(self._escaped_count, 'cell')} with a leading apostrophe, because a spreadsheet "
                "would evaluate the text as a formula. --verbatim or Parquet output disables escaping."
            )

    def _serialize_csv(self, frame: pl.DataFrame) -> bytes:
        separator = "\t" if self._suffix == ".tsv" else ","
        return frame.write_csv(include_header=False, separator=separator).encode()

    def _escape_column(self, column: pl.Series, is_terminal: bool) -> pl.Series:
        """Escape spreadsheet formulas (unless `verbatim`) and, if `is_terminal`, control characters."""
        if column.dtype.is_numeric():
            return column
        text = to_string_series(column)
        if not self._verbatim and (formula_mask := text.str.contains(_FORMULA_PATTERN)).any():
            unsafe_mask = (formula_mask & ~text.str.contains(_SAFE_LABEL_PATTERN)).fill_null(False)
            self._escaped_count += int(unsafe_mask.sum())
            text = ("'" + text).zip_with(unsafe_mask, text).alias(column.name)
        if is_terminal and text.str.contains(f"[{CONTROL_CHARACTERS}]").any():
            text = pl.Series(
                column.name, [cell and escape_control_characters(cell) for cell in text], pl.String
            )
        return text


def _write_parquet(frames: Iterator[pl.DataFrame], file: BinaryIO) -> None:
    first_frame = next(frames)
    errors: list[Exception] = []

    def iterate_frames(*_: object) -> Iterator[pl.DataFrame]:
        try:
            yield from chain([first_frame], frames)
        except Exception as error:  # polars would wrap it in its own exception type
            errors.append(error)

    bytes_per_row = first_frame.estimated_size() / max(first_frame.height, 1)
    row_group_size = min(_ROW_GROUP_ROWS, 1 + int(_ROW_GROUP_BYTES / max(bytes_per_row, 1)))
    try:
        register_io_source(iterate_frames, schema=first_frame.schema).sink_parquet(
            file, row_group_size=row_group_size
        )
    except pl.exceptions.ComputeError as error:  # polars raises this for a failed write
        raise OSError(str(error)) from error
    if errors:
        raise errors[0]
