import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import rbf_kernel, sigmoid_kernel
from sklearn.model_selection import cross_val_predict

import margrave
from fit_helpers import make_noisy_problem
from margrave import SVC, InputError, OneClassSVM, check_mercer

ROWS, LABELS = make_noisy_problem(1, 120, 3)
WORDS = ["tree", "trees", "street", "three", "milk", "silk", "milky", "skill"]


def count_shared_letters(words, others):
    return [[len(set(word) & set(other)) for other in others] for word in words]


def test_precomputed_and_callable_kernels_match_builtin():
    def predict_out_of_fold(kernel, rows):
        estimator = SVC(kernel=kernel, gamma="auto", tol=1e-9)
        return cross_val_predict(estimator, rows, LABELS, cv=3, method="decision_function")

    assert_allclose(
        predict_out_of_fold("precomputed", rbf_kernel(ROWS)), predict_out_of_fold("rbf", ROWS), atol=1e-6
    )
    assert_allclose(predict_out_of_fold(rbf_kernel, ROWS), predict_out_of_fold("rbf", ROWS), atol=1e-6)


def test_callable_kernel_accepts_non_numeric_input():
    estimator = SVC(kernel=count_shared_letters, probability=True).fit(WORDS, list("ttttmmmm"))
    for copy in estimator, pickle.loads(pickle.dumps(estimator)):
        assert copy.predict(["reset", "slim"]).tolist() == ["t", "m"]
        assert copy.model_.predict(["reset", "slim"]).tolist() == ["t", "m"]
        assert_array_equal(copy.model_.decision(WORDS), estimator.decision_function(WORDS))
        assert_array_equal(copy.model_.probabilities(WORDS), estimator.predict_proba(WORDS))
    assert OneClassSVM(kernel=count_shared_letters).fit(WORDS[:4]).predict(["milk"])[0] == -1


def test_save_rejects_callable_kernel_and_accepts_precomputed(tmp_path):
    path, gram_matrix = tmp_path / "model.margrave", rbf_kernel(ROWS)
    with pytest.raises(InputError, match=r"callable kernel.*contains no code"):
        SVC(kernel=rbf_kernel).fit(ROWS, LABELS).model_.save(path)
    assert not path.exists()
    estimator = SVC(kernel="precomputed").fit(gram_matrix, LABELS)
    estimator.model_.save(path)
    assert_array_equal(margrave.load(path).decision(gram_matrix), estimator.decision_function(gram_matrix))


@pytest.mark.parametrize(
    ("function", "message"), [(lambda a, b: a, "shape"), (lambda a, b: a @ b.T * np.nan, "NaN")]
)
def test_invalid_callable_kernel_result_raises(function, message):
    with pytest.raises(InputError, match=message):
        SVC(kernel=function).fit(ROWS, LABELS)


def test_mercer_accepts_valid_kernels_despite_rounding():
    float32_rows = ROWS.astype(np.float32)
    assert check_mercer(rbf_kernel, ROWS) and check_mercer(count_shared_letters, WORDS)
    assert check_mercer(ROWS @ ROWS.T * 1e12) and check_mercer("precomputed", float32_rows @ float32_rows.T)
    assert check_mercer("poly", ROWS, coef0=1) and check_mercer("rbf", ROWS) and check_mercer("linear", ROWS)


def test_mercer_reports_violation():
    indefinite = check_mercer([[1, 2], [2, 1]])
    assert not indefinite and indefinite.symmetric and indefinite.smallest_eigenvalue == pytest.approx(-1)
    asymmetric = check_mercer([[2, 1], [0, 2]])
    assert not asymmetric and asymmetric.positive_semidefinite and asymmetric.asymmetry == 1
    assert not check_mercer(np.array([[1, 2], [2, 1]]) * 1e-20)
    sigmoid = check_mercer("sigmoid", ROWS, gamma=2, coef0=-1)
    expected = np.linalg.eigvalsh(sigmoid_kernel(ROWS, gamma=2, coef0=-1))[0]
    assert not sigmoid and sigmoid.smallest_eigenvalue == pytest.approx(expected)


def test_mercer_checks_only_subsample():
    assert check_mercer(rbf_kernel, np.arange(1e6)[:, None], sample=50).rows == 50


@pytest.mark.parametrize("arguments", [(np.ones((2, 3)),), (rbf_kernel,), (rbf_kernel, []), ("gauss", ROWS)])
def test_mercer_rejects_invalid_arguments(arguments):
    with pytest.raises(InputError):
        check_mercer(*arguments)
