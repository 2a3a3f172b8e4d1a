"""Sparse matrices that are malformed, or have far more columns than entries."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import margrave
from margrave.dataset.loading import load_dataset
from margrave.encoding import Encoder
from margrave.errors import InputError

DENSE_MATRIX = np.array([[1.0, 0, 2, 0], [0, 3, 0, 0], [4, 0, 0, 5], [0, 0, 6, 0]])
INDEX_ARRAYS = [(form, part) for form in ("csr", "csc", "bsr") for part in ("indices", "indptr")]


@given(
    st.sampled_from([*INDEX_ARRAYS, ("coo", "row"), ("coo", "col")]), st.integers(0, 9), st.integers(-3, 9)
)
def test_corrupted_index_gives_valid_matrix_or_input_error(format_and_attribute, index, value):
    matrix = csr_array(DENSE_MATRIX).asformat(format_and_attribute[0])
    index_array = getattr(matrix, format_and_attribute[1])
    index_array[index % len(index_array)] = value
    try:
        encoded = Encoder.create_numeric(4).encode(matrix).matrix
    except InputError:
        return
    encoded.check_format(full_check=True)


@pytest.mark.parametrize("index", [-1, 4, 2**30])
def test_load_dataset_rejects_out_of_range_index(index):
    matrix = csr_array(DENSE_MATRIX)
    matrix.indices[-1] = index
    with pytest.raises(InputError, match="out of range"):
        load_dataset(matrix, [0, 1, 0, 1])


def test_peak_memory_is_independent_of_largest_index(write_data_file):
    path = write_data_file("1 1:1 16777216:2\n-1 5:1\n")
    load_dataset(path)
    tracemalloc.start()
    dataset = load_dataset(path)
    encoder = dataset.encoder.fit(dataset.matrix, skew=True)
    encoder.encode(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2**24
    assert encoder.column_names == ["x1", "x5", "x16777216"]
    assert set(encoder.get_example()["indices"]) <= {1, 5, 16777216}


def test_column_compaction_preserves_decision_values():
    narrow = csr_array(DENSE_MATRIX)
    wide = csr_array((narrow.data, narrow.indices * 5_000_000, narrow.indptr), shape=(4, 2**24))
    narrow_model, wide_model = (
        margrave.train(rows, [0, 1, 0, 1], gamma=0.1, scale="none") for rows in (narrow, wide)
    )
    assert wide_model.encoder.width == 4
    np.testing.assert_allclose(wide_model.decision(wide), narrow_model.decision(narrow), atol=1e-12)
    rows_with_unseen_column = [{"indices": [0, 7], "values": [1.0, 2.0]}]
    np.testing.assert_allclose(
        wide_model.decision(rows_with_unseen_column),
        narrow_model.decision(rows_with_unseen_column),
        atol=1e-12,
    )
