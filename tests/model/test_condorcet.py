"""One-vs-one labels from the Condorcet shortcut, compared with a full vote count in NumPy."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

from fit_helpers import fit_unscaled
from margrave.model import get_scorer
from margrave.model.decision_rule import UNDECIDED
from margrave.model.scorer import Scorer
from margrave.model.scoring_path import ScoringPath, ScoringThresholds
from numpy_reference import compute_margins


def make_clusters(seed, class_count, column_count, row_count):
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % class_count
    rows = rng.normal(size=(class_count, column_count))[labels] * 4 / np.sqrt(column_count) + rng.normal(
        size=(row_count, column_count)
    )
    return rows * (rng.random((row_count, column_count)) < (1 if column_count < 300 else 0.03)), labels


def compute_full_vote(model, rows):
    """Return each row's highest vote count and its winning class index, with ties broken by margin sums."""
    votes, margin_sums = np.zeros((2, len(model.classes), rows.shape[0]))
    pairs = combinations(range(len(model.classes)), 2)
    for (first, second), margin in zip(pairs, compute_margins(model, rows).T, strict=True):
        votes[first], votes[second] = votes[first] + (margin >= 0), votes[second] + (margin < 0)
        margin_sums[first], margin_sums[second] = margin_sums[first] + margin, margin_sums[second] - margin
    return votes.max(axis=0), np.where(votes == votes.max(axis=0), margin_sums, -np.inf).argmax(axis=0)


def screen_with_condorcet(model, rows):
    """Return the Condorcet path's winners for `rows`, after checking that it is the default for them."""
    scorer = get_scorer(model)
    assert scorer.selector.select_path(len(rows), labels_only=True) is ScoringPath.CONDORCET
    return scorer.screen(ScoringPath.CONDORCET, rows)


@pytest.fixture(scope="module")
def model():
    return fit_unscaled(*make_clusters(0, 12, 8, 1500), C=10).model


@settings(max_examples=16)
@given(
    st.sampled_from(["rbf", "laplacian", "poly", "sigmoid", "linear"]),
    st.sampled_from([4, 7, 15]),
    st.sampled_from([2, 9, 130, 500]),
    st.integers(0, 999),
)
def test_condorcet_winner_wins_all_pairwise_votes(kernel, class_count, column_count, seed):
    rows, labels = make_clusters(seed, class_count, column_count, 900)
    rows = csr_array(rows) if column_count == 500 else rows
    model = fit_unscaled(rows[:500], labels[:500], kernel=kernel).model
    votes, expected = compute_full_vote(model, rows[500:])
    assert (model.predict(rows[500:]) == expected).all()
    if kernel != "linear":
        scorer = Scorer(model, ScoringThresholds(min_condorcet_speedup=0))
        assert scorer.selector.condorcet
        winners = scorer.screen(ScoringPath.CONDORCET, rows[500:])
        decided_mask = winners != UNDECIDED
        assert (winners[decided_mask] == expected[decided_mask]).all() and (
            votes[decided_mask] == class_count - 1
        ).all()
        assert decided_mask.mean() > 0.1


def test_most_rows_are_decided_and_cycles_fall_back_to_full_vote(model):
    rows = make_clusters(0, 12, 8, 6000)[0]
    votes, expected = compute_full_vote(model, rows)
    assert (votes < 11).sum() > 10
    assert (model.score(rows, threads=1).outcomes == expected).all()
    assert 0.9 < np.mean(screen_with_condorcet(model, rows) != UNDECIDED) < 1
    assert (model.score(rows, threads=3).outcomes == expected).all()


def test_labels_are_exact_at_decision_boundary(model):
    first, second = np.split(make_clusters(0, 12, 8, 3002)[0], 2)
    for _ in range(30):
        midpoint = (first + second) / 2
        same_label_mask = (model.decision(midpoint).argmax(axis=1) == model.decision(first).argmax(axis=1))[
            :, None
        ]
        first = np.where(same_label_mask, midpoint, first)
        second = np.where(same_label_mask, second, midpoint)
    rows = np.vstack([first, second])
    assert (model.score(rows, threads=1).outcomes == model.decision(rows).argmax(axis=1)).all()
    assert np.mean(screen_with_condorcet(model, rows) == UNDECIDED) > 0.5


def test_out_of_support_rows_are_counted(model):
    rows = make_clusters(0, 12, 8, 4000)[0]
    rows[::100] *= 30
    assert model.score(rows, threads=1).far == model.score(rows, ("decision",)).far == 40
    assert (screen_with_condorcet(model, rows) != UNDECIDED).any()


def test_linear_multiclass_model_matches_full_vote():
    rows, labels = make_clusters(0, 30, 20, 6000)
    model = fit_unscaled(rows[:1500], labels[:1500], kernel="linear").model
    get_scorer(model).warm_up()
    assert (model.predict(rows) == compute_full_vote(model, rows)[1]).all()


@pytest.mark.filterwarnings("error")
def test_float32_overflow_falls_back_to_full_vote_without_warning(model):
    rows = make_clusters(0, 12, 8, 4000)[0]
    rows[::100] *= 1e39
    result = model.score(rows, threads=1)
    assert (result.outcomes == compute_full_vote(model, rows)[1]).all() and result.far == 40
    assert (screen_with_condorcet(model, rows)[::100] == UNDECIDED).all()


@pytest.mark.parametrize("class_count", [2, 3, 12])
def test_out_of_support_count_matches_float64_at_threshold(class_count):
    rows, labels = make_clusters(0, class_count, 8, 1500)
    model = fit_unscaled(rows, labels).model
    threshold, inside_rows, outside_rows = 1e-9 * np.abs(model.alphas.data).max(), rows, 100 * rows
    for _ in range(30):
        midpoint = (inside_rows + outside_rows) / 2
        outside_mask = (np.abs(get_scorer(model).compute_margins(midpoint) - model.biases) < threshold).all(
            axis=1, keepdims=True
        )
        inside_rows = np.where(outside_mask, inside_rows, midpoint)
        outside_rows = np.where(outside_mask, midpoint, outside_rows)
    assert (model.score(inside_rows, threads=1).far, model.score(outside_rows, threads=1).far) == (
        0,
        len(rows),
    )
