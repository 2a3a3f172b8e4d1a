import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array, issparse, random_array
from scipy.spatial.distance import cdist
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC, SVR, NuSVC, OneClassSVM

import margrave
import numpy_reference
from margrave import InputError, NotConvergedError
from margrave.cli import main
from margrave.model import get_scorer
from margrave.parallel.limits import ResourceLimits
from margrave.reduced_set import coordinates, optimizer, reference_model
from margrave.reduced_set.labeled_rows import LabeledRows
from margrave.reduced_set.validation import Validator
from ring_data import make_rings

ROWS, RADIUS, LABELS = make_rings(1500)
TEST_ROWS, TEST_RADIUS, TEST_LABELS = make_rings(2000, seed=1)


@pytest.fixture(scope="module")
def exact_model():
    return margrave.train(ROWS, LABELS)


def compute_agreement(first, second, rows=TEST_ROWS):
    return (first.predict(rows) == second.predict(rows)).mean()


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_compressed_model_round_trips_and_reports_approximation(kernel):
    exact_model = margrave.train(ROWS, LABELS, kernel=kernel, probability=True)
    compressed = margrave.Model.from_bytes(
        margrave.compress(exact_model, ROWS, LABELS, vectors=12).to_bytes()
    )
    approximation = compressed.summary.approximation
    assert compressed.support_vectors.shape == (12, 3)
    assert compressed.decision(TEST_ROWS) == pytest.approx(
        numpy_reference.compute_margins(compressed, TEST_ROWS)[:, 0], abs=1e-8
    )
    assert compute_agreement(compressed, exact_model) > 0.96
    assert approximation.agreement == pytest.approx(compute_agreement(compressed, exact_model), abs=0.025)
    assert (approximation.metric, approximation.held_out_rows, approximation.exact_vectors) == (
        "accuracy",
        300,
        exact_model.alphas.shape[1],
    )
    assert compressed.summary.kkt_gap is None and approximation.curve[-1] == (12, approximation.score)
    assert np.abs(compressed.probabilities(TEST_ROWS) - exact_model.probabilities(TEST_ROWS)).mean() < 0.03
    assert cdist(compressed.support_vectors, ROWS).min() > 1e-3


def test_auto_uses_few_vectors_and_preserves_accuracy(exact_model):
    compressed = margrave.train(ROWS, LABELS, vectors="auto", max_loss=0.01)
    assert compressed.alphas.shape[1] * 20 < exact_model.alphas.shape[1]
    assert compressed.summary.approximation.loss <= 0.01
    assert (compressed.predict(TEST_ROWS) == TEST_LABELS).mean() > (
        exact_model.predict(TEST_ROWS) == TEST_LABELS
    ).mean() - 0.01


def test_exact_model_is_returned_when_compression_is_insufficient():
    rng = np.random.default_rng(0)
    corners = np.repeat(np.eye(12), 10, axis=0)
    exact = margrave.train(corners, np.repeat(rng.normal(size=12), 10), gamma=50, C=1000, epsilon=0.0)
    for vectors, expected_note in ("auto", "no reduced set of up to"), (5000, "it has only"):
        result = margrave.compress(exact, corners, exact.predict(corners), vectors=vectors, max_loss=0)
        assert result.summary.approximation is None and expected_note in result.summary.notes[-1]
        assert np.array_equal(result.decision(corners), exact.decision(corners))


def test_auto_rejects_too_few_validation_rows():
    exact = margrave.train(ROWS[:40], LABELS[:40])
    easy_indices = np.argsort(exact.decision(TEST_ROWS))[np.r_[:10, -10:0]]
    result = margrave.compress(exact, TEST_ROWS[easy_indices], exact.predict(TEST_ROWS[easy_indices]))
    assert result.summary.approximation is None and "the loss is 0.0000" in result.summary.notes[-1]


