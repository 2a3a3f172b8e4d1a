"""scale="auto" on columns with extreme outliers, and on features that are constant in most training rows."""

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import r2_score, roc_auc_score

import margrave

ROW_COUNT = 1000
TRAIN, TEST = slice(ROW_COUNT), slice(ROW_COUNT, None)


def generate_problem(noise=0.0, row_count=2 * ROW_COUNT):
    """Return X and a continuous target that depends mostly on column 0."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    return X, X[:, 0] + 0.6 * X[:, 1] + noise * rng.normal(size=row_count)


def insert_outliers(X, y, pattern="single"):
    """Return a copy of X with outliers. Those in column 0 contradict the target."""
    X, negative_indices = X.copy(), np.flatnonzero(y < 0)
    X[negative_indices[0], 0] = 99999
    if pattern == "several":
        X[negative_indices[:20], 0], X[100:110, 1], X[200:203, 2] = 99999, -999, [1e12, -1e7, 5e3]
    elif pattern == "missing":
        X[-200:, 0] = np.nan
    return X


@pytest.mark.parametrize("pattern", ["single", "several", "missing"])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear", "poly"])
def test_outliers_do_not_degrade_classification(kernel, pattern):
    X, y = generate_problem()
    model = margrave.train(insert_outliers(X[TRAIN], y[TRAIN], pattern), y[TRAIN] > 0, kernel=kernel)
    min_accuracy = 0.85 if kernel == "poly" else 0.92
    assert np.mean(model.predict(X[TEST]) == (y[TEST] > 0)) > min_accuracy


def test_outliers_in_features_and_target_do_not_degrade_regression():
    X, y = generate_problem()
    y[7] = -99999
    model = margrave.train(insert_outliers(X[TRAIN], y[TRAIN], "several"), y[TRAIN])
    assert r2_score(y[TEST], model.predict(X[TEST])) > 0.97


def test_outliers_do_not_degrade_novelty_detection():
    X, y = generate_problem()
    model = margrave.train(insert_outliers(X[TRAIN], y[TRAIN]), task="novelty")
    assert np.mean(model.predict(X[TEST]) == -1) < 0.1
    assert np.mean(model.predict(X[TEST] + [6, 0, 0, 0]) == -1) > 0.95


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_scaler_gamma_and_imputation_use_the_weighted_inliers(kernel, container):
    X, y = generate_problem(row_count=300)
    X += 10
    X[:3, 0], X[4, 1], weights = [99999, -99999, 99999], 1e9, 1 + np.arange(300) % 3
    model = margrave.train(container(X), y > 0, weight=weights, kernel=kernel)
    inliers = np.where(abs(X) < 100, X, np.nan).repeat(weights, axis=0)
    mean, std = np.nanmean(inliers, axis=0), np.nanstd(inliers, axis=0)
    np.testing.assert_allclose(model.scaler.offset, mean)
    np.testing.assert_allclose(model.scaler.scale, 1 / std)
    np.testing.assert_allclose(model.encoder.transform(np.full((1, 4), np.nan))[0], mean)
    l1_distance = np.nanmean(abs(inliers - mean) / std, axis=0).sum()
    assert model.kernel.gamma == pytest.approx(1 / 4 if kernel == "rbf" else 1 / l1_distance)


def test_outlier_outside_the_row_sample_is_excluded():
    X, y = generate_problem(row_count=6000)
    X[np.arange(4), np.arange(4)] = 99999
    np.testing.assert_allclose(margrave.train(X, y > 0).scaler.scale, 1, rtol=0.05)


def test_columns_without_outliers_are_standardized():
    rng = np.random.default_rng(1)
    is_tail = rng.random(ROW_COUNT) < 0.07
    X = np.column_stack(
        [
            rng.lognormal(0, 1.5, ROW_COUNT),
            rng.poisson(0.3, ROW_COUNT),
            rng.normal(size=ROW_COUNT) + 1000 * (rng.random(ROW_COUNT) < 0.3),
            np.where(is_tail, rng.uniform(10, 100, ROW_COUNT), rng.normal(0, 0.01, ROW_COUNT)),
        ]
    )
    np.testing.assert_allclose(margrave.train(X, is_tail).scaler.scale, 1 / X.std(axis=0))


def test_explicit_standard_scaling_includes_outliers_and_rare_values():
    X, y = generate_problem(row_count=300)
    X[0, 0], X[3:, 3] = 99999, 0
    model = margrave.train(X, y > 0, scale="standard")
    np.testing.assert_allclose(model.scaler.scale, 1 / X.std(axis=0))
    np.testing.assert_allclose(model.encoder.transform(np.full((1, 4), np.nan))[0, 0], X[:, 0].mean())


def generate_late_field(field_type, start_index):
    """Return an irrelevant column that is missing or constant before `start_index`."""
    rng, count = np.random.default_rng(3), 2 * ROW_COUNT - start_index
    numbers, categories = rng.normal(50, 10, count), rng.choice(["a", "b", "c"], count)
    default, values = {
        "number": (None, numbers),
        "zero": (0.0, numbers),
        "sentinel": (-1.0, numbers),
        "category": (None, categories),
        "new_category": ("old", categories),
        "date": (None, np.datetime64("2024-01-01", "us") + rng.integers(0, 17_000, count).astype("m8[h]")),
        "vector": (None, rng.normal(size=(count, 16))),
    }[field_type]
    return pl.Series("late", [default] * start_index + values.tolist())


@pytest.mark.parametrize("start_index", [990, 950])
@pytest.mark.parametrize(
    "field_type", ["number", "zero", "sentinel", "category", "new_category", "date", "vector"]
)
def test_irrelevant_late_field_does_not_degrade_ranking(field_type, start_index):
    X, y = generate_problem(noise=0.7)
    frame = pl.DataFrame(X)
    baseline_auc, auc = (
        roc_auc_score(y[TEST] > 0, margrave.train(data[TRAIN], y[TRAIN] > 0).decision(data[TEST]))
        for data in (frame, frame.with_columns(generate_late_field(field_type, start_index)))
    )
    assert auc > baseline_auc - 0.03


def test_late_field_in_wide_sparse_data_does_not_degrade_accuracy():
    rng = np.random.default_rng(0)
    X = rng.random((2 * ROW_COUNT, 40)) * (rng.random((2 * ROW_COUNT, 40)) < 0.15)
    signal = X @ rng.normal(size=40)
    X, y = np.column_stack([X, generate_late_field("zero", 990).to_numpy() / 14]), signal > np.median(signal)
    assert np.mean(margrave.train(X[TRAIN], y[TRAIN]).predict(X[TEST]) == y[TEST]) > 0.85


def test_informative_rare_value_is_still_learned():
    X, y = generate_problem()
    is_rare = np.arange(len(y)) % 40 == 0
    X[:, 3], y = is_rare * (50 + 5 * X[:, 3]), (y > 0.5) | is_rare
    assert margrave.train(X[TRAIN], y[TRAIN]).predict(X[TEST][is_rare[TEST]]).mean() > 0.8


def test_tune_excludes_outliers_in_every_fold():
    X, y = generate_problem()
    result = margrave.tune(insert_outliers(X[:300], y[:300]), y[:300] > 0, C=[1, 4], gamma=[0.25], folds=3)
    assert result.model.summary.cross_validation.score > 0.9
    assert np.mean(result.model.predict(X[TEST]) == (y[TEST] > 0)) > 0.92


def test_reduced_set_model_excludes_outliers():
    X, y = generate_problem()
    model = margrave.train(insert_outliers(X[:400], y[:400]), y[:400] > 0, vectors=8)
    assert np.mean(model.predict(X[TEST]) == (y[TEST] > 0)) > 0.92


def test_streamed_parquet_regression_handles_outliers_and_a_late_field(tmp_path, monkeypatch):
    monkeypatch.setattr("margrave.reduced_set.fitting.MAX_EXACT_ROWS", 100)
    X, y = generate_problem()
    X[:ROW_COUNT:100, 0], y[5:ROW_COUNT:40] = 99999, 99999
    frame = pl.DataFrame(X).with_columns(generate_late_field("number", 990), target=y)
    for index, partition in enumerate(frame[TRAIN].iter_slices(250)):
        partition.write_parquet(tmp_path / f"{index}.parquet")
    model = margrave.train(tmp_path, "target", vectors=16)
    assert r2_score(y[TEST], model.predict(frame[TEST])) > 0.8
