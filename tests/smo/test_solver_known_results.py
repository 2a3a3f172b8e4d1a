"""Compare with analytic solutions, published results and scikit-learn."""

import numpy as np
import pytest
from sklearn import svm
from sklearn.datasets import load_iris, make_circles
from sklearn.metrics.pairwise import rbf_kernel

import margrave
from fit_helpers import fit_unscaled, make_column, make_noisy_problem
from margrave.kernels.expansion.evaluator import compute_primal_weights


def test_four_collinear_points_match_analytic_solution():
    model = fit_unscaled(make_column(-2, -1, 1, 2), [0, 0, 1, 1], kernel="linear", C=np.inf).model
    weights = compute_primal_weights(
        model.support_vectors, model.alphas, model.scaler.offset, model.scaler.scale
    )
    assert weights[0, 0] == pytest.approx(1)
    assert model.decision(make_column(0))[0] == pytest.approx(0, abs=1e-12)
    assert model.support_vectors.tolist() == [[-1], [1]]
    assert (model.summary.margin, model.summary.objective) == pytest.approx((1, -0.5))


@pytest.mark.parametrize(
    ("options", "is_separable"),
    [({"kernel": "linear"}, False), ({}, True), ({"kernel": "poly", "degree": 2}, True)],
)
def test_concentric_rings_require_nonlinear_kernel(options, is_separable):
    rows, labels = make_circles(300, noise=0.04, factor=0.4, random_state=0)
    accuracy = (margrave.train(rows, labels, **options).predict(rows) == labels).mean()
    assert accuracy == 1 if is_separable else accuracy < 0.75


def test_quadratic_kernel_matches_explicit_feature_map():
    rows, labels = make_noisy_problem(0, 120, 2)
    mapped_rows = np.column_stack([rows**2, np.sqrt(2) * rows.prod(axis=1)])
    implicit = fit_unscaled(rows, labels, kernel="poly", degree=2, gamma=1, tol=1e-9).model.decision(rows)
    explicit = fit_unscaled(mapped_rows, labels, kernel="linear", tol=1e-9).model.decision(mapped_rows)
    np.testing.assert_allclose(implicit, explicit, atol=1e-6)


@pytest.mark.parametrize("row_count", [200, 3000])
def test_refit_on_support_vectors_gives_same_model(row_count):
    rows, labels = make_noisy_problem(1, row_count, 3)
    full_fit = fit_unscaled(rows, labels, gamma=0.5, tol=1e-9)
    support_fit = fit_unscaled(rows[full_fit.support], labels[full_fit.support], gamma=0.5, tol=1e-9)
    assert len(support_fit.support) == len(full_fit.support) < 0.7 * row_count
    np.testing.assert_allclose(support_fit.model.decision(rows), full_fit.model.decision(rows), atol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
@pytest.mark.parametrize(
    ("sklearn_class", "task", "options"),
    [
        (svm.SVC, "classify", {"C": 2}),
        (svm.NuSVC, "classify", {"nu": 0.6}),
        (svm.SVR, "regress", {"C": 2, "epsilon": 0.2}),
        (svm.NuSVR, "regress", {"nu": 0.4}),
        (svm.OneClassSVM, "novelty", {"nu": 0.2}),
    ],
)
def test_decisions_match_sklearn(sklearn_class, task, options, kernel):
    rows, targets = make_noisy_problem(2, 150, 4, task)
    rows, options = rows + (task == "novelty"), options | {"kernel": kernel, "coef0": 1, "tol": 1e-8}
    reference = sklearn_class(**options).fit(rows, targets)
    expected = getattr(reference, "decision_function", reference.predict)(rows)
    decisions = fit_unscaled(rows, targets, task, **options).model.decision(rows)
    np.testing.assert_allclose(decisions, expected, atol=1e-4 * np.abs(expected).max())


def test_one_vs_one_shares_support_vectors():
    rows, labels = load_iris(return_X_y=True)
    model = fit_unscaled(rows, labels, tol=1e-8).model
    reference = svm.SVC(tol=1e-8, break_ties=True).fit(rows, labels)
    assert len(model.support_vectors) == len(reference.support_) < model.alphas.nnz
    np.testing.assert_allclose(model.decision(rows), reference.decision_function(rows), atol=1e-4)
    reference.decision_function_shape = "ovo"
    np.testing.assert_allclose(
        model.decision(rows, pairwise=True), reference.decision_function(rows), atol=1e-4
    )


def test_one_vs_rest_matches_binary_fits():
    rows, labels = load_iris(return_X_y=True)
    expected = [svm.SVC(tol=1e-8).fit(rows, labels == label).decision_function(rows) for label in range(3)]
    decisions = fit_unscaled(rows, labels, multiclass="ovr", tol=1e-8).model.decision(rows)
    np.testing.assert_allclose(decisions, np.transpose(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "percent"),
    [
        ("svmguide1", {"scale": "none"}, 66.925),
        ("svmguide1", {"scale": "minmax"}, 96.15),
        ("svmguide1", {"scale": "minmax", "C": 2, "gamma": 2}, 96.875),
        ("svmguide3", {"scale": "none"}, 2.439),
        ("svmguide3", {"scale": "minmax"}, 12.195),
        ("svmguide3", {"scale": "minmax", "C": 128, "gamma": 0.125}, 87.805),
    ],
)
def test_accuracies_match_libsvm_guide(public_data, name, options, percent):
    model = margrave.train(
        public_data / name / "train.svm", **{"gamma": "auto", "class_weight": "none"} | options
    )
    test_path = public_data / name / "test.svm"
    labels = [float(line.split()[0]) for line in test_path.read_text().splitlines()]
    # One svmguide1 row is so close to the boundary that solutions within `tol` can classify it either way.
    correct_mask = model.predict(test_path) == labels
    uncertain_mask = np.abs(model.decision(test_path)) < 5e-4
    assert uncertain_mask.sum() <= 1
    assert (
        (correct_mask & ~uncertain_mask).sum()
        <= round(percent * len(labels) / 100)
        <= (correct_mask | uncertain_mask).sum()
    )


def test_w8a_objective_matches_published_value(public_data):
    model = margrave.train(public_data / "w8a" / "train.svm.gz", C=16, gamma=0.03125, tol=1e-5, scale="none")
    assert model.summary.objective == pytest.approx(-15885.8455, rel=3e-7)
    # The remaining difference comes from LIBSVM rounding kernel values to float32.
    alphas, vectors = model.alphas.toarray()[0], model.support_vectors
    float32_kernel = rbf_kernel(vectors, gamma=0.03125).astype(np.float32)
    assert alphas @ float32_kernel @ alphas / 2 - np.abs(alphas).sum() == pytest.approx(-15885.8455, abs=1e-4)


@pytest.mark.parametrize("nu", [None, 1.0])
@pytest.mark.parametrize("row_count", [20, 30, 40, 50, 1200])
def test_regression_without_free_vectors_uses_midpoint_bias(row_count, nu):
    """With two equally weighted target values and a tiny C, any constant between them is optimal."""
    rng = np.random.default_rng(row_count)
    rows, values = rng.normal(size=(row_count, 2)), 10.0 * (np.arange(row_count) % 2)
    weights = np.repeat(10 ** rng.uniform(-6, 0, row_count // 2), 2)
    estimator = margrave.NuSVR(C=1e-3, nu=nu) if nu else margrave.SVR(C=1e-3)
    assert estimator.fit(rows, values, weights).predict(rows) == pytest.approx(5, abs=0.1)
