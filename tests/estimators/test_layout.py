"""Compare fitted attributes and outputs with scikit-learn's, at a tolerance tight enough for a unique solution."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, csr_matrix, hstack, issparse, random_array
from sklearn import config_context, get_config, svm
from sklearn.exceptions import NotFittedError

import margrave
from fit_helpers import make_column, make_noisy_problem
from margrave import SVC, SVR, NuSVC, OneClassSVM
from numpy_reference import to_dense

ESTIMATOR_CASES = [
    ("SVC", 2),
    ("SVC", 4),
    ("NuSVC", 2),
    ("NuSVC", 3),
    ("SVR", 0),
    ("NuSVR", 0),
    ("OneClassSVM", 0),
]
ATTRIBUTES = "support_ support_vectors_ n_support_ dual_coef_ intercept_ coef_ offset_ classes_ class_weight_"
ATTRIBUTES += " fit_status_ shape_fit_ n_features_in_"


def make_problem(class_count):
    rows, signal = make_noisy_problem(3, 90, 5, "regress")
    edges = np.quantile(signal, np.linspace(0, 1, class_count + 1)[1:-1])
    return rows + 0.7, np.digitize(signal, edges) * 10 if class_count else signal


def compute_cubic_kernel(a, b):
    return (to_dense(a) @ to_dense(b).T / 5 + 1) ** 3


@pytest.mark.parametrize("name", sorted({name for name, _ in ESTIMATOR_CASES}))
def test_parameters_and_defaults_match_sklearn(name):
    reference = getattr(svm, name)().get_params()
    expected = {key: False if key == "probability" else value for key, value in reference.items()}
    assert getattr(margrave, name)().get_params() == expected
    assert not hasattr(getattr(margrave, name)(**reference).fit(*make_problem(2)), "predict_proba")


@pytest.mark.parametrize("container", [np.array, csr_matrix])
@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly", "precomputed", compute_cubic_kernel])
@pytest.mark.parametrize(("name", "class_count"), ESTIMATOR_CASES)
def test_attribute_layout_and_signs_match_sklearn(name, class_count, kernel, container):
    rows, targets = make_problem(class_count)
    rows = compute_cubic_kernel(rows, rows) if kernel == "precomputed" else container(rows)
    options = {"kernel": kernel, "coef0": 1.0, "tol": 1e-9} | ({"nu": 0.85} if name == "NuSVC" else {})
    estimator_under_test, reference = (
        getattr(library, name)(**options).fit(rows, targets) for library in (margrave, svm)
    )
    for attribute in ATTRIBUTES.split():
        assert hasattr(estimator_under_test, attribute) == hasattr(reference, attribute), attribute
        if hasattr(reference, attribute):
            actual, expected = getattr(estimator_under_test, attribute), getattr(reference, attribute)
            assert type(actual) is type(expected), attribute
            assert getattr(actual, "dtype", None) == getattr(expected, "dtype", None), attribute
            # LIBSVM caches kernel values in float32.
            assert_allclose(
                to_dense(actual), to_dense(expected), rtol=2e-3, atol=2e-3, strict=True, err_msg=attribute
            )
    assert type(estimator_under_test.n_iter_) is type(reference.n_iter_) and np.shape(
        estimator_under_test.n_iter_
    ) == np.shape(reference.n_iter_)
    assert 0 <= estimator_under_test.kkt_gap_ <= 1e-9

    methods = [
        method_name
        for method_name in ("decision_function", "score_samples")
        if hasattr(reference, method_name)
    ] or ["predict"]
    for shape_options in (
        [{"decision_function_shape": shape_name} for shape_name in ("ovr", "ovo")] if class_count else [{}]
    ):
        for method in methods:
            actual, expected = (
                getattr(estimator.set_params(**shape_options), method)(rows)
                for estimator in (estimator_under_test, reference)
            )
            assert_allclose(actual, expected, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("class_count", [2, 3])
def test_platt_coefficients_reproduce_probabilities_in_libsvm(class_count):
    rows, labels = make_problem(class_count)
    estimator_under_test, reference = (
        library.SVC(probability=True, tol=1e-9).fit(rows, labels) for library in (margrave, svm)
    )
    reference._probA, reference._probB = (
        np.array(estimator_under_test.probA_),
        np.array(estimator_under_test.probB_),
    )
    assert_allclose(estimator_under_test.predict_proba(rows), reference.predict_proba(rows), atol=5e-3)
    assert SVC().fit(rows, labels).probA_.shape == (0,)


@pytest.mark.parametrize("container", [np.array, csr_array])
def test_intercept_refers_to_uncentered_rows(container):
    estimator = SVC(kernel="linear", C=1000, tol=1e-8).fit(container(make_column(10000, 10001)), [0, 1])
    assert_allclose(to_dense(estimator.coef_), [[2]])
    assert_allclose(estimator.intercept_, [-20001])


@pytest.mark.skipif("sparse_interface" not in get_config(), reason="this scikit-learn has no such setting")
def test_sparse_attributes_follow_the_configured_interface():
    rows, labels = make_problem(3)
    with config_context(sparse_interface="sparray"):
        estimator = SVC(kernel="linear").fit(csr_matrix(rows), labels)
        assert {type(estimator.coef_), type(estimator.dual_coef_), type(estimator.support_vectors_)} == {
            csr_array
        }


def test_attributes_are_absent_before_fit_and_reset_by_refit():
    estimator = SVC(kernel="linear")
    for attribute in "coef_", "dual_coef_", "intercept_", "n_support_", "support_vectors_":
        assert not hasattr(estimator, attribute)
    frame = pd.DataFrame(make_problem(2)[0], columns=list("abcde"))
    assert estimator.fit(frame, make_problem(2)[1]).coef_.shape == (1, 5)
    assert estimator.fit(*make_problem(3)).coef_.shape == (3, 5)
    assert not hasattr(estimator, "feature_names_in_")
    with pytest.raises(ValueError, match="class"):
        estimator.fit(make_column(1, 2), [0, 0])
    with pytest.raises(NotFittedError):
        estimator.predict(make_column(1))


@pytest.mark.parametrize("estimator", [SVC(), SVR(kernel="linear"), OneClassSVM()])
def test_mutating_data_or_attributes_does_not_affect_predictions(estimator):
    rows, labels = make_problem(2)
    queries, expected = rows.copy(), type(estimator)(**estimator.get_params()).fit(rows, labels).predict(rows)
    estimator.fit(rows, labels)
    for array in rows, labels, estimator.support_vectors_, estimator.dual_coef_, estimator.intercept_:
        array[:] = 0
    assert_array_equal(estimator.predict(queries), expected)


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_zero_weight_rows_and_classes_are_excluded(estimator_class):
    rows = make_column(0, 1, 5, 6, 10, 11)
    for container in np.array, csr_array:
        estimator = estimator_class(kernel="linear").fit(
            container(rows), list("aabbcc"), sample_weight=[0, 0, 1, 1, 1, 1]
        )
        assert "".join(estimator.predict(rows)) == "bbbbcc"
        assert_array_equal(estimator.classes_, ["b", "c"])
        assert_array_equal(estimator.support_, [3, 4])
        assert_array_equal(to_dense(estimator.support_vectors_), make_column(6, 10))


def test_vote_tie_is_broken_by_margin():
    rows = np.array([[0, 0], [4, 0], [0, 3], [5, 5], [2, 1], [1, 4]])
    for names in "abc", "cab", "bca":
        estimator = SVC(kernel="linear").fit(rows, np.array(list(names))[[0, 1, 2, 0, 2, 1]])
        assert estimator.predict([[-2, 7]])[0] == names[2]


def test_wide_multiclass_coefficients_stay_sparse():
    labels = np.arange(300) % 100
    class_indicators = csr_array((np.full(300, 3.0), (np.arange(300), labels * 500)), shape=(300, 50_000))
    rows = class_indicators + random_array((300, 50_000), density=2e-4, random_state=0)
    estimator = SVC(kernel="linear").fit(rows, labels)
    assert (
        issparse(estimator.coef_)
        and estimator.coef_.shape == (4950, 50_000)
        and estimator.coef_.nnz < 500_000
    )
    assert estimator.dual_coef_.shape == (99, len(estimator.support_))
    assert_array_equal(estimator.predict(rows), labels)
    pairwise = estimator.set_params(decision_function_shape="ovo").decision_function(rows[:5])
    assert_allclose(to_dense(rows[:5] @ estimator.coef_.T) + estimator.intercept_, pairwise, atol=1e-9)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("gamma", ["scale", "auto"])
def test_hashed_features_keep_input_width_in_attributes(kernel, gamma):
    rows, labels = make_problem(2)
    hash_matrix = csr_matrix(
        (np.ones(rows.shape[1]), (range(rows.shape[1]), 70_001 * np.arange(rows.shape[1])))
    )
    wide = hstack([csr_matrix(rows) @ hash_matrix, csr_matrix((len(rows), 2**21))], format="csr")
    estimator_under_test, reference = (
        estimator_class(kernel=kernel, gamma=gamma, tol=1e-9).fit(wide, labels)
        for estimator_class in (SVC, svm.SVC)
    )
    assert estimator_under_test.model_.encoder.width == rows.shape[1]
    assert (estimator_under_test.n_features_in_, estimator_under_test.shape_fit_) == (
        reference.n_features_in_,
        reference.shape_fit_,
    )
    assert abs(estimator_under_test.support_vectors_ - wide[estimator_under_test.support_]).max() == 0
    unseen = wide + csr_matrix(([2.0], ([0], [5])), shape=wide.shape)
    assert_allclose(
        estimator_under_test.decision_function(unseen), reference.decision_function(unseen), atol=1e-4
    )
    if kernel == "linear":
        assert abs(estimator_under_test.coef_ - reference.coef_).max() < 1e-4
