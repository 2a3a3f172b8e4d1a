"""Training scores are computed from the solver's margins, and must match the scores of the model's predictions."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.datasets import make_blobs

import margrave
from fit_helpers import make_noisy_problem
from margrave.evaluation import training_scores


def get_scores_and_baselines(model):
    return {name: (score.value, score.baseline) for name, score in model.summary.scores.items()}


@pytest.mark.parametrize("row_count", [300, 4000])
@pytest.mark.parametrize("options", [{}, {"nu": 0.3}, {"threshold": "auto"}, {"kernel": "linear"}], ids=str)
def test_binary_scores_match_sklearn(row_count, options):
    rows, signal = make_noisy_problem(0, row_count, 4, "regress")
    labels, weights = signal > np.quantile(signal, 0.2), np.arange(row_count) % 3
    model = margrave.train(rows, labels, weight=weights, **options)
    y_pred, minority_fraction = model.predict(rows), np.average(~labels, weights=weights)
    expected = {
        "roc_auc": (metrics.roc_auc_score(labels, model.decision(rows), sample_weight=weights), 0.5),
        "accuracy": (metrics.accuracy_score(labels, y_pred, sample_weight=weights), 1 - minority_fraction),
        "balanced_accuracy": (metrics.balanced_accuracy_score(labels, y_pred, sample_weight=weights), 0.5),
        "f1": (
            metrics.f1_score(~labels, ~y_pred, sample_weight=weights),
            2 * minority_fraction / (1 + minority_fraction),
        ),
    }
    assert list(get_scores_and_baselines(model)) == list(expected) and model.summary.scored_on == "training"
    np.testing.assert_allclose([*get_scores_and_baselines(model).values()], [*expected.values()], atol=1e-4)


def test_f1_baseline_predicts_positive_for_balanced_classes():
    rows, labels = make_blobs(100, 2, centers=2, random_state=0)
    assert get_scores_and_baselines(margrave.train(rows, labels))["f1"][1] == metrics.f1_score(
        labels, np.ones(100)
    )


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_multiclass_accuracy_matches_predictions(multiclass):
    rows, labels = make_blobs(500, 2, centers=5, cluster_std=3, random_state=0)
    model = margrave.train(rows, labels, multiclass=multiclass)
    assert get_scores_and_baselines(model)["accuracy"] == pytest.approx(
        (np.mean(model.predict(rows) == labels), 0.2)
    )


@pytest.mark.parametrize("row_count", [300, 4000])
def test_regression_scores_use_target_units(row_count):
    rows, signal = make_noisy_problem(1, row_count, 4, "regress")
    model = margrave.train(rows, prices := 500 * signal + 1e4, epsilon=0.5)
    rmse = metrics.root_mean_squared_error(prices, model.predict(rows))
    assert get_scores_and_baselines(model)["rmse"] == pytest.approx((rmse, prices.std()), rel=1e-4)
    assert get_scores_and_baselines(model)["r2"] == pytest.approx(
        (metrics.r2_score(prices, model.predict(rows)), 0), abs=1e-4
    )


@pytest.mark.parametrize(("task", "class_count"), [("classify", 2), ("classify", 4), ("regress", 100)])
def test_overfitted_noise_does_not_beat_baseline(task, class_count):
    rng = np.random.default_rng(1)
    summary = margrave.train(
        rng.normal(size=(400, 30)), rng.integers(class_count, size=400), task=task
    ).summary
    primary_score = next(iter(summary.scores.values()))
    assert primary_score.value > primary_score.baseline + 0.25
    assert summary.beats_guessing is False and "out-of-fold rows" in summary.warnings[0]


def test_clear_signal_skips_cross_validation(monkeypatch):
    monkeypatch.setattr(training_scores, "_cross_validate", lambda *_: pytest.fail("folds were fitted"))
    assert margrave.train(*make_noisy_problem(2, 400, 5)).summary.beats_guessing is True