def test_single_class_holdout_reports_no_loss_or_score():
    rows, labels = np.vstack([ROWS[:300], ROWS[:3] + 6]), np.arange(303) >= 300
    assert "same target" in margrave.train(rows, labels, vectors="auto").summary.notes[-1]
    summary = margrave.train(rows, labels, vectors=2).summary
    assert (summary.scores, summary.beats_guessing, summary.warnings) == ({}, None, ())


def test_constant_regression_holdout_keeps_exact_model():
    exact = margrave.train(ROWS[:200], RADIUS[:200])
    result = margrave.compress(exact, TEST_ROWS[:200], np.ones(200))
    assert result.summary.approximation is None and "same target" in result.summary.notes[-1]


def test_rare_class_is_preserved_and_affects_loss_bound():
    rows, labels = np.random.default_rng(0).normal(size=(12_000, 3)), np.arange(12_000) < 15
    rows[labels] += 4
    exact = margrave.train(rows, labels)
    assert margrave.compress(exact, rows, labels, vectors=4).predict(TEST_ROWS[:200] + 4).mean() > 0.7
    validator = Validator(exact, LabeledRows.from_arrays(rows, labels.astype(int), None), 1, 0.005)
    majority_only_result = validator.validate(replace(exact, biases=exact.biases - 10))
    assert majority_only_result.loss == 0 and majority_only_result.loss_bound > 0.005


def test_multiclass_shares_vectors_and_preserves_probabilities():
    labels = make_rings(1500, class_count=3)[2]
    exact = margrave.train(ROWS, labels, probability=True)
    compressed = margrave.compress(exact, ROWS, labels, vectors=16)
    probabilities = compressed.probabilities(TEST_ROWS)
    assert compressed.alphas.shape == (3, 16) and compute_agreement(compressed, exact) > 0.95
    assert np.abs(probabilities - exact.probabilities(TEST_ROWS)).mean() < 0.03
    assert (np.array(compressed.classes)[probabilities.argmax(axis=1)] == compressed.predict(TEST_ROWS)).all()
    assert compute_agreement(margrave.train(ROWS, labels, vectors=16), exact) > 0.95


def test_weighted_rare_class_preserves_labels_and_probabilities():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1500, 2))
    labels = np.digitize(rows[:, 0] + 0.6 * rng.normal(size=1500), [0, 2])
    exact = margrave.train(rows, labels, class_weight="balanced", probability=True)
    compressed = margrave.compress(exact, rows, labels, vectors=8)
    assert np.bincount(compressed.predict(rows)) == pytest.approx(np.bincount(exact.predict(rows)), rel=0.15)
    assert compressed.probabilities(rows).mean(axis=0) == pytest.approx(
        exact.probabilities(rows).mean(axis=0), rel=0.15
    )


def test_threshold_is_preserved():
    exact = margrave.train(ROWS, LABELS, threshold=0.9, positive="inner")
    compressed = margrave.compress(exact, ROWS, LABELS, vectors=8)
    assert (
        compute_agreement(compressed, exact)
        > 0.97
        > compute_agreement(compressed, replace(exact, threshold=None))
    )


def test_regression_predicts_in_target_units():
    compressed = margrave.train(ROWS, 1e6 + 1e3 * RADIUS, vectors=16)
    assert compressed.summary.approximation.metric == "r2"
    # The noise std is 150 and the target std is 670.
    assert np.std(compressed.predict(TEST_ROWS) - 1e6 - 1e3 * TEST_RADIUS) < 185


