"""Inputs that SVM implementations are known to mishandle."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import margrave
from fit_helpers import fit_unscaled, make_column, make_noisy_problem
from margrave import InputError, NotConvergedError
from margrave.model import get_scorer
from numpy_reference import compute_fit_kkt_gap, compute_margins

parametrize_container = pytest.mark.parametrize("container", [np.asarray, csr_array])


@pytest.mark.parametrize("offset", [1e4, -1e9, 1e13])
@parametrize_container
def test_linear_fit_is_accurate_with_large_offset(offset, container):
    rows = container(make_column(offset, offset + 1))
    assert fit_unscaled(rows, [0, 1], kernel="linear", C=1000).model.decision(rows) == pytest.approx([-1, 1])


@pytest.mark.parametrize("row_count", [100, 2500])
@parametrize_container
def test_rbf_is_translation_invariant(row_count, container):
    rows, labels = make_noisy_problem(0, row_count, 3)
    shifted = rows + 1.7e9
    expected = fit_unscaled(shifted - 1.7e9, labels, tol=1e-7).model.decision(shifted - 1.7e9)
    decisions = fit_unscaled(container(shifted), labels, tol=1e-7).model.decision(container(shifted))
    np.testing.assert_allclose(decisions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("row_count", "column_count", "density"), [(100, 2, 1.0), (2200, 2, 1.0), (200, 300, 0.02)]
)
def test_rbf_is_accurate_for_distant_clusters(row_count, column_count, density):
    rows, labels = make_noisy_problem(1, row_count, column_count, density=density)
    rows[::5, 0] += 1e9
    fit = fit_unscaled(rows, labels, gamma=0.5)
    assert compute_fit_kkt_gap(fit, rows, labels, np.ones(row_count)) <= 1e-3
    np.testing.assert_allclose(fit.model.decision(rows), compute_margins(fit.model, rows)[:, 0], atol=1e-9)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_gamma_scale_is_invariant_to_feature_scale(factor):
    rows, labels = make_noisy_problem(2, 2200, 3)
    expected = fit_unscaled(rows, labels, tol=1e-6).model.decision(rows)
    np.testing.assert_allclose(
        fit_unscaled(rows * factor, labels, tol=1e-6).model.decision(rows * factor), expected, atol=1e-4
    )


@pytest.mark.parametrize("factor", [1e2, 1e4, 1e5])
def test_large_norms_converge(factor):
    rows = make_column(1, 2, 3, 4, 5) * factor
    model = fit_unscaled(rows, [0, 1, 0, 1, 1], kernel="linear").model
    assert model.summary.converged
    # The minimum hinge loss is 8/3, for the line through (1, -1) and (4, 1); ||w||² is negligible.
    assert model.summary.objective == pytest.approx(-8 / 3, abs=2e-3)


def test_high_degree_polynomial_converges():
    rows, labels = make_column(1, 2, 3, 4, 5), [0, 1, 0, 1, 1]
    fit = fit_unscaled(rows, labels, kernel="poly", degree=7, gamma=1000, coef0=1e3)
    assert fit.failure_message is None
    assert fit.model.predict(rows).tolist() == labels


@pytest.mark.parametrize(
    ("rows", "degree", "gamma"),
    [(make_column(1, 2, 3, 4, 5), 7, 1000), (make_column(100, 200, 300, 400, 500), 9, 1)],
)
def test_precision_limit_raises_not_converged(rows, degree, gamma):
    with pytest.raises(NotConvergedError, match=r"KKT gap of .*scale the data"):
        margrave.train(rows, [0, 1, 0, 1, 1], kernel="poly", degree=degree, gamma=gamma, scale="none")


@pytest.mark.parametrize("options", [{"kernel": "poly", "degree": 200, "gamma": 1}, {"kernel": "linear"}, {}])
def test_kernel_overflow_raises(options):
    with pytest.raises(InputError, match="overflow"):
        fit_unscaled(
            make_column(100, 200, 300, 400 if "degree" in options else 1e200), [0, 1, 0, 1], **options
        )


def test_time_limit_error_reports_kkt_gap_and_remedy():
    with pytest.raises(NotConvergedError, match=r"time limit.*KKT gap of .*increase max_time"):
        margrave.train(*make_noisy_problem(3, 3000, 4), max_time=1e-9)


@pytest.mark.parametrize(
    ("rows", "labels", "kernel"),
    [
        (make_column(1, 1), [0, 1], "rbf"),
        (make_column(1, 1), [0, 1], "linear"),
        (make_column(1, 2, 3), [0, 1, 0], "linear"),
        (*make_noisy_problem(4, 2500, 3), "linear"),
        (*make_noisy_problem(4, 300, 2), "poly"),
    ],
)
def test_inseparable_hard_margin_raises(rows, labels, kernel):
    with pytest.raises(InputError, match="classes 0 and 1 cannot be separated"):
        fit_unscaled(rows, labels, kernel=kernel, C=np.inf)


@pytest.mark.parametrize("row_count", [100, 2500])
def test_hard_margin_constraints_hold_for_all_rows(row_count):
    rows, _ = make_noisy_problem(5, row_count, 3)
    labels = rows.sum(axis=1) > 0
    model = fit_unscaled(rows, labels, kernel="linear", C=np.inf).model
    assert (model.decision(rows) * np.where(labels, 1, -1)).min() == pytest.approx(1, abs=1e-3)


def test_support_indices_account_for_zero_weight_rows():
    fit = fit_unscaled(
        make_column(-9, -8, -1, 1, 8), [0, 0, 0, 1, 1], weights=[0, 0, 1, 1, 1], kernel="linear"
    )
    assert fit.support.tolist() == [2, 3]


@parametrize_container
def test_zero_weight_class_is_excluded(container):
    rows = container(make_column(0, 1, 5, 6, 10, 11))
    model = fit_unscaled(rows, list("aabbcc"), weights=[0, 0, 1, 1, 1, 1], kernel="linear").model
    assert "".join(model.predict(rows)) == "bbbbcc"


@pytest.mark.parametrize("scale", ["none", "standard", "minmax"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        ("classify", {}),
        ("classify", {"nu": 0.5}),
        ("classify", {"class_weight": "balanced"}),
        ("regress", {}),
        ("novelty", {"nu": 0.3}),
    ],
)
def test_integer_weights_equal_repeated_rows(task, options, scale):
    rows, targets = make_noisy_problem(6, 40, 3, task)
    counts = np.random.default_rng(0).integers(0, 4, 40)
    rows[counts == 0] *= 1000
    repeat_indices, options = np.repeat(np.arange(40), counts), options | {"scale": scale, "tol": 1e-9}
    weighted = fit_unscaled(rows, targets, task, counts, **options).model
    repeated = fit_unscaled(
        rows[repeat_indices], None if targets is None else targets[repeat_indices], task, **options
    ).model
    np.testing.assert_allclose(weighted.decision(rows), repeated.decision(rows), atol=1e-6)


def test_negative_weight_raises():
    with pytest.raises(InputError, match="weight -1"):
        fit_unscaled(make_column(0, 1), [0, 1], weights=[1, -1])


@pytest.mark.parametrize("options", [{"nu": 0.01}, {"C": 0.1}])
@pytest.mark.parametrize("class_weight", [{0: 100, 1: 1}, "0=100,1.0=1"])
def test_class_weights_equal_sample_weights(options, class_weight):
    rows, labels, options = (
        make_column(0, 1, 2, 3, 2.5, 4, 5, 6),
        np.repeat([0, 1], 4),
        options | {"gamma": 0.3},
    )
    class_weighted_decisions = fit_unscaled(
        rows, labels, class_weight=class_weight, **options
    ).model.decision(rows)
    assert class_weighted_decisions == pytest.approx(
        fit_unscaled(rows, labels, weights=np.repeat([100, 1], 4), **options).model.decision(rows)
    )
    assert class_weighted_decisions != pytest.approx(
        fit_unscaled(rows, labels, **options).model.decision(rows), abs=0.01
    )


@pytest.mark.parametrize("class_weight", ["2=1", "0=-1", "0", "heavy", {"x": 1}])
def test_invalid_class_weight_raises(class_weight):
    with pytest.raises(InputError, match="class_weight"):
        fit_unscaled(make_column(0, 1), [0, 1], class_weight=class_weight)


def test_infeasible_nu_error_names_classes_and_maximum():
    with pytest.raises(InputError, match=r"'many' and 'one' allow at most 0\.2;"):
        fit_unscaled(make_column(*range(15)), ["many"] * 9 + ["one"] + ["some"] * 5, nu=0.5)


@pytest.mark.parametrize(
    ("labels", "task", "nu"),
    [([0, 0, 0, 1], "classify", 0.5), ([0, 0, 1, 1], "classify", 1), (None, "novelty", 1)],
)
def test_maximum_feasible_nu_converges(labels, task, nu):
    rows = make_column(0, 1, 2, 9)
    model = fit_unscaled(rows, labels, task, nu=nu).model
    assert model.summary.converged
    assert np.isfinite(model.decision(rows)).all()
    assert np.ptp(model.decision(rows)) > 0.1


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@pytest.mark.parametrize("repeat_count", [1, 600])
def test_zero_margin_raises(kernel, repeat_count):
    with pytest.raises(InputError, match="no margin between the classes 0 and 1"):
        fit_unscaled(
            make_column(*[1, 1, 2, 2] * repeat_count), [0, 1, 0, 1] * repeat_count, nu=0.5, kernel=kernel
        )


@pytest.mark.parametrize(
    ("rows", "nu"),
    [
        (make_column(*range(20)), 1e-5),
        (make_noisy_problem(7, 200, 2)[0], 1e-3),
        (make_noisy_problem(7, 3000, 2)[0], 0.01),
    ],
)
def test_small_nu_bounds_outlier_fraction(rows, nu):
    model = fit_unscaled(rows, None, "novelty", nu=nu).model
    assert (model.predict(rows) == -1).mean() <= nu
    assert model.predict(np.full((1, rows.shape[1]), -15.0)).tolist() == [-1]


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear", "poly"])
@pytest.mark.parametrize("scale", ["none", "auto"])
def test_identical_rows_are_inliers(kernel, scale):
    rows = np.tile([0.3, 7.1], (10, 1))
    assert (fit_unscaled(rows, None, "novelty", kernel=kernel, scale=scale).model.predict(rows) == 1).all()


@pytest.mark.parametrize("options", [{}, {"nu": 0.5}, {"scale": "auto"}, {"kernel": "linear"}])
def test_constant_target_yields_no_support_vectors(options, tmp_path):
    fit_unscaled(make_column(*range(8)), np.full(8, 2.7), "regress", **options).model.save(
        tmp_path / "constant"
    )
    model = margrave.load(tmp_path / "constant")
    get_scorer(model).warm_up()
    assert model.support_vectors.shape[0] == 0
    for row_count in 1, 200:
        assert model.predict(np.zeros((row_count, 1))) == pytest.approx([2.7] * row_count)


def test_regression_is_invariant_to_target_scale():
    rows, scores = np.linspace(0, 1, 50)[:, None], []
    for targets in np.outer([0.01, 1, 1e5], rows):
        errors = margrave.train(rows, targets, task="regress").predict(rows) - targets
        scores.append(1 - (errors**2).mean() / targets.var())
    assert min(scores) > 0.99
    assert np.ptp(scores) < 1e-4


@pytest.mark.parametrize("names", list(itertools.permutations("abc")))
def test_vote_ties_are_broken_by_summed_margins(names):
    rows, labels = (
        np.array([[0, 0], [4, 0], [0, 3], [5, 5], [2, 1], [1, 4]]),
        np.array(names)[[0, 1, 2, 0, 2, 1]],
    )
    for order in np.arange(6), np.arange(6)[::-1]:
        model = fit_unscaled(rows[order], labels[order], kernel="linear").model
        assert model.predict([[-2, 7]]).tolist() == [names[2]]


@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], ["007", "7"], [-1, 1]])
def test_labels_preserve_value_and_type(labels):
    predicted = fit_unscaled(make_column(0, 1), labels).model.predict(make_column(0, 1)).tolist()
    assert [(label, type(label)) for label in predicted] == [(label, type(label)) for label in labels]


def test_noncanonical_csr_matches_dense():
    rows, labels = make_noisy_problem(8, 60, 200, density=0.03)
    rows[0] = 0
    canonical = csr_array(rows)
    reversed_indices = np.concatenate(
        [np.arange(start, stop)[::-1] for start, stop in itertools.pairwise(canonical.indptr)]
    )
    duplicate_entries = (
        np.repeat(canonical.data[reversed_indices] / 2, 2),
        np.repeat(canonical.indices[reversed_indices], 2).astype(np.int64),
    )
    noncanonical = csr_array(
        (*duplicate_entries, 2 * canonical.indptr.astype(np.int64)), shape=canonical.shape
    )
    expected = fit_unscaled(rows, labels).model
    assert (fit_unscaled(noncanonical, labels).model.decision(rows) == expected.decision(rows)).all()
    assert (expected.decision(noncanonical) == expected.decision(rows)).all()
