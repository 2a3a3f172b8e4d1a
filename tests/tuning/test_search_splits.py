"""Group and time splits, through `train` and `tune`."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold, TimeSeriesSplit
from sklearn.svm import SVR

import margrave
from margrave.reduced_set import fitting

MEMORIZING_OPTIONS = {"C": 100, "gamma": 3}


def make_grouped_noise(group_count=150, class_count=2):
    """Return (rows, labels, groups), where a label can only be predicted from other rows of its group."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(group_count), 4)
    rows = rng.normal(size=(group_count, 5))[groups] + 0.01 * rng.normal(size=(len(groups), 5))
    return rows, rng.integers(class_count, size=group_count)[groups], groups


def make_daily_frame(levels):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"day": pd.date_range("2024-01-01", periods=len(levels)), "x": rng.normal(size=len(levels))}
    )
    return frame.assign(y=levels + frame["x"] + 0.1 * rng.normal(size=len(levels)))


@pytest.mark.parametrize("class_count", [2, 3])
def test_group_calibration_gives_noise_the_class_priors(class_count):
    rows, labels, groups = make_grouped_noise(class_count=class_count)
    leaky, grouped = (
        margrave.train(rows, labels, probability=True, C=100, gamma=0.5, **options)
        for options in ({"split": "shuffle"}, {"group": groups})
    )
    new_rows = np.random.default_rng(1).normal(size=(500, 5))
    assert leaky.probabilities(new_rows).max(axis=1).mean() > 1 / class_count + 0.25
    assert grouped.probabilities(new_rows).max(axis=1).mean() < 1 / class_count + 0.1


def test_baseline_check_ignores_the_other_rows_of_a_group():
    rows, labels, groups = make_grouped_noise()
    assert margrave.train(rows, labels, split="shuffle", **MEMORIZING_OPTIONS).summary.beats_guessing
    assert not margrave.train(rows, labels, group=groups, **MEMORIZING_OPTIONS).summary.beats_guessing


def test_repeating_each_row_does_not_make_a_score_significant():
    rng = np.random.default_rng(0)
    labels, groups = np.arange(60) % 2, np.repeat(np.arange(60), 20)
    rows = (np.where(np.arange(60) < 34, labels, 1 - labels) + 1e-3 * rng.normal(size=60))[:, None]
    summary = margrave.tune(
        rows[groups], labels[groups], group=groups, kernel="linear", C=1, folds=2
    ).model.summary
    assert summary.scores["accuracy"].value == pytest.approx(34 / 60) and not summary.beats_guessing