def test_novelty_flags_distant_rows():
    exact = margrave.train(ROWS, task="novelty", nu=0.1)
    compressed = margrave.compress(exact, ROWS, vectors=16)
    assert compute_agreement(compressed, exact) > 0.98
    assert (
        compressed.predict(
            TEST_ROWS / np.linalg.norm(TEST_ROWS, axis=1, keepdims=True) * np.geomspace(5, 1e4, 2000)[:, None]
        )
        == -1
    ).all()


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_wide_sparse_rows_yield_sparse_vectors(kernel, monkeypatch):
    monkeypatch.setattr(coordinates, "_MIN_SELECTED_COLUMNS", 40)
    monkeypatch.setattr(coordinates, "_MAX_SELECTED_COLUMNS", 40)
    rng = np.random.default_rng(0)
    rows = random_array((1400, 300), density=0.02, random_state=rng).toarray()
    labels = rng.integers(2, size=1400)
    rows[np.arange(1400), 5 * labels + rng.integers(5, size=1400)] = 1
    exact = margrave.train(csr_array(rows[:900]), labels[:900], kernel=kernel, scale="none")
    compressed = margrave.compress(exact, csr_array(rows[:900]), labels[:900], vectors=4)
    assert issparse(compressed.support_vectors) and compressed.support_vectors.nnz <= 4 * 40
    assert compute_agreement(compressed, exact, csr_array(rows[900:])) > 0.8  # Chance agreement is 0.5.


@pytest.mark.parametrize("task", ["classify", "novelty"])
def test_sparse_rows_may_have_columns_unseen_in_training(task):
    labels = LABELS if task == "classify" else None
    exact = margrave.train(csr_array(ROWS), labels, task=task)
    extra_columns = random_array((2000, 5), density=0.05, random_state=0).toarray()
    wider_rows = csr_array(np.hstack([TEST_ROWS, extra_columns]))
    compressed = margrave.compress(exact, wider_rows, None if labels is None else TEST_LABELS, vectors=12)
    compressed = margrave.Model.from_bytes(compressed.to_bytes())
    assert (
        compressed.support_vectors.shape == (12, 3)
        and compute_agreement(compressed, exact, wider_rows) > 0.95
    )
    assert compressed.summary.approximation.agreement == pytest.approx(
        compute_agreement(compressed, exact, wider_rows), abs=0.025
    )


def test_wide_dense_vectors_lie_in_principal_subspace(monkeypatch):
    monkeypatch.setattr(coordinates, "_MAX_UNPROJECTED_COLUMNS", 20)
    monkeypatch.setattr(coordinates, "_PRINCIPAL_AXIS_COUNT", 6)
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(3, 40))
    rows, X_test = (part @ mixing + 0.2 * rng.normal(size=(len(part), 40)) for part in (ROWS, TEST_ROWS))
    exact = margrave.train(rows, LABELS)
    compressed = margrave.compress(exact, rows, LABELS, vectors=12)
    assert np.linalg.matrix_rank(compressed.support_vectors - compressed.support_vectors[0], tol=1e-6) == 6
    assert compute_agreement(compressed, exact, X_test) > 0.96


def test_overfitted_model_scores_at_chance_on_holdout():
    labels = np.random.default_rng(0).integers(2, size=1500)
    exact = margrave.train(ROWS, labels, gamma=200, C=10)
    approximation = margrave.compress(exact, ROWS, labels, vectors=4).summary.approximation
    assert (exact.predict(ROWS) == labels).mean() > 0.98
    assert approximation.score + approximation.loss == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(
    ("estimator", "targets"),
    [
        (SVC(C=3, gamma=2, class_weight={0: 4}), (RADIUS > 1).astype(int)),
        (SVC(C=3, gamma=2), np.searchsorted([0.8, 1.5], RADIUS)),
        (NuSVC(nu=0.4, gamma=2), (RADIUS > 1).astype(int)),
        (SVR(C=20, gamma=2, epsilon=3), 30 * RADIUS),
        (OneClassSVM(nu=0.3, gamma=2), np.zeros(1500)),
    ],
)
def test_imported_model_refit_matches_sklearn(estimator, targets):
    model = margrave.from_sklearn(estimator.fit(ROWS[:600], targets[:600]))
    rows = LabeledRows.from_arrays(ROWS[:600], targets[:600], None)
    refit = reference_model.refit_without_rows(
        model, rows.take(slice(480, None)), rows.take(slice(480)), ResourceLimits(1), None
    )
    expected = (
        get_scorer(margrave.from_sklearn(estimator.fit(ROWS[:480], targets[:480])))
        .compute_margins(TEST_ROWS)
        .ravel()
    )
    errors = [
        1 - np.corrcoef(get_scorer(candidate).compute_margins(TEST_ROWS).ravel(), expected)[0, 1]
        for candidate in (refit, model)
    ]
    assert errors[0] < 0.3 * errors[1]
    X_test = LabeledRows.from_arrays(TEST_ROWS, np.zeros(2000, int), None)
    assert reference_model.refit_without_rows(model, X_test, rows, ResourceLimits(1), None) is model


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_refit_of_imported_pipeline_excludes_holdout_rows(container):
    model = margrave.from_sklearn(make_pipeline(MinMaxScaler(), SVC()).fit(ROWS[:600], LABELS[:600]))
    model = replace(model, support_vectors=container(model.support_vectors))
    rows = LabeledRows.from_arrays(
        container(ROWS[:600]), np.unique(LABELS[:600], return_inverse=True)[1], None
    )
    refit = reference_model.refit_without_rows(
        model, rows.take(slice(480, None)), rows.take(slice(480)), ResourceLimits(1), None
    )
    assert cdist(csr_array(refit.support_vectors).toarray(), ROWS[480:600]).min() > 1e-6


