"""Compare scores with scikit-learn's metrics on the model's public outputs, and with known values."""

import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn import metrics, svm
from sklearn.datasets import make_blobs
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.preprocessing import label_binarize

import margrave
from margrave.dataset.loading import load_dataset
from margrave.evaluation import predictions
from margrave.evaluation.evaluator import evaluate_folds, evaluate_training_data
from margrave.model import get_decision_rule

LINE_ROWS = np.array([[0.0], [1], [10], [11], [20], [21]])


def make_train_test_blobs(class_count):
    rows, labels = make_blobs(240, 3, centers=class_count, cluster_std=6, random_state=1)
    return rows[:120], labels[:120], rows[120:], labels[120:]


def evaluate_to_json(*arguments, **options):
    return json.loads(json.dumps(margrave.evaluate(*arguments, **options).scores, allow_nan=False))


@pytest.fixture(scope="module")
def three_class_model():
    return margrave.train(LINE_ROWS, list("aabbcc"), C=100, probability=True)


@pytest.mark.parametrize("probability", [False, True])
@pytest.mark.parametrize(("class_count", "multiclass"), [(2, "ovo"), (4, "ovo"), (4, "ovr")])
def test_classifier_scores_match_sklearn(class_count, multiclass, probability):
    rows, labels, X_test, y_true = make_train_test_blobs(class_count)
    model = margrave.train(rows, labels, multiclass=multiclass, probability=probability)
    y_pred, one_hot_labels = model.predict(X_test), label_binarize(y_true, classes=range(class_count))
    ranking = model.probabilities(X_test) if probability and class_count > 2 else model.decision(X_test)
    expected = {
        "accuracy": metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred),
        "f1_macro": metrics.f1_score(y_true, y_pred, average="macro"),
        "roc_auc": metrics.roc_auc_score(one_hot_labels, ranking),
        "pr_auc": metrics.average_precision_score(one_hot_labels, ranking),
        "log_loss": metrics.log_loss(y_true, model.probabilities(X_test)) if probability else None,
    }
    scores = evaluate_to_json(model, X_test, y_true)
    assert 0.5 < expected["accuracy"] < 1
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert scores["confusion_matrix"] == metrics.confusion_matrix(y_true, y_pred).tolist()
    assert scores["scored_on"] == "held-out"


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("abcz")), max_size=8))
def test_scores_handle_absent_and_unknown_labels(three_class_model, pairs):
    y_pred, y_true = map(list, zip(("a", "a"), *pairs, strict=True))
    scores = evaluate_to_json(
        three_class_model, [[10 * "abc".index(label) + 0.5] for label in y_pred], y_true
    )
    correct_mask = np.array(y_pred) == y_true
    assert scores["accuracy"] == pytest.approx(correct_mask.mean())
    recalls = [correct_mask[np.array(y_true) == label].mean() for label in set(y_true)]
    assert scores["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    assert scores["f1_macro"] == pytest.approx(metrics.f1_score(y_true, y_pred, average="macro"))
    assert (scores["roc_auc"] is None) == (len(set(y_true)) == 1)
    assert (scores["log_loss"] is None) == ("z" in y_true)


def test_notes_name_unknown_and_absent_classes(three_class_model):
    result = margrave.evaluate(three_class_model, [[0.5], [10.5], [20.5]], ["a", "b", "z"])
    assert result.scores["classes"] == ["a", "b", "c", "z"]
    assert result.scores["confusion_matrix"] == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0], [0, 0, 1, 0]]
    assert "no class 'z'" in result.notes[-2]
    assert "No row has the class 'c'" in result.notes[-1]


