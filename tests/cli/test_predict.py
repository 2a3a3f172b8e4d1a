import csv
import gzip
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import margrave
from margrave.cli import predictions

FORMULAS = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "=A1", "+1-555-0100"]
NON_FORMULAS = ["-1", "+1", "-1.5e-3", "+", "--", "+ve", "<=50K", "007", "a=b", 'say "no", twice']


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(predictions, "_MAX_BATCH_ROWS", 32)


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize(
    ("filename", "read_output"),
    [
        ("p.csv", lambda path: pl.read_csv(path, schema_overrides={"id": pl.String})),
        ("p.TSV", lambda path: pl.read_csv(path, separator="\t", schema_overrides={"id": pl.String})),
        (
            "p.csv.gz",
            lambda path: pl.read_csv(gzip.decompress(path.read_bytes()), schema_overrides={"id": pl.String}),
        ),
        ("p.parquet", pl.read_parquet),
    ],
)
def test_every_output_format_matches_python_api(cli, churn_csv, churn_model_path, filename, read_output):
    assert (
        cli(
            "predict",
            churn_model_path,
            churn_csv,
            "-o",
            filename,
            "--keep",
            "ID",
            "--decision",
            "--probability",
        ).out
        == ""
    )
    frame, model = read_output(Path(filename)), margrave.load(churn_model_path)
    assert frame.columns == ["id", "prediction", "decision", "probability_no", "probability_yes"]
    assert frame["id"].to_list() == [f"{index:05}" for index in range(150)]
    assert frame["prediction"].to_list() == model.predict(churn_csv).tolist()
    assert np.array_equal(frame["decision"], model.decision(churn_csv))
    assert np.array_equal(frame[:, 3:], model.probabilities(churn_csv))


@pytest.mark.parametrize(
    ("options", "columns"),
    [
        ({"target": "region"}, ["decision_AS", "decision_EU", "decision_NA"]),
        ({"target": "spend"}, ["decision"]),
        ({"task": "novelty"}, ["decision"]),
    ],
)
def test_output_columns_for_multiclass_regression_and_novelty(cli, churn_csv, options, columns):
    model = margrave.train(churn_csv, **options)
    model.save("m")
    rows = cli("predict", "m", churn_csv, "--decision").rows
    assert list(rows[0]) == ["prediction", *columns]
    assert [row["prediction"] for row in rows] == list(map(str, model.predict(churn_csv).tolist()))
    assert [row["prediction"] for row in cli("predict", "m", churn_csv).rows] == [
        row["prediction"] for row in rows
    ]
    assert "--probability" in cli("predict", "m", churn_csv, "--probability", code=2).err


def test_input_warning_counts_go_to_stderr(cli, churn_model_path):
    Path("new.csv").write_text("region,spend,age\nMars,10,\nEU,10,\nEU,1e9,30\n")
    result = cli("predict", churn_model_path, "new.csv", "-o", "-")
    assert len(result.rows) == 3
    assert "age (2)" in result.err and "region (1)" in result.err and "1 row far" in result.err


def test_empty_input_writes_header_only(cli, churn_model_path):
    Path("none.csv").write_text("age,spend,region\n")
    assert cli("predict", churn_model_path, "none.csv", "--decision").out == "prediction,decision\n"
    cli("predict", churn_model_path, "none.csv", "-o", "p.parquet")
    assert pl.read_parquet("p.parquet").shape == (0, 1)


def test_kept_column_is_prefixed_on_name_collision(cli, churn_model_path):
    Path("again.csv").write_text("age,spend,region,prediction\n25,10,AS,old\n")
    rows = cli("predict", churn_model_path, "again.csv", "--keep", "prediction").rows
    assert rows == [{"input_prediction": "old", "prediction": "no"}]


def test_spreadsheet_formulas_are_escaped_and_other_labels_are_not(cli):
    texts = FORMULAS + NON_FORMULAS
    x = np.arange(len(texts)) * 10.5
    margrave.train(pl.DataFrame({"x": x}), texts, task="classify", gamma=100).save("m")
    with Path("d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("x", "=name()"), *zip(x, texts, strict=True)])
    result = cli("predict", "m", "d.csv", "--keep", "2")
    expected = [f"'{text}" for text in FORMULAS] + NON_FORMULAS
    assert result.rows == [{"'=name()": text, "prediction": text} for text in expected]
    assert "13 cells" in result.err
    assert [row["prediction"] for row in cli("predict", "m", "d.csv", "--verbatim").rows] == texts
    cli("predict", "m", "d.csv", "-o", "p.parquet")
    assert pl.read_parquet("p.parquet")["prediction"].to_list() == texts


def test_kept_columns_preserve_types(cli, churn_model_path):
    frame = pl.DataFrame({"age": [25], "spend": [10], "region": ["AS"], "tags": [[1, 2]], "n": [2**60 + 1]})
    frame.write_parquet("d.parquet")
    keep = ["--keep", "tags", "--keep", "n"]
    assert cli("predict", churn_model_path, "d.parquet", *keep).rows == [
        {"tags": "[1, 2]", "n": str(2**60 + 1), "prediction": "no"}
    ]
    cli("predict", churn_model_path, "d.parquet", *keep, "-o", "p.parquet")
    assert pl.read_parquet("p.parquet").drop("prediction").equals(frame.select("tags", "n"))


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("filename", ["p.csv", "p.parquet"])
@pytest.mark.parametrize(("cell", "location"), [("old", "line 102"), ("1e300", "data row 101")])
def test_late_parse_error_reports_location_and_preserves_output(
    cli, churn_model_path, filename, cell, location
):
    Path("d.csv").write_text("age,spend,region\n" + "30,10,EU\n" * 100 + f"{cell},10,EU\n")
    Path(filename).write_text("old")
    error = cli("predict", churn_model_path, "d.csv", "-o", filename, code=2).err
    assert location in error and "'age'" in error
    assert {path.name for path in Path().iterdir()} == {"d.csv", filename} and Path(
        filename
    ).read_text() == "old"


def test_unsupported_output_format_is_rejected(cli, churn_csv, churn_model_path):
    assert ".parquet" in cli("predict", churn_model_path, churn_csv, "-o", "p.xlsx", code=2).err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
@pytest.mark.parametrize("filename", ["p.csv", "p.parquet"])
def test_full_disk_is_reported(cli, churn_csv, churn_model_path, filename):
    Path(filename).symlink_to("/dev/full")
    assert "No space left" in cli("predict", churn_model_path, churn_csv, "-o", filename, code=2).err


def test_options_suggested_for_ambiguous_dates_work(cli):
    Path("dates.csv").write_text("when,y\n01/02/2024,a\n03/04/2024,b\n05/06/2024,a\n")
    train_arguments = "train", "dates.csv", "--target", "y", "-o", "dates.margrave"
    match = re.search(r"Pass (\S+) or (\S+)\.", cli(*train_arguments, code=2).err)
    for option, day_first in zip(match.groups(), (True, False), strict=True):
        cli(*train_arguments, option)
        assert margrave.load("dates.margrave").encoder.features[0].day_first is day_first
