"""Baseline scores against constant predictors, and the choice of positive class."""

import numpy as np
import pytest
from sklearn import metrics

import margrave
from margrave.cli import main

ROWS = np.random.default_rng(0).normal(size=(200, 2))
LABELS = np.where(ROWS[:, 0] + np.random.default_rng(1).normal(size=200) > 1.2, "bad", "good")


@pytest.mark.parametrize(("positive", "expected_positive"), [(None, "bad"), ("good", "good")])
def test_scores_and_baselines_use_positive_class(positive, expected_positive):
    model = margrave.train(ROWS, LABELS, probability=True)
    scores = margrave.evaluate(model, ROWS, LABELS, positive=positive).scores
    positive_mask, all_positive = expected_positive == LABELS, np.ones(200, bool)
    ranking = model.decision(ROWS) * (1 if expected_positive == "good" else -1)
    assert scores["positive"] == expected_positive
    assert scores["f1"] == pytest.approx(
        metrics.f1_score(positive_mask, model.predict(ROWS) == expected_positive)
    )
    assert scores["pr_auc"] == pytest.approx(metrics.average_precision_score(positive_mask, ranking))
    assert scores["baseline"] == pytest.approx(
        {
            "accuracy": np.mean(LABELS == "good"),
            "balanced_accuracy": 0.5,
            "f1_macro": metrics.f1_score(LABELS == "good", all_positive, average="macro"),
            "roc_auc": 0.5,
            "pr_auc": metrics.average_precision_score(positive_mask, all_positive),
            "log_loss": metrics.log_loss(positive_mask, np.full(200, positive_mask.mean())),
            "precision": metrics.precision_score(positive_mask, all_positive),
            "recall": 1,
            "f1": metrics.f1_score(positive_mask, all_positive),
        }
    )


def test_regression_baselines_use_mean_and_median():
    targets = np.exp(ROWS[:, 0])
    result = margrave.evaluate(margrave.train(ROWS, targets), ROWS, targets)
    expected = {"r2": 0, "rmse": targets.std(), "mae": np.abs(targets - np.median(targets)).mean()}
    assert result.scores["baseline"] == pytest.approx(expected) and result.beats_guessing


def test_single_class_predictions_print_baseline_warning_first(tmp_path, capsys):
    margrave.train(ROWS, LABELS, C=1e-3, kernel="linear", class_weight="none").save(tmp_path / "m")
    np.savetxt(tmp_path / "d.csv", np.c_[ROWS, LABELS], "%s", ",", header="x0,x1,target", comments="")
    assert margrave.evaluate(tmp_path / "m", ROWS, LABELS).scores["roc_auc"] > 0.7
    assert main(["evaluate", str(tmp_path / "m"), str(tmp_path / "d.csv")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "no better than the baseline" in lines[0]
    assert any("ROC AUC" in line and "baseline: 0.5" in line for line in lines)
