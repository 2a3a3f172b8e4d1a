"""`from_sklearn` rejects a model that differs from its source, and only such a model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import margrave
from margrave import InputError, from_sklearn
from margrave.importing import sklearn_verification

pytestmark = pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3))
TARGETS = X[:, 0] + RANDOM.normal(0, 0.5, 120)
LABELS = {2: np.digitize(TARGETS, [0]), 3: np.digitize(TARGETS, [-0.5, 0.5])}
COLUMNS = {
    "amount": np.where(X[:, 1] > 1, np.nan, X[:, 0]),
    "region": RANDOM.choice(["EU", "US"], 120).tolist(),
    "constant": ["a"] * 120,
    "note": [" ".join(RANDOM.choice(["good", "bad", "late", "fine"], 4)) for _ in range(120)],
    "unused": ["b"] * 120,
}


def build_pipeline(estimator):
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["amount"]),
        (OneHotEncoder(drop="first"), ["region", "constant"]),
        (TfidfVectorizer(), "note"),
    )
    return make_pipeline(transformer, estimator)


@pytest.mark.parametrize(
    ("estimator_type", "class_count"), [(svm.SVC, 2), (svm.SVC, 3), (svm.NuSVC, 3), (margrave.SVC, 3)]
)
def test_calibration_of_coupled_probabilities_is_rejected(estimator_type, class_count):
    source = CalibratedClassifierCV(estimator_type(probability=True), ensemble=False, cv=2)
    with pytest.raises(InputError, match="Remove probability=True"):
        from_sklearn(source.fit(X, LABELS[class_count]))


def test_calibration_of_binary_margrave_probabilities_is_exact():
    source = CalibratedClassifierCV(margrave.SVC(probability=True), ensemble=False, cv=2).fit(X, LABELS[2])
    assert_allclose(from_sklearn(source).probabilities(X), source.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize(
    ("source", "targets", "method"),
    [
        (svm.SVC(), LABELS[2], "predict"),
        (svm.SVC(), LABELS[3], "predict"),
        (svm.SVC(decision_function_shape="ovo"), LABELS[3], "decision_function"),
        (svm.SVC(probability=True, random_state=0), LABELS[3], "predict_proba"),
        (svm.LinearSVC(), LABELS[3], "decision_function"),
        (svm.SVR(epsilon=1e-5, tol=1e-6), TARGETS * 1e-3, "predict"),
        (svm.OneClassSVM(), None, "predict"),
        (CalibratedClassifierCV(svm.SVC(), ensemble=False), LABELS[3], "predict_proba"),
    ],
)
def test_mismatch_in_any_output_is_rejected(source, targets, method, monkeypatch):
    from_sklearn(source.fit(X, targets))
    original = getattr(source, method)
    monkeypatch.setitem(vars(source), method, lambda rows: original(rows)[::-1])
    with pytest.raises(InputError, match=r"differs from its \w+ on \d+ of 64 sample rows"):
        from_sklearn(source)


@pytest.mark.parametrize("estimator_type", [svm.SVC, svm.LinearSVC])
@pytest.mark.parametrize("step_type", [SimpleImputer, OneHotEncoder, TfidfVectorizer])
def test_mismatch_in_any_transformer_is_rejected(estimator_type, step_type, monkeypatch):
    source = build_pipeline(estimator_type()).fit(pd.DataFrame(COLUMNS), LABELS[2])
    from_sklearn(source)
    original = step_type.transform

    def transform_differently(step, rows):
        if step_type is SimpleImputer:  # differs only on missing values
            return original(step, rows.fillna(5))
        return original(step, rows) * 0.5

    monkeypatch.setattr(step_type, "transform", transform_differently)
    with pytest.raises(InputError, match="differs from its"):
        from_sklearn(source)


def test_source_that_cannot_predict_is_rejected():
    source = svm.SVC().fit(X, LABELS[2])
    del source.support_
    with pytest.raises(InputError, match=r"cannot be verified.*support_"):
        from_sklearn(source)


def test_verification_without_pandas(monkeypatch):
    monkeypatch.setattr(sklearn_verification, "find_spec", lambda name: None)
    frame = pl.DataFrame(COLUMNS)
    source = build_pipeline(svm.SVC()).fit(frame, LABELS[2])
    assert_allclose(from_sklearn(source).decision(frame), source.decision_function(frame), atol=1e-9)


def test_tied_votes_and_zero_margins_are_not_a_mismatch():
    rows = np.random.default_rng(1).integers(2, size=(120, 2)).astype(float)
    source = svm.SVC(decision_function_shape="ovo").fit(rows, np.arange(120) % 6)
    assert_allclose(
        from_sklearn(source).decision(rows, pairwise=True), source.decision_function(rows), atol=1e-9
    )


def test_wide_sparse_source_is_verified():
    rows = csr_array((X.ravel(), np.tile([0, 7, 2**20 + 5], 120), np.arange(121) * 3))
    source = CalibratedClassifierCV(margrave.SVC(), ensemble=False, cv=2).fit(rows, LABELS[2])
    assert_allclose(from_sklearn(source).probabilities(rows), source.predict_proba(rows), atol=1e-9)
