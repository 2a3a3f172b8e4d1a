import numpy as np
import pytest
from sklearn import svm
from sklearn.metrics import roc_auc_score

import margrave


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize(("column_count", "nu"), [(3, 0.05), (100, 0.05), (100, 0.2)])
def test_flagged_fraction_of_new_inliers_is_near_nu(column_count, nu, kernel):
    rows = np.random.default_rng(0).standard_t(8, size=(2400, column_count))
    model = margrave.train(rows[:400], task="novelty", nu=nu, kernel=kernel)
    assert np.mean(model.predict(rows[400:]) < 0) == pytest.approx(nu, abs=3 * np.sqrt(nu / 400))


def test_default_gamma_is_robust_to_training_anomalies():
    rng = np.random.default_rng(1)
    is_anomaly = np.arange(2000) % 40 == 0
    rows = rng.normal(size=(2000, 4)) + np.outer(is_anomaly, [3, 3, 0, 0])
    automatic, fixed_gamma = (
        margrave.train(rows[:1000], task="novelty", gamma=gamma) for gamma in ("scale", 0.25)
    )
    roc_aucs = [
        roc_auc_score(is_anomaly[1000:], -model.decision(rows[1000:])) for model in (automatic, fixed_gamma)
    ]
    assert roc_aucs[0] > max(0.95, roc_aucs[1] + 0.05)


def test_explicit_gamma_matches_sklearn():
    rows, options = np.random.default_rng(2).normal(size=(200, 3)), {"gamma": 0.3, "nu": 0.1, "tol": 1e-8}
    actual = margrave.train(rows, task="novelty", scale="none", **options).decision(rows)
    assert actual == pytest.approx(svm.OneClassSVM(**options).fit(rows).decision_function(rows), abs=1e-5)


@pytest.mark.parametrize("row_count", [1, 2, 50])
def test_identical_rows_are_inliers_and_distinct_row_is_outlier(row_count):
    assert margrave.train(np.ones((row_count, 2)), task="novelty").predict([[1, 1], [9, 1]]).tolist() == [
        1,
        -1,
    ]


def test_integer_weights_equal_repeated_rows():
    rows, counts = np.random.default_rng(3).normal(size=(90, 3)), np.arange(90) % 3
    weighted = margrave.train(rows, task="novelty", weight=counts, tol=1e-9)
    repeated = margrave.train(rows.repeat(counts, axis=0), task="novelty", tol=1e-9)
    assert weighted.decision(rows) == pytest.approx(repeated.decision(rows), abs=1e-6)