def test_grouped_train_does_not_import_sklearn():
    code = (
        "import sys, numpy as np, margrave; x = np.arange(100.0);"
        "margrave.train(x[:, None], x > 50, group=x // 4, probability=True);"
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("max_exact_rows", [40_000, 100])
def test_reduced_set_holds_out_whole_groups(monkeypatch, max_exact_rows):
    monkeypatch.setattr(fitting, "MAX_EXACT_ROWS", max_exact_rows)
    rows, labels, groups = make_grouped_noise(100)
    leaky, grouped = (
        margrave.train(rows, labels, vectors=50, **MEMORIZING_OPTIONS, **options).summary.approximation.score
        for options in ({"split": "shuffle"}, {"group": groups})
    )
    assert grouped < 0.7 < leaky


def test_direct_fit_learns_the_latest_rows(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_EXACT_ROWS", 100)
    frame = make_daily_frame(np.where(np.arange(600) < 500, 0.0, 4.0))
    model = margrave.train(frame, "y", time="day", vectors=12)
    assert model.summary.approximation.score < 0
    assert abs((model.predict(frame[550:]) - frame["y"][550:]).mean()) < 1


def test_forward_regression_scores_match_sklearn_within_folds():
    frame = make_daily_frame(np.arange(240) / 20)
    rows, targets, options = (
        frame[["x"]].to_numpy(),
        frame["y"].to_numpy(),
        {"C": 1, "gamma": 0.5, "tol": 1e-7},
    )
    result = margrave.tune(rows, targets, time=np.arange(240), scale="none", **options)
    errors = np.zeros(3)
    for training, validation in TimeSeriesSplit(5).split(rows):
        y_true = targets[validation]
        y_pred = SVR(**options).fit(rows[training], targets[training]).predict(rows[validation])
        errors += [
            np.square(y_true - values).sum() for values in (y_pred, targets[training].mean(), y_true.mean())
        ]
    score = result.model.summary.scores["r2"]
    assert [score.value, score.baseline] == pytest.approx(1 - errors[:2] / errors[2], rel=1e-4)
    assert result.out_of_fold().scores["rows"] == 200


def test_search_keeps_a_trend_that_persists():
    frame = make_daily_frame(np.arange(300) / 50)
    model = margrave.tune(frame[:270], "y", time="day").model
    assert model.summary.chosen["trend"] is True
    assert margrave.evaluate(model, frame[270:]).scores["rmse"] < 1


def test_search_drops_a_trend_that_misleads(tmp_path):
    # The level is raised only just before each fold boundary, and at the end.
    frame = make_daily_frame(np.where(np.arange(300) % 50 >= 42, 3.0, 0.0))
    frame["day"] = np.sort(np.random.default_rng(0).uniform(0, 300, 300))
    result = margrave.tune(frame, "y", time="day", report=tmp_path / "report.html")
    result.model.save(tmp_path / "model.margrave")
    model = margrave.load(tmp_path / "model.margrave")
    assert model.summary.chosen["trend"] is False
    assert model.scaler.scale[model.encoder.column_names.index("day")] == 0
    small_model = margrave.compress(model, frame, vectors=4)
    assert margrave.evaluate(small_model, frame).scores["r2"] > 0.3


def test_forward_threshold_and_probabilities_come_from_later_rows():
    # The feature separates the classes in the first 70% of the rows, and is noise afterwards.
    rng, times = np.random.default_rng(0), np.arange(1000)
    rows = rng.normal(size=(1000, 1))
    labels = np.where(times < 700, rows[:, 0], rng.normal(size=1000)) > 0
    shuffled, forward = (
        margrave.train(rows, labels, probability=True, threshold="auto", **options).probabilities([[1.0]])[
            0, 1
        ]
        for options in ({"split": "shuffle"}, {"time": times})
    )
    assert shuffled == pytest.approx(0.85, abs=0.05) and 0.55 < forward < 0.75


@pytest.mark.parametrize("fit", [margrave.train, margrave.tune])
def test_class_absent_from_the_early_rows_is_learned(fit):
    rng, labels = np.random.default_rng(0), np.append(np.arange(170) % 2, [2] * 30)
    rows = 4 * labels[:, None] + rng.normal(size=(200, 2))
    result = fit(rows, labels, time=np.arange(200), probability=True)
    model = getattr(result, "model", result)
    assert model.summary.validation.split == "time" and model.probabilities([[8.0, 8.0]])[0, 2] > 0.7


def test_search_shuffles_if_no_forward_fold_has_both_classes():
    rng, labels = np.random.default_rng(0), np.append(np.arange(20) % 2, [0] * 130)
    summary = margrave.tune(
        rng.normal(size=(150, 2)), labels, time=np.arange(150), C=1, gamma=1
    ).model.summary
    assert summary.validation.split == "shuffle" and "no time fold" in summary.split_reason
    assert any("Did not split by time" in note for note in summary.notes)


def test_too_few_groups_give_fewer_folds():
    rows, labels, groups = make_grouped_noise(30)
    result = margrave.tune(rows, labels, group=groups % 3, C=1, gamma=1)
    assert result.model.summary.validation.folds == 3 and "too few groups" in " ".join(result.notes)


@pytest.mark.filterwarnings("error")
def test_custom_folds_are_used_as_given():
    rows, labels, groups = make_grouped_noise(60)
    folds = KFold(4, shuffle=True, random_state=0)
    result = margrave.tune(rows[::4][groups], labels, folds=folds, **MEMORIZING_OPTIONS)
    assert result.best_score > 0.9 and result.model.summary.validation.split == "custom"


@pytest.mark.parametrize("has_labels", [False, True])
def test_novelty_search_with_a_time_split(has_labels):
    rng, labels = np.random.default_rng(0), (np.arange(200) % 10 == 0).astype(int)
    rows = rng.normal(size=(200, 3)) + 6 * labels[:, None] * has_labels
    result = margrave.tune(
        rows, labels if has_labels else None, task="novelty", time=np.arange(200), gamma=0.3
    )
    assert result.model.summary.validation.split == "time" and result.best_score > 0.6
