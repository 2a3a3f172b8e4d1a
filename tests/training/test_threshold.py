"""Imbalanced classes: class weights, the positive class and the decision threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn import svm
from sklearn.metrics import f1_score, recall_score

import margrave
from margrave.training.threshold import find_best_f1_threshold

_RNG = np.random.default_rng(0)
LABELS = np.where(_RNG.random(3000) < 0.06, "bad", "good")
ROWS = _RNG.normal(size=(3000, 3)) + np.outer(LABELS == "bad", [1.2, 0, 0])
TRAIN_DATA, TEST_DATA = (ROWS[:1000], LABELS[:1000]), (ROWS[1000:], LABELS[1000:])


def test_never_predicted_class_triggers_balanced_weights():
    model = margrave.train(*TRAIN_DATA)
    assert recall_score(TEST_DATA[1], model.predict(TEST_DATA[0]), pos_label="bad") > 0.4
    assert "Refitted with balanced class weights" in " ".join(model.summary.notes)
    assert np.array_equal(
        model.decision(ROWS), margrave.train(*TRAIN_DATA, class_weight="balanced").decision(ROWS)
    )


def test_predicted_rare_class_is_not_reweighted():
    model = margrave.train(TRAIN_DATA[0] + np.outer(TRAIN_DATA[1] == "bad", [3, 0, 0]), TRAIN_DATA[1])
    assert (model.summary.class_weights, model.summary.warnings, model.positive) == ((), (), "bad")


def test_never_predicted_class_triggers_balanced_weights_in_multiclass():
    labels = np.where(TRAIN_DATA[1] == "bad", "bad", np.where(TRAIN_DATA[0][:, 1] > 0, "left", "right"))
    unweighted, automatic = (
        margrave.train(TRAIN_DATA[0], labels, class_weight="none"),
        margrave.train(TRAIN_DATA[0], labels),
    )
    assert (
        (unweighted.predict(TRAIN_DATA[0]) == "bad").sum()
        < 5
        < (automatic.predict(TRAIN_DATA[0]) == "bad").sum()
    )


def test_baseline_level_model_logs_warning(caplog):
    summary = margrave.train(*TRAIN_DATA, class_weight="none", C=0.1).summary
    assert summary.beats_guessing is False
    assert "no better than the baseline" in summary.warnings[0] and summary.warnings[0] in caplog.text


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("row_count", range(301, 307))
def test_small_balanced_cost_yields_stable_labels_and_probabilities(row_count, class_count):
    """All alphas are at their bounds, and each end of the optimal bias interval predicts a single class."""
    labels = np.digitize(np.arange(row_count), [50, 120][: class_count - 1])
    rows = ROWS[:row_count] + 4 * np.eye(3)[labels]
    model = margrave.train(rows, labels, C=0.002, class_weight="balanced", probability=True)
    assert (model.predict(rows) == labels).mean() > 0.9
    assert model.probabilities(rows)[np.arange(row_count), labels].mean() > 0.9


def test_auto_threshold_ignores_rounding_differences():
    """The rows share no nonzero column, so each holdout decision value equals the bias."""
    rows, labels = 100 * np.eye(30), np.arange(30) % 3 == 0
    untuned, tuned = (
        margrave.train(rows, labels, kernel="linear", threshold=option) for option in (None, "auto")
    )
    assert tuned.decision(rows) == pytest.approx(untuned.decision(rows))


def test_estimator_defaults_match_sklearn():
    assert np.array_equal(
        margrave.SVC().fit(*TRAIN_DATA).predict(ROWS), svm.SVC().fit(*TRAIN_DATA).predict(ROWS)
    )


def test_probability_threshold_requires_and_uses_positive_class():
    with pytest.raises(margrave.InputError, match="--positive"):
        margrave.train(*TRAIN_DATA, threshold=0.1)
    model = margrave.train(*TRAIN_DATA, threshold=0.1, positive="bad")
    positive_mask = model.predict(ROWS) == "bad"
    assert positive_mask.any() and np.array_equal(positive_mask, model.probabilities(ROWS)[:, 0] >= 0.1)


def test_auto_threshold_shifts_only_bias_and_improves_f1():
    untuned, tuned = (
        margrave.train(*TRAIN_DATA, probability=True, gamma=0.03, threshold=option)
        for option in (None, "auto")
    )
    assert np.ptp(tuned.decision(ROWS) - untuned.decision(ROWS)) < 1e-12
    assert tuned.probabilities(ROWS) == pytest.approx(untuned.probabilities(ROWS))
    assert np.array_equal(tuned.predict(ROWS) == "good", tuned.decision(ROWS) > 0)
    before, after = (
        f1_score(TEST_DATA[1], model.predict(TEST_DATA[0]), pos_label="bad") for model in (untuned, tuned)
    )
    assert after > before + 0.03


@pytest.mark.parametrize(
    ("labels", "message"), [([0, 1, 0], "not one of the classes"), ([0, 1, 2], "requires two classes")]
)
def test_invalid_positive_class_raises(labels, message):
    with pytest.raises(margrave.InputError, match=message):
        margrave.train(ROWS[:3], labels, positive=2)


@given(st.floats(0.05, 0.5), st.floats(1, 4), st.integers(0, 1))
def test_threshold_is_near_optimal_for_gaussian_classes(positive_fraction, separation, positive):
    sign, is_positive = 2 * positive - 1, np.arange(20_000) < 20_000 * positive_fraction
    decisions = sign * (np.random.default_rng(0).normal(size=20_000) + separation * is_positive)

    def compute_population_f1(threshold):
        true_positive_fraction = positive_fraction * norm.sf(threshold - separation)
        return (
            2
            * true_positive_fraction
            / (true_positive_fraction + (1 - positive_fraction) * norm.sf(threshold) + positive_fraction)
        )

    threshold = find_best_f1_threshold(decisions, is_positive == positive, np.ones(20_000), positive)
    assert (
        compute_population_f1(sign * threshold) > compute_population_f1(np.linspace(-3, 6, 500)).max() - 0.005
    )


def test_threshold_is_midpoint_for_separated_classes():
    decisions = np.array([-3.0, -2, -1, 3, 4])
    assert find_best_f1_threshold(decisions, decisions > 0, np.ones(5), 1) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("options", [{}, {"threshold": "auto"}, {"positive": "rare"}])
def test_training_accepts_single_row_class(options):
    rows = np.random.default_rng(0).normal(size=(100, 30))
    assert margrave.train(rows, ["rare"] + ["usual"] * 99, **options).positive == "rare"