def test_threshold_determines_scored_labels():
    rows, labels, X_test, y_true = make_train_test_blobs(2)
    model = margrave.train(rows, labels, threshold=0.85)
    positive_mask = model.probabilities(X_test)[:, 1] >= 0.85
    assert (positive_mask != (model.decision(X_test) > 0)).any()
    assert evaluate_to_json(model, X_test, y_true)["accuracy"] == pytest.approx(
        np.mean(positive_mask == y_true)
    )


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_row_margin_is_minimum_over_subproblems_across_chunks(monkeypatch, multiclass):
    monkeypatch.setattr(predictions, "_MAX_CHUNK_MARGINS", 100)
    rows, labels, X_test, y_true = make_train_test_blobs(4)
    model = margrave.train(rows, labels, multiclass=multiclass)
    expected = [
        min(
            value if positive == label else -value
            for value, (positive, negative) in zip(
                values, get_decision_rule(model).subproblem_classes, strict=True
            )
            if label in (positive, negative) or negative is None
        )
        for values, label in zip(model.decision(X_test, pairwise=True), y_true, strict=True)
    ]
    assert margrave.evaluate(model, X_test, y_true).answers.margins.tolist() == expected


def test_overflow_error_reports_global_row_index(monkeypatch):
    monkeypatch.setattr(predictions, "_MAX_CHUNK_MARGINS", 6)
    model = margrave.train(LINE_ROWS, list("aabbcc"), kernel="poly", coef0=1)
    with pytest.raises(margrave.InputError, match="Row 5,"):
        margrave.evaluate(model, np.r_[LINE_ROWS[:5], [[1e200]]], list("aabbcc"))


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_regression_scores_scale_with_target(scale):
    rows, _, X_test, _ = make_train_test_blobs(2)
    model = margrave.train(rows, rows[:, 0] * scale, task="regress")
    y_true, y_pred = X_test[:, 0], model.predict(X_test) / scale
    scores = evaluate_to_json(model, X_test, y_true * scale)
    assert scores["r2"] == pytest.approx(metrics.r2_score(y_true, y_pred))
    assert scores["rmse"] / scale == pytest.approx(metrics.root_mean_squared_error(y_true, y_pred))
    assert scores["mae"] / scale == pytest.approx(metrics.mean_absolute_error(y_true, y_pred))


@pytest.mark.parametrize("row_count", [1, 3])
def test_r2_of_a_constant_target_is_undefined(row_count):
    model = margrave.train(LINE_ROWS, np.full(6, 2.5))
    scores = evaluate_to_json(model, LINE_ROWS[:row_count], np.full(row_count, 0.1))
    assert (scores["r2"], scores["rmse"], scores["mae"]) == (None, pytest.approx(2.4), pytest.approx(2.4))


@pytest.mark.parametrize(
    ("labels", "anomalies"),
    [
        ([0, 0, 0, 0, 1, 1], [1]),
        ([1, 1, 1, 1, 0, 0], [0]),
        (["ok"] * 4 + ["bad"] * 2, ["bad"]),
        (["ok"] * 4 + ["leak", "fire"], ["fire", "leak"]),
        ([1, 1, -1, -1], [-1]),
        ([False, False, True, True], [True]),
    ],
)
def test_novelty_treats_minority_labels_as_anomalies(labels, anomalies):
    model = margrave.train(np.linspace(0, 1, 40)[:, None], task="novelty", gamma=0.01, nu=0.2)
    rows = [[0.5]] * (len(labels) - 2) + [[4], [-3]]
    result = margrave.evaluate(model, rows, labels)
    assert result.scores["anomaly_labels"] == anomalies
    assert [result.scores[name] for name in ("roc_auc", "pr_auc", "precision", "recall")] == [1, 1, 1, 1]
    assert "is treated as" in result.notes[0]
    for scores in evaluate_to_json(model, rows), evaluate_to_json(model, rows, [0] * len(rows)):
        assert scores["flagged_share"] == pytest.approx(2 / len(rows))
        assert "roc_auc" not in scores


def test_integer_weights_equal_repeated_rows():
    rows, labels, _, _ = make_train_test_blobs(3)
    weights = np.arange(120) % 3
    model = margrave.train(rows, labels, probability=True)
    weighted = evaluate_training_data(model, load_dataset(rows, labels, weight=weights)).scores
    repeated = evaluate_to_json(model, rows.repeat(weights, axis=0), labels.repeat(weights))
    assert weighted["confusion_matrix"] == repeated["confusion_matrix"]
    for name in "accuracy", "f1_macro", "roc_auc", "pr_auc", "log_loss":
        assert weighted[name] == pytest.approx(repeated[name])


