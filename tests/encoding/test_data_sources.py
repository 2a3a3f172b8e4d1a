"""Encoding of files for a trained model: at once, in batches, and with labels."""

import io
import tracemalloc

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from margrave.dataset.evaluation_data import load_evaluation_data
from margrave.dataset.loading import load_dataset
from margrave.encoding import Encoder
from margrave.encoding.data_sources import encode_batches
from margrave.errors import InputError
from margrave.io.options import ReadOptions


@pytest.fixture
def encoder(write_data_file):
    dataset = load_dataset(write_data_file("id,y,x,colour\n8,-1,1.5,red\n5,1,2.5,blue\n", "train.csv"), "y")
    return dataset.encoder.fit(dataset.matrix)


@pytest.mark.parametrize(
    "text",
    [
        "id,y,x,colour\n1,1,7,red\n",
        " Colour ;extra;X\nRED ;?;7,0\n",
        "1,1,7,red\n",
        "1,7,red\n",
        "7,red\n",
    ],
)
def test_columns_are_matched_by_name_or_else_by_position(write_data_file, encoder, text):
    assert encoder.encode(write_data_file(text)).matrix.tolist() == [[7, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,color\n1,red\n", "lacks 'colour'"),
        ("x,colour,x\n1,red,2\n", "more than one column 'x'"),
        ("1,2,3,4,5\n", "5 columns to match by position"),
        ("x,colour\nbig,red\nbig,red\n", "line 2, column 'x': 'big'"),
    ],
)
def test_file_with_incompatible_columns_is_rejected(write_data_file, encoder, text, message):
    with pytest.raises(InputError, match=message):
        encoder.encode(write_data_file(text))


@pytest.mark.parametrize("header", ["", "colour,size,kind\n"])
def test_first_row_of_known_categories_is_not_a_header(write_data_file, header):
    trained_encoder = load_dataset(
        write_data_file(header + "red,small,a\nblue,big,b\n" * 3, "train.csv"), "last"
    ).encoder
    assert trained_encoder.encode(write_data_file("Red,small\nblue,big\n")).matrix.tolist() == [
        [0, 1, 0, 1],
        [1, 0, 1, 0],
    ]
    assert trained_encoder.encode(write_data_file("blue,big,b\n")).matrix.tolist() == [[1, 0, 1, 0]]


def test_single_column_is_not_split_on_whitespace(write_data_file):
    trained_encoder = load_dataset(
        write_data_file("city,target\n" + "New York,a\nRome,b\n" * 3, "train.csv")
    ).encoder
    assert (
        trained_encoder.encode(write_data_file("city\n" + "New York\n" * 4)).matrix.tolist() == [[1, 0]] * 4
    )


def test_first_row_of_dashes_is_missing_values_not_units(write_data_file):
    dataset = load_dataset(write_data_file("a,b,target\n1,2,x\n3,6,y\n", "train.csv"))
    trained_encoder = dataset.encoder.fit(dataset.matrix)
    assert trained_encoder.encode(write_data_file("a,b\n-,-\n1,2\n")).matrix.tolist() == [[2, 4], [1, 2]]


