"""Automatic search, used when `kernel`, `C` and `gamma` are all unspecified."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, random_array
from sklearn.metrics import r2_score, roc_auc_score

import margrave
from fit_helpers import make_noisy_problem
from margrave.dataset.loading import load_dataset
from margrave.tuning import automatic_search, grid_search, relevance, search
from margrave.tuning.adjustment import Adjustment, FoldDecisions, fit_adjustment
from margrave.tuning.cross_validation import CandidateResult, CrossValidator


def make_two_relevant_features(seed, row_count):
    rows = np.random.default_rng(seed).normal(size=(row_count, 12))
    return rows, np.sin(2 * rows[:, 3]) + np.abs(rows[:, 7])


@pytest.fixture(scope="module")
def search_result():
    return margrave.tune(*make_two_relevant_features(0, 300), folds=3)


def test_relevance_identifies_informative_columns_and_improves_r2(search_result):
    summary, (X_test, y_true) = search_result.model.summary, make_two_relevant_features(1, 500)
    assert set(list(summary.relevance)[:2]) == {"x3", "x7"}
    assert sum(summary.relevance.values()) == pytest.approx(1)
    assert summary.chosen["relevance"] >= 1 and summary.chosen["kernel"] == search_result.model.kernel.name
    rbf_result = margrave.tune(*make_two_relevant_features(0, 300), folds=3, kernel="rbf")
    assert (
        r2_score(y_true, search_result.model.predict(X_test))
        > 0.95
        > 0.7
        > r2_score(y_true, rbf_result.model.predict(X_test))
    )
    assert not rbf_result.model.summary.relevance


def test_result_is_best_candidate_with_certified_fit(search_result, tmp_path):
    same_kernel_candidates = [
        candidate for candidate in search_result.cells if candidate["kernel"] == search_result.best["kernel"]
    ]
    assert search_result.best_score == max(candidate["score"] for candidate in same_kernel_candidates)
    assert search_result.best.items() <= search_result.cells[0].items()
    assert {candidate["kernel"] for candidate in search_result.cells} == {"laplacian", "rbf"}
    summary = search_result.model.summary
    assert summary.kkt_gap <= 1e-3 and summary.scored_on == "out-of-fold"
    assert summary.scores["r2"].value == pytest.approx(search_result.best_score, abs=0.01)
    assert (
        margrave.train(*make_two_relevant_features(0, 50), **search_result.best).kernel.name
        == search_result.best["kernel"]
    )


@pytest.mark.parametrize(
    ("gains", "kernel"), [([0.03, -0.01, 0.0], "laplacian"), ([0.01, 0.005, 0.007], "rbf")]
)
def test_second_kernel_must_exceed_fold_noise(monkeypatch, gains, kernel):
    def fake_run(_, candidates, fraction, title):
        scores = {"laplacian": np.array([0.7, 0.8, 0.9]), "rbf": np.add([0.7, 0.8, 0.9], gains)}
        return [
            CandidateResult(candidate, fraction, "ok", scores=tuple(scores[candidate.kernel]))
            for candidate in candidates
        ]

    monkeypatch.setattr(CrossValidator, "run", fake_run)
    result = margrave.tune(*make_noisy_problem(0, 30, 2), folds=3)
    assert result.best["kernel"] == result.cells[0]["kernel"] == kernel
    assert any("within the standard error" in note for note in result.notes) == (kernel == "laplacian")


def test_refit_on_same_rows_reproduces_predictions(search_result):
    rows, targets = make_two_relevant_features(0, 300)
    assert search_result.refit(load_dataset(rows, targets)).predict(rows) == pytest.approx(
        search_result.model.predict(rows)
    )


def test_binary_column_relevance_survives_save_and_load(tmp_path):
    rows = np.random.default_rng(0).integers(2, size=(200, 10)).astype(float)
    model = margrave.tune(rows, rows[:, 0] * rows[:, 1] + rows[:, 2] / 2, task="regress", folds=2).model
    model.save(tmp_path / "m")
    assert model.summary.chosen["relevance"]
    assert (margrave.load(tmp_path / "m").predict(rows) == model.predict(rows)).all()


def test_relevance_is_fitted_per_fold():
    """Relevance fitted on all rows would select spuriously correlated columns and score about 0.8."""
    rng = np.random.default_rng(0)
    result = margrave.tune(rng.normal(size=(80, 400)), np.arange(80) % 2, folds=4)
    assert result.best_score < 0.66


def test_relevance_sums_match_finite_differences():
    rng = np.random.default_rng(0)
    rows, other_rows, vectors, alphas = (
        rng.normal(size=shape) for shape in ((5, 3), (5, 3), (3, 128), (5, 128))
    )

    def compute_decisions(points):
        return (alphas * 2 ** -np.abs(points[:, :, None] - vectors).sum(axis=1)).sum(axis=1)

    sums, float32_arrays = (
        np.zeros((2, 3)),
        (part.astype(np.float32) for part in (rows, other_rows, vectors, alphas)),
    )
    relevance._accumulate_sensitivities(*float32_arrays, np.empty(256, np.float32), sums)
    for column, step in enumerate(np.eye(3)):
        derivatives = (compute_decisions(rows + 1e-7 * step) - compute_decisions(rows)) / 1e-7 / np.log(2)
        differences = compute_decisions(np.where(step, other_rows, rows)) - compute_decisions(rows)
        assert sums[:, column] == pytest.approx(
            [derivatives @ derivatives, differences @ differences], rel=1e-3
        )


def test_skew_transform_is_selected_unless_disabled():
    rng = np.random.default_rng(0)
    rows = np.exp(3 * rng.normal(size=(200, 2)))
    targets = np.arcsinh(rows).prod(axis=1)
    assert margrave.tune(rows, targets, folds=2).best["skew"]
    untransformed = margrave.tune(rows, targets, folds=2, skew=False, epsilon=0.2)
    assert not untransformed.model.encoder.skewed and {
        candidate["epsilon"] for candidate in untransformed.cells
    } == {0.2}


def test_predictions_estimate_mean_of_long_tailed_target():
    rng = np.random.default_rng(0)
    rows = rng.uniform(1, 3, (1000, 1))
    result = margrave.tune(rows, rows[:, 0] ** 2 * rng.exponential(size=1000), folds=2, epsilon=0.1)
    assert result.model.predict([[1.5], [2.5]]) == pytest.approx(
        [2.25, 6.25], rel=0.15
    )  # the median is 31% lower
    assert any("calibrated" in note for note in result.notes)


def test_insignificant_linear_adjustment_is_not_applied():
    rng = np.random.default_rng(0)
    decisions, noise, weights = rng.normal(size=2000), rng.normal(size=2000), np.ones(2000)
    assert fit_adjustment([FoldDecisions(decisions, decisions + noise, weights)], None) == Adjustment()
    linear_adjustment = fit_adjustment([FoldDecisions(decisions, 1.5 * decisions + 2 + noise, weights)], None)
    assert linear_adjustment == pytest.approx((1.5, 2), abs=0.07)


def test_large_data_uses_subsample_and_two_folds(monkeypatch):
    monkeypatch.setattr(grid_search, "_MIN_SAMPLE_ROWS", 100)
    monkeypatch.setattr(automatic_search, "_MAX_FOLD_COST", 1000)
    monkeypatch.setattr(search, "_TARGET_VALIDATION_ROWS", 100)
    result = margrave.tune(*make_noisy_problem(0, 1600, 3))
    assert (result.cells[0]["rows"], len(result.cells[0]["fold_scores"])) == (400, 2)
    assert result.model.summary.rows == 1600 and any("subsample of 400" in note for note in result.notes)


def test_wide_sparse_search_starts_with_linear_kernel():
    rows = csr_array(random_array((150, 9000), density=0.005, random_state=0)).tolil()
    rows[::2, 0] = 1
    result = margrave.tune(rows.tocsr(), np.arange(150) % 2, folds=2)
    assert {candidate["kernel"] for candidate in result.cells} == {"linear", "rbf"} and result.best_score == 1


@pytest.mark.parametrize("scale", [1e-80, 1e80])
def test_score_is_invariant_to_data_scale(scale):
    rows, targets = make_noisy_problem(0, 60, 3, "regress")
    unscaled, scaled = (
        margrave.tune(rows * factor, targets * factor, task="regress", folds=2) for factor in (1, scale)
    )
    assert scaled.best_score == pytest.approx(unscaled.best_score, abs=0.02)


@pytest.mark.parametrize("targets", [np.ones(12), np.arange(12.0)])
def test_constant_features_predict_mean(targets):
    model = margrave.tune(np.ones((12, 2)), targets, task="regress", folds=2).model
    assert model.predict([[1, 1]]) == pytest.approx(targets.mean(), abs=1.5)


def make_correlated_frame(seed, row_count):
    latent = np.random.default_rng(seed).normal(size=(row_count, 3))
    return pd.DataFrame({"a": latent[:, 0], "b": latent[:, 0] + 0.1 * latent[:, 1], "c": latent[:, 2]})


@pytest.mark.parametrize("labeled", [False, True])
def test_novelty_detects_correlation_anomalies_and_flags_fraction_nu(labeled):
    rows, X_test, anomalies = (
        make_correlated_frame(0, 500),
        make_correlated_frame(1, 1000),
        make_correlated_frame(2, 120).assign(b=lambda frame: 0.6 + frame.a),
    )
    if labeled:
        rows = pd.concat([rows.assign(target="fine"), anomalies[:20].assign(target="fault")])
    result = margrave.tune(rows, task="novelty", nu=0.1, folds=3)
    decisions = result.model.decision(pd.concat([X_test, anomalies[20:]]))
    assert roc_auc_score(np.arange(1100) >= 1000, -decisions) > 0.85
    assert np.mean(decisions[:1000] < 0) == pytest.approx(0.1, abs=0.04)
    assert result.model.summary.rows == 500
    assert ("roc_auc" in result.model.summary.scores) == labeled


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_novelty_searches_explicit_grid_and_writes_report(container, tmp_path):
    report = tmp_path / "r.html" if container is np.asarray else None
    result = margrave.tune(
        container(make_correlated_frame(0, 90).to_numpy()), task="novelty", gamma=[1e-3, 3], report=report
    )
    assert result.best == {"gamma": 3} and len(result.cells) == 2


def test_search_does_not_import_sklearn():
    script = "import margrave, sys; margrave.tune([[x] for x in range(20)], [0, 1] * 10); print(*sys.modules)"
    stdout = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "margrave.tuning.automatic_search" in stdout.split() and "sklearn" not in stdout.split()
