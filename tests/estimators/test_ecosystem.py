"""Estimators used with scikit-learn meta-estimators, threads and processes."""

import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import margrave
from fit_helpers import make_noisy_problem
from margrave import SVC, SVR, NuSVC, NuSVR, OneClassSVM

WINE = load_wine(return_X_y=True)
ROWS, LABELS = make_noisy_problem(2, 3000, 8)


def make_scaled_pipeline(estimator):
    return make_pipeline(StandardScaler(), estimator)


def test_parallel_grid_search_scores_match_sklearn():
    grid = {"svc__C": [0.1, 10], "svc__gamma": [0.01, 1]}
    actual = GridSearchCV(make_scaled_pipeline(SVC(tol=1e-6)), grid, n_jobs=2).fit(*WINE)
    reference = GridSearchCV(make_scaled_pipeline(svm.SVC(tol=1e-6, break_ties=True)), grid).fit(*WINE)
    assert_array_equal(actual.cv_results_["mean_test_score"], reference.cv_results_["mean_test_score"])


def test_calibrated_classifier_cv_matches_sklearn():
    actual, reference = (
        CalibratedClassifierCV(make_scaled_pipeline(library.SVC(tol=1e-8)), ensemble=False)
        .fit(*WINE)
        .predict_proba(WINE[0])
        for library in (margrave, svm)
    )
    assert_allclose(actual, reference, atol=1e-4)


def test_bagging_handles_zero_weight_class():
    rows, labels = np.vstack([WINE[0], 2 * WINE[0][:1]]), np.append(WINE[1], 3)
    ensemble = make_scaled_pipeline(BaggingClassifier(SVC(probability=True), random_state=0)).fit(
        rows, labels
    )
    assert {len(estimator.classes_) for estimator in ensemble[-1].estimators_} == {3, 4}
    assert ensemble.score(*WINE) > 0.95


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_clone_pickle_and_model_file_predict_identically(estimator_class, tmp_path):
    rows, labels = ROWS[:200], LABELS[:200]
    estimator = estimator_class().fit(rows, labels)
    expected, pickle_size = estimator.predict(ROWS), len(pickle.dumps(estimator))
    estimator.model_.save(tmp_path / "model")
    copies = clone(estimator).fit(rows, labels), pickle.loads(pickle.dumps(estimator))
    for copy in *copies, margrave.load(tmp_path / "model"):
        assert_array_equal(copy.predict(ROWS), expected)
    assert_array_equal(copies[1].support_vectors_, estimator.support_vectors_)
    assert len(pickle.dumps(estimator)) == pickle_size


def fit_and_compute_decisions(C):
    return SVC(C=C).fit(ROWS, LABELS).decision_function(ROWS)


def test_concurrent_fit_and_predict():
    costs, shared_estimator = [0.3, 1, 3, 10] * 2, SVC().fit(ROWS, LABELS)
    with ThreadPoolExecutor(4) as pool:
        concurrent_decisions = list(pool.map(fit_and_compute_decisions, costs))
        labels = np.concatenate(list(pool.map(shared_estimator.predict, np.split(ROWS, 20))))
    assert_array_equal(concurrent_decisions, [fit_and_compute_decisions(C) for C in costs])
    assert_array_equal(labels, shared_estimator.predict(ROWS))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_can_fit_after_parent_fit():
    expected = fit_and_compute_decisions(1)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(fit_and_compute_decisions, [1]).get(timeout=60), expected)


def test_random_state_affects_only_probabilities():
    def fit_svc(random_state):
        return SVC(probability=True, random_state=random_state).fit(ROWS[:300], LABELS[:300])

    assert fit_svc(1).probA_ == fit_svc(np.random.RandomState(1)).probA_ != fit_svc(2).probA_
    assert_array_equal(fit_svc(None).predict(ROWS), SVC().fit(ROWS[:300], LABELS[:300]).predict(ROWS))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "C", "gamma"), [("magic", 100, 0.1), ("letter", 16, 0.25)])
def test_log_loss_is_within_two_percent_of_sklearn(public_data, name, C, gamma):
    train, test = (pd.read_csv(next((public_data / name).glob(f"{part}.*"))) for part in ("train", "test"))
    train = train[:6000]  # scikit-learn takes minutes on the full training set.
    labels, y_true = train.pop("target"), test.pop("target")
    actual, reference = (
        make_scaled_pipeline(library.SVC(C=C, gamma=gamma, probability=True, random_state=0)).fit(
            train, labels
        )
        for library in (margrave, svm)
    )
    assert log_loss(y_true, actual.predict_proba(test)) <= 1.02 * log_loss(
        y_true, reference.predict_proba(test)
    )
