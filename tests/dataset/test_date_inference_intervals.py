"""The interval between two date columns, on rows later than all the training rows."""

from datetime import timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import margrave
from margrave.dataset.loading import load_dataset
from margrave.drift.monitor import DriftMonitor
from margrave.report.attributions import _plot_feature_effect
from margrave.report.features import format_feature_value, get_missing_mask
from onnx_sessions import create_session


def generate_orders(start, row_count=300, span_days=270, max_days=20):
    rng = np.random.default_rng(row_count)
    ordered = pd.Timestamp(start) + pd.to_timedelta(rng.integers(0, span_days, row_count), "D")
    days = rng.integers(0, max_days + 1, row_count)
    columns = {"ordered": ordered, "delivered": ordered + pd.to_timedelta(days, "D")}
    return pd.DataFrame(columns | {"amount": rng.normal(50, 10, row_count)}), days


def encode_intervals(frame, rows):
    dataset = load_dataset(frame, task="novelty")
    encoder = dataset.encoder.fit(dataset.matrix)
    column = encoder.column_names.index("delivered:since ordered")
    matrix = encoder.encode(rows).matrix[:, [column]]
    return encoder.inverse_transform_column(column, np.ravel(matrix.sum(axis=1))) / 86_400


@pytest.fixture(scope="module")
def model():
    frame, days = generate_orders("2022-01-01")
    frame.loc[:7, "delivered"] = pd.NaT
    return margrave.Model.from_bytes(margrave.train(frame, days > 10).to_bytes())


@pytest.mark.parametrize("span_days", [270, 1500])
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_future_rows_are_classified_by_interval(kernel, span_days):
    frame, days = generate_orders("2018-01-01", span_days=span_days)
    future_rows, future_days = generate_orders("2023-01-01", 200)
    predictions = margrave.train(frame, days > 10, kernel=kernel).predict(future_rows)
    assert np.mean(predictions == (future_days > 10)) > 0.93


@pytest.mark.parametrize("has_text", [False, True])
def test_interval_is_encoded_identically_in_every_container(tmp_path, has_text):
    frame, _ = generate_orders("2022-01-01")
    future_rows, days = generate_orders("2024-01-01", 50)
    if has_text:  # The matrix is then sparse, and an interval of 0 is not its minimum.
        frame.loc[0, "delivered"] = frame.loc[0, "ordered"] - timedelta(3)
        frame["note"] = [f"please leave parcel {index} at the back door" for index in frame.index]
        future_rows["note"] = "at the door"
    future_rows.to_csv(tmp_path / "later.csv", index=False)
    for rows in future_rows, tmp_path / "later.csv", future_rows.astype(str).to_dict("records"):
        np.testing.assert_allclose(encode_intervals(frame, rows), days, atol=1e-9)


def test_the_interval_is_elapsed_time_across_zones():
    frame, days = generate_orders("2022-01-01")
    for name, hours in ("ordered", -5), ("delivered", 9):
        frame[name] = frame[name].dt.tz_localize("UTC").dt.tz_convert(timezone(timedelta(hours=hours)))
    np.testing.assert_allclose(encode_intervals(frame, frame), days, atol=1e-9)


@pytest.mark.parametrize(("outlier", "row_count"), [("9999-12-31", 60), ("2122-03-01", 1)])
def test_outliers_are_clipped_and_missing_intervals_get_the_median(outlier, row_count):
    frame, days = generate_orders("2022-01-01")
    frame = frame.astype({"delivered": str})
    frame.loc[: row_count - 1, "delivered"] = outlier
    rows = [["2023-01-01", outlier, 1], ["2023-01-01", None, 1], [None, "2023-01-01", 1]]
    median = np.median(days[row_count:])
    assert encode_intervals(frame, rows) == pytest.approx([20, median, median], abs=0.5)


def test_reference_is_closest_preceding_date_without_many_missing_values():
    frame, _ = generate_orders("2022-01-01")
    frame.insert(0, "born", generate_orders("1950-01-01", span_days=15_000)[0]["ordered"].to_numpy()[::-1])
    frame.insert(2, "returned", (frame["delivered"] + timedelta(1)).where(frame.index % 10 == 0))
    features = load_dataset(frame, task="novelty").encoder.features
    assert [feature.reference for feature in features] == [None, "born", "ordered", "ordered", None]


def test_explanations_attribute_the_interval_to_the_second_date(model):
    future_rows, _ = generate_orders("2023-01-01", 40)
    explanation = model.explain(future_rows)
    np.testing.assert_allclose(
        explanation.values.sum(axis=1) + explanation.base_values, model.decision(future_rows)
    )
    assert explanation.feature_names[np.abs(explanation.values).mean(axis=0).argmax()] == "delivered"


@pytest.mark.parametrize(("max_days", "has_drift"), [(20, False), (5, True)])
def test_drift_depends_on_interval_not_absolute_dates(model, max_days, has_drift):
    monitor = DriftMonitor.from_model(model)
    monitor.add_rows(model.encoder.encode(generate_orders("2023-01-01", 500, 30, max_days)[0]).matrix)
    drift = monitor.get_scores()
    assert (drift.features["delivered"] > 0.1, drift.decision > 0.1) == (has_drift, has_drift)


def test_the_report_shows_the_interval(model):
    matrix = model.encoder.encode([["2022-03-01", "2022-03-21", 1], ["2022-03-01", None, 1]]).matrix
    assert get_missing_mask(model.encoder, 1, matrix).tolist() == [False, True]
    assert format_feature_value(model.encoder, 1, matrix[:1]) == "2022-03-21 (ordered +20 d)"
    future_rows, _ = generate_orders("2022-01-01", 60)
    panel = _plot_feature_effect(
        model, 1, model.encoder.encode(future_rows).matrix, model.explain(future_rows)
    )
    assert panel.figure.axes[0].get_xlabel() == "delivered - ordered (days)"


def test_onnx_export_matches_decision_values(model):
    future_rows, _ = generate_orders("2022-08-01", 60, max_days=30)
    future_rows.loc[0, "ordered"] = future_rows.loc[1, "delivered"] = pd.NaT
    inputs = {
        name: (future_rows[name] - pd.Timestamp(0)).dt.total_seconds() for name in ("ordered", "delivered")
    }
    inputs = {
        name: values.to_numpy() for name, values in (inputs | {"amount": future_rows["amount"]}).items()
    }
    session = create_session(model)
    np.testing.assert_allclose(session.run(["decision"], inputs)[0], model.decision(future_rows), atol=1e-9)
