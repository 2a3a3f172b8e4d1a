"""Every variant of a delimited file parses to the reference matrix or raises an error with its location."""

import bz2
import csv
import gzip
import io
import lzma
import os
import threading
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from margrave.dataset.loading import load_dataset
from margrave.errors import InputError
from margrave.io.options import ReadOptions
from margrave.io.source import open_data

HEADER = ["size", "région", "count", "target"]
ROWS = [
    ["1.5", "Île", "1200", "yes"],
    ["-2.25", "NA", "7", "no"],
    ["", "Île", "30", "yes"],
    ["0.5", "NA", "4500", "no"],
]
EXPECTED_MATRIX = [[1.5, 0, 1, 1200], [-2.25, 1, 0, 7], [np.nan, 0, 1, 30], [0.5, 1, 0, 4500]]


def format_csv(rows=(HEADER, *ROWS), separator=",", line_terminator="\n"):
    return "".join(separator.join(row) + line_terminator for row in rows)


def build_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("inner/data.csv", content)
        archive.writestr("__MACOSX/._data.csv", "")
    return buffer.getvalue()


REFERENCE_CSV = format_csv()
DECIMAL_COMMA_CSV = format_csv(separator=";").replace(".", ",")
CSV_VARIANTS = {
    "reference": REFERENCE_CSV,
    **{
        f"separator {separator!r}": format_csv(separator=separator)
        for separator in (";", "\t", "|", ", ", " , ")
    },
    "whitespace separator": format_csv(separator="  ").replace("\n  ", "\n?  "),
    **{
        f"line end {end!r}": format_csv(line_terminator=end)
        for end in ("\r\n", "\r", "\r\r\n", ",\n", ",,\r\n", "\n\n")
    },
    **{encoding: REFERENCE_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
    **{module.__name__: module.compress(REFERENCE_CSV.encode()) for module in (gzip, bz2, lzma)},
    **{
        f"missing as {token}": REFERENCE_CSV.replace("\n,", f"\n{token},")
        for token in ("?", "NA", "NaN", "null", "N/A", " ")
    },
    "zip": build_zip(REFERENCE_CSV),
    "utf-16 in gzip": gzip.compress(REFERENCE_CSV.encode("utf-16")),
    "no last line end": REFERENCE_CSV.rstrip(),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands points": DECIMAL_COMMA_CSV.replace("1200", "1.200").replace("4500", "4.500"),
    "thousands spaces": DECIMAL_COMMA_CSV.replace("1200", "1\u00a0200"),
    "thousands commas": REFERENCE_CSV.replace("1200", '"1,200"').replace("4500", '"$4,500"'),
    "accounting notation": REFERENCE_CSV.replace("-2.25", "(2.25)").replace("0.5", "50%"),
    "all quoted": format_csv([[f'"{cell}"' for cell in row] for row in (HEADER, *ROWS)]),
    "padded quotes": format_csv([[f'"{cell}"' for cell in row] for row in (HEADER, *ROWS)], ", "),
    "title": "Sales, by region\n\n" + REFERENCE_CSV,
    "padded title": "Sales,,,\n,,,\n" + REFERENCE_CSV,
    "comments": "# exported today\n# by: a, b\n" + REFERENCE_CSV + "# end\n",
    "declared separator": "sep=;\n" + DECIMAL_COMMA_CSV,
    "group names": "Shape,,Stock,\n" + REFERENCE_CSV,
    "units": format_csv([HEADER, ["cm", "", "pieces", ""], *ROWS]),
    "totals": REFERENCE_CSV + "Total,,5737,\n",
    "empty rows": format_csv([HEADER, ROWS[0], [""] * 4, ["  "], *ROWS[1:], [""] * 4]),
    "concatenated files": format_csv([HEADER, *ROWS[:2]]) + "\ufeff" + format_csv([HEADER, *ROWS[2:]]),
    "empty column": format_csv([["", *row] for row in (HEADER, *ROWS)]),
    "padded names": format_csv([[f" {name} " for name in HEADER], *ROWS]),
    "unnormalized values": REFERENCE_CSV.replace("Île,30,yes", " île ,30,yes."),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_every_variant_parses_to_reference_matrix(write_data_file, variant):
    dataset = load_dataset(write_data_file(CSV_VARIANTS[variant], "a [copy].CSV"))
    assert [feature.name for feature in dataset.encoder.features] == HEADER[:3]
    np.testing.assert_array_equal(dataset.matrix, EXPECTED_MATRIX)
    assert (dataset.classes, dataset.targets.tolist()) == (("no", "yes"), [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("text", "expected_names", "expected_row_count"),
    [
        (format_csv(ROWS), None, 4),
        (format_csv(ROWS[:1]), None, 1),
        ("1,5;2,5\n3,5;1,5\n", None, 2),
        ("red,small,a\nred,big,b\nblue,small,a\n", None, 3),
        ("colour,size,kind\nred,big,b\nred,small,a\n", ["colour", "size", "kind"], 2),
        ("0,1,2\n0.5,0.1,1\n0.7,0.2,0\n", ["0", "1", "2"], 2),
        ("0,1,2\n3,1,1\n2,2,0\n", None, 3),
        ("400,410,420,fat\n0.5,0.1,0.3,1\n0.7,0.2,0.1,0\n", ["400", "410", "420", "fat"], 2),
        ('"a","b"\n"1",5,6\n"2",7,8\n"3",9,1\n', ["column_1", "a", "b"], 3),
        ("a,a,,b\n1,2,3,4\n", ["a", "a_2", "column_3", "b"], 1),
        ("x\n1,5\n2,5\n", ["x"], 2),
        ("city\nNew York\nSan Diego\nRome\nNew York\n", ["city"], 4),
        ("a,b\n", ["a", "b"], 0),
        (",x\n0,1.5\n1,2.5\n", ["column_1", "x"], 2),
        (",x\n0,\n1,2.5\n2,3.5\n", ["column_1", "x"], 3),
        (",Sales\nx,y\n0,1.5\n1,2.5\n", ["x", "y"], 2),
        ("# x,y\n1,2\n3,1\n", ["x", "y"], 2),
        ("# x y\n1 2\n3 1\n", ["x", "y"], 2),
        ("step,n\nmean,4\nmax,5\nsum,6\n", ["step", "n"], 3),
    ],
)
def test_header_detection(write_data_file, text, expected_names, expected_row_count):
    with open_data(write_data_file(text)) as source:
        assert (source.names if source.has_header else None) == expected_names
        assert len(source.read_all()) == expected_row_count


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (REFERENCE_CSV.replace("30", "3O"), r"line 4, column 'count': '3O' is not a finite number"),
        ("Title\n\n" + REFERENCE_CSV.replace("30", "inf"), r"line 6, column 'count'"),
        (REFERENCE_CSV.replace("NA,7", '"N\nA",7').replace("30", "x"), r"line 5, column 'count'"),
        (REFERENCE_CSV.replace("1.5", "big"), r"line 2, column 'size'"),
        (REFERENCE_CSV.replace("NA,7", "7"), r"line 3: 3 cells"),
        (REFERENCE_CSV.replace("NA,7", "N,A,7"), r"line 3: 5 cells"),
        (REFERENCE_CSV.replace("NA,7", '"NA,7'), r"line 3: a quote is not closed"),
        (
            REFERENCE_CSV.replace("NA,7", '"NA,7').replace("NA,45", '"NA",45'),
            r"line 3: a quote is not closed",
        ),
        ("x\ttarget\n1,234\ta\n2,500\tb\n", r"line 2, column 'x': '1,234' could be 1.234 or 1234"),
        ("x;z;target\n954;0,5;a\n1,046;2;b\n", r"could be 1.046 or 1046"),
        ("", "is empty"),
        (format_csv([HEADER]), "has no rows"),
        ('[{"a": 1}]', "is JSON"),
        (bytes(range(256)) * 4, "is not CSV, Parquet"),
        (gzip.compress(REFERENCE_CSV.encode())[:-12], "cannot be read"),
        (b"PAR1 and nothing more", "cannot be read"),
        (b"PK\x03\x04 and nothing more", "cannot be read"),
    ],
)
def test_malformed_file_error_states_cause_and_location(write_data_file, content, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_data_file(content))


def test_read_options_resolve_ambiguous_format(write_data_file):
    path = write_data_file("x\ttarget\n1,234\ta\n2,500\tb\n")
    assert load_dataset(path, reading=ReadOptions(decimal=",")).matrix.tolist() == [[1.234], [2.5]]
    assert load_dataset(path, reading=ReadOptions(decimal=".")).matrix.tolist() == [[1234], [2500]]
    dataset = load_dataset(
        write_data_file("7~9\n1~0\n3~1\n"), 2, reading=ReadOptions(separator="~", header=True)
    )
    assert (dataset.target_name, dataset.matrix.tolist()) == ("9", [[1], [3]])


def test_type_change_in_later_block_preserves_values_and_line_numbers(write_data_file, small_blocks):
    rows = [[str(index % 7), "ab"[index % 2]] for index in range(900)]
    rows[500][0], rows[700][0] = "1.5", "?"
    expected = [np.nan if x == "?" else float(x) for x, _ in rows]
    np.testing.assert_array_equal(
        load_dataset(write_data_file(format_csv([["x", "target"], *rows]))).matrix[:, 0], expected
    )
    rows[800][0] = "seven"
    with pytest.raises(InputError, match="line 802, column 'x': 'seven'"):
        load_dataset(write_data_file(format_csv([["x", "target"], *rows])))


def test_reads_gzip_from_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(
        target=pipe.write_bytes, args=[gzip.compress(REFERENCE_CSV.encode())], daemon=True
    ).start()
    np.testing.assert_array_equal(load_dataset(pipe).matrix, EXPECTED_MATRIX)


@given(
    texts=st.lists(st.text('ab ,;"\né', max_size=12).map(lambda text: f"<{text}>"), min_size=1, max_size=12),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    line_terminator=st.sampled_from(["\n", "\r\n"]),
)
def test_csv_writer_output_round_trips_across_blocks(
    tmp_path_factory, texts, separator, encoding, line_terminator
):
    rows = [(index / 4, text, text) for index, text in enumerate(texts * 15)]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_terminator).writerows(
            [("x", "left", "right"), *rows]
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("margrave.io.text_blocks.HEAD_BYTES", 701)
        patch.setattr("margrave.io.source._DEFAULT_BLOCK_BYTES", 257)
        with open_data(path) as source:
            table = source.read_all()
    assert [(float(x), left, right) for x, left, right in table.frame.rows()] == rows
    assert (
        table.row_numbers.tolist()
        == np.cumsum([2] + [1 + 2 * row[1].count("\n") for row in rows[:-1]]).tolist()
    )


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("order,x,target\n#11,1.5,a\n#12,2.5\n#13,3.5,b\n", 3),
        ("order,x,target\n#11,1.5,a\n#12,2,5,a\n#13,3.5,b\n", 3),
        ("order,x,target\n# 11\n# 12,2.5,a\n# 13,3.5,b\n", 2),
        ("order,x,target\n# 11,1.5,a\n# 12,a\n# 13,3.5,b\n", 3),
        ("x,z,target\n1,1.5,a\n#N/A,b\n3,3.5,b\n", 3),
    ],
)
def test_malformed_row_with_hash_prefix_is_not_skipped_as_comment(write_data_file, text, line_number):
    with pytest.raises(InputError, match=f"line {line_number}: . cells?, but the table has 3 columns"):
        load_dataset(write_data_file(text))


