"""LIBSVM text, workbooks, Parquet, frames and arrays."""

import gzip
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.sparse import coo_matrix

from margrave.dataset.loading import load_dataset
from margrave.errors import InputError
from margrave.io.options import ReadOptions

COLUMNS = {
    "x": [1.25e-12, None, 0.1 + 0.7],
    "region": ["US", "EU", None],
    "member": [True, False, True],
    "target": ["007", "12", "007"],
}
EXPECTED_MATRIX = [[1.25e-12, 0, 1, 1], [np.nan, 1, 0, 0], [0.1 + 0.7, 0, 0, 1]]


def build_workbook(**sheets):
    with xlsxwriter.Workbook(content := io.BytesIO(), {"in_memory": True}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, cell in enumerate(row, 1):
                    if str(cell).startswith("#"):
                        sheet.write_formula(row_index, column_index, "=1/0", None, cell)
                    else:
                        sheet.write(row_index, column_index, cell)
    return content.getvalue()


def build_parquet():
    pl.DataFrame(COLUMNS).write_parquet(content := io.BytesIO())
    return content.getvalue()


SHEET_ROWS = [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]
CONTAINER_FACTORIES = {
    "polars": lambda: pl.DataFrame(COLUMNS),
    "lazy": lambda: pl.LazyFrame(COLUMNS).cast({"region": pl.Categorical}),
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes().astype({"region": "category"}),
    "records": lambda: pd.DataFrame(COLUMNS).to_dict("records"),
    "parquet": build_parquet,
    "gzipped parquet": lambda: gzip.compress(build_parquet()),
    "xlsx": lambda: build_workbook(notes=[["Read me"]], data=[[], ["Title"], [], *SHEET_ROWS]),
}


@pytest.mark.parametrize("container", CONTAINER_FACTORIES)
def test_every_container_encodes_identically_in_training_and_scoring(write_data_file, container):
    data = CONTAINER_FACTORIES[container]()
    data = write_data_file(data, "[data].bin") if isinstance(data, bytes) else data
    dataset = load_dataset(data)
    np.testing.assert_array_equal(dataset.matrix, EXPECTED_MATRIX)
    assert [feature.type for feature in dataset.encoder.features] == ["number", "category", "boolean"]
    assert dataset.classes == ("007", "12")
    encoder = dataset.encoder.fit(dataset.matrix)
    np.testing.assert_array_equal(encoder.encode(data).matrix, encoder.transform(dataset.matrix))


def test_sheet_option_selects_sheet_and_error_cells_are_rejected(write_data_file):
    path = write_data_file(
        build_workbook(big=SHEET_ROWS, small=[[], ["x", "target"], [1, 0], ["#DIV/0!", 1], [3, 1]])
    )
    with pytest.raises(InputError, match="row 4, column 'x': '#DIV/0!'"):
        load_dataset(path, reading=ReadOptions(sheet="Small"))
    with pytest.raises(InputError, match="no sheet 'other'"):
        load_dataset(path, reading=ReadOptions(sheet="other"))


def test_libsvm_accepts_comments_qid_and_unsorted_duplicate_indices(write_data_file):
    dataset = load_dataset(
        write_data_file("# a: b\n+1 qid:3 3:1\t1:2  3:0.5 # note\r\n\n-1.0\n -1 2:1e-2 ", "data.txt")
    )
    assert dataset.matrix.toarray().tolist() == [[2, 0, 1.5], [0, 0, 0], [0, 0.01, 0]]
    assert (dataset.classes, dataset.encoder.index_base) == ((-1, 1), 1)
    assert dataset.matrix.has_canonical_format


def test_libsvm_index_base_and_column_count_come_from_encoder(write_data_file):
    encoder = load_dataset(write_data_file("0 0:7 1:5\n1 2:3\n")).encoder
    assert encoder.encode(write_data_file("0 1:5\n")).matrix.toarray().tolist() == [[0, 5, 0]]
    assert encoder.encode(write_data_file("1:5 4:1\n")).matrix.toarray().tolist() == [[0, 5, 0, 0, 1]]
    with pytest.raises(InputError, match="line 2: index 0 is outside"):
        load_dataset(write_data_file("0 1:7\n1 2:3\n")).encoder.encode(write_data_file("0 1:1\n0 0:5\n"))


@pytest.mark.parametrize(
    "line",
    [
        "1 2:x",
        "1 2:",
        "1 :2",
        "1 2",
        "1 -1:2",
        "1 1.5:2",
        "1 1:inf",
        "1 1:2:3",
        "a 1:2",
        "1,2 1:2",
        "1 99999999999:1",
        "2: 1:1",
    ],
)
def test_malformed_libsvm_line_error_states_line_number(write_data_file, small_blocks, line):
    with pytest.raises(InputError, match="line 101: "):
        load_dataset(write_data_file("1 1:2 3:4\n" * 100 + line + "\n"))


@given(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.just(0.0) | st.floats(-1e300, 1e300)))
def test_libsvm_values_are_read_exactly(tmp_path_factory, matrix):
    matrix[0, [0, -1]] = 1
    path = tmp_path_factory.getbasetemp() / "written.svm"
    path.write_text(
        "".join(f"1 {' '.join(f'{i}:{x!r}' for i, x in enumerate(row) if x)}\n" for row in matrix.tolist())
    )
    np.testing.assert_array_equal(load_dataset(path).matrix.toarray(), matrix)


