"""Compare a bordered Cholesky factorization with a direct solve as variables are added and removed."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from margrave.kernels.formula import Kernel
from margrave.smo.cholesky import BorderedCholesky
from numpy_reference import compute_kernel_matrix


def make_singular_kernel_matrix(rng):
    rows = rng.normal(size=(400, 4))
    # With duplicate rows, only the ridge makes the matrix positive definite.
    rows[-20:] = rows[:20]
    return compute_kernel_matrix(Kernel("rbf", 0.25), rows, rows)


@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from([1.0, 1e-4, 1e-8]))
def test_solve_matches_numpy_after_index_updates(seed, ridge):
    rng = np.random.default_rng(seed)
    matrix, active_mask = make_singular_kernel_matrix(rng), np.arange(400) % 4 > 0
    factor, toggle_indices = (
        BorderedCholesky(matrix, np.flatnonzero(active_mask), ridge),
        rng.permutation(400)[:40],
    )
    for change_count in 0, 1, 12, 12, 30:  # Some changes revert earlier ones.
        active_mask[rng.permutation(toggle_indices)[:change_count]] ^= True
        indices = np.flatnonzero(active_mask)
        assert factor.can_solve(indices, ridge)
        submatrix = matrix[np.ix_(indices, indices)] + ridge * np.eye(len(indices))
        rhs = rng.normal(size=(len(indices), 3))
        expected = np.linalg.solve(submatrix, rhs)
        assert np.abs(factor.solve(indices, rhs) - expected).max() < 1e-11 / ridge * np.abs(expected).max()


def test_factor_is_not_reused_for_other_ridge_or_many_changes():
    factor = BorderedCholesky(make_singular_kernel_matrix(np.random.default_rng(0)), np.arange(300), 0.1)
    assert factor.can_solve(np.arange(10, 310), 0.1)
    assert not factor.can_solve(np.arange(300), 0.2) and not factor.can_solve(np.arange(100, 400), 0.1)
