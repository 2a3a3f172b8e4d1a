"""Dates outside the training range, in Python and on the command line."""

import numpy as np
import pandas as pd
import pytest

import margrave
from margrave.cli.app import run_command


def make_orders(days):
    return pd.DataFrame(
        {"ordered": days, "size": np.arange(len(days)) % 7, "target": np.arange(len(days)) + 0.5}
    )


@pytest.mark.parametrize("frequency", ["D", "YS"])  # yearly dates have only a trend column
def test_only_dates_outside_the_training_range_are_counted(frequency):
    days = pd.date_range("1980-01-01", periods=60, freq=frequency).strftime("%Y-%m-%d").tolist()
    model = margrave.train(make_orders(days))
    assert model.score(make_orders(days)).out_of_range == {}
    rows = make_orders([days[0], days[-1], None, "9999-12-31", "1900-01-01", "1979-12-31", "2050-06-01"])
    assert model.score(rows).out_of_range == {"ordered": 2}
    assert model.explain(rows).out_of_range == {"ordered": 2}
    assert model.score([{"ordered": "2050-06-01", "size": 1}]).out_of_range == {"ordered": 1}


@pytest.mark.parametrize("command", ["predict", "explain", "evaluate"])
def test_commands_report_later_dates(command, tmp_path, capfd):
    orders = make_orders(pd.date_range("2024-01-01", periods=80).strftime("%Y-%m-%d"))
    margrave.train(orders[:60]).save(tmp_path / "model.margrave")
    orders[55:].to_csv(tmp_path / "later.csv", index=False)
    assert run_command([command, str(tmp_path / "model.margrave"), str(tmp_path / "later.csv")]) == 0
    output = " ".join("".join(capfd.readouterr()).split())
    assert "20 cells with a date outside the training range" in output
    assert "ordered (20)" in output