def test_arrays_keep_all_columns_and_are_not_copied():
    matrix = np.column_stack([np.arange(30.0), np.ones(30), np.arange(30) % 2])
    assert load_dataset(matrix, matrix[:, 2]).matrix is matrix
    assert load_dataset(matrix, "last").matrix.tolist() == matrix[:, :2].tolist()
    assert load_dataset(coo_matrix(matrix), task="novelty").matrix.toarray().tolist() == matrix.tolist()
    mixed_dataset = load_dataset([[1.5, "a"], [2.5, "b"]], ["p", "q"])
    assert mixed_dataset.encoder.encode([[3, "b"]]).matrix.tolist() == [[3, 0, 1]]


@pytest.mark.parametrize(
    ("data", "target", "message"),
    [
        ([1, 2], [0, 1], "reshape"),
        ([[1, 2], [3]], [0, 1], "differ in length"),
        ([[1], [np.inf]], [0, 1], "Row 1, column 0 is infinite"),
        ([[1], [2]], [0, 1, 1], "each of the 2 rows"),
        ([[1], [2]], None, "no target"),
        (np.empty((0, 2)), [], "no rows"),
        (np.ones((2, 1), complex), [0, 1], "real numbers"),
        (coo_matrix((2, 2**24 + 1)), [0, 1], "at most 16,777,216"),
        ("absent.csv", None, "no file"),
    ],
)
def test_invalid_data_raises_input_error(data, target, message):
    with pytest.raises(InputError, match=message):
        load_dataset(data, target)


@pytest.mark.parametrize(
    ("name", "target", "expected_shape", "excluded_columns"),
    [
        ("titanic.csv", "Survived", (891, 11), ["PassengerId", "Name", "Ticket", "Cabin"]),
        ("winequality-red.csv", "quality", (1599, 11), []),
        ("penguins.csv", "species", (344, 11), []),
        ("breast-cancer-wisconsin.data", "last", (699, 11), []),
        ("AirQualityUCI.csv", "C6H6(GT)", (9357, 19), []),
        ("AirQualityUCI.xlsx", "C6H6(GT)", (9357, 19), []),
    ],
)
def test_unmodified_public_datasets_load(public_data, name, target, expected_shape, excluded_columns):
    dataset = load_dataset(public_data / "asfound" / name, target)
    assert (dataset.matrix.shape, list(dataset.left_out)) == (expected_shape, excluded_columns)
