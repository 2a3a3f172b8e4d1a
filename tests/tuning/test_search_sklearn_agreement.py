"""Compare candidate scores with GridSearchCV on the same folds."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn import svm
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import margrave
from fit_helpers import make_noisy_problem

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
GRID = {"C": [0.1, 1, 10], "gamma": [0.001, 0.01, 0.1]}


def assert_matches_grid_search(
    result, steps, rows, targets, grid, folds, metric=None, tolerance=1e-9, **fit_params
):
    pipeline = make_pipeline(*steps)
    prefix = f"{pipeline.steps[-1][0]}__"
    param_grid = {prefix + name: values for name, values in grid.items()}
    search = GridSearchCV(pipeline, param_grid, cv=folds, scoring=metric, refit=False, error_score="raise")
    reference = search.fit(rows, targets, **fit_params).cv_results_
    assert len(result.cells) == len(reference["params"])
    for options, score, std in zip(
        reference["params"], reference["mean_test_score"], reference["std_test_score"], strict=True
    ):
        [candidate] = [
            candidate
            for candidate in result.cells
            if all(candidate[name] == options[prefix + name] for name in grid)
        ]
        assert candidate["score"] == pytest.approx(score, abs=tolerance), candidate
        assert candidate["spread"] == pytest.approx(std, abs=tolerance), candidate


@pytest.mark.parametrize("metric", ["accuracy", "f1_macro"])
def test_breast_cancer_scores_match(metric):
    rows, targets = load_breast_cancer(return_X_y=True)
    result = margrave.tune(rows, targets, **GRID, metric=metric)
    assert_matches_grid_search(result, [StandardScaler(), svm.SVC()], rows, targets, GRID, FOLDS, metric)
    assert result.best_score == max(candidate["score"] for candidate in result.cells)
    refit = margrave.train(rows, targets, **result.best)
    assert np.array_equal(result.model.decision(rows), refit.decision(rows))


@pytest.mark.parametrize("metric", ["roc_auc", "average_precision"])
def test_ranking_metric_scores_match(metric):
    rows, targets = make_noisy_problem(0, 300, 4)
    grid = {"C": [1, 10], "gamma": [0.1]}
    result = margrave.tune(rows, targets + 1, **grid, metric=metric, tol=1e-7)
    assert_matches_grid_search(
        result, [StandardScaler(), svm.SVC(tol=1e-7)], rows, targets + 1, grid, FOLDS, metric
    )


def test_multiclass_scores_match_with_class_weights_and_splitter():
    rows, targets = load_wine(return_X_y=True)
    folds, weights = ShuffleSplit(4, test_size=0.5, random_state=1), {0: 5, 1: 0.3, 2: 1}
    result = margrave.tune(rows, targets, **GRID, folds=folds, class_weight=weights, tol=1e-6)
    reference = svm.SVC(class_weight=weights, break_ties=True, tol=1e-6)
    assert_matches_grid_search(result, [StandardScaler(), reference], rows, targets, GRID, folds)


def test_imputation_scaling_and_gamma_are_fitted_per_fold():
    rows, targets = make_noisy_problem(1, 120, 3, "regress")
    rows[:24] = 6 * rows[:24] + 9  # Leaking the first fold would shift every statistic.
    rows[30, 1] = np.nan  # Too few missing values to add an indicator column.
    grid, folds = {"C": [1, 10], "gamma": ["scale", "auto"]}, KFold(5)
    result = margrave.tune(rows, targets, **grid, folds=folds, scale="none", tol=1e-8)
    assert_matches_grid_search(
        result, [SimpleImputer(), svm.SVR(tol=1e-8)], rows, targets, grid, folds, tolerance=1e-5
    )

    labels = targets > 0
    result = margrave.tune(rows, labels, **grid, folds=folds, metric="roc_auc", tol=1e-8)
    steps = [SimpleImputer(), StandardScaler(), svm.SVC(tol=1e-8)]
    assert_matches_grid_search(result, steps, rows, labels, grid, folds, "roc_auc")


@pytest.mark.parametrize(
    ("estimator", "grid"),
    [
        (svm.SVR, {"C": [10, 100], "gamma": [10], "epsilon": [1, 20]}),
        (svm.NuSVR, {"C": [10, 100], "gamma": [10], "nu": [0.2, 0.6]}),
    ],
)
def test_regression_scores_match(estimator, grid):
    rows, targets = load_diabetes(return_X_y=True)
    metric, folds = "neg_mean_absolute_error", KFold(5, shuffle=True, random_state=3)
    result = margrave.tune(
        rows, targets, **grid, task="regress", scale="none", metric=metric, seed=3, tol=1e-5
    )
    assert_matches_grid_search(
        result, [estimator(tol=1e-5)], rows, targets, grid, folds, metric, tolerance=1e-3
    )


def test_nu_svc_scores_match_with_groups():
    rows, targets = make_noisy_problem(2, 240, 4)
    grid, groups = {"nu": [0.4, 0.6, 0.8], "gamma": [0.3]}, np.arange(240) // 10
    result = margrave.tune(rows, targets, **grid, folds=GroupKFold(3), group=groups, tol=1e-7)
    steps = [StandardScaler(), svm.NuSVC(tol=1e-7)]
    assert_matches_grid_search(result, steps, rows, targets, grid, GroupKFold(3), groups=groups)


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_sparse_scores_match(kernel):
    rows, targets = make_noisy_problem(3, 200, 60, density=0.1)
    grid = {"C": [0.1, 10]} | ({"degree": [1, 2], "gamma": [0.1]} if kernel == "poly" else {})
    result = margrave.tune(csr_array(rows), targets, **grid, kernel=kernel, coef0=1, tol=1e-7)
    assert_matches_grid_search(
        result, [svm.SVC(kernel=kernel, coef0=1, tol=1e-7)], rows, targets, grid, FOLDS
    )
