import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array, hstack

from fit_helpers import fit_unscaled, make_noisy_problem
from margrave import InputError
from margrave.model import InputWarnings, get_decision_rule, get_scorer
from numpy_reference import compute_margins


def fit_classifier(class_count, **options):
    rows, signal = make_noisy_problem(0, 900, 6, "regress")
    labels = signal.argsort().argsort() * class_count // 900
    return fit_unscaled(rows, labels, probability=True, C=10, **options).model


@pytest.fixture(
    scope="module", params=[(2, {}), (2, {"kernel": "poly"}), (5, {}), (5, {"multiclass": "ovr"})], ids=str
)
def model(request):
    return fit_classifier(request.param[0], **request.param[1])


def test_outputs_are_independent_of_batch_and_thread_count(model):
    rows = np.random.default_rng(1).normal(size=(3000, 6))
    all_margins = get_scorer(model).compute_margins(rows, threads=1)
    assert (get_scorer(model).compute_margins(rows, threads=3) == all_margins).all()
    for row_slice in slice(7, 8), slice(5, 11), slice(100, 133), slice(1, 700):
        assert (get_scorer(model).compute_margins(rows[row_slice]) == all_margins[row_slice]).all()
        assert (
            model.decision(rows[row_slice])
            == get_decision_rule(model).compute_decisions(all_margins)[row_slice]
        ).all()
        assert (
            model.probabilities(rows[row_slice])
            == get_decision_rule(model).compute_probabilities(all_margins)[row_slice]
        ).all()


def test_screened_labels_are_exact_at_decision_boundary(model):
    first, second = np.random.default_rng(2).normal(size=(2, 3000, 6))
    # Bisect toward the decision boundary, well below float32 resolution.
    for _ in range(40):
        midpoint = (first + second) / 2
        same_label_mask = get_decision_rule(model).compute_outcomes(
            get_scorer(model).compute_margins(midpoint)
        ) == get_decision_rule(model).compute_outcomes(get_scorer(model).compute_margins(first))
        first = np.where(same_label_mask[:, None], midpoint, first)
        second = np.where(same_label_mask[:, None], second, midpoint)
    exact_labels = [
        get_decision_rule(model).compute_outcomes(get_scorer(model).compute_margins(rows))
        for rows in (first, second)
    ]
    assert (exact_labels[0] != exact_labels[1]).mean() > 0.3
    assert (model.predict(np.vstack([first, second])) == np.concatenate(exact_labels)).all()


def test_small_batches_match_large_batch_labels(model):
    rows = np.random.default_rng(3).normal(size=(200, 6)).astype(np.float32)
    for batch_size in 1, 2:
        batch_predictions = [
            model.predict(rows[start : start + batch_size]) for start in range(0, 200, batch_size)
        ]
        assert (np.concatenate(batch_predictions) == model.predict(rows)).all()


def test_missing_value_in_single_row_is_imputed(model):
    rows = np.random.default_rng(4).normal(size=(100, 6))
    rows[:, 2] = np.nan
    assert [model.predict(row[None])[0] for row in rows] == model.predict(rows).tolist()


def test_single_row_label_of_large_model_is_exact_at_decision_boundary():
    rows, labels = make_noisy_problem(0, 700, 2000)
    model = fit_unscaled(rows, labels).model
    first, second = rows[labels == 0][:1], rows[labels == 1][:1]
    for _ in range(45):
        midpoint = (first + second) / 2
        exact_label = model.decision(midpoint)[0] > 0
        assert model.predict(midpoint)[0] == exact_label
        first, second = (first, midpoint) if exact_label else (midpoint, second)
    assert abs(model.decision(midpoint)[0]) < 1e-11


