"""Encoding of Python and JSON rows."""

import subprocess
import sys

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import csr_array

from margrave.encoding import Encoder, Feature
from margrave.errors import InputError

FEATURES = Feature("age"), Feature("member", "boolean"), Feature("region", "category", ("007", "EU", "NA"))
TABLE_ENCODER = Encoder(5, FEATURES).fit(np.array([[20, 1, 0, 1, 0], [40, 1, 0, 1, 0], [np.nan, 0, 0, 0, 1]]))
SPARSE_ENCODER = Encoder.create_numeric(3, sparse=True, index_base=1)


@pytest.mark.parametrize(
    "row",
    [
        [41, True, "NA"],
        (41.0, 1, " na "),
        {"region": "NA", "member": True, "age": 41, "extra": []},
        {" AGE": 41, "Member": "TRUE", "region": "na"},
        np.array([41, True, "NA"], dtype=object),
    ],
)
def test_equivalent_row_formats_encode_identically(row):
    for rows in [row], [[1, False, "EU"], row]:
        matrix, imputed_counts, unseen_counts, _ = TABLE_ENCODER.encode(rows)
        assert (matrix[-1].tolist(), imputed_counts, unseen_counts) == ([41, 1, 0, 0, 1], {}, {})


def test_missing_values_are_imputed_and_unseen_categories_counted():
    matrix, imputed_counts, unseen_counts, _ = TABLE_ENCODER.encode(
        [[None, None, None], [1, False, "Mars"], [1, False, 7]]
    )
    assert matrix.tolist() == [[30, 1, 0, 0, 0], [1, 0, 0, 0, 0], [1, 0, 1, 0, 0]]
    assert (imputed_counts, unseen_counts) == ({"age": 1, "member": 1, "region": 1}, {"region": 1})


@pytest.mark.parametrize(
    ("encoder", "row", "message"),
    [
        (TABLE_ENCODER, {"age": 1, "member": True}, "Row 1 lacks 'region'"),
        (TABLE_ENCODER, {"Age": 1, "AGE": 2, "member": True, "region": "EU"}, "Keep one"),
        (TABLE_ENCODER, [1, True], "Row 1 has 2 values"),
        (TABLE_ENCODER, "abc", "Row 1 is 'abc'"),
        (TABLE_ENCODER, ["about 41", True, "EU"], "Row 1, field 'age'"),
        (TABLE_ENCODER, ["1,234", True, "EU"], "Row 1, field 'age'.*could be 1.234 or 1234"),
        (TABLE_ENCODER, ["10²", True, "EU"], "Row 1, field 'age'"),
        (TABLE_ENCODER, ["1e999", True, "EU"], "Row 1, field 'age'"),
        (TABLE_ENCODER, [10**400, True, "EU"], "Row 1, field 'age'"),
        (TABLE_ENCODER, [np.inf, True, "EU"], "Row 1, field 'age'"),
        (TABLE_ENCODER, [1, 2, "EU"], "Row 1, field 'member'"),
        (TABLE_ENCODER, [1, True, ["EU"]], "Row 1, field 'region'"),
        (SPARSE_ENCODER, [1, None, 3], "Row 1, field 'x2'.*missing"),
        (SPARSE_ENCODER, [1, "two", 3], "Row 1, field 'x2'"),
        (SPARSE_ENCODER, {"indices": [0], "values": [1]}, "Row 1, field 'indices'"),
        (SPARSE_ENCODER, {"indices": [2**24 + 1], "values": [1]}, "Row 1, field 'indices'"),
        (SPARSE_ENCODER, {"indices": [1.5], "values": [1]}, "Row 1, field 'indices'"),
        (SPARSE_ENCODER, {"indices": [1, 2], "values": [1]}, "Row 1, field 'values'"),
        (SPARSE_ENCODER, {"indices": [1], "values": ["1"]}, "Row 1, field 'values'"),
        (SPARSE_ENCODER, {"indices": [1, 1], "values": [1e308, 1e308]}, "Row 1, field 'x1'"),
        (Encoder.create_numeric(3), {"indices": [3], "values": [1]}, "from 0 to 2"),
    ],
)
def test_input_errors_name_row_and_field(encoder, row, message):
    with pytest.raises(InputError, match=message):
        encoder.encode([encoder.get_example(), row])


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["EU", "", "1"]),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["age", "member", "region", "indices", "values"]), inner)
    ),
    max_leaves=8,
)


@given(
    st.lists(JSON_VALUES, max_size=3),
    st.sampled_from([TABLE_ENCODER, SPARSE_ENCODER, Encoder.create_numeric(1)]),
)
def test_any_json_gives_a_finite_matrix_or_an_input_error(rows, encoder):
    try:
        matrix = csr_array(encoder.encode(rows).matrix)
    except InputError:
        return
    assert matrix.shape[0] == len(rows)
    assert np.isfinite(matrix.data).all()


