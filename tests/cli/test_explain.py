import numpy as np
import polars as pl
import pytest

import margrave


def test_feature_contributions_sum_to_decision(cli, churn_csv, churn_model_path):
    cli("explain", churn_model_path, churn_csv, "-o", "explanations.parquet", "--keep", "id", "--keep", "age")
    table, model = pl.read_parquet("explanations.parquet"), margrave.load(churn_model_path)
    assert table.columns == ["id", "input_age", "prediction", "base", "age", "spend", "region"]
    assert (table[:, 4:].to_numpy() == model.explain(churn_csv).values).all()
    np.testing.assert_allclose(table[:, 3:].sum_horizontal(), model.decision(churn_csv), atol=1e-10)


def test_top_contributions_with_background_file(cli, churn_csv, churn_model_path):
    pl.read_csv(churn_csv)[:20].write_csv("others.csv")
    rows = cli("explain", churn_model_path, churn_csv, "--top", 1, "--background", "others.csv").rows
    explanation = margrave.load(churn_model_path).explain(churn_csv, "others.csv")
    assert [{row["feature_1"]: float(row["value_1"])} for row in rows] == explanation.contributions(1)
    assert float(rows[0]["value_1"]) + float(rows[0]["others"]) == pytest.approx(explanation.values[0].sum())
    assert (
        "--top must be at least 1, not 0"
        in cli("explain", churn_model_path, churn_csv, "--top", 0, code=2).err
    )
    cli("explain", churn_model_path, churn_csv, "--background", "others.csv", "-o", "others.csv", code=2)


def test_runner_up_column_and_feature_name_collision(cli):
    pl.DataFrame({"base": np.linspace(0, 1, 60), "target": np.repeat(["a", "b", "c"], 20)}).write_csv(
        "rows.csv"
    )
    cli("train", "rows.csv", "-o", "model")
    first_row = cli("explain", "model", "rows.csv").rows[0]
    assert list(first_row) == ["prediction", "runner_up", "base", "feature_base"]
    assert (first_row["prediction"], first_row["runner_up"]) == ("a", "b")


def test_wide_sparse_input_defaults_to_top_contributions(cli, tmp_path):
    lines = [f"{index % 2} {1 + index % 2}:1 {100 + 50 * index}:0.5\n" for index in range(40)]
    (tmp_path / "rows.svm").write_text("".join(lines))
    (tmp_path / "new.svm").write_text("2:1 9999:3\n")
    cli("train", "rows.svm", "-o", "model")
    result = cli("explain", "model", "new.svm")
    assert result.rows[0]["feature_1"] == "(unknown columns)" and "feature_11" not in result.rows[0]
    assert "top 10" in result.err