def test_zero_weight_rows_are_ignored(exact_model):
    weights = np.arange(1500) % 2
    first, second = (
        margrave.compress(exact_model, ROWS, labels, vectors=4, weight=weights)
        for labels in (LABELS, np.where(weights, LABELS, "inner"))
    )
    assert first.version == second.version and first.summary.approximation.held_out_rows == 150


def test_model_depends_on_seed_but_not_thread_count(exact_model, monkeypatch):
    monkeypatch.setattr(optimizer, "_SHARD_SECONDS", 2e-5)
    monkeypatch.setattr(optimizer, "_MAX_GROUP_VECTORS", 3)
    versions = [
        margrave.compress(exact_model, ROWS, LABELS, vectors=6, threads=threads, seed=seed).version
        for threads, seed in [(1, 0), (3, 0), (1, 1)]
    ]
    assert versions[0] == versions[1] != versions[2]


def test_outliers_and_constant_columns_preserve_accuracy():
    rows = np.column_stack([ROWS, np.full(1500, 7.0)])
    rows[:3, 0] = 1e30, -1e100, 1e8
    compressed = margrave.train(rows, LABELS, vectors=8, scale="none", gamma=0.3)
    assert (compressed.predict(np.column_stack([TEST_ROWS, np.full(2000, 7.0)])) == TEST_LABELS).mean() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vectors": 0}, "vectors must be auto or an integer"),
        ({"vectors": 2.5}, "vectors must be auto or an integer"),
        ({"vectors": "auto", "max_loss": -1}, "max_loss must be"),
        ({"max_loss": 0.1}, "Add --vectors auto"),
        ({"vectors": 5, "kernel": "poly"}, "RBF and Laplacian kernels, not polynomial"),
        ({"vectors": 5, "kernel": "linear"}, "needs no compression"),
    ],
)
def test_invalid_options_raise_before_reading_data(options, message):
    with pytest.raises(InputError, match=message):
        margrave.train("absent.csv", **options)


def test_time_limit_raises_not_converged(exact_model):
    with pytest.raises(NotConvergedError, match="max_time"):
        margrave.compress(exact_model, TEST_ROWS, TEST_LABELS, max_time=1e-4)


def test_compress_command_handles_tabular_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = pl.DataFrame(ROWS).with_columns(kind=pl.Series(["a", "b", None] * 500), w=2, target=LABELS)
    table.write_csv("rows.csv")
    margrave.train("rows.csv", weight="w").save("exact")
    assert (
        main(["compress", "exact", "rows.csv", "-o", "small", "--vectors", "6", "--weight", "w", "--json"])
        == 0
    )
    assert json.loads(capsys.readouterr().out)["approximation"]["agreement"] > 0.9
    assert compute_agreement(margrave.load("small"), margrave.load("exact"), "rows.csv") > 0.95
    assert main(["compress", "exact", "rows.csv", "-o", "exact"]) == 2
