import numpy as np
import pytest
from sklearn.metrics import f1_score, recall_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.svm import SVC

import margrave

SINGLE_CANDIDATE = {"C": 1, "gamma": 0.2, "scale": "none"}


def make_loan_data(seed, row_count):
    rng = np.random.default_rng(seed)
    is_bad = rng.random(row_count) < 0.07
    return rng.normal(size=(row_count, 3)) + 0.8 * is_bad[:, None], np.where(is_bad, "bad", "good")


@pytest.mark.parametrize(
    "options", [{}, SINGLE_CANDIDATE, {"metric": "f1"}, SINGLE_CANDIDATE | {"probability": True}]
)
def test_minority_class_is_predicted(options):
    result, (X_test, y_true) = (
        margrave.tune(*make_loan_data(0, 700), folds=3, **options),
        make_loan_data(1, 3000),
    )
    model = result.model
    assert (result.metric, model.positive) == (options.get("metric", "roc_auc"), "bad")
    # The baseline F1 is 0.13.
    assert f1_score(y_true, model.predict(X_test), pos_label="bad") > 0.22
    assert ((model.decision(X_test) > 0) == (model.predict(X_test) == "good")).all()
    assert model.summary.scores["roc_auc"].baseline == 0.5 and model.summary.beats_guessing
    assert (result.out_of_fold().scores["log_loss"] is None) == ("probability" not in options)


@pytest.mark.parametrize(
    ("options", "metric", "weights"),
    [
        ({}, "roc_auc", "balanced"),
        ({"class_weight": "none"}, "roc_auc", None),
        ({"metric": "accuracy"}, "accuracy", None),
    ],
)
def test_explicit_grid_scores_match_sklearn(options, metric, weights):
    rows, labels = make_loan_data(0, 300)
    reference, folds = (
        SVC(gamma=0.2, class_weight=weights, tol=1e-8),
        StratifiedKFold(5, shuffle=True, random_state=0),
    )
    result = margrave.tune(rows, labels, **SINGLE_CANDIDATE, **options, tol=1e-8)
    assert result.cells[0]["fold_scores"] == pytest.approx(
        cross_val_score(reference, rows, labels, cv=folds, scoring=metric), abs=1e-6
    )


def test_explicit_threshold_and_positive_class_take_precedence():
    rows, labels = make_loan_data(0, 300)
    model = margrave.tune(rows, labels, **SINGLE_CANDIDATE, threshold=0.3, positive="bad").model
    assert ((model.probabilities(rows)[:, 0] >= 0.3) == (model.predict(rows) == "bad")).all()
    assert margrave.tune(rows, labels, **SINGLE_CANDIDATE, positive="good", metric="f1").best_score > 0.8
    with pytest.raises(margrave.InputError, match="--positive"):
        margrave.tune(rows, labels, **SINGLE_CANDIDATE, threshold=0.3)


def test_imbalanced_multiclass_uses_balanced_accuracy():
    rows, labels = make_loan_data(0, 500)
    labels[rows[:, 0] < -0.5] = "new"
    result = margrave.tune(rows, labels, **SINGLE_CANDIDATE)
    assert result.metric == "balanced_accuracy"
    assert recall_score(labels == "bad", result.model.predict(rows) == "bad") > 0.5
    assert not any("--metric accuracy" in note for note in result.notes)


def test_note_explains_accuracy_below_baseline():
    rows, labels = make_loan_data(0, 300)
    labels[:6] = "odd"
    result = margrave.tune(rows, labels, **SINGLE_CANDIDATE)
    assert result.model.summary.scores["accuracy"].value < (labels == "good").mean()
    assert any("--metric accuracy" in note for note in result.notes)


def test_baseline_level_model_has_warning():
    rows, labels = make_loan_data(0, 300)[0], make_loan_data(1, 300)[1]
    summary = margrave.tune(rows, labels, **SINGLE_CANDIDATE).model.summary
    assert summary.beats_guessing is False and "no better than the baseline" in summary.warnings[0]


@pytest.mark.parametrize(("minority_count", "metric"), [(50, "accuracy"), (38, "roc_auc")])
def test_automatic_search_handles_mild_imbalance(minority_count, metric):
    rows, labels = make_loan_data(0, 100)[0], np.arange(100) < minority_count
    result = margrave.tune(rows + labels[:, None], labels, folds=2)
    assert result.metric == metric and bool(result.model.summary.class_weights) == (minority_count < 50)
    assert margrave.tune(rows, labels, **SINGLE_CANDIDATE).metric == "accuracy"