def test_decision_does_not_materialize_all_pairwise_margins():
    rows = np.random.default_rng(5).normal(size=(12_000, 3))
    model = fit_unscaled(rows[:300], np.arange(300) % 60).model
    tracemalloc.start()
    model.decision(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(rows) * len(model.biases) / 2


@pytest.mark.parametrize("row_count", [1, 3000])
@pytest.mark.parametrize("method", ["predict", "decision"])
def test_overflow_names_the_row_and_field(model, row_count, method):
    rows = np.zeros((row_count, 6))
    rows[-1, 4] = 1e200
    with pytest.raises(InputError, match=f"Row {row_count - 1}, field 'x4'.*overflows"):
        getattr(model, method)(rows)


def test_values_outside_float32_range_are_scored(model):
    rows = np.random.default_rng(3).normal(size=(2000, 6))
    rows[::7] *= 1e40
    assert (
        model.predict(rows)
        == get_decision_rule(model).compute_outcomes(get_scorer(model).compute_margins(rows))
    ).all()


def test_empty_input(model):
    assert model.predict(np.empty((0, 6))).shape == (0,)
    assert model.probabilities(np.empty((0, 6))).shape == (0, len(model.classes))


def test_unaligned_fortran_and_strided_arrays(model):
    rows = np.random.default_rng(4).normal(size=(50, 6))
    unaligned = np.frombuffer(b"\0" + rows.tobytes(), offset=1).reshape(rows.shape)
    for array in unaligned, np.asfortranarray(rows), np.repeat(rows, 2, axis=0)[::2]:
        assert (model.decision(array) == model.decision(rows)).all()
    assert (pickle.loads(pickle.dumps(model)).decision(rows) == model.decision(rows)).all()


def test_out_of_support_rows_are_counted():
    rows = np.random.default_rng(5).normal(size=(2000, 6))
    rows[:30] *= 1000
    model = fit_classifier(2)
    assert [model.score(rows[:row_count]).far for row_count in (10, 2000)] == [10, 30]


def test_extra_sparse_columns_contribute_to_distance():
    rows, labels = make_noisy_problem(6, 100, 200, density=0.05)
    model = fit_unscaled(csr_array(rows), labels, gamma=0.1).model
    extended_rows = hstack([csr_array(rows), csr_array(np.full((100, 1), 2.0))], format="csr")
    expected = (compute_margins(model, rows)[:, 0] - model.biases) * np.exp(-0.1 * 4) + model.biases
    np.testing.assert_allclose(model.decision(extended_rows), expected, atol=1e-12)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_many_columns_and_classes_stay_sparse(kernel):
    rng, labels = np.random.default_rng(7), np.arange(300) % 100
    columns = np.column_stack([labels, rng.integers(100, 50_000, (300, 9))])
    rows = csr_array((np.ones(3000), (np.repeat(np.arange(300), 10), columns.ravel())), shape=(300, 50_000))
    model = fit_unscaled(rows, labels, kernel=kernel, gamma=0.1, C=10).model
    get_scorer(model).warm_up()
    tracemalloc.start()
    predictions = pickle.loads(pickle.dumps(model)).predict(rows)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (predictions == labels).all()
    assert peak_bytes < 100e6  # If dense, the rows would take 120 MB and the weight vectors 2 GB.


def test_scoring_many_classes_stays_within_memory_estimate():
    class_count, rng = 600, np.random.default_rng(8)
    pairs = np.column_stack(np.triu_indices(class_count, 1))
    signs = np.tile([1.0, -1.0], len(pairs))
    model = replace(
        fit_classifier(2),
        classes=tuple(range(class_count)),
        support_vectors=rng.normal(size=(class_count, 6)),
        alphas=csr_array((signs, pairs.ravel(), 2 * np.arange(len(pairs) + 1))),
        biases=np.zeros(len(pairs)),
        platt=None,
    )
    get_scorer(model).warm_up()
    tracemalloc.start()
    labels = model.score(model.support_vectors[:100], threads=1).arrays[0]
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Each class has one support vector, which is nearest to itself.
    assert labels.tolist() == list(range(100))
    assert peak_bytes < get_scorer(model).estimate_working_bytes(100) <= 2**26


@pytest.mark.parametrize(("column_count", "density", "row_count"), [(1500, 0.02, 2000), (20, 1.0, 64)])
def test_strip_accumulators_stay_within_memory_estimate(column_count, density, row_count):
    rng, labels = np.random.default_rng(0), np.arange(2400) % 60
    rows = rng.normal(size=(60, column_count))[labels] * 6 / np.sqrt(column_count) + rng.normal(
        size=(2400, column_count)
    )
    rows = csr_array(rows * (rng.random(rows.shape) < density))
    model, rows = fit_unscaled(rows[:400], labels[:400], kernel="linear").model, rows[400 : 400 + row_count]
    model.score(rows, threads=1)
    tracemalloc.start()
    model.score(rows, threads=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.05 * get_scorer(model).estimate_working_bytes(row_count)


@pytest.mark.filterwarnings("error")
def test_outlier_in_wide_support_vectors_raises_no_warning():
    rows, labels = make_noisy_problem(0, 700, 130)
    rows[0] *= 1000
    model = fit_unscaled(rows, labels, gamma=0.005).model
    assert (model.predict(rows) == (compute_margins(model, rows)[:, 0] > 0)).all()


def test_score_returns_all_outputs_and_warnings(model):
    rows = np.random.default_rng(9).normal(size=(300, 6))
    rows[:3, 1] = np.nan
    result = model.score(rows, ("probabilities", "predict", "decision"))
    for actual, method in zip(
        result.arrays, (model.probabilities, model.predict, model.decision), strict=True
    ):
        assert (actual == method(rows)).all()
    assert InputWarnings(result, result).format_totals()[0] == "Imputed 6 cells with a missing value: x1 (6)."
    assert InputWarnings(result).format_by_field() == [
        "Field 'x1': missing value in 3 rows, imputed as in training."
    ]


def test_threshold_applies_to_positive_class():
    model, rows = fit_classifier(2), np.random.default_rng(10).normal(size=(300, 6))
    for positive_index in 0, 1:
        positive_mask = replace(model, threshold=0.2, positive=positive_index).predict(rows) == positive_index
        assert (positive_mask == (model.probabilities(rows)[:, positive_index] >= 0.2)).all()
