"""Drift detection against the distributions stored at training time."""

import numpy as np
import pandas as pd
import pytest

import margrave
from fit_helpers import fit_unscaled, make_noisy_problem
from margrave.drift.monitor import ALERT_THRESHOLD, DriftMonitor
from margrave.training.data_profile import attach_data_profile


def make_customers(row_count, seed, start="2020-01-01", days=1000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.normal(45, 12, row_count),
            "gain": rng.lognormal(8, 1, row_count) * (rng.random(row_count) < 0.1),
            "visits": rng.poisson(2, row_count),
            "region": rng.choice(["north", "south", "west"], row_count, p=[0.5, 0.3, 0.2]),
            "member": rng.random(row_count) < 0.3,
            "joined": pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, days, row_count), "D"),
        }
    )
    trend = (frame["joined"] - pd.Timestamp(start)).dt.days / 200
    return frame, frame["age"] / 12 + frame["member"] + trend + rng.normal(size=row_count) > 6.5


@pytest.fixture(scope="module")
def model():
    return margrave.Model.from_bytes(margrave.train(*make_customers(1500, 0)).to_bytes())


def detect_drifted_features(model, *frames, batch_size=500):
    """Feed `frames` to a new monitor. Return the features (and "decision") whose drift exceeds the threshold."""
    monitor = DriftMonitor.from_model(model)
    for frame in frames:
        matrix = model.encoder.encode(frame).matrix
        for start in range(0, matrix.shape[0], batch_size):
            monitor.add_rows(matrix[start : start + batch_size])
        drift = monitor.get_scores()
    return {
        name
        for name, value in (drift.features | {"decision": drift.decision}).items()
        if value > ALERT_THRESHOLD
    }


@pytest.mark.parametrize(
    ("column", "transform"),
    [
        ("age", lambda frame: frame["age"] / 1000),
        ("gain", lambda frame: frame["gain"] / 1000),
        ("visits", lambda frame: frame["visits"] * 1000),
        ("age", lambda _: 45.0),
        ("age", lambda _: np.nan),
        ("member", lambda _: False),
        ("region", lambda frame: frame["region"].replace({"north": "west", "west": "north"})),
        ("region", lambda frame: frame["region"].replace({"south": "sud"})),
    ],
)
def test_drift_alert_names_changed_column_and_clears(model, column, transform):
    reference_rows = make_customers(1500, 1)[0]
    drifted_rows = reference_rows[:400].assign(**{column: transform})
    assert detect_drifted_features(model, reference_rows, drifted_rows, batch_size=1) - {"decision"} == {
        column
    }
    assert detect_drifted_features(model, drifted_rows, reference_rows, batch_size=1500) == set()


def test_shift_in_informative_column_causes_decision_drift(model):
    assert "decision" in detect_drifted_features(
        model, make_customers(300, 2)[0].assign(age=lambda frame: frame["age"] + 30)
    )


@pytest.mark.parametrize("row_count", [500, 900, 2000])
@pytest.mark.parametrize("column", ["region", "age"])
def test_sorted_batch_alerts_only_if_drifted(model, row_count, column):
    rows = make_customers(row_count, 4)[0].sort_values(column)
    assert detect_drifted_features(model, rows, batch_size=row_count) == set()
    assert (
        detect_drifted_features(
            model, pd.concat([rows, rows.sample(30, random_state=0)]), batch_size=row_count
        )
        == set()
    )
    assert "age" in detect_drifted_features(model, rows.assign(age=rows["age"] * 12), batch_size=row_count)


def test_periodic_batch_raises_no_alert(model):
    rows = make_customers(5000, 5)[0].assign(member=np.arange(5000) % 10 < 3)
    assert detect_drifted_features(model, rows, batch_size=5000) == set()


