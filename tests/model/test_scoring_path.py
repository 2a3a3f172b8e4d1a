"""Each scoring path is selected by its thresholds, and gives the labels of a NumPy reference."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fit_helpers import fit_unscaled, make_noisy_problem
from kernels.test_regions import make_clustered_rows
from margrave.jit.int16 import HAS_INT16_MULTIPLY_ADD
from margrave.model.decision_rule import UNDECIDED
from margrave.model.scorer import PREDICT_ONLY, Scorer
from margrave.model.scoring_path import EXACT_PATHS, ScoringPath, ScoringThresholds
from model.test_condorcet import compute_full_vote, make_clusters
from numpy_reference import compute_margins

requires_int16 = pytest.mark.skipif(not HAS_INT16_MULTIPLY_ADD, reason="this CPU gains nothing from int16")


@cache
def fit_problem(name):
    """Return a classifier, and rows that it was not fitted on."""
    match name:
        case "narrow":
            (rows, labels), options = make_noisy_problem(0, 3600, 6), {}
        case "wide":
            (rows, labels), options = make_noisy_problem(0, 3600, 150), {}
        case "clustered":
            rows, values = make_clustered_rows(3600)
            labels, options = (values > 0).astype(int), {"gamma": 6.0}
        case "multiclass":
            (rows, labels), options = make_clusters(0, 12, 8, 3600), {"C": 10}
    return fit_unscaled(rows[:600], labels[:600], **options).model, rows[600:]


def compute_expected_outcomes(model, rows):
    if len(model.classes) > 2:
        return compute_full_vote(model, rows)[1]
    return (compute_margins(model, rows)[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    ("problem", "row_count", "thresholds", "expected_path"),
    [
        ("narrow", 1, {}, ScoringPath.FLOAT64_SMALL_BATCH),
        ("narrow", 1, {"min_memory_bound_bytes": 0}, ScoringPath.FLOAT32_SMALL_BATCH),
        (
            "narrow",
            1,
            {"max_small_batch_rows": 0, "max_small_batch_rows_with_few_terms": 0},
            ScoringPath.FLOAT64,
        ),
        ("narrow", 64, {}, ScoringPath.FLOAT64),
        ("narrow", 64, {"max_small_batch_rows_with_few_terms": 64}, ScoringPath.FLOAT64_SMALL_BATCH),
        ("narrow", 64, {"min_screening_batch_seconds": 0}, ScoringPath.FLOAT32),
        ("narrow", 3000, {}, ScoringPath.FLOAT32),
        ("narrow", 3000, {"min_screening_rows": 3001}, ScoringPath.FLOAT64),
        ("narrow", 3000, {"min_screening_row_seconds": 1}, ScoringPath.FLOAT64),
        ("narrow", 3000, {"max_float32_error_ratio": 0}, ScoringPath.FLOAT64),
        ("clustered", 3000, {}, ScoringPath.FLOAT32),
        ("clustered", 3000, {"min_region_vectors": 0}, ScoringPath.FLOAT32_REGIONS),
        pytest.param("wide", 3000, {}, ScoringPath.INT16, marks=requires_int16),
        ("wide", 3000, {"min_int16_vectors": math.inf}, ScoringPath.FLOAT32),
        ("wide", 3000, {"max_int16_error_ratio": 0}, ScoringPath.FLOAT32),
        ("multiclass", 3000, {"min_condorcet_speedup": 0}, ScoringPath.CONDORCET),
        ("multiclass", 3000, {"min_condorcet_speedup": math.inf}, ScoringPath.FLOAT32),
        ("multiclass", 3000, {"min_condorcet_speedup": 0, "min_condorcet_pairs": 67}, ScoringPath.FLOAT32),
    ],
    ids=str,
)
def test_selected_path_gives_the_reference_labels(problem, row_count, thresholds, expected_path):
    model, rows = fit_problem(problem)
    rows, scorer = rows[:row_count], Scorer(model, ScoringThresholds(**thresholds))
    expected = compute_expected_outcomes(model, rows)
    assert scorer.selector.select_path(row_count, labels_only=True) is expected_path
    assert scorer.selector.select_path(row_count, labels_only=False) in EXACT_PATHS
    assert (scorer.score(rows, PREDICT_ONLY, 1, count_out_of_support=False).outcomes == expected).all()
    if expected_path not in EXACT_PATHS:
        outcomes = scorer.screen(expected_path, rows)
        assert (outcomes == expected).mean() > 0.6
        assert ((outcomes == expected) | (outcomes == UNDECIDED)).all()


def test_regression_is_never_screened():
    model, rows = fit_problem("narrow")
    selector = Scorer(replace(model, task="regress", classes=None, positive=None)).selector
    assert selector.select_path(len(rows), labels_only=True) is ScoringPath.FLOAT64


@requires_int16
def test_uncertain_int16_rows_fall_back_to_float32_and_then_float64():
    model, rows = fit_problem("wide")
    first, second = rows[:400], rows[400:800]
    # Bisect toward the boundary: 7 steps for half of the rows, which float32 can resolve, and 30 for the rest.
    for step in range(30):
        midpoints = (first + second) / 2
        same_side_mask = (model.decision(midpoints) > 0) == (model.decision(first) > 0)
        update_mask = (np.arange(400) < 200) | (step < 7)
        first = np.where((same_side_mask & update_mask)[:, None], midpoints, first)
        second = np.where((~same_side_mask & update_mask)[:, None], midpoints, second)
    assert (model.score(first, threads=1).outcomes == compute_expected_outcomes(model, first)).all()

    scorer, pending_rows, path = Scorer(model), first, None
    for expected_path in ScoringPath.INT16, ScoringPath.FLOAT32:
        path = scorer.selector.select_path(len(pending_rows), labels_only=True, previous_path=path)
        assert path is expected_path
        undecided_mask = scorer.screen(path, pending_rows) == UNDECIDED
        assert 50 < undecided_mask.sum() < len(pending_rows)
        pending_rows = pending_rows[undecided_mask]
    assert scorer.selector.select_path(len(pending_rows), True, previous_path=path) is ScoringPath.FLOAT64
