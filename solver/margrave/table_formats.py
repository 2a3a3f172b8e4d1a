"""Detection of Delta Lake, Iceberg and Hudi tables, whose Parquet files include deleted and replaced rows."""

import re
from collections.abc import Iterable
from pathlib import Path

from margrave.errors import InputError

METADATA_DIRECTORIES = ("_delta_log", "metadata", ".hoodie")
_METADATA_FILE_PATTERNS = {
    "Delta Lake": re.compile(r"/_delta_log/"),
    "Iceberg": re.compile(r"/metadata/v?\d[^/]*\.metadata\.json(\.gz)?$"),
    "Hudi": re.compile(r"/\.hoodie/"),
}


def reject_table_metadata(paths: Iterable[str]) -> None:
    """Raise InputError if any of `paths` (absolute POSIX paths or URLs) is a table's metadata file."""
    for path in paths:
        for table_format, pattern in _METADATA_FILE_PATTERNS.items():
            if match := pattern.search(path):
                raise InputError(
                    f"{path[: match.start()]} is a table in {table_format} format, which is not supported: its "
                    "data files also contain deleted and replaced rows. Export the current snapshot to Parquet "
                    "outside the table's directory, or load it as a data frame in Python."
                )


def reject_enclosing_table(directory: Path) -> None:
    """Raise InputError if `directory` is the root of a table or one of its subdirectories."""
    directory = directory.resolve()
    reject_table_metadata(
        path.as_posix()
        for ancestor in (directory, *directory.parents)
        for name in METADATA_DIRECTORIES
        for path in (ancestor / name).glob("*")
    )
