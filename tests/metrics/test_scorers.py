import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer, get_scorer_names

from margrave import InputError
from margrave.dataset.loading import load_dataset
from margrave.metrics.scorers import resolve_metric

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")


class StubClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that treats its input rows as class probabilities."""

    def predict(self, rows):
        return self.classes_[rows.argmax(axis=1)]

    def predict_proba(self, rows):
        return rows


class StubRegressor(RegressorMixin, BaseEstimator):
    def predict(self, rows):
        return rows[:, 0]


def make_classifier_case(labels, seed, row_count=40):
    rng = np.random.default_rng(seed)
    rows = (
        rng.integers(1, 5, (row_count, len(labels))) + np.eye(len(labels))[np.arange(row_count) % len(labels)]
    )
    estimator = StubClassifier()
    estimator.classes_ = np.array(labels)
    return estimator, rows / rows.sum(axis=1, keepdims=True), np.resize(labels, row_count), "classify"


def compute_both_scores(name, estimator, rows, targets, task, weights):
    """Return (Margrave's score, scikit-learn's score), with None where the metric is rejected."""
    try:
        reference = get_scorer(name)(
            estimator, rows, targets, **({} if weights is None else {"sample_weight": weights})
        )
    except ValueError, TypeError, AttributeError:
        reference = None
    dataset = load_dataset(rows, targets, task=task)
    try:
        metric = resolve_metric(dataset, name)
    except InputError:
        return None, reference
    outcomes = rows.argmax(axis=1) if task == "classify" else rows[:, 0]
    y_pred = outcomes if metric.response_type == "outcomes" else rows
    return metric.score(
        dataset.targets, y_pred, np.ones(len(rows)) if weights is None else weights
    ), reference


@pytest.mark.parametrize("name", [name for name in get_scorer_names() if not name.endswith("_samples")])
def test_every_scorer_matches_sklearn(name):
    rng, comparison_count = np.random.default_rng(0), 0
    regression = StubRegressor(), 1 + rng.random((40, 1)), 1 + rng.random(40), "regress"
    for case in regression, *(make_classifier_case(labels, 0) for labels in ([-1, 1], [1, 2], [0, 1, 2, 3])):
        for weights in None, 0.1 + rng.random(40):
            actual, reference = compute_both_scores(name, *case, weights)
            if actual is not None and reference is not None:
                assert actual == pytest.approx(reference, rel=1e-12, abs=1e-14)
                comparison_count += 1
    assert comparison_count


@given(
    st.sampled_from(["precision", "recall", "f1", "jaccard"]),
    st.sampled_from(["macro", "micro", "weighted"]),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 3)), min_size=1, max_size=8),
)
def test_averages_match_sklearn_with_absent_classes(base_metric, average, samples):
    y_true, y_pred, weights = np.array(samples).T
    estimator, rows, targets, _ = make_classifier_case(range(5), 0)
    name = f"{base_metric}_{average}"
    actual = resolve_metric(load_dataset(rows, targets), name).score(y_true, y_pred, weights * 1.0)
    assert actual == pytest.approx(
        get_scorer(name)(estimator, np.eye(5)[y_pred], y_true, sample_weight=weights)
    )


@pytest.mark.parametrize(
    ("labels", "positive", "recall"),
    [("aabb", None, 1 / 3), ("abbb", None, 1), ("aaab", None, 1 / 3), ("abbb", "b", 1 / 3)],
)
def test_positive_class_is_explicit_then_minority_then_second(labels, positive, recall):
    metric = resolve_metric(load_dataset(np.eye(4), list(labels)), "recall", positive)
    assert metric.score(np.array([0, 1, 1, 1]), np.array([0, 1, 0, 0]), np.ones(4)) == pytest.approx(recall)


@pytest.mark.parametrize(
    ("name", "message"), [("acuracy", "such as accuracy"), ("r2", "does not apply"), ("f1", "Use f1_macro")]
)
def test_invalid_metric_error_suggests_alternative(name, message):
    with pytest.raises(InputError, match=message):
        resolve_metric(load_dataset(np.eye(3), ["a", "b", "c"]), name)
