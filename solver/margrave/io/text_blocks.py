"""Read a text file as UTF-8 blocks of complete lines."""

import codecs
import re
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from margrave.errors import InputError

MAX_LINE_BYTES = 2**28
HEAD_BYTES = 2**18
_LONE_CR = re.compile(rb"\r(?!\n)")
# Tables have too little prose to distinguish code pages: with more candidates, Windows-1252 is often misdetected.
_DETECTED_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_ENCODING_HINT = "Set --encoding to the file's character encoding, such as shift_jis, or save it as UTF-8."


class TextBlock(NamedTuple):
    """Complete lines of UTF-8 text. `first_line` is 1-based; `progress` is the fraction of the file read."""

    text: bytes
    first_line: int
    line_count: int
    progress: float

    def slice_from_line(self, line_number: int) -> TextBlock:
        skip_count = line_number - self.first_line
        return TextBlock(
            self.text.split(b"\n", skip_count)[-1], line_number, self.line_count - skip_count, self.progress
        )

    def concatenate(self, other: TextBlock) -> TextBlock:
        return TextBlock(
            self.text + other.text, self.first_line, self.line_count + other.line_count, other.progress
        )


def count_byte(text: bytes, character: str) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def iter_blocks(
    chunks: Iterator[bytes], origin: str, get_progress: Callable[[], float]
) -> Iterator[TextBlock]:
    """Regroup the UTF-8 `chunks` into blocks that end in a line feed."""
    line_number = 1
    for raw_text in _align_to_line_ends(chunks, origin):
        text = _normalize_control_characters(raw_text, origin)
        line_count = count_byte(text, "\n")
        yield TextBlock(text, line_number, line_count, get_progress())
        line_number += line_count


def iter_utf8_chunks(
    stream: IO[bytes], head: bytes, chunk_bytes: int, origin: str, encoding: str | None
) -> Iterator[bytes]:
    """Yield `head` and then the rest of `stream`, transcoded from `encoding`, which is detected if None."""
    chunk = head
    if encoding is None:
        while chunk and chunk.isascii():
            yield chunk
            chunk = stream.read(chunk_bytes)
        if not chunk:
            return
        chunk += stream.read(HEAD_BYTES)  # The first non-ASCII character may be incomplete.
        encoding = _detect_encoding(chunk, origin)
    decoder = codecs.getincrementaldecoder(encoding)()
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    try:
        while chunk:
            needs_decoding = not (is_utf8 and chunk.isascii()) or decoder.getstate()[0]
            # Concatenated files contain a BOM at the start of each part.
            yield (
                decoder.decode(chunk).replace("\N{BYTE ORDER MARK}", "").encode() if needs_decoding else chunk
            )
            chunk = stream.read(chunk_bytes)
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        raise InputError(f"{origin} is not valid {encoding} text. {_ENCODING_HINT}") from error


def _detect_encoding(chunk: bytes, origin: str) -> str:
    import chardet

    # Leading ASCII is no evidence, and may resemble a magic number. The UTF-32-BE BOM starts with NUL.
    sample = chunk.lstrip(bytes(range(1, 128)))
    if encoding := chardet.detect(sample, include_encodings=_DETECTED_ENCODINGS)["encoding"]:
        return encoding
    raise _build_binary_error(origin)


def _build_binary_error(origin: str) -> InputError:
    return InputError(f"{origin} is not CSV, Parquet, xlsx, .npy or LIBSVM text. {_ENCODING_HINT}")


def _align_to_line_ends(chunks: Iterator[bytes], origin: str) -> Iterator[bytes]:
    pending_chunks: list[bytes | memoryview] = []
    for chunk in chunks:
        # A carriage return at the end of the chunk may be the first byte of CRLF.
        if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:
            yield b"".join([*pending_chunks, memoryview(chunk)[:end]])
            pending_chunks = []
        pending_chunks.append(chunk[end:])
        if sum(map(len, pending_chunks)) > MAX_LINE_BYTES:
            raise InputError(
                f"{origin} has a line longer than {MAX_LINE_BYTES >> 20} MB. Write one row per line."
            )
    if any(pending_chunks):
        yield b"".join([*pending_chunks, b"\n"])


def _normalize_control_characters(text: bytes, origin: str) -> bytes:
    """Remove NUL bytes and convert CR line endings to LF. Raise InputError for binary data."""
    if b"\0" in text:
        if count_byte(text, "\0") > len(text) // 4 or re.search(rb"[\x01-\x08]", text):
            raise _build_binary_error(origin)
        text = text.replace(b"\0", b"")
    if b"\r" in text and _LONE_CR.search(text):
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return text
