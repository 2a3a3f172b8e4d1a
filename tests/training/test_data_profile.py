"""The background and distributions stored at training time."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import margrave
from drift.test_monitor import make_customers
from numpy_reference import to_dense


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_no_training_row_or_rare_value_is_stored(to_matrix, is_discrete):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2, (400, 4)).astype(float) if is_discrete else rng.normal(size=(400, 4))
    rows[:, 3] = (np.arange(400) < 3) * 77.0
    model = margrave.train(to_matrix(rows), rows[:, 0] + rng.normal(size=400) > 0.5, kernel="linear")
    background_rows = to_dense(model.background.rows)
    assert np.abs(background_rows[:, None] - rows).max(axis=2).min() > 1e-4
    assert not background_rows[:, 3].any() and np.abs(model.distributions.edges[3:]).max(initial=0) < 1e-100
    np.testing.assert_allclose(
        model.background.weights @ background_rows[:, :3], rows[:, :3].mean(axis=0), atol=1e-12
    )
    assert not np.isin(model.distributions.edges, rows).any()


def test_stored_background_approximates_training_rows():
    frame, labels = make_customers(1500, 0)
    model = margrave.Model.from_bytes(margrave.train(frame, labels).to_bytes())
    actual, expected = model.explain(frame[:5]).values, model.explain(frame[:5], frame[:400]).values
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)
