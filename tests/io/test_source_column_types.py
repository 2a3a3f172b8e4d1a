"""Workbook, Parquet and Arrow column types that need a conversion, and compressed files."""

import io
import os
import pickle
import struct
from compression import bz2, gzip, lzma, zstd
from contextlib import ExitStack
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from margrave.dataset.loading import load_dataset
from margrave.encoding.data_sources import encode_batches
from margrave.errors import InputError
from margrave.io.parquet import open_parquet

TARGETS = ["a", "b", "a", "b"]


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize("top_row", [0, 3])
def test_workbook_durations_are_seconds(write_data_file, date_1904, top_row):
    days = [0.5, 1.25, 70.125, -0.25]
    formats = {"a": ["[h]:mm:ss"] * 4, "b": ["[mm]:ss"] * 4, "c": ["h:mm:ss", 46, 46, 46]}
    with xlsxwriter.Workbook(
        content := io.BytesIO(), {"in_memory": True, "date_1904": date_1904}
    ) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(top_row, 2, [*formats, "born", "target"])
        sheet.write_column(top_row + 1, 6, TARGETS)
        for index, value in enumerate(days):
            row = top_row + 1 + index
            for column, cell_formats in enumerate(formats.values(), 2):
                sheet.write(row, column, value, workbook.add_format({"num_format": cell_formats[index]}))
            sheet.write(row, 5, date(1905 + index, 3, 1), workbook.add_format({"num_format": "yyyy-mm-dd"}))
    dataset = load_dataset(write_data_file(content.getvalue()))
    assert [feature.type for feature in dataset.encoder.features] == ["number", "number", "number", "date"]
    assert dataset.matrix[:, :3].tolist() == [[value * 86_400] * 3 for value in days]
    row = {"a": "30:00:00", "b": 1, "c": 2, "born": "1906-03-01"}
    assert dataset.encoder.encode([row]).matrix[0, 0] == 30 * 3600


@pytest.mark.parametrize(("offset", "minutes"), [("+05:30", 330), ("-03:30", -210), ("+02:00", 120)])
@pytest.mark.parametrize("unit", ["s", "ns"])
def test_fixed_offset_timestamps_match_their_iso_strings(tmp_path, monkeypatch, offset, minutes, unit):
    monkeypatch.delenv("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", raising=False)
    start = datetime(2023, 1, 1, tzinfo=timezone(timedelta(minutes=minutes)))
    times = [start + timedelta(hours=31 * index) for index in range(40)]
    table = pa.table({"^seen$": pa.array(times, pa.timestamp(unit, offset)), "target": TARGETS * 10})
    pq.write_table(table, path := tmp_path / "data.parquet")
    expected = load_dataset({"^seen$": [time.isoformat() for time in times], "target": TARGETS * 10})
    for data in table, path:
        dataset = load_dataset(data)
        assert dataset.encoder.features == expected.encoder.features
        np.testing.assert_array_equal(dataset.matrix, expected.matrix)
        assert "POLARS_IGNORE_TIMEZONE_PARSE_ERROR" not in os.environ


def test_fixed_offset_file_stays_readable_after_another_is_closed(tmp_path):
    pq.write_table(pa.table({"seen": pa.array([0], pa.timestamp("s", "+05:30"))}), path := tmp_path / "data")
    with ExitStack() as first_reader:
        first_reader.enter_context(open_parquet(path))
        with open_parquet(path) as scan:
            first_reader.close()
            assert scan.collect().item() == "1970-01-01T05:30:00.000000+05:30"


def test_nested_fixed_offset_timestamps_are_usable_after_closing(tmp_path):
    timestamp_type = pa.timestamp("us", "+05:30")
    table = pa.table(
        {
            "list": pa.array([[0]], pa.list_(timestamp_type)),
            "array": pa.array([[0]], pa.list_(timestamp_type, 1)),
            "struct": pa.array([{"seen": 0}], pa.struct([("seen", timestamp_type)])),
        }
    )
    pq.write_table(table, path := tmp_path / "data.parquet")
    with open_parquet(path) as scan:
        frame = scan.collect()
    epoch = datetime.fromtimestamp(0, UTC)
    assert pickle.loads(pickle.dumps(frame)).row(0) == ([epoch], [epoch], {"seen": epoch})


def test_wide_decimal_is_rejected_only_if_used(tmp_path):
    amounts = pa.array([Decimal("1.5"), Decimal("2.25"), None, Decimal(4)], pa.decimal256(50, 3))
    table = pa.table({"amount": amounts, "x": [0.5, 1.5, 0.25, 2.0], "target": TARGETS})
    pq.write_table(table, path := tmp_path / "data.parquet")
    message = r"column 'amount': the type decimal\(50, 3\)"
    with pytest.raises(InputError, match=message):
        load_dataset(path)
    encoder = load_dataset(path, drop="amount").encoder
    assert next(encode_batches(encoder, path)).encoded.matrix[:, 0].tolist() == [0.5, 1.5, 0.25, 2.0]
    with pytest.raises(InputError, match=message):
        next(encode_batches(encoder, path, keep=["amount"]))
    np.testing.assert_array_equal(load_dataset(table).matrix[:, 0], [1.5, 2.25, np.nan, 4])


def compress_with_skippable_frame(content):
    return struct.pack("<III", 0x184D2A50, 4, 0) + zstd.compress(content)


@pytest.mark.parametrize("name", ["data.csv", "data.csv.gz", "data.bz2", "data.xz", "data.zst"])
@pytest.mark.parametrize(
    "compress",
    [bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress, compress_with_skippable_frame],
)
def test_compression_is_detected_from_content(write_data_file, name, compress):
    path = write_data_file(compress(b"BZh,target\n1.5,a\n2.5,b\n"), name)
    assert load_dataset(path).matrix.tolist() == [[1.5], [2.5]]