def test_skipped_comment_lines_are_counted_in_notes(write_data_file):
    dataset = load_dataset(
        write_data_file(format_csv([HEADER, ["# May"], *ROWS[:2], ["# June", " July"], *ROWS[2:]]))
    )
    np.testing.assert_array_equal(dataset.matrix, EXPECTED_MATRIX)
    assert "Skipped 2 comments among the rows, from line 2." in dataset.notes


@pytest.mark.parametrize(
    ("text", "expected_row_count", "expected_note"),
    [
        ("0,1,2\n0.5,0.1,1\n0.7,0.2,0\n", 2, "line 1 as column names. If they are data, pass --no-header"),
        ("0,1,2\n3,1,1\n2,2,0\n", 3, "line 1 as data. If they are column names, pass --header"),
    ],
)
def test_inferred_role_of_numeric_first_row_is_reported(
    write_data_file, text, expected_row_count, expected_note
):
    with open_data(write_data_file(text)) as source:
        assert (len(source.read_all()), source.notes) == (
            expected_row_count,
            [f"Read the numbers in {expected_note}."],
        )


def test_ambiguous_numeric_first_row_requires_header_option(write_data_file):
    path = write_data_file("0,1,2\n0.5,3,1\n4,0.2,2\n")
    with pytest.raises(InputError, match="line 1: these numbers could be column names or data"):
        load_dataset(path, "last")
    for header, expected_row_count in (True, 2), (False, 3):
        with open_data(path, ReadOptions(header=header)) as source:
            assert (len(source.read_all()), source.notes) == (expected_row_count, [])
