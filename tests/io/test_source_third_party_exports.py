"""Files exported by other tools parse to the reference matrix or raise an error that states the cause."""

import io
import multiprocessing
import zipfile

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from margrave.dataset.loading import load_dataset
from margrave.encoding import Encoder
from margrave.errors import InputError

ROWS = [(1.5, 7, "a b", "up"), (2.5, 9, "c", "down"), (0.5, 4, "a b", "up"), (4.0, 1, "c", "down")]
EXPECTED_MATRIX = [[x, n, kind == "a b", kind == "c"] for x, n, kind, _ in ROWS]


def format_rows(template):
    return "".join(template.format(*row) + "\n" for row in ROWS)


CSV_BODY = format_rows("{},{},{},{}")
EXPORTS = {
    "SQL Server": f"x,n,kind,target\n-,---,----,------\n{CSV_BODY}\n(4 rows affected)\n\nCompletion time: 10:00\n",
    "psql": f" x | n | kind | target\n---+---+------+-------\n{format_rows(' {} | {} | {} | {}')}(4 rows)\n\n",
    "psql, unaligned": f"x|n|kind|target\n{format_rows('{}|{}|{}|{}')}(4 rows)\n",
    "single quotes": "'x','n','kind','target'\n" + format_rows("{},'{}','{}','{}'"),
    "single quotes and spaces": "x n kind target\n" + format_rows("{} {} '{}' '{}'"),
    "spaces, then tabs": "x    n\tkind\ttarget\n" + format_rows('{}   {}\t"{}"\t{}'),
    "concatenated, each with a BOM": "\ufeffx,n,kind,target\n" + format_rows("\ufeff{},{},{},{}"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_parses_to_reference_matrix(write_data_file, name):
    dataset = load_dataset(write_data_file(EXPORTS[name]))
    assert (dataset.matrix.tolist(), dataset.classes) == (EXPECTED_MATRIX, ("down", "up"))


def test_row_count_footer_is_skipped_in_single_column_file(write_data_file):
    assert Encoder.create_numeric(1).encode(write_data_file("x\n---\n1\n2\n(2 rows)\n")).matrix.tolist() == [
        [1],
        [2],
    ]


def test_apostrophes_are_not_quotes(write_data_file):
    dataset = load_dataset(write_data_file("era,who,target\n'80s,O'Neil,a\n'90s,Jones',b\n'80s,O'Neil,a\n"))
    assert [feature.categories for feature in dataset.encoder.features] == [
        ("'80s", "'90s"),
        ("Jones'", "O'Neil"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        '"x","target"\n"1",5,0\n"2",7,1\n"3",2,1\n',
        '"x","target"\n"14",5,0\n"3",7,1\n"9",2,1\n',
        '"x" "target"\n"Fiat" 5 0\n"Ford" 7 1\n"Saab" 2 1\n',
    ],
)
def test_r_row_name_column_without_header_is_detected(write_data_file, text):
    dataset = load_dataset(write_data_file(text), drop=1)
    assert (dataset.matrix.tolist(), dataset.targets.tolist()) == ([[5], [7], [2]], [0, 1, 1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,x,target\n1,5,0,3\n2,7,1,4\n3,2,1,3\n", "line 1: the header is short"),
        ("name,x,target\nAnn,5,0,3\nBo,7,1,4\nCy,2,1,3\n", "the header is short"),
        ("plot,target\nP1,no,north\nP4,yes,south\nP7,no,south\n", "the header is short"),
        ("plot,target\n1,no,north\n2,yes,south\n3,no,south\n", "the header is short"),
        ("x,target\nlow,5,0\nhigh,7,1\nlow,2,1\n", "the header is short"),
        ("% made by hand\n\n@RELATION r\n@attribute x numeric\n@data\n1\n", "is ARFF"),
        ("1,3 1:0.5 2:1\n2 1:0.1 2:4\n", "multi-label LIBSVM"),
        ("1, 3 1:0.5 2:1\n2, 4 1:0.1 2:4\n", "multi-label LIBSVM"),
        ("1:0.5 1:3 2:1\n0:1.0 1:2 2:4\n", "label:weight"),
        ("-1:0.5 4:3 5:1\n1:1.0 4:2 5:4\n", "label:weight"),
        ("1:0.5 4:3 5:1\n0:1.0 4:2 5:4\n", "label:weight"),
        ("? 1:3 2:1\n? 1:2 2:4\n", "not a label"),
    ],
)
def test_unsupported_file_error_states_cause(write_data_file, text, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_data_file(text))


def test_libsvm_scoring_does_not_require_labels(write_data_file):
    encoder = Encoder.create_numeric(2, sparse=True, index_base=1)
    path = write_data_file("? 1:3 2:1\nrow-7 2:4\n1,2 1:5\n?\n1:6\n")
    assert encoder.encode(path).matrix.toarray().tolist() == [[3, 1], [0, 4], [5, 0], [0, 0], [6, 0]]
    with pytest.raises(InputError, match="label:weight"):
        encoder.encode(write_data_file("1:0.5 1:3 2:1\n1:1.0 1:2 2:4\n"))


def test_formula_without_cached_value_is_rejected_unless_column_is_unused(write_data_file):
    with xlsxwriter.Workbook(original := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["x", "twice", "target"])
        for row_index, (x, _, _, label) in enumerate(ROWS, 1):
            sheet.write_row(row_index, 0, [x, None, label])
            sheet.write_formula(row_index, 1, f"=2*A{row_index + 1}", None, 12345)
    with (
        zipfile.ZipFile(original) as source,
        zipfile.ZipFile(stripped := io.BytesIO(), "w") as output_archive,
    ):
        for name in source.namelist():
            output_archive.writestr(name, source.read(name).replace(b"<v>12345</v>", b"<v/>"))
    path = write_data_file(stripped.getvalue(), "book.xlsx")
    with pytest.raises(InputError, match=r"row 2, column 'twice': the formulas .* save it again"):
        load_dataset(path)
    assert load_dataset(path, drop="twice").encoder.encode(path).matrix[:, 0].tolist() == [1.5, 2.5, 0.5, 4]


def test_forked_child_rejects_files_but_encodes_numeric_frames(write_data_file, monkeypatch):
    monkeypatch.setattr("margrave.io.fork_safety._FORKED_TIMEOUT_SECONDS", 0.2)
    path = write_data_file("x,target\n1,a\n2,b\n")
    encoder = load_dataset(path).encoder

    def run_child():
        with pytest.raises(InputError, match="spawn"):
            encoder.encode(path)
        assert encoder.encode(pd.DataFrame({"x": np.arange(200_000.0)})).matrix[-1, 0] == 199_999

    process = multiprocessing.get_context("fork").Process(target=run_child)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0


def serialize_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


FUZZ_CORPUS = [
    *(text.encode() for text in EXPORTS.values()),
    b"1 1:0.5 3:2 # note\n-1 qid:2 2:1e3\n1 1:1\n",
    b'when;v;note;target\n31/01/2024 10:00;"[1, 2]";1,5;a\n2024-02-03T10:00Z;"[3, 4]";2 days;b\n',
    serialize_npy(np.eye(3)),
]
FUZZ_TOKENS = [
    b"",
    b"\n",
    b"\r",
    b",",
    b";",
    b'"',
    b"'",
    b":",
    b" ",
    b"\t",
    b"#",
    b"-",
    b"\0",
    b"\xff",
    b"9" * 25,
    b"1e999",
    b"[",
]


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(FUZZ_CORPUS),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 6), st.sampled_from(FUZZ_TOKENS)), max_size=4),
)
def test_mutated_file_parses_or_raises_input_error(write_data_file, content, edits):
    for fraction, length, token in edits:
        offset = int(fraction * len(content))
        content = content[:offset] + token + content[offset + length :]
    try:
        dataset = load_dataset(path := write_data_file(content), task="novelty")
        encoder = dataset.encoder.fit(dataset.matrix, skew=True)
        matrix = encoder.encode(path).matrix
    except InputError:
        return
    assert matrix.shape[1] >= encoder.width
    assert encoder.encode([encoder.get_example()]).matrix.shape == (1, encoder.width)


@pytest.mark.parametrize("is_quoted", [True, False])
def test_single_text_column_may_contain_any_separator(write_data_file, is_quoted):
    texts = ["see you; soon", "well, no; thanks", "a | b c", "call me"] * 3
    encoder = load_dataset({"note": texts}, task="novelty", text="note").encoder
    content = pd.DataFrame({"note": texts}).to_csv(index=False) if is_quoted else "\n".join(["note", *texts])
    assert (encoder.encode(write_data_file(content)).matrix != encoder.encode(texts).matrix).nnz == 0
