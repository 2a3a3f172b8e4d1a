"""Batched and individual subproblem solving, and the deadline."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs

from fit_helpers import fit_unscaled
from margrave.smo.diagnostics import Method
from margrave.smo.dispatch import SolverThresholds


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_batched_and_individual_solves_match(multiclass):
    rows, labels = make_blobs(240, 4, centers=4, cluster_std=5, random_state=0)
    options = {"probability": True, "multiclass": multiclass, "tol": 1e-7, "threads": 1}
    batched_fit = fit_unscaled(rows, labels, **options)
    unbatched_fit = fit_unscaled(
        rows, labels, thresholds=SolverThresholds(max_batched_variables=0), **options
    )
    assert batched_fit.diagnostics.methods == {Method.BATCH_SMO}
    assert Method.BATCH_SMO not in unbatched_fit.diagnostics.methods
    batched, unbatched = batched_fit.model, unbatched_fit.model
    assert batched.decision(rows, pairwise=True) == pytest.approx(
        unbatched.decision(rows, pairwise=True), abs=1e-5
    )
    assert batched.probabilities(rows) == pytest.approx(unbatched.probabilities(rows), abs=0.02)
    assert batched.summary.margin == pytest.approx(unbatched.summary.margin, rel=1e-5)


def test_no_subproblem_starts_after_deadline():
    rows = np.random.default_rng(0).normal(size=(500, 3))
    fit = fit_unscaled(rows, np.arange(500) % 100, max_time=1e-9, probability=True)
    assert "time limit" in fit.failure_message
    assert not fit.diagnostics.methods
