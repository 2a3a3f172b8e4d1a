import numpy as np
import pytest
from scipy.sparse import csr_array, issparse

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.model import get_scorer
from margrave.model.linear import convert_to_primal
from numpy_reference import compute_margins


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("scale", ["none", "standard", "minmax"])
@pytest.mark.parametrize("class_count", [2, 4])
def test_weight_vectors_preserve_margins(to_matrix, scale, class_count):
    rows, _ = make_noisy_problem(0, 300, 8, density=0.5)
    rows[:, 0], rows[:, 1] = rows[:, 0] + 1e6, 5.0
    model = fit_unscaled(
        to_matrix(rows), np.arange(300) % class_count, kernel="linear", scale=scale, C=1e-3
    ).model
    primal_model = convert_to_primal(model)
    assert primal_model.support_vectors.shape[0] == len(model.biases)
    assert issparse(primal_model.support_vectors) == (to_matrix is csr_array)
    for actual in get_scorer(primal_model).compute_margins(rows), compute_margins(primal_model, rows):
        np.testing.assert_allclose(actual, get_scorer(model).compute_margins(rows), rtol=0, atol=1e-12)


def test_support_vectors_are_kept_when_fewer_than_weight_vectors():
    rows = csr_array((np.ones(60), (np.arange(60), np.arange(60))))
    model = fit_unscaled(rows.toarray(), np.arange(60) % 30, kernel="linear").model
    assert convert_to_primal(model) is model


def test_dense_weight_vector_does_not_densify_sparse_rows():
    rng, column_count = np.random.default_rng(0), 5000
    rows = csr_array(rng.random((400, column_count)) * (rng.random((400, column_count)) < 0.004))
    model = convert_to_primal(fit_unscaled(rows, np.arange(400) % 2, kernel="linear").model)
    assert model.support_vectors.nnz > column_count / 2 and get_scorer(model).row_bytes < column_count
    np.testing.assert_allclose(
        get_scorer(model).compute_margins(rows), compute_margins(model, rows), rtol=0, atol=1e-12
    )
