from dataclasses import replace
from math import factorial

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial.legendre import leggauss
from scipy.sparse import csr_array, hstack, issparse

import margrave
from fit_helpers import fit_unscaled, make_noisy_problem
from margrave import InputError
from margrave.model import get_decision_rule
from margrave.model.explain.quadrature import compute_log2_error_bound
from numpy_reference import compute_kernel_matrix, compute_margins, to_dense

KERNELS = ["rbf", "laplacian", "linear"]


def compute_exact_shapley(margin_function, row, background, feature_indices, weights=None):
    """Return the Shapley values and the base value of `row`, by enumerating every feature coalition.

    `feature_indices` maps each column to its feature.
    """
    feature_count = feature_indices.max() + 1
    coalitions = np.arange(2**feature_count)
    membership = coalitions[:, None] >> np.arange(feature_count) & 1
    mixed_rows = np.where(membership[:, None, feature_indices], row, background)
    coalition_values = np.average(
        margin_function(mixed_rows.reshape(-1, len(row))).reshape(len(membership), -1),
        axis=1,
        weights=weights,
    )
    shapley_weights = np.array(
        [
            factorial(k) * factorial(feature_count - k - 1) / factorial(feature_count)
            for k in range(feature_count)
        ]
    )
    coalitions_without_feature = [coalitions[membership[:, j] == 0] for j in range(feature_count)]
    values = [
        shapley_weights[membership[subset].sum(axis=1)]
        @ (coalition_values[subset | 1 << j] - coalition_values[subset])
        for j, subset in enumerate(coalitions_without_feature)
    ]
    return np.array(values), coalition_values[0]


def build_explained_margin_function(model, explanation, row_index):
    signs = np.ones(1)
    if explanation.runners_up is not None:
        predicted_class, runner_up_class = (
            model.classes.index(labels[row_index])
            for labels in (explanation.predictions, explanation.runners_up)
        )
        signs = np.array(
            [
                (predicted_class == positive_class) - (runner_up_class == positive_class)
                if negative_class is None
                else ((positive_class, negative_class) == (predicted_class, runner_up_class))
                - ((negative_class, positive_class) == (predicted_class, runner_up_class))
                for positive_class, negative_class in get_decision_rule(model).subproblem_classes
            ]
        )
    return lambda rows: compute_margins(model, rows) @ signs


def assert_matches_exact_shapley(model, rows, background=None):
    explanation, matrix = model.explain(rows, background), to_dense(model.encoder.encode(rows).matrix)
    background_rows, weights = (
        model.background if background is None else (model.encoder.encode(background).matrix, None)
    )
    feature_indices = np.repeat(
        np.arange(model.encoder.layout.feature_count), np.diff(model.encoder.layout.column_offsets)
    )
    assert list(explanation.feature_names) == [feature.name for feature in model.encoder.features]
    for row_index, row in enumerate(matrix):
        values, base_value = compute_exact_shapley(
            build_explained_margin_function(model, explanation, row_index),
            row,
            to_dense(background_rows),
            feature_indices,
            weights,
        )
        np.testing.assert_allclose(explanation.values[row_index], values, rtol=0, atol=1e-10)
        assert explanation.base_values[row_index] == pytest.approx(base_value, abs=1e-10)
    return explanation


def make_table(row_count=120):
    rows, signal = make_noisy_problem(0, row_count, 3, "regress")
    frame = pd.DataFrame(rows * [1, 1000, 0.01] + [0, 1e6, 0], columns=list("abc"))
    frame = frame.assign(kind=np.array(list("wxyz"))[np.arange(row_count) % 4], flag=signal > 0.5)
    frame.loc[::7, "a"], frame.loc[::9, "kind"] = np.nan, None
    return frame, signal + (np.arange(row_count) % 4 == 1)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("task", ["binary", "ovo", "ovr", "regress", "novelty"])
