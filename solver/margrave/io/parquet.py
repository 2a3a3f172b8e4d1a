"""Parquet scans, including the column types that polars does not support."""

import base64
import os
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from margrave.errors import InputError
from margrave.formatting import format_value

_MAX_DECIMAL_PRECISION = 38
_UTC_OFFSET = r"[+-]\d\d:?\d\d"
# In a serialized Arrow schema, a string has a 32-bit length prefix and a NUL terminator.
_SERIALIZED_UTC_OFFSET = re.compile(rb"[\x05\x06]\x00\x00\x00%b\x00" % _UTC_OFFSET.encode())


class _EnvironmentFlag:
    """A thread-safe, reentrant context that sets the environment variable `name` to 1, then restores it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._active_count = 0
        self._original_value: str | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._active_count:
                self._original_value = os.environ.get(self._name)
                os.environ[self._name] = "1"
            self._active_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active_count -= 1
            if self._active_count:
                return
            if self._original_value is None:
                os.environ.pop(self._name, None)
            else:
                os.environ[self._name] = self._original_value


# Without it, polars panics on the schema. It has no per-call option, and validates on every collect.
_FIXED_OFFSET_SUPPORT = _EnvironmentFlag("POLARS_IGNORE_TIMEZONE_PARSE_ERROR")


@contextmanager
def open_parquet(file: Path | bytes) -> Iterator[pl.LazyFrame]:
    """Yield a scan of `file`, which must be collected inside the context.

    Timestamps whose time zone is a fixed offset, such as +05:30, become ISO 8601 strings, or UTC if nested.
    """
    arrow_schema = pl.read_parquet_metadata(file).get("ARROW:schema", "")
    has_fixed_offset = _SERIALIZED_UTC_OFFSET.search(base64.b64decode(arrow_schema))
    with _FIXED_OFFSET_SUPPORT if has_fixed_offset else nullcontext():
        yield _scan_parquet(file)


def _scan_parquet(file: Path | bytes) -> pl.LazyFrame:
    scan = pl.scan_parquet(file, glob=False, hive_partitioning=False)
    return scan.with_columns(
        _format_timestamps(pl.nth(index), dtype.time_zone)
        if isinstance(dtype, pl.Datetime) and dtype.time_zone
        else pl.nth(index).cast(utc_dtype)
        for index, dtype in enumerate(scan.collect_schema().dtypes())
        if (utc_dtype := _replace_fixed_offsets(dtype)) != dtype
    )


def _replace_fixed_offsets(dtype: Any) -> Any:
    """Return `dtype` with UTC instead of each fixed offset, which polars rejects outside `open_parquet`."""
    match dtype:
        case pl.Datetime() if re.fullmatch(_UTC_OFFSET, dtype.time_zone or ""):
            return pl.Datetime(dtype.time_unit, "UTC")
        case pl.List():
            return pl.List(_replace_fixed_offsets(dtype.inner))
        case pl.Array():
            return pl.Array(_replace_fixed_offsets(dtype.inner), dtype.size)
        case pl.Struct():
            return pl.Struct({field.name: _replace_fixed_offsets(field.dtype) for field in dtype.fields})
    return dtype


def _format_timestamps(column: pl.Expr, utc_offset: str) -> pl.Expr:
    local_time = column.cast(pl.Datetime("us")) + datetime.strptime(utc_offset, "%z").utcoffset()
    return local_time.dt.to_string(f"%Y-%m-%dT%H:%M:%S%.6f{utc_offset}")


def exclude_wide_decimals(
    scan: pl.LazyFrame, origin: str, unused_indices: Collection[int] = ()
) -> pl.LazyFrame:
    """Replace decimal columns of over 38 digits by nulls if in `unused_indices`; otherwise raise InputError."""
    for index, (name, dtype) in enumerate(scan.collect_schema().items()):
        if isinstance(dtype, pl.Decimal) and dtype.precision > _MAX_DECIMAL_PRECISION:
            if index not in unused_indices:
                raise InputError(
                    f"{origin}, column {format_value(name)}: the type decimal({dtype.precision}, {dtype.scale}) "
                    f"exceeds the maximum precision of {_MAX_DECIMAL_PRECISION}. Save the column as double."
                )
            scan = scan.with_columns(pl.lit(None, pl.Float64).alias(name))
    return scan
