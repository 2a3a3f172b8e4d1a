"""Batched solving of one-vs-one subproblems, in float32 with a float64 fallback."""

from itertools import combinations

import numpy as np
import pytest

from fit_helpers import fit_unscaled
from margrave.smo.diagnostics import Method
from margrave.smo.dispatch import SolverThresholds
from numpy_reference import compute_kkt_gap, compute_margins


def compute_pair_kkt_gaps(fit, rows, labels, C):
    outputs, alphas = compute_margins(fit.model, rows) - fit.model.biases, fit.model.alphas.toarray()
    for subproblem_index, (first, second) in enumerate(combinations(range(labels.max() + 1), 2)):
        row_mask, beta = np.isin(labels, [first, second]), np.zeros(len(rows))
        beta[fit.support] = alphas[subproblem_index]
        signs = np.where(labels[row_mask] == first, 1.0, -1.0)
        yield compute_kkt_gap(
            beta[row_mask],
            C * np.minimum(signs, 0),
            C * np.maximum(signs, 0),
            signs - outputs[row_mask, subproblem_index],
        )


@pytest.mark.parametrize(
    ("options", "slack", "is_certified"),
    [
        ({"C": 10.0}, 0.05, True),
        ({"C": 0.01}, 0.05, True),
        ({"C": 3.0, "kernel": "laplacian", "gamma": 0.2, "probability": True}, 0.05, True),
        ({"C": 10.0}, -0.2, False),
    ],
)
@pytest.mark.parametrize("column_count", [6, 120])
def test_reported_kkt_gap_matches_reference_for_all_pairs(options, slack, is_certified, column_count):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1800)
    rows = 1.5 * rng.normal(size=(3, 6))[labels] + rng.normal(size=(1800, 6))
    rows = rows @ np.linalg.qr(rng.normal(size=(column_count, 6)))[0].T / (1 if column_count == 6 else 4)
    fit = fit_unscaled(rows, labels, thresholds=SolverThresholds(screening_slack=slack), **options)
    gaps = list(compute_pair_kkt_gaps(fit, rows, labels, options["C"]))
    assert max(gaps) <= 1e-3
    assert fit.model.summary.kkt_gap == pytest.approx(max(gaps), abs=1e-8)
    assert Method.FLOAT32_SCREENING in fit.diagnostics.methods
    assert (Method.SCREENING_FALLBACK in fit.diagnostics.methods) != is_certified


@pytest.mark.parametrize("column_count", [6, 300])
def test_solution_is_bitwise_independent_of_batch_size(column_count):
    rng = np.random.default_rng(0)
    labels = np.repeat(range(6), [20, 60, 100, 150, 250, 300])
    rows = rng.normal(size=(6, column_count))[labels] / np.sqrt(column_count) + rng.normal(
        size=(len(labels), column_count)
    )
    models = [
        fit_unscaled(
            rows,
            labels,
            C=10.0,
            probability=True,
            threads=1,
            thresholds=SolverThresholds(batch_seconds=seconds),
        ).model
        for seconds in (1e-9, 1e9)
    ]
    unbatched, batched = models
    assert np.array_equal(unbatched.alphas.toarray(), batched.alphas.toarray())
    assert np.array_equal(unbatched.biases, batched.biases) and np.array_equal(unbatched.platt, batched.platt)