def test_values_match_coalition_enumeration(kernel, task):
    frame, signal = make_table()
    labels = np.array(list("pqrs"))[signal.argsort().argsort() // 30]
    target, options = {
        "binary": (signal > 0, {}),
        "regress": (signal, {"task": task}),
        "novelty": (None, {"task": task}),
    }.get(task, (labels, {"multiclass": task}))
    model = margrave.train(frame, target, kernel=kernel, **options)
    rows = frame[:6].copy()
    rows.loc[1, "kind"], rows.loc[2, "b"] = "unseen", 2e6
    explanation = assert_matches_exact_shapley(model, rows, frame[40:59])
    assert (explanation.predictions == model.predict(rows)).all()
    decisions = model.decision(rows)
    if decisions.ndim == 1:
        np.testing.assert_allclose(
            explanation.base_values + explanation.values.sum(axis=1), decisions, rtol=0, atol=1e-10
        )
    else:
        assert explanation.runners_up.tolist() == [
            model.classes[index] for index in decisions.argsort()[:, -2]
        ]


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("gamma", [1e-4, 0.1, 3, 1e4])
def test_values_are_exact_for_extreme_gamma_and_outliers(kernel, gamma):
    rows, labels = make_noisy_problem(1, 40, 11)
    model = fit_unscaled(rows, labels, kernel=kernel, gamma=gamma, C=10).model
    assert_matches_exact_shapley(
        model, np.array([rows[0], rows[1] * 1e3, np.r_[1e100, rows[2, 1:]]]), rows[1:3]
    )


@pytest.mark.parametrize("gamma", [0.002, 0.05, 1])
def test_reduced_quadrature_matches_exact_rule_for_many_features(gamma):
    rows, labels = make_noisy_problem(2, 30, 200)
    rows[1, ::2] = rows[0, ::2] = rows[2, ::2]
    rows[1, 1::2] = rows[2, 1::2] + 0.1
    model = fit_unscaled(rows, labels, gamma=gamma).model
    a, b = (np.exp(-gamma * (row - model.support_vectors) ** 2) for row in rows[:2])
    expected = 0
    for node, weight in zip(*leggauss(100), strict=True):
        mixed = b + (a - b) * (node + 1) / 2
        expected += weight / 2 * model.alphas.data @ ((a - b) / mixed * mixed.prod(axis=1, keepdims=True))
    np.testing.assert_allclose(model.explain(rows[:1], rows[1:2]).values[0], expected, rtol=0, atol=1e-13)


@given(st.lists(st.floats(-1, 1), min_size=2, max_size=60), st.integers(1, 8))
def test_quadrature_error_bound_holds(differences, node_count):
    a, b = 1 - np.maximum(differences, 0), 1 + np.minimum(differences, 0)

    def integrate(nodes, weights):
        return (a[0] - b[0]) * weights / 2 @ (b[1:] + np.outer((nodes + 1) / 2, a[1:] - b[1:])).prod(axis=1)

    error = abs(integrate(*leggauss(node_count)) - integrate(*leggauss(30)))
    assert error <= 2 ** compute_log2_error_bound(np.abs(differences).sum() + 1e-9, node_count) + 1e-14


@pytest.mark.parametrize("kernel", KERNELS)
def test_wide_sparse_rows_with_unknown_columns(kernel):
    rng, column_count = np.random.default_rng(3), 20_000
    columns = np.column_stack([rng.integers(0, 4, 60), rng.integers(4, column_count, 60), np.full(60, 7)])
    rows = csr_array(
        (rng.random(180) + 0.5, (np.repeat(np.arange(60), 3), columns.ravel())), shape=(60, column_count)
    )
    model = fit_unscaled(rows, columns[:, 0] % 2, kernel=kernel, gamma=0.3).model
    extended_rows = hstack([rows, csr_array(np.tile([2.0, -1.0], (60, 1)))], format="csr")[:1]
    explanation = model.explain(extended_rows, rows[1:3])
    assert issparse(explanation.values) and explanation.feature_names[-1] == "(unknown columns)"
    used_columns = np.union1d(rows[:3].indices, [column_count, column_count + 1])
    row, background_rows, vectors = (
        np.pad(to_dense(matrix), [(0, 0), (0, column_count + 2 - matrix.shape[1])])
        for matrix in (extended_rows, rows[1:3], model.support_vectors)
    )
    selected_columns = np.r_[used_columns, np.setdiff1d(vectors.nonzero()[1], used_columns)]
    # The columns added to the last feature are equal in the row and the background.
    feature_indices = np.minimum(np.arange(len(selected_columns)), len(used_columns) - 2)
    values, _ = compute_exact_shapley(
        lambda mixed_rows: (
            compute_kernel_matrix(model.kernel, mixed_rows, vectors[:, selected_columns]) @ model.alphas.data
        ),
        row[0, selected_columns],
        background_rows[:, selected_columns],
        feature_indices,
    )
    np.testing.assert_allclose(explanation.values.toarray()[0, used_columns[:-1]], values, rtol=0, atol=1e-10)
    assert explanation.base_values + explanation.values.sum() == pytest.approx(
        model.decision(extended_rows), abs=1e-10
    )
    assert model.explain(csr_array((1, column_count)), csr_array((1, column_count))).contributions() == [{}]


def test_values_are_independent_of_batch_and_thread_count():
    rows, _ = make_noisy_problem(4, 2600, 12)
    model = fit_unscaled(rows, np.arange(2600) % 2).model
    expected = model.explain(rows[:40], rows[100:120], threads=1).values
    assert (model.explain(rows[:40], rows[100:120], threads=3).values == expected).all()
    assert (model.explain(rows[7:8], rows[100:120], threads=3).values == expected[7]).all()


def test_missing_background_falls_back_to_example_row_with_note():
    frame, signal = make_table()
    model = replace(margrave.train(frame, signal > 0), background=None)
    explanation = model.explain(frame[:3])
    assert "example row" in explanation.notes[0]
    assert (explanation.values == model.explain(frame[:3], [model.encoder.get_example()]).values).all()


def test_contributions_are_sorted_by_magnitude():
    frame, signal = make_table()
    explanation = margrave.train(frame, signal > 0).explain(frame[:4])
    for values, top in zip(explanation.values, explanation.contributions(2), strict=True):
        assert (
            list(top.items()) == sorted(zip(frame, values, strict=True), key=lambda item: -abs(item[1]))[:2]
        )


def test_invalid_and_empty_inputs():
    rows, labels = make_noisy_problem(0, 40, 3)
    with pytest.raises(InputError, match=r"polynomial kernel.*--kernel rbf"):
        fit_unscaled(rows, labels, kernel="poly").model.explain(rows)
    model = fit_unscaled(rows, np.arange(40) % 3).model
    assert model.explain(rows[:0]).values.shape == (0, 3)
    with pytest.raises(InputError, match="background has no rows"):
        model.explain(rows, rows[:0])
    with pytest.raises(InputError, match="In the background: Row 0, field 'x1'"):
        model.explain(rows, [[0, "a", 0]])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("vocabulary_size", [20, 300])
def test_date_text_and_vector_are_one_feature_each(kernel, vocabulary_size):
    rng, spam = np.random.default_rng(5), np.arange(200) % 2 == 0
    random_words = [
        " ".join(f"word{word_index}" for word_index in row)
        for row in rng.integers(0, vocabulary_size, (200, 5))
    ]
    frame = pd.DataFrame(
        {
            "sent": pd.date_range("2020-01-01", periods=200, freq="101h"),
            "body": np.char.add(np.where(spam, "prize ", "meeting "), random_words),
            "embedding": rng.normal(size=(200, 4)).tolist(),
        }
    )
    model = margrave.train(frame, spam, kernel=kernel, text="body")
    assert_matches_exact_shapley(model, frame[:2], frame[2:5])
    explanation = assert_matches_exact_shapley(model, frame[:2])
    assert list(explanation.feature_names) == ["sent", "body", "embedding"]
    (spam_term, spam_contribution), (non_spam_term, non_spam_contribution) = (
        next(iter(row["body"].items())) for row in explanation.words
    )
    assert (spam_term, non_spam_term) == (
        "prize",
        "meeting",
    ) and non_spam_contribution < 0 < spam_contribution
    assert all(term in frame["body"][0] for term in explanation.words[0]["body"])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
def test_model_without_support_vectors_has_zero_contributions(kernel, to_matrix):
    rows = to_matrix(make_noisy_problem(0, 60, 300, density=0.1)[0])
    explanation = margrave.train(rows, np.full(60, 2.5), task="regress", kernel=kernel).explain(rows[:3])
    assert not explanation.values.any() and explanation.base_values == pytest.approx(2.5)


@pytest.mark.parametrize("kernel", KERNELS)
def test_large_offset_loses_no_precision(kernel):
    rows, labels = make_noisy_problem(6, 80, 3)
    assert_matches_exact_shapley(margrave.train(rows + 1e12, labels, kernel=kernel), rows[:2] + 1e12)
