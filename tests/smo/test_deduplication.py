"""Duplicate rows are merged into one variable, and each row's coefficient stays within its own bounds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.kernels.gram.duplicates import find_first_occurrences
from margrave.kernels.row_hashes import hash_rows
from smo.test_solver_optimality import FORMULATIONS, check_kkt_gap


def make_duplicate_rows(task, row_count=3000):
    """Return data with few distinct rows, whose duplicates often have conflicting targets."""
    rows, targets = make_noisy_problem(0, row_count, 4, task)
    return np.round(rows), None if targets is None else np.round(targets)


@given(st.integers(0, 1000), st.sampled_from([1, 3, 8]), st.sampled_from([np.array, csr_array]))
def test_duplicates_map_to_first_occurrence(seed, column_count, container):
    rows = np.random.default_rng(seed).integers(2, size=(400, column_count)).astype(float)
    _, first_indices, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    assert (
        find_first_occurrences(container(rows), (rows**2).sum(axis=1)) == first_indices[inverse.ravel()]
    ).all()


def test_explicit_zero_does_not_distinguish_duplicates():
    rows = csr_array(([1.0, 1.0, 0.0, 2.0], [0, 0, 1, 1], [0, 1, 3, 4]))
    assert find_first_occurrences(rows, np.array([1.0, 1, 4])).tolist() == [0, 0, 2]
    assert rows.nnz == 4


def test_hash_collisions_are_not_duplicates():
    def scramble(bits):  # the first step of the hash, which is its own inverse
        return bits ^ (bits >> 32)

    # Column 1 has three times the multiplier of column 0.
    values = np.array([1.0])
    colliding_value = scramble(3 * scramble(values.view(np.uint64))).view(float)[0]
    rows = np.array([[colliding_value, 0], [0, values[0]]])
    assert len(set(hash_rows(rows))) == 1
    assert find_first_occurrences(rows, np.ones(2)) is None


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_kkt_gap_holds_for_every_duplicate(formulation, weighted):
    task, parameters = FORMULATIONS[formulation]
    rows, targets = make_duplicate_rows(task)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(rows)) if weighted else np.ones(len(rows))
    check_kkt_gap(rows, targets, task, weights, parameters, gamma=0.5)


def test_duplicates_have_at_most_one_free_coefficient():
    rows, labels = make_duplicate_rows("classify")
    fit = fit_unscaled(rows, labels, C=0.7)
    free_indices = fit.support[np.abs(fit.model.alphas.toarray()[0]) < 0.7]
    assert 0 < len(free_indices) == len(np.unique(np.column_stack([rows, labels])[free_indices], axis=0))


def test_probabilities_match_perturbed_rows():
    rows, labels = make_duplicate_rows("classify")
    perturbed_rows = rows + 1e-9 * np.random.default_rng(2).normal(size=rows.shape)
    merged, unmerged = (
        fit_unscaled(matrix, labels, probability=True).model for matrix in (rows, perturbed_rows)
    )
    np.testing.assert_allclose(merged.probabilities(rows), unmerged.probabilities(rows), atol=5e-3)