def test_zero_weight_class_is_excluded():
    labels, weights = list("aabbcc"), [0, 0, 1, 1, 1, 1]
    model = margrave.train(LINE_ROWS, labels, weight=weights)
    scores = evaluate_training_data(model, load_dataset(LINE_ROWS, labels, weight=weights)).scores
    assert (scores["classes"], scores["confusion_matrix"]) == (["b", "c"], [[2, 0], [0, 2]])


def test_pooled_folds_match_cross_val_predict_with_absent_class():
    rows, labels, _, _ = make_train_test_blobs(2)
    labels = np.r_[[-1] * 3, labels[3:]]
    folds = [
        (
            margrave.train(
                rows[train_indices], labels[train_indices], scale="none", tol=1e-8, class_weight="none"
            ),
            test_indices,
        )
        for train_indices, test_indices in KFold(3).split(rows)
    ]
    y_pred = cross_val_predict(svm.SVC(tol=1e-8, break_ties=True), rows, labels, cv=KFold(3))
    scores = evaluate_folds(load_dataset(rows, labels), folds).scores
    assert folds[0][0].classes == (0, 1)
    assert scores["confusion_matrix"] == metrics.confusion_matrix(labels, y_pred).tolist()
    assert scores["scored_on"] == "out-of-fold"
    json.dumps(scores, allow_nan=False)


@pytest.mark.parametrize("container", [np.array, csr_array])
def test_training_rows_are_detected_in_any_order_and_container(container):
    rows, labels, X_test, y_true = make_train_test_blobs(2)
    rows[::3, 1] = 0
    model = margrave.train(rows, labels)
    assert evaluate_to_json(model, container(rows[::-1]), labels[::-1])["scored_on"] == "training"
    assert (
        evaluate_to_json(model, container(np.r_[X_test, rows[:5]]), np.r_[y_true, labels[:5]])["scored_on"]
        == "held-out"
    )


def test_partial_training_overlap_adds_note():
    rows, labels, X_test, y_true = make_train_test_blobs(2)
    model = margrave.train(rows, labels)
    assert "optimistic" in margrave.evaluate(model, rows[:60], labels[:60]).notes[0]
    assert margrave.evaluate(model, X_test, y_true).notes == ()
    low_overlap_result = margrave.evaluate(margrave.train(rows[:30], labels[:30]), rows, labels)
    assert low_overlap_result.origin == "held-out"
    assert "optimistic" in low_overlap_result.notes[0]


def test_low_cardinality_rows_are_not_detected_as_training_rows():
    rows = np.random.default_rng(0).integers(0, 2, (300, 3)).astype(float)
    model = margrave.train(rows[:100], rows[:100, 0])
    assert evaluate_to_json(model, rows[100:], rows[100:, 0])["scored_on"] == "held-out"


def test_file_columns_match_by_name_and_input_warnings_are_counted(tmp_path):
    table = {"size": [1, 2, 8, 9], "region": ["EU", "EU", "NA", "NA"], "bought": ["no", "no", "yes", "yes"]}
    margrave.train(pl.DataFrame(table), "bought", C=10).save(tmp_path / "m.margrave")
    (tmp_path / "new.csv").write_text("Bought;region;size\nno;eu;\nyes;AS;8,5\n;EU;1\n")
    result = margrave.evaluate(tmp_path / "m.margrave", tmp_path / "new.csv", separator=";")
    assert (result.scores["rows"], result.scores["accuracy"]) == (2, 1)
    for expected_text in "1 row with no target", "missing value: size (1)", "unseen in training: region (1)":
        assert expected_text in " ".join(result.notes)


def test_invalid_arguments_raise_descriptive_errors(three_class_model):
    with pytest.raises(margrave.InputError, match="no option 'seperator'"):
        margrave.evaluate(three_class_model, LINE_ROWS, list("aabbcc"), seperator=";")
    with pytest.raises(margrave.InputError, match="from_sklearn"):
        margrave.evaluate(svm.SVC(), LINE_ROWS, list("aabbcc"))
    with pytest.raises(margrave.InputError, match="another --target"):
        margrave.evaluate(three_class_model, np.zeros((2000, 1)), ["a", *map(str, range(1999))])
