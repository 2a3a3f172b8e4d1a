"""The fast path for plain arrays accepts, converts and rejects the same inputs as scikit-learn's validation."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_array, csc_array, csr_array, csr_matrix
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import laplacian_kernel

import margrave
from fit_helpers import make_column, make_noisy_problem
from margrave import SVC, SVR, NuSVC, NuSVR, OneClassSVM

ROWS, LABELS = make_noisy_problem(0, 60, 4)
ROWS = np.round(4 * ROWS)


def make_read_only(rows):
    rows = rows.copy()
    rows.flags.writeable = False
    return rows


def make_unaligned(rows):
    return np.frombuffer(b"\0" + rows.tobytes(), offset=1).reshape(rows.shape)


def make_csr_with_int64_indices(rows):
    matrix = csr_array(rows)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)
    return matrix


def make_csr_with_duplicate_entries(rows):
    row_count, column_count = rows.shape
    columns = np.tile(np.arange(column_count), 2 * row_count)
    return csr_matrix(
        (np.hstack([rows, rows]).ravel() / 2, columns, np.arange(row_count + 1) * 2 * column_count)
    )


INPUT_CONVERTERS = [
    *(make_read_only, make_unaligned, make_csr_with_int64_indices, make_csr_with_duplicate_entries),
    *(np.asfortranarray, np.ndarray.tolist, pd.DataFrame, coo_array),
    lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
    *(lambda rows, dtype=dtype: rows.astype(dtype) for dtype in (np.float32, np.int8, ">f8", object)),
]


@pytest.mark.parametrize("convert_input", INPUT_CONVERTERS)
def test_input_format_does_not_affect_decisions(convert_input):
    estimator = SVC(tol=1e-9).fit(ROWS, LABELS)
    expected = estimator.decision_function(ROWS)
    assert_array_equal(estimator.decision_function(convert_input(ROWS)), expected)
    assert_allclose(
        SVC(tol=1e-9).fit(convert_input(ROWS), LABELS).decision_function(ROWS), expected, atol=1e-7
    )


@pytest.mark.parametrize(
    "classes",
    [
        np.array([3, -1], np.int8),
        np.array([2**63 + 1, 2**63], np.uint64),
        np.array([-1.0, 1.0], np.float32),
        np.array([True, False]),
        np.array(["007", "7"]),
        np.array(["no", "yes"], object),
    ],
)
def test_labels_preserve_dtype(classes, tmp_path):
    labels = classes[[0, 0, 1, 1]]
    estimator = SVC(class_weight={classes[0]: 2}).fit(make_column(0, 1, 8, 9), labels)
    assert_array_equal(estimator.predict(make_column(0, 1, 8, 9)), labels, strict=True)
    estimator.model_.save(tmp_path / "model")
    assert margrave.load(tmp_path / "model").predict(make_column(0, 1, 8, 9)).tolist() == labels.tolist()


def insert_invalid_value(array, value):
    array = array.astype(type(value))
    array.flat[5] = value
    return array


@pytest.mark.parametrize(
    ("rows", "labels", "options"),
    [
        (insert_invalid_value(ROWS, np.nan), LABELS, {}),
        (csr_array(insert_invalid_value(ROWS, np.inf)), LABELS, {}),
        (insert_invalid_value(ROWS, 1j), LABELS, {}),
        (ROWS[:, 0], LABELS, {}),
        (ROWS[:0], LABELS[:0], {}),
        (ROWS[:, :0], LABELS, {}),
        (ROWS, LABELS[1:], {}),
        (ROWS, insert_invalid_value(LABELS, np.nan), {}),
        (ROWS, insert_invalid_value(LABELS, 0.5), {}),
        (ROWS, 0 * LABELS, {}),
        (ROWS, None, {}),
        (ROWS, LABELS, {"kernel": "precomputed"}),
    ],
)
def test_invalid_input_error_matches_sklearn(rows, labels, options):
    with pytest.raises(ValueError) as reference:
        svm.SVC(**options).fit(rows, labels)
    with pytest.raises(type(reference.value)) as actual:
        SVC(**options).fit(rows, labels)
    assert str(actual.value)[:45] == str(reference.value)[:45]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[
            ("C", -1),
            ("C", "1"),
            ("nu", None),
            ("nu", 2),
            ("epsilon", -1),
            ("gamma", np.nan),
            ("gamma", None),
        ],
        *[
            ("degree", 2.5),
            ("coef0", np.inf),
            ("tol", 0),
            ("kernel", "cubic"),
            ("kernel", None),
            ("max_iter", -2),
        ],
        *[("cache_size", 0), ("shrinking", "no"), ("probability", 1), ("verbose", -1), ("break_ties", None)],
        *[("class_weight", "auto"), ("decision_function_shape", "ova"), ("random_state", "1")],
    ],
)
def test_invalid_parameter_error_names_parameter(name, value):
    estimator_class = next(
        estimator_class for estimator_class in (SVC, SVR, NuSVC) if name in estimator_class().get_params()
    )
    with pytest.raises(ValueError, match=name):
        getattr(svm, estimator_class.__name__)(**{name: value}).fit(ROWS, LABELS)
    with pytest.raises(margrave.InputError, match=f"^{name} must be"):
        estimator_class(**{name: value}).fit(ROWS, LABELS)


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_laplacian_kernel_matches_precomputed(estimator_class):
    gram_matrix = laplacian_kernel(ROWS, gamma=0.05)
    reference = getattr(svm, estimator_class.__name__)(kernel="precomputed", tol=1e-9).fit(
        gram_matrix, LABELS
    )
    actual = estimator_class(kernel="laplacian", gamma=0.05, tol=1e-9).fit(ROWS, LABELS)
    method = "predict" if estimator_class in (SVR, NuSVR) else "decision_function"
    assert_allclose(getattr(actual, method)(ROWS), getattr(reference, method)(gram_matrix), atol=1e-5)


@pytest.mark.parametrize("container", [csr_array, csr_matrix, csc_array])
@pytest.mark.parametrize(("attribute", "value"), [("indices", 10**8), ("indices", -1), ("indptr", 10**8)])
def test_malformed_sparse_matrix_raises(container, attribute, value):
    matrix = container(ROWS)
    getattr(matrix, attribute)[2] = value
    estimator = SVC().fit(csr_array(ROWS), LABELS)
    for function in estimator.predict, partial(SVR().fit, y=LABELS), partial(margrave.check_mercer, "rbf"):
        with pytest.raises(margrave.InputError, match="sparse matrix"):
            function(matrix)


@pytest.mark.parametrize("weight", [-1.0, np.nan, np.inf])
def test_invalid_weight_error_names_row(weight):
    with pytest.raises(margrave.InputError, match="row 5"):
        SVR().fit(ROWS, LABELS, sample_weight=insert_invalid_value(np.ones(60), weight))


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_feature_names_are_validated_and_stored(frame_class):
    columns = dict(zip("abcd", ROWS.T, strict=True))
    estimator = SVC().fit(frame_class(columns), LABELS)
    with pytest.raises(ValueError, match="same order"):
        estimator.predict(frame_class(dict(reversed(columns.items()))))
    with pytest.warns(UserWarning, match="feature names"):
        expected = estimator.decision_function(ROWS)
    assert estimator.model_.decision([dict(zip("dcba", ROWS[0, ::-1], strict=True))])[0] == expected[0]


def test_class_weight_may_include_absent_class():
    assert_array_equal(SVC(class_weight={0: 2, 1: 3, 2: 4}).fit(ROWS, LABELS).class_weight_, [2, 3])
    with pytest.raises(ValueError, match="not one of the classes"):
        SVC(class_weight={0: 2, 2: 4}).fit(ROWS, LABELS)


@given(
    estimator_class=st.sampled_from([SVC, NuSVC, SVR, NuSVR, OneClassSVM]),
    precomputed=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_integer_weights_equal_repeated_rows(estimator_class, precomputed, seed):
    rows, targets = make_noisy_problem(
        seed, 40, 3, "regress" if estimator_class in (SVR, NuSVR) else "classify"
    )
    weights = np.random.default_rng(seed).integers(0, 4, 40)
    repeat_indices = np.repeat(np.arange(40), weights)
    estimator = estimator_class(tol=1e-9, kernel="precomputed" if precomputed else "rbf")
    if estimator_class in (SVC, NuSVC):
        estimator.set_params(class_weight="balanced")
    method = getattr(estimator, "decision_function", estimator.predict)
    if precomputed:
        rows = np.exp(-np.square(rows[:, None] - rows).sum(axis=2))
    queries = rows[:, repeat_indices] if precomputed else rows
    estimator.fit(rows, targets, sample_weight=weights)
    weighted = method(rows)
    estimator.fit(queries[repeat_indices], targets[repeat_indices])
    assert_allclose(weighted, method(queries), atol=1e-6)


@pytest.mark.parametrize("estimator_class", [SVC, NuSVC, SVR, NuSVR, OneClassSVM])
def test_max_iter_warns_and_model_still_predicts(estimator_class):
    with pytest.warns(ConvergenceWarning, match="max_iter=3.*not converged.*KKT gap"):
        estimator = estimator_class(max_iter=3).fit(ROWS, LABELS)
    assert (
        estimator.fit_status_ == 1 and estimator.kkt_gap_ > estimator.tol and np.all(estimator.n_iter_ == 3)
    )
    assert not estimator.model_.summary.converged and np.isfinite(estimator.predict(ROWS)).all()


def test_only_verbose_prints(capsys):
    SVC().fit(ROWS, LABELS)
    assert capsys.readouterr() == ("", "")
    support_vector_count = len(SVC(verbose=True).fit(ROWS, LABELS).support_)
    assert f"{support_vector_count} support vectors" in capsys.readouterr().out


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("class_count", [2, 8])
@pytest.mark.parametrize(
    ("column_count", "options"),
    [
        (5, {}),
        (130, {}),
        (5, {"kernel": "laplacian"}),
        (5, {"kernel": "linear"}),
        (5, {"kernel": "poly", "degree": 0}),
        (5, {"kernel": "sigmoid"}),
    ],
    ids=str,
)
def test_nonfinite_value_raises_for_any_batch_size(column_count, options, class_count, value):
    rng = np.random.default_rng(0)
    estimator = margrave.SVC(**options).fit(
        rng.normal(size=(600, column_count)), np.arange(600) % class_count
    )
    for row_count in 1, 40, 3000:
        rows = rng.normal(size=(row_count, column_count))
        rows[-1, 3] = value
        for method in estimator.predict, estimator.decision_function:
            with pytest.raises(ValueError, match="Input X contains"):
                method(rows)