def test_encoder_accepts_formats_other_than_training_format(write_data_file):
    assert Encoder.create_numeric(2).encode(write_data_file("a,b,target\n1,2,0\n")).matrix.tolist() == [
        [1, 2]
    ]
    trained_encoder = load_dataset(write_data_file("a,same,b,target\n1,0,2,0\n3,0,5,1\n")).encoder
    assert trained_encoder.encode(write_data_file("1 1:4 3:6\n")).matrix.tolist() == [[4, 6]]
    assert trained_encoder.encode(np.array([[4, 0, 6]])).matrix.tolist() == [[4, 6]]


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_batches_contain_every_row_once_in_order(
    write_data_file, encoder, small_blocks, monkeypatch, file_format
):
    monkeypatch.setattr("margrave.io.frames._CELLS_PER_BATCH", 1)
    ids = [f"{number:05}" for number in range(1200)]
    frame = pl.DataFrame({"id": ids, "x": [None, *range(1, 1200)], "colour": ["red", "pink"] * 600})
    getattr(frame, f"write_{file_format}")(content := io.BytesIO())
    batches = list(encode_batches(encoder, write_data_file(content.getvalue()), ["ID"], max_rows=10))
    assert np.vstack([batch.encoded.matrix for batch in batches])[:, 0].tolist() == [2, *range(1, 1200)]
    assert pl.concat(batch.passthrough_columns for batch in batches)["id"].to_list() == ids
    assert sum(batch.encoded.unseen.get("colour", 0) for batch in batches) == 600
    assert max(len(batch.passthrough_columns) for batch in batches) == 10
    progress = [batch.progress for batch in batches]
    assert progress == sorted(progress)
    assert progress[0] < progress[-1] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,colour\n,\n7,red\n,\n\n8,red\n,\n,\n", [2, 7, 2, 8]),
        ('x;colour\r\n7;red\r\n"";""\r\n ; \r\n# remark\r\n8;red\r\n', [7, 2, 2, 8]),
        (",\n7,red\n,\n8,red\n", [2, 7, 2, 8]),
        ("Title,\n,\nx,colour\n7,red\n8,red\n,\n", [7, 8]),
        ("colour,x\nred,7\nred,8\n,\nTotal,15\n", [7, 8]),
        ("x,colour\n" + '7,"red\n,\n"\n,\n' * 200 + "8,red\n", [7, 2] * 200 + [8]),
        ("x,colour\n" + "7,red\n" * 300 + ",\n" * 500 + "8,red\n" + ",\n" * 500, [7] * 300 + [2] * 500 + [8]),
        ("x,colour\n7,red\nx,colour\n8,red\n", [7, 8]),
    ],
    ids=range(8),
)
def test_empty_rows_preserve_row_indices(write_data_file, encoder, small_blocks, text, expected):
    path = write_data_file(text)
    assert encoder.encode(path).matrix[:, 0].tolist() == expected
    assert (
        np.vstack([batch.encoded.matrix for batch in encode_batches(encoder, path)])[:, 0].tolist()
        == expected
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n\n7\n\n8\n9\n\n", [2, 7, 2, 8, 9]),
        ('x\n7\n""\n8\n', [7, 2, 8]),
        ('x\n""\n7\n""\n8\n', [2, 7, 2, 8]),
        ("x\r\r\n7\r\r\n8\r\r\n", [7, 8]),
    ],
)
def test_blank_line_is_missing_value_in_single_column_file(write_data_file, text, expected):
    dataset = load_dataset(write_data_file("x,target\n1.5,a\n2.5,b\n", "train.csv"))
    assert dataset.encoder.fit(dataset.matrix).encode(write_data_file(text)).matrix[:, 0].tolist() == expected


