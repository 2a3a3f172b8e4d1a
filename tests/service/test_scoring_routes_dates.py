"""Bands, two-digit years, intervals and time zones over HTTP."""

import numpy as np
import pandas as pd

import margrave


def test_requests_are_encoded_as_the_training_rows_were(start_server, tmp_path):
    rng = np.random.default_rng(0)
    born = pd.Timestamp("1945-01-01") + pd.to_timedelta(rng.integers(0, 18_000, 200), "D")
    frame = pd.DataFrame(
        {
            "born": born.strftime("%d/%m/%y"),
            "seen": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 2000, 200), "h"),
            "dose": ["<1", *rng.integers(1, 40, 199).astype(str)],
        }
    )
    model = margrave.train(frame, born.year.to_numpy() + 0.5, task="regress")
    model.save(tmp_path / "model.margrave")
    row = {"born": "20/05/50", "seen": "2023-02-01T06:00:00", "dose": "<1"}
    expected = model.predict([row | {"born": "1950-05-20", "dose": 0}])
    with start_server(tmp_path / "model.margrave") as server:
        np.testing.assert_allclose(
            server.post("/predict", json={"instances": [row]}).json()["predictions"], expected
        )
        for seen, message in (
            ("2023-02-01T06:00:00-07:00", "UTC offset"),
            ("2023-02-01 06:00:00 IST", "'IST'"),
        ):
            response = server.post("/predict", json={"instances": [row | {"seen": seen}]})
            assert response.status_code == 422
            assert message in response.text


def test_a_date_after_the_training_range_causes_a_warning(start_server, tmp_path):
    frame = pd.DataFrame({"ordered": pd.date_range("2024-01-01", periods=60), "target": np.arange(60) + 0.5})
    margrave.train(frame).save(tmp_path / "model.margrave")
    with start_server(tmp_path / "model.margrave") as server:
        last_day, next_day = (
            server.post("/predict", json={"instances": [{"ordered": day}]}).json()
            for day in ("2024-02-29", "2024-03-01")
        )
    assert not last_day.get("warnings")
    [warning] = next_day["warnings"]
    assert "'ordered': date outside the training range in 1 row" in warning
