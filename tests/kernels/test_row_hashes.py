import numpy as np
from scipy.sparse import csr_array

from margrave.kernels.row_hashes import hash_rows


def test_rows_have_equal_hashes_exactly_if_they_are_equal():
    rows = np.random.default_rng(0).integers(-1, 2, size=(2000, 6)).astype(float)
    row_ids, hashes = np.unique(rows, axis=0, return_inverse=True)[1], hash_rows(rows)
    assert ((hashes[:, None] == hashes) == (row_ids[:, None] == row_ids)).all()


def test_hash_is_independent_of_storage_and_of_the_sign_of_zero():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(50, 9)) * (rng.random((50, 9)) < 0.3)  # includes -0.0
    for matrix in csr_array(rows), np.asfortranarray(rows), rows + 0.0:
        assert (hash_rows(matrix) == hash_rows(rows)).all()