def test_empty_worksheet_rows_preserve_row_indices(tmp_path, encoder):
    with xlsxwriter.Workbook(path := tmp_path / "rows.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for row, cells in {1: ["x", "colour"], 3: [7, "red"], 5: [8, "red"]}.items():
            sheet.write_row(row, 0, cells)
    assert encoder.encode(path).matrix[:, 0].tolist() == [2, 7, 2, 8]


def test_header_only_file_yields_one_empty_batch(write_data_file, encoder):
    assert [
        batch.encoded.matrix.shape for batch in encode_batches(encoder, write_data_file("x,colour\n"))
    ] == [(0, 3)]


@pytest.mark.parametrize("line", ["1.5,2.5\n", "1.5,2.5\r", "1 1:1.5 2:2.5\n"])
def test_streaming_peak_memory_is_independent_of_row_count(write_data_file, monkeypatch, line):
    monkeypatch.setattr("margrave.io.source._STREAMING_BLOCK_BYTES", 2**18)

    def measure_peak_bytes(row_count):
        path = write_data_file(line * row_count)
        tracemalloc.start()
        try:
            assert (
                sum(
                    batch.encoded.matrix.shape[0] for batch in encode_batches(Encoder.create_numeric(2), path)
                )
                == row_count
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(1_500_000) < 1.2 * measure_peak_bytes(150_000)


def test_labels_are_matched_to_the_classes(write_data_file, encoder):
    path = write_data_file("x,colour,Y\n1,red,1.0\n2,red,\n3,red,-1.0\n4,red,5\n")
    encoded, targets, classes, notes, _ = load_evaluation_data(encoder, path, None, (-1, 1))
    assert (encoded.matrix[:, 0].tolist(), targets.tolist(), classes) == ([1, 3, 4], [1, 0, 2], (-1, 1, 5))
    assert len(notes) == 2
    assert load_evaluation_data(encoder, path).targets.tolist() == [1, -1, 5]
    assert load_evaluation_data(
        encoder, write_data_file("x,colour,y\n1,red, YES\n"), "y", ("no", "yes")
    ).targets.tolist() == [1]
    assert load_evaluation_data(
        encoder, write_data_file("x,colour,y\n1,red,12\n"), "y", ("007", "12")
    ).targets.tolist() == [1]
    with pytest.raises(InputError, match="none of the model's classes"):
        load_evaluation_data(encoder, path, None, ("no", "yes"))


def test_labels_are_optional_for_novelty_only(write_data_file, encoder):
    path = write_data_file("x,colour\n1,red\n")
    assert load_evaluation_data(encoder, path, novelty=True).targets is None
    assert load_evaluation_data(
        encoder, write_data_file("x,colour,label\n1,red,odd\n", "b.csv"), novelty=True
    ).classes == ("odd",)
    with pytest.raises(InputError, match="--target"):
        load_evaluation_data(encoder, path, None, (-1, 1))


def test_labels_from_libsvm_text_and_from_arrays(write_data_file):
    encoder = Encoder.create_numeric(2, sparse=True, index_base=1)
    assert load_evaluation_data(
        encoder, write_data_file("+1 1:2\n-1.0 2:1\n"), None, (-1, 1)
    ).targets.tolist() == [1, 0]
    assert load_evaluation_data(encoder, np.eye(2), [True, False], (0, 1)).targets.tolist() == [1, 0]


def test_numeric_header_is_detected_from_feature_names(write_data_file):
    path = write_data_file("0,1\n0.75,0.5\n0.5,0.25\n")
    rows = [[0.75, 0.5], [0.5, 0.25]]
    assert Encoder.create_numeric(2, ["0", "1"]).encode(path).matrix.tolist() == rows
    with pytest.warns(UserWarning, match="line 1 as column names"):
        assert Encoder.create_numeric(2).encode(path).matrix.tolist() == rows
    with pytest.raises(InputError, match="numbers that look like column names"):
        Encoder.create_numeric(2, ["a", "b"]).encode(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("41", 41),
        ("1.234", 1.234),
        ("$5.00", 5),
        ("45%", 0.45),
        ("($1,234.50)", -1234.5),
        ("1.234,5 €", 1234.5),
        ("12,34,567", 1234567),
        ("2,5", 2.5),
        ("7-", -7),
        ("2 days 00:00:01", 172801),
        ("0:01:30", 90),
        (" N/A", 3),
    ],
)
def test_numeric_string_parses_identically_in_rows_and_files(write_data_file, text, expected):
    encoder = Encoder.create_numeric(2, ["price", "size"]).fit(np.array([[3.0, 1.0]]))
    for rows in write_data_file(f'price,size\n"{text}",1\n'), [{"price": text, "size": 1}], [[text, 1]]:
        assert encoder.encode(rows).matrix.tolist() == [[expected, 1]]


def test_category_column_accepts_binary_dtype(encoder):
    rows = pl.DataFrame({"x": [7, 7], "colour": [b"red", b"blue"]})
    assert encoder.encode(rows).matrix.tolist() == [[7, 0, 1], [7, 1, 0]]


def fit_price_encoder(write_data_file, prices):
    rows = "".join(f"{price};{size};{size % 2}\n" for price, size in zip(prices, [3, 8, 4], strict=True))
    dataset = load_dataset(write_data_file("price;size;y\n" + rows, "train.csv"), "y")
    assert dataset.matrix[:, 0].tolist() == [1200.5, 950, 2300]
    return dataset.encoder.fit(dataset.matrix)


@pytest.mark.parametrize(
    ("prices", "text", "expected_row"),
    [
        (["1.200,5", "950", "2.300"], "price;size\n1.234;4\n", [1234, 4]),
        (["1.200,5", "950", "2.300"], "price,size\n1.234,4\n", [1234, 4]),
        (["1.200,5", "950", "2.300"], "price,size\n1.25,4\n", [1.25, 4]),
        (["1.200,5", "950", "2.300"], "price,size\n1.234,4.5\n", [1.234, 4.5]),
        (["1,200.5", "950", "2,300"], "price;size\n1,234;4\n", [1234, 4]),
        (["1,200.5", "950", "2,300"], "price;size\n1,234;4,5\n", [1.234, 4.5]),
        (["1200,5", "950", "2300"], "price,size\n1.234,4\n", [1.234, 4]),
    ],
)
def test_ambiguous_file_uses_training_thousands_separator(write_data_file, prices, text, expected_row):
    encoder = fit_price_encoder(write_data_file, prices)
    assert encoder.encode(write_data_file(text)).matrix.tolist() == [expected_row]
    assert next(encode_batches(encoder, write_data_file(text))).encoded.matrix.tolist() == [expected_row]


def fit_encoder_on_csv(write_data_file, header, rows, separator=";"):
    lines = [f"{header}{separator}y", *(f"{row}{separator}{index % 2}" for index, row in enumerate(rows))]
    dataset = load_dataset(write_data_file("\n".join(lines), "train.csv"), "y")
    return dataset.encoder.fit(dataset.matrix), dataset.matrix.tolist()


@pytest.mark.parametrize(
    ("separator", "rows", "expected_row"),
    [
        (",", ['"1,450",3', '"0,250",4'], [1.45, 3]),
        ("\t", ["1,450\t3", "0,250\t4"], [1.45, 3]),
        (";", ["1,450;3.5", "0,250;4"], [1.45, 3.5]),
        (";", ["2.744;3,5", "0.250;4"], [2.744, 3.5]),
        (";", ["70.487;3.5", "1.200.300;4"], [70487, 3.5]),
        (";", ["75,606;3,5", "1,200,300;4"], [75606, 3.5]),
    ],
)
def test_single_training_row_parses_with_training_separators(write_data_file, separator, rows, expected_row):
    encoder, matrix = fit_encoder_on_csv(write_data_file, f"a{separator}b", rows, separator)
    assert matrix[0] == expected_row
    assert encoder.encode(write_data_file(f"a{separator}b\n{rows[0]}\n")).matrix.tolist() == [expected_row]


def test_separator_is_ambiguous_if_only_unused_or_typed_columns_contradict_training(write_data_file):
    encoder, _ = fit_encoder_on_csv(write_data_file, "a;b", ["1,450;3,5", "0,250;4"])
    for data in write_data_file("a;b;release\n1,450;3;2.1\n"), pl.DataFrame({"a": ["1,450"], "b": [3.5]}):
        with pytest.raises(InputError, match=r"could be 1.45 or 1450"):
            encoder.encode(data)


@pytest.mark.parametrize(
    "cells",
    [["0,17%", "2,5%"], ["$2,866", "$1,200,300"], ["2 671,5", "1,5"], ["2 days, 4:29:26", "1 day, 0:00:01"]],
)
def test_single_numeric_column_is_not_split_on_commas(write_data_file, cells):
    encoder, matrix = fit_encoder_on_csv(write_data_file, "net amount", cells)
    assert encoder.encode(write_data_file("\n".join(["net amount", *cells]))).matrix.tolist() == matrix


@pytest.mark.parametrize(
    ("first_text", "second_text", "decimal", "expected"),
    [("1.234", "1.200.300", ",", [1234, 1200300]), ("1,234", "1,200,300", ".", [1234, 1200300])],
)
def test_streaming_raises_if_later_batch_contradicts_inferred_separator(
    write_data_file, first_text, second_text, decimal, expected
):
    encoder, _ = fit_encoder_on_csv(write_data_file, "a;b", ["1;3", "20;4"])
    path = write_data_file(f"a;b\n{first_text};3\n{second_text};4\n")
    with pytest.raises(InputError, match=r"line 3, column 'a'.*a different decimal separator.*--decimal"):
        list(encode_batches(encoder, path, max_rows=1))
    batches = encode_batches(encoder, path, max_rows=1, read_options=ReadOptions(decimal=decimal))
    assert [batch.encoded.matrix[0, 0] for batch in batches] == expected


def test_numeric_string_is_rejected_if_period_may_be_thousands_separator(write_data_file):
    encoder = fit_price_encoder(write_data_file, ["1.200,5", "950", "2.300"])
    with pytest.raises(InputError, match=r"field 'price'.*could be 1234 or 1.234"):
        encoder.encode([{"price": "1.234", "size": 1}])
    rows = [[1.234, "1.234"], ["1.25", 1], ["1.234,5", 1]]
    assert encoder.encode(rows).matrix.tolist() == [[1.234, 1.234], [1.25, 1], [1234.5, 1]]
    assert encoder.encode(pl.DataFrame({"price": [1.234], "size": [1]})).matrix.tolist() == [[1.234, 1]]


def test_numeric_string_accepts_training_thousands_comma(write_data_file):
    encoder = fit_price_encoder(write_data_file, ["1,200.5", "950", "2,300"])
    assert encoder.encode([["$3,400", 1], ["1.234", 1]]).matrix[:, 0].tolist() == [3400, 1.234]


def test_vector_strings_encode_as_in_training():
    rows = [{"v": "[1, 2]"}, {"v": "[3. 4.]"}]
    dataset = load_dataset(rows, [0, 1])
    assert dataset.encoder.encode(rows).matrix.tolist() == dataset.matrix.tolist() == [[1, 2], [3, 4]]
