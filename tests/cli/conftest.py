import csv
import io
import json
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest

import margrave
from margrave.cli import main


class CliResult(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """A function that runs the CLI in an empty directory and asserts that its exit code equals `code`."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, code=0):
        result = CliResult(main(list(map(str, arguments))), *capfd.readouterr())
        assert result.code == code, result.err
        return result

    return cli


@pytest.fixture(scope="session")
def churn_csv(tmp_path_factory):
    rng = np.random.default_rng(0)
    age, spend = rng.uniform(20, 70, 150).round(1), rng.lognormal(5, 1, 150).round(2)
    region = rng.choice(["EU", "NA", "AS"], 150)
    churned_mask = age + 10 * (region == "EU") + rng.normal(0, 5, 150) > 50
    path = tmp_path_factory.mktemp("churn") / "churn.csv"
    pl.DataFrame(
        {
            "id": [f"{index:05}" for index in range(150)],
            "age": age,
            "spend": spend,
            "region": region,
            "churn": np.where(churned_mask, "yes", "no"),
        }
    ).write_csv(path)
    return path


@pytest.fixture(scope="session")
def churn_model_path(churn_csv):
    path = churn_csv.with_suffix(".margrave")
    margrave.train(churn_csv, "churn", probability=True).save(path)
    return path
