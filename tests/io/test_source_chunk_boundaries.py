"""Files, frames and dict rows give the same matrix on both sides of every chunk size."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

from margrave.dataset.loading import load_dataset
from margrave.encoding.data_sources import encode_batches
from margrave.io.source import open_data

# Header and type samples, polars' iterator chunk, the minimum Parquet batch, and the sampling threshold.
CHUNK_SIZES = [100, 200, 1000, 1024, 2000]
SIZES = st.builds(int.__add__, st.sampled_from(CHUNK_SIZES), st.integers(-1, 1))


def generate_frame(row_count, column_count):
    """`column_count` includes the target."""
    values = np.random.default_rng(row_count).integers(1000, size=(row_count, column_count - 1)) + 0.25
    frame = pl.DataFrame(values, schema=[f"x{index}" for index in range(column_count - 1)], orient="row")
    return values, frame.with_columns(target=pl.Series(np.resize(["a", "b"], row_count)))


def assert_matrix_loaded(data, expected):
    dataset = load_dataset(data)
    np.testing.assert_array_equal(dataset.matrix, expected)
    assert dataset.targets.tolist() == np.resize([0, 1], len(expected)).tolist()
    np.testing.assert_array_equal(dataset.encoder.encode(data).matrix, expected)
    batches = [batch.encoded.matrix for batch in encode_batches(dataset.encoder, data, max_rows=1000)]
    np.testing.assert_array_equal(np.vstack(batches), expected)


@settings(max_examples=6)
@given(st.tuples(SIZES, st.integers(2, 4)) | st.tuples(st.integers(3, 5), SIZES))
@example((3, 1000))
@example((3, 1001))
@example((3, 2000))
@example((1024, 3))
@example((1025, 3))
@example((2001, 3))
def test_all_containers_give_the_same_matrix(tmp_path_factory, shape):
    expected, frame = generate_frame(*shape)
    directory = tmp_path_factory.mktemp("containers")
    frame.write_csv(directory / "data.csv")
    frame.write_parquet(directory / "data.parquet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("margrave.io.frames._CELLS_PER_BATCH", 1)
        patch.setattr("margrave.io.text_blocks.HEAD_BYTES", 4096)
        patch.setattr("margrave.io.source._STREAMING_BLOCK_BYTES", 4096)
        patch.setattr("margrave.io.source._DEFAULT_BLOCK_BYTES", 4096)
        for data in *directory.iterdir(), frame, pd.DataFrame(frame.to_dict()), frame.to_dicts():
            assert_matrix_loaded(data, expected)


@pytest.mark.parametrize(
    "source_format", ["irregular_csv", "missing_value_csv", "xlsx", "extension_parquet", "arrow"]
)
def test_other_readers_keep_2000_columns(write_data_file, source_format):
    expected, frame = generate_frame(4, 2000)
    content = io.BytesIO()
    if source_format == "irregular_csv":
        content.write(frame.write_csv().encode() + b"# comment\n")
    elif source_format == "missing_value_csv":
        content.write(frame.write_csv().encode() + b"?," * 1999 + b"\n")
    elif source_format == "xlsx":
        with xlsxwriter.Workbook(content, {"in_memory": True}) as workbook:
            sheet = workbook.add_worksheet()
            for index, row in enumerate([frame.columns, *frame.rows()]):
                sheet.write_row(index, 0, row)
    elif source_format == "extension_parquet":
        frame.with_columns(pl.col("x0").ext.to(pl.Extension("example", pl.Float64))).write_parquet(content)
    data = pa.table(frame) if source_format == "arrow" else write_data_file(content.getvalue())
    with open_data(data) as source:
        actual = source.read_all().frame
    assert actual.columns == frame.columns
    np.testing.assert_array_equal(np.array([row[:-1] for row in actual.rows()[:4]], float), expected)
