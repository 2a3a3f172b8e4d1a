"""Decompression selected by magic number. The file extension is ignored."""

import io
import re
from typing import IO, Literal

from xopen import xopen

_MAGIC_NUMBERS: dict[Literal["gz", "bz2", "xz", "zst"], bytes] = {
    "gz": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "zst": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
}


def open_decompressed(file: io.BufferedReader) -> IO[bytes]:
    """Return a stream of the decompressed content of `file`, or `file` itself if it is not compressed."""
    head = file.peek(6)
    for compression, magic_number in _MAGIC_NUMBERS.items():
        if re.match(magic_number, head):
            return xopen(file, "rb", format=compression, threads=0)
    return file
