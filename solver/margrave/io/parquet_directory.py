"""A directory of Parquet files, split into chunks that threads or cluster workers read independently."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import polars as pl

from margrave.errors import InputError
from margrave.formatting import format_list
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.parquet import exclude_wide_decimals, open_parquet
from margrave.storage.atomic_write import get_file_type
from margrave.table_formats import reject_enclosing_table, reject_table_metadata

_CHUNKS_IN_MEMORY = 24  # several chunks are read concurrently, and each is copied several times
_MIN_CHUNK_ROWS = 256
_STRING_VALUE_BYTES = 32  # estimate
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def wrap_read_errors(location: object) -> Iterator[None]:
    """Convert read errors to an InputError whose message starts with `location`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error
    except (OSError, pl.exceptions.PolarsError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{location} cannot be read ({cause}). "
            "Check that the file is complete, and that every worker can read it at this path."
        ) from error


class ParquetChunk(NamedTuple):
    """A contiguous range of rows in one Parquet file."""

    chunk_index: int
    path: Path
    start: int
    row_count: int
    # Hive partition columns from the path, as in year=2024/
    partition: dict[str, str | None]

    def __str__(self) -> str:
        return f"{self.path}, counting from row {self.start:,}" if self.start else str(self.path)

    def read_frame(self) -> pl.DataFrame:
        with _open_file(self.path, self.partition) as scan, wrap_read_errors(self):
            return scan.slice(self.start, self.row_count).collect()


@contextmanager
def _open_file(path: Path, partition: dict[str, str | None]) -> Iterator[pl.LazyFrame]:
    check_polars_thread_pool()
    with ExitStack() as stack:
        with wrap_read_errors(path):
            scan = stack.enter_context(open_parquet(path))
            schema = scan.collect_schema()
        yield exclude_wide_decimals(scan, str(path)).with_columns(
            pl.lit(value, pl.String).alias(name) for name, value in partition.items() if name not in schema
        )


def _is_parquet(path: Path) -> bool:
    with wrap_read_errors(path):
        if (file_type := get_file_type(path)) == stat.S_IFDIR:
            os.scandir(path).close()  # `rglob` skips an unreadable directory, which would lose its rows
    if file_type != stat.S_IFREG:
        return False
    # trust the suffix, so that a corrupt file raises instead of being skipped
    if path.suffix.lower() == ".parquet":
        return True
    with wrap_read_errors(path), path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _iter_parquet_files(directory: Path) -> Iterator[tuple[Path, dict[str, str | None]]]:
    """Yield (path, partition values). As in Spark and Hive, skip names that start with "." or "_"."""
    reject_enclosing_table(directory)
    paths = sorted(directory.rglob("*"))
    reject_table_metadata(path.as_posix() for path in paths)
    for path in paths:
        parts = path.relative_to(directory).parts
        if not any(part.startswith((".", "_")) for part in parts) and _is_parquet(path):
            pairs = (map(unquote, part.split("=", 1)) for part in parts[:-1] if "=" in part)
            yield path, {name: None if value == _HIVE_NULL else value for name, value in pairs}


def _estimate_row_bytes(first_rows: pl.DataFrame) -> int:
    measured_bytes = int(first_rows.estimated_size()) // first_rows.height
    return max(
        measured_bytes, sum(_STRING_VALUE_BYTES if dtype == pl.String else 8 for dtype in first_rows.dtypes)
    )


class ParquetIndex(NamedTuple):
    chunks: list[ParquetChunk]
    row_bytes: int  # estimated size of one decoded row


def index_parquet_directory(directory: Path, memory_bytes: int) -> ParquetIndex:
    """Split the Parquet files under `directory` into chunks sized for `memory_bytes`.

    Raises InputError if a file is unreadable, if the files' columns differ, or if there are no rows.
    """
    chunks: list[ParquetChunk] = []
    columns: set[str] = set()
    row_bytes = chunk_rows = 0
    for path, partition in _iter_parquet_files(directory):
        with _open_file(path, partition) as scan, wrap_read_errors(path):
            row_count, file_columns = scan.select(pl.len()).collect().item(), set(scan.collect_schema())
            if not row_count:
                continue
            if not chunks:
                columns = file_columns
                row_bytes = _estimate_row_bytes(scan.head(_MIN_CHUNK_ROWS).collect())
                chunk_rows = max(_MIN_CHUNK_ROWS, memory_bytes // (_CHUNKS_IN_MEMORY * row_bytes))
        if differing_columns := sorted(file_columns ^ columns):
            raise InputError(
                f"{path} and {chunks[0].path} differ in the columns {format_list(differing_columns, 5)}. "
                "All files must have the same columns."
            )
        for start in range(0, row_count, chunk_rows):
            chunks.append(
                ParquetChunk(len(chunks), path, start, min(chunk_rows, row_count - start), partition)
            )
    if not chunks:
        raise InputError(
            f"{directory} contains no Parquet file with rows. Pass a data file, or a directory of Parquet files."
        )
    return ParquetIndex(chunks, row_bytes)
