"""The linear kernel on wide, sparse multiclass data."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.model import get_decision_rule
from numpy_reference import compute_kkt_gap


@pytest.mark.parametrize("C", [0.01, 1])
def test_all_pairs_converge_in_few_smo_iterations(C):
    rows, _ = make_noisy_problem(0, 2000, 3000, density=0.06)
    labels = np.arange(2000) % 10
    result = fit_unscaled(csr_array(rows), labels, kernel="linear", C=C)
    margins, beta = result.model.decision(rows, pairwise=True), np.zeros((45, 2000))
    beta[:, result.support] = result.model.alphas.toarray()
    for pair_index, (positive, negative) in enumerate(get_decision_rule(result.model).subproblem_classes):
        row_mask = np.isin(labels, [positive, negative])
        signs = np.where(labels[row_mask] == positive, 1.0, -1.0)
        bounds = np.minimum(C * signs, 0), np.maximum(C * signs, 0)
        assert (
            compute_kkt_gap(beta[pair_index, row_mask], *bounds, signs - margins[row_mask, pair_index])
            <= 1e-3
        )
        assert beta[pair_index].sum() == pytest.approx(0, abs=1e-9)
    # From a zero start, SMO would need at least one iteration per two support vectors.
    assert np.median(result.iteration_counts) < 100