def make_weather(seed, start):
    """Return two years of rows in date order, of which only `temperature` is seasonal, and their targets."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range(start, periods=1460, freq="12h")
    temperature = 12 + 10 * np.sin(np.arange(1460) * 2 * np.pi / 730) + rng.normal(0, 2, 1460)
    frame = pd.DataFrame({"at": dates, "temperature": temperature, "wind": rng.normal(size=1460)})
    return frame, 2 * temperature + frame["wind"]


@pytest.fixture(scope="module")
def seasonal_model():
    return margrave.Model.from_bytes(margrave.train(*make_weather(0, "2022-01-01")).to_bytes())


@pytest.mark.parametrize(("seed", "start"), [(0, "2022-01-01"), (1, "2024-01-01")])
@pytest.mark.parametrize("row_count", [50, 500])
def test_seasonal_rows_in_date_order_raise_no_alert(seasonal_model, seed, start, row_count):
    rows = make_weather(seed, start)[0]
    for offset in range(0, len(rows) - row_count, 70):
        assert (
            detect_drifted_features(seasonal_model, rows[offset : offset + row_count], batch_size=10) == set()
        )


@pytest.mark.parametrize(
    ("column", "transform"),
    [
        ("temperature", lambda frame: frame["temperature"] * 1.8 + 32),
        ("temperature", lambda frame: frame["temperature"] / 100),
        ("temperature", lambda _: np.nan),
        ("wind", lambda frame: frame["wind"] + 0.8),
    ],
)
def test_seasonal_model_detects_drift_in_every_season(seasonal_model, column, transform):
    rows = make_weather(1, "2024-01-01")[0].assign(**{column: transform})
    for offset in range(0, 730, 90):
        assert detect_drifted_features(seasonal_model, rows[offset : offset + 250]) - {"decision"} == {column}


def test_training_rows_sorted_by_feature_do_not_hide_its_drift():
    rows, targets = make_customers(1000, 0)
    rows = rows.sort_values("age")
    assert "age" in detect_drifted_features(margrave.train(rows, targets[rows.index]), rows[:300])


def test_later_dates_are_not_drift(model):
    assert detect_drifted_features(model, make_customers(500, 3, start="2031-06-01", days=1)[0]) == set()


@pytest.mark.parametrize("training_row_count", [60, 600])
@pytest.mark.parametrize("task", ["classify", "regress"])
def test_same_distribution_raises_no_alert_for_overfitted_model(training_row_count, task):
    rows, targets = make_noisy_problem(0, 2600, 200, task, density=np.linspace(0.02, 1, 200))
    model = margrave.train(
        rows[:training_row_count], targets[:training_row_count], task=task, C=100, gamma=0.03
    )
    for start, row_count in (600, 20), (700, 60), (800, 200), (1000, 500), (1500, 1100):
        assert detect_drifted_features(model, rows[start : start + row_count]) == set()


def test_sample_weights_act_as_row_counts():
    rows = np.tile([[0.0], [1.0]], (100, 1)) + np.random.default_rng(0).normal(size=(200, 1)) / 100
    model = attach_data_profile(fit_unscaled(rows, np.arange(200) % 2).model, rows, np.tile([9.0, 1.0], 100))
    assert detect_drifted_features(model, np.vstack([rows[::2]] * 4 + [rows[1:90:2]])) == set()
    assert "x0" in detect_drifted_features(model, rows)


def test_text_drift_ignores_new_rare_words_but_detects_replaced_text():
    rng = np.random.default_rng(0)
    words = rng.zipf(1.2, (1500, 12))
    frame = pd.DataFrame({"body": [" ".join(f"w{word}" for word in row) for row in words]})
    model = margrave.train(frame[:1000], (words[:1000] == 2).any(axis=1), text="body")
    assert detect_drifted_features(model, frame[1000:]) == set()
    assert "body" in detect_drifted_features(model, frame[1000:].assign(body="not available"))


def test_sampling_noise_in_category_counts_raises_no_alert():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "x": rng.normal(size=2000),
            "shop": [f"shop {shop_index}" for shop_index in rng.integers(0, 350, 2000)],
        }
    )
    model = margrave.train(frame[:1000], frame["x"][:1000] > 0, categorical="shop")
    assert detect_drifted_features(model, frame[1000:]) == set()
    assert "shop" in detect_drifted_features(
        model, frame[1000:].assign(shop=model.encoder.features[1].categories[3])
    )
