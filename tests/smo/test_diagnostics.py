"""A fit reports its methods and phase times, which are never stored."""

import logging
import pickle

import numpy as np
import pytest

import margrave
from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.smo.diagnostics import Diagnostics, Method
from margrave.smo.dispatch import SolverThresholds


@pytest.mark.parametrize(
    ("row_count", "options", "expected_phases"),
    [
        (200, {}, ["setup", "initial_solution", "smo", "estimation"]),
        (400, {"C": 1e6}, ["setup", "initial_solution", "smo", "newton", "estimation"]),
        (2100, {}, ["setup", "initial_solution", "smo", "estimation", "certification"]),
    ],
)
def test_only_phases_that_ran_are_reported(row_count, options, expected_phases):
    fit = fit_unscaled(*make_noisy_problem(0, row_count, 3), **options)
    assert list(fit.diagnostics.phase_seconds) == expected_phases


def test_methods_of_all_subproblems_are_reported():
    rows, _ = make_noisy_problem(0, 300, 3)
    labels = np.repeat([0, 1, 2], [20, 30, 250])
    thresholds = SolverThresholds(max_small_variables=275, max_batched_variables=50)
    methods = fit_unscaled(rows, labels, thresholds=thresholds, threads=2).diagnostics.methods
    assert methods == {Method.BATCH_SMO, Method.SMALL_SMO, Method.BLOCK_SMO}


def test_merge_sums_pickled_parts_and_counts_shared_parts_once():
    small, newton = (fit_unscaled(*make_noisy_problem(0, 400, 3), C=C).diagnostics for C in (1, 1e6))
    merged = Diagnostics.merge(pickle.loads(pickle.dumps([small, newton, small])))
    assert merged.methods == small.methods | newton.methods != small.methods
    assert merged.phase_seconds == pytest.approx(
        {
            phase: seconds + small.phase_seconds.get(phase, 0)
            for phase, seconds in newton.phase_seconds.items()
        }
    )


@pytest.mark.parametrize("fit", [margrave.train, margrave.SVC().fit], ids=["train", "estimator"])
def test_diagnostics_are_logged_at_debug_level_and_not_pickled(caplog, fit):
    rows, labels = make_noisy_problem(0, 200, 3)
    first_pickle = pickle.dumps(fit(rows, labels))
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, "margrave"):
        second_pickle = pickle.dumps(fit(rows, labels))
    assert caplog.messages[0].startswith("Fitted 200 rows; methods: small_smo; seconds: setup=")
    assert first_pickle == second_pickle
