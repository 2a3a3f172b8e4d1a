"""Stray labels: classes with too few rows to validate."""

import numpy as np
import pytest

import margrave
from margrave.cli.app import run_command


def make_rows(stray_labels, seed=0):
    X = np.random.default_rng(seed).normal(size=(200, 3))
    y = np.where(X[:, 0] > 0, "left", "right")
    y[: len(stray_labels)] = list(stray_labels)
    return X, y


@pytest.mark.parametrize("stray_labels", ["ab", "aabbb"])
def test_stray_labels_leave_one_balanced_accuracy_and_a_publishable_model(stray_labels, tmp_path):
    result = margrave.tune(*make_rows(stray_labels))
    summary = result.model.summary
    assert result.metric == "balanced_accuracy"
    assert result.best_score > 0.85
    assert summary.scores["balanced_accuracy"].value == pytest.approx(result.best_score, abs=0.005)
    assert not summary.warnings
    assert result.model.classes == ("a", "b", "left", "right")
    assert any("scores omit" in note and "'a', 'b'" in note for note in summary.notes)
    result.model.save(tmp_path / "model.margrave")
    assert run_command(["publish", str(tmp_path / "model.margrave"), str(tmp_path / "store")]) == 0


def test_stray_labels_in_test_rows_do_not_fail_the_baseline_test():
    model = margrave.train(*make_rows("ab"))
    assert model.summary.beats_guessing
    X, y = make_rows("ab", seed=1)
    assert margrave.evaluate(model, X, y).beats_guessing
    assert not margrave.evaluate(model, X, np.random.default_rng(0).permutation(y)).beats_guessing
