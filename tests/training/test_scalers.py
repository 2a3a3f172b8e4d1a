"""Feature scaling and `gamma="scale"`."""

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array, hstack, random_array
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import margrave
from fit_helpers import make_column, make_noisy_problem


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
@pytest.mark.parametrize(
    ("scale", "sklearn_scaler"), [("standard", StandardScaler()), ("minmax", MinMaxScaler((-1, 1)))]
)
def test_scaling_and_gamma_match_sklearn(scale, sklearn_scaler, to_matrix):
    rows, labels = make_noisy_problem(0, 200, 5, density=0.6)
    rows = rows * [1, 100, 0.01, 1, 1] + [0, 0, 0, 1e6, -3]
    model, expected = margrave.train(to_matrix(rows), labels, scale=scale), sklearn_scaler.fit_transform(rows)
    np.testing.assert_allclose((rows - model.scaler.offset) * model.scaler.scale, expected, atol=1e-8)
    assert model.kernel.gamma == pytest.approx(1 / (5 * expected.var()))


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
def test_auto_scaling_depends_on_values_not_on_matrix_format(to_matrix):
    sparse_rows, labels = make_noisy_problem(1, 100, 300, density=0.05)
    assert margrave.train(to_matrix(sparse_rows), labels).scaler.method == "none"
    mixed_rows = np.column_stack([1000 * np.arange(100), sparse_rows != 0])
    scale = margrave.train(to_matrix(mixed_rows), labels).scaler.scale
    assert scale[0] == pytest.approx(1 / mixed_rows[:, 0].std())
    assert (scale[1:] == 1).all()


@pytest.mark.parametrize("scale", ["auto", "none"])
def test_variance_underflow_raises_input_error(scale):
    with pytest.raises(margrave.InputError, match=r"column 0 .* underflows"):
        margrave.train(make_column(1e-200, 2e-200), [0, 1], scale=scale)


def generate_sparse_problem(rng, row_count, column_count=40):
    rows = rng.random((row_count, column_count)) * (rng.random((row_count, column_count)) < 0.15)
    signal = rows @ rng.normal(size=column_count)
    return rows, signal > np.median(signal)


@pytest.mark.parametrize("density", [1.0, 0.1])
def test_large_magnitude_column_does_not_dominate_sparse_columns(density):
    rng = np.random.default_rng(0)
    rows, labels = generate_sparse_problem(rng, 1500)
    rows = np.column_stack([rows, rng.normal(3000, 500, 1500) * (rng.random(1500) < density)])
    dense, sparse = (
        margrave.train(to_matrix(rows[:1000]), labels[:1000]) for to_matrix in (np.array, csr_array)
    )
    assert np.mean(dense.predict(rows[1000:]) == labels[1000:]) > 0.85
    assert np.array_equal(dense.scaler.scale, sparse.scaler.scale)
    assert not dense.scaler.offset[:40].any()


def test_small_magnitude_column_is_scaled_up():
    rng = np.random.default_rng(1)
    small_values = rng.normal(size=600) * 1e-4
    rows = np.column_stack([generate_sparse_problem(rng, 600)[0], small_values])
    assert (
        np.mean(
            margrave.train(rows[:400], small_values[:400] > 0).predict(rows[400:]) == (small_values[400:] > 0)
        )
        > 0.8
    )


def test_only_dense_column_is_scaled_in_bag_of_words():
    word_matrix, dense_column = (
        random_array((300, 3000), density=0.005, random_state=0),
        1000.0 * np.arange(300),
    )
    scale = margrave.train(
        hstack([word_matrix, dense_column[:, None]]).tocsr(), np.arange(300) % 2
    ).scaler.scale
    assert (scale[:-1] == 1).all()
    assert 0.1 < (dense_column * scale[-1]).var() / word_matrix.toarray().var(axis=0).sum() < 1


def test_blocks_are_scaled_uniformly_and_cyclic_date_parts_are_unscaled():
    rng = np.random.default_rng(2)
    vectors = rng.normal(size=(200, 16)) * np.arange(1, 17)
    frame = pl.DataFrame(
        {
            "note": [" ".join(rng.choice(["red", "green", "late", "early", "big"], 6)) for _ in range(200)],
            "embedding": vectors.tolist(),
            "day": np.datetime64("2020-01-01") + rng.integers(0, 1000, 200),
            **{f"x{number}": rng.normal(0, 50, 200) for number in range(6)},
        }
    )
    model = margrave.train(frame, np.arange(200) % 2, text="note")
    text_scale, vector_scale, date_scale = (
        model.scaler.scale[model.encoder.layout.get_column_slice(index)] for index in range(3)
    )
    assert np.ptp(text_scale) == np.ptp(vector_scale) == 0
    assert date_scale[0] != 1 and (date_scale[1:] == 1).all() and len(date_scale) > 1
    # Half of the total variance of the date and numeric columns.
    assert 3 < (vectors * vector_scale).var(axis=0).sum() < 6
    assert model.kernel.name == "rbf"
    assert margrave.train(frame.select("note"), np.arange(200) % 2, text="note").kernel.name == "linear"


@pytest.mark.parametrize("to_matrix", [np.asarray, csr_array])
def test_laplacian_gamma_is_inverse_mean_l1_distance_from_mean(to_matrix):
    rows, labels = make_noisy_problem(3, 100, 5, density=0.6)
    weights = np.arange(100) % 3
    scaled = StandardScaler().fit_transform(rows.repeat(weights, axis=0))
    model = margrave.train(to_matrix(rows), labels, kernel="laplacian", weight=weights)
    assert model.kernel.gamma == pytest.approx(1 / np.abs(scaled).sum(axis=1).mean())