def test_sparse_input_matches_dense_equivalent():
    rows = [{"indices": [3, 1, 3], "values": [1, 2, 0.5]}, {"indices": [], "values": []}, [0, 4, 0]]
    assert SPARSE_ENCODER.encode(rows).matrix.toarray().tolist() == [[2, 0, 1.5], [0, 0, 0], [0, 4, 0]]
    assert SPARSE_ENCODER.encode([{"indices": [5], "values": [1]}]).matrix.toarray().tolist() == [
        [0, 0, 0, 0, 1]
    ]
    non_canonical = csr_array(
        (np.array([1, 2, 0.5]), np.array([2, 0, 2], np.int64), np.array([0, 3, 3], np.int64))
    )
    encoded = Encoder.create_numeric(3).encode(non_canonical).matrix
    assert (encoded.data.tolist(), encoded.indices.tolist()) == ([2, 1.5], [0, 2])
    assert non_canonical.indices.tolist() == [2, 0, 2]


def test_finite_array_is_not_copied_and_input_is_not_mutated():
    encoder, finite_rows, rows_with_nan = (
        Encoder.create_numeric(2).fit(np.array([[1.0, 4]])),
        np.ones((2, 2)),
        np.array([[np.nan, 2]]),
    )
    assert encoder.encode(finite_rows).matrix is finite_rows
    assert encoder.encode(rows_with_nan).matrix.tolist() == [[1, 2]]
    assert np.isnan(rows_with_nan[0, 0])


def test_encode_columns_matches_features_by_name():
    columns = {
        "Region": np.array([b"EU", b"x"], dtype=object),
        "age": np.float32([1, 2]),
        "member": [True, None],
    }
    assert TABLE_ENCODER.encode_columns(columns).matrix.tolist() == [[1, 1, 0, 1, 0], [2, 1, 0, 0, 0]]
    with pytest.raises(InputError, match="1 to 2 values"):
        TABLE_ENCODER.encode_columns(columns | {"age": [1]})


@given(
    arrays(float, (8, 3), elements=st.sampled_from([0, 1, 2.5, -7, np.nan]), fill=st.nothing()),
    arrays(int, 8, elements=st.integers(0, 3), fill=st.nothing()).filter(np.any),
    st.sampled_from([np.asarray, csr_array]),
)
def test_imputation_treats_integer_weights_as_repeated_rows(matrix, weights, container):
    encoder = Encoder.create_numeric(3).fit(container(matrix), weights)
    repeated_rows = np.repeat(matrix, weights, axis=0)
    present_values = [column[~np.isnan(column)] for column in repeated_rows.T]
    expected = [
        values.mean() if 2 * np.count_nonzero(values) >= len(values) > 0 else 0 for values in present_values
    ]
    np.testing.assert_allclose(encoder.transform(np.full((1, 3), np.nan))[0], expected, atol=1e-12)
    assert encoder.get_example() not in repeated_rows.tolist()
    assert msgspec.json.decode(msgspec.json.encode(encoder), type=Encoder) == encoder


@pytest.mark.parametrize(
    ("encoder", "matrix"),
    [
        (Encoder.create_numeric(2), np.ones((10, 2))),
        (SPARSE_ENCODER, csr_array((4, 3))),
        (Encoder(3, FEATURES[2:]), np.eye(3)[[1, 1, 2]]),
        (Encoder(3, FEATURES[2:]), np.eye(3)),
    ],
)
def test_example_is_valid_and_differs_from_training_rows(encoder, matrix):
    encoder = encoder.fit(matrix)
    example = csr_array(encoder.encode([encoder.get_example()]).matrix).toarray()
    assert not (csr_array(matrix).toarray() == example).all(axis=1).any()


def test_wide_sparse_encoder_serializes_to_under_500_bytes():
    matrix = csr_array((np.ones(50), (np.arange(50), np.arange(50) * 1000)), shape=(50, 100_000))
    assert len(msgspec.json.encode(Encoder.create_numeric(100_000, sparse=True).fit(matrix))) < 500


def test_encoding_json_rows_imports_no_dataframe_library():
    script = (
        "import sys; from margrave.encoding import Encoder; Encoder.create_numeric(1).encode([[1]]);"
        "sys.exit(len({'polars', 'pandas', 'sklearn'} & sys.modules.keys()))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_ignores_excess_drops_columns_beyond_width():
    encoder = msgspec.structs.replace(SPARSE_ENCODER, ignores_excess=True)
    assert encoder.encode([{"indices": [2, 9], "values": [1, 5]}]).matrix.toarray().tolist() == [[0, 1, 0]]


def test_ambiguous_width_array_is_one_hot_unless_categories_are_numeric():
    def encode_row(categories, row):
        features = Feature("age"), Feature("kind", "category", categories)
        encoder = Encoder(3, features, source_columns=("age", "kind", "y"), source_target="y")
        return encoder.encode(np.array([row])).matrix.tolist()

    assert encode_row(("a", "b"), [41, 0, 1]) == [[41, 0, 1]]
    assert encode_row(("5", "7"), [41, 5, 1]) == [[41, 1, 0]]
