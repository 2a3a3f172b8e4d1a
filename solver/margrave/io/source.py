"""Open a data source. A file's format is detected from its content, not its extension."""

import io
import lzma
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any

import polars as pl

from margrave.errors import InputError
from margrave.io import text_blocks
from margrave.io.decompression import open_decompressed
from margrave.io.delimited import DelimitedSource
from margrave.io.fork_safety import check_polars_thread_pool
from margrave.io.frames import ArraySource, FrameSource, ParquetSource, to_table
from margrave.io.header import SchemaHints
from margrave.io.libsvm import LibsvmSource, is_libsvm
from margrave.io.options import ReadOptions
from margrave.io.parquet import open_parquet
from margrave.io.table import TableSource
from margrave.storage.atomic_write import get_file_type
from margrave.storage.object_store import download_if_remote, parse_object_url
from margrave.table_formats import reject_enclosing_table

_ZIP_MAGIC = b"PK\x03\x04"
_XLS_MAGIC = b"\xd0\xcf\x11\xe0"
_PARQUET_MAGIC = b"PAR1"
_NPY_MAGIC = b"\x93NUMPY"
# This path does not exist on Windows, so it is never opened by name.
_STDIN = Path("/dev/stdin")
_ARFF_HEADER = re.compile(rb"(?:\s*+%[^\n]*+)*+\s*+@relation\s", re.IGNORECASE)
_STREAMING_BLOCK_BYTES = 2**21
_DEFAULT_BLOCK_BYTES = 2**23
_NO_HINTS = SchemaHints()
_READ_ERRORS = (
    OSError,
    EOFError,
    NotImplementedError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pl.exceptions.PolarsError,
)


@contextmanager
def open_data(
    data: Any, options: ReadOptions | None = None, hints: SchemaHints = _NO_HINTS, *, streaming: bool = False
) -> Iterator[TableSource | LibsvmSource]:
    """Open a path, an object-store URL or an in-memory table.

    `hints` assist header detection. `streaming` selects smaller blocks, to reduce peak memory.
    """
    options = options or ReadOptions()
    if not isinstance(data, str | os.PathLike):
        yield FrameSource(to_table(data), options)
        return
    check_polars_thread_pool()
    with ExitStack() as stack:
        path = Path(stack.enter_context(download_if_remote(data))).expanduser()
        origin = parse_object_url(data) or str(path)
        try:
            file_type = stat.S_IFIFO if path == _STDIN else get_file_type(path)
            if file_type == stat.S_IFDIR:
                reject_enclosing_table(path)
                raise InputError(f"{origin} is a directory. Pass the path of a data file.")
            if file_type is None:
                raise InputError(f"There is no file {origin}. Check the path.")
            yield _open_file(
                path,
                origin,
                stack,
                options,
                hints,
                _STREAMING_BLOCK_BYTES if streaming else _DEFAULT_BLOCK_BYTES,
            )
        except _READ_ERRORS as error:
            raise _build_read_error(origin, error) from error


def _build_read_error(origin: str, error: Exception) -> InputError:
    cause = str(error).partition("\n")[0]
    return InputError(
        f"{origin} cannot be read ({cause}). Check its permissions, and that it is not truncated or corrupt."
    )


class _DecompressedStream(io.RawIOBase):
    """Wraps a decompressing stream and converts each decompressor's exceptions to InputError."""

    def __init__(self, stream: IO[bytes], origin: str) -> None:
        self._stream = stream
        self._origin = origin

    def read(self, size: int = -1) -> bytes:
        try:
            return self._stream.read(size)
        except MemoryError:
            raise
        except Exception as error:
            raise _build_read_error(self._origin, error) from error


def _open_file(
    path: Path, origin: str, stack: ExitStack, options: ReadOptions, hints: SchemaHints, block_bytes: int
) -> TableSource | LibsvmSource:
    file = stack.enter_context(open(0, "rb", closefd=False) if path == _STDIN else path.open("rb"))  # noqa: SIM115
    file_status = os.fstat(file.fileno())
    file_size = file_status.st_size if stat.S_ISREG(file_status.st_mode) else 0
    magic = file.peek(4)[:4] if file_size else b""
    if magic == _PARQUET_MAGIC and path != _STDIN:
        return ParquetSource(stack.enter_context(open_parquet(path)), origin, options)
    stream: Any = _DecompressedStream(stack.enter_context(open_decompressed(file)), origin)
    head = stream.read(text_blocks.HEAD_BYTES)
    if head.startswith(_ZIP_MAGIC):
        archive_file = file if magic == _ZIP_MAGIC else io.BytesIO(head + stream.read())
        archive = stack.enter_context(zipfile.ZipFile(archive_file))
        # xlsx and ods workbooks are zip archives too.
        if {"[Content_Types].xml", "mimetype"}.intersection(archive.namelist()):
            stream = archive_file
            stream.seek(len(head))
        else:
            stream = _DecompressedStream(stack.enter_context(_open_single_member(archive, origin)), origin)
            head = stream.read(text_blocks.HEAD_BYTES)
    if head.startswith((_ZIP_MAGIC, _XLS_MAGIC)):
        from margrave.io.workbook import WorkbookSource

        return WorkbookSource(head + stream.read(), origin, options, hints)
    if head.startswith(_PARQUET_MAGIC):
        return ParquetSource(stack.enter_context(open_parquet(head + stream.read())), origin, options)
    if head.startswith(_NPY_MAGIC):
        return ArraySource(head + stream.read(), origin, options)
    chunks = text_blocks.iter_utf8_chunks(stream, head, block_bytes, origin, options.encoding)
    blocks = text_blocks.iter_blocks(
        chunks, origin, lambda: min(1.0, file.tell() / file_size) if file_size else 0.0
    )
    return _open_text(blocks, origin, options, hints)


def _open_text(
    blocks: Iterator[text_blocks.TextBlock], origin: str, options: ReadOptions, hints: SchemaHints
) -> TableSource | LibsvmSource:
    # Enough lines to detect the format, regardless of line length.
    head_blocks: list[text_blocks.TextBlock] = []
    for block in blocks:
        head_blocks.append(block)
        if block.first_line + block.line_count > 8 and not block.text.isspace():
            break
    head = b"".join(block.text for block in head_blocks)
    if not head or head.isspace():
        raise InputError(f"{origin} is empty. Pass a file with at least one data row.")
    all_blocks = chain(
        [
            text_blocks.TextBlock(
                head, 1, sum(head_block.line_count for head_block in head_blocks), head_blocks[-1].progress
            )
        ],
        blocks,
    )
    if options.separator is None and is_libsvm(head, Path(origin).suffixes):
        return LibsvmSource(all_blocks, origin)
    if _ARFF_HEADER.match(head):
        raise InputError(
            f"{origin} is ARFF, which is not supported. Save it as CSV or Parquet: Weka and OpenML offer both."
        )
    return DelimitedSource(all_blocks, origin, options, hints)


def _open_single_member(archive: zipfile.ZipFile, origin: str) -> IO[bytes]:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not Path(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise InputError(f"{origin} contains {len(members)} files. Extract it and pass the data file.")
    try:
        return archive.open(members[0])
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"{origin} is encrypted or uses an unsupported compression method. Extract it first."
        ) from error
