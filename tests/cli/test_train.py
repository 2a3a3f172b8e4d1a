import os
import re
from pathlib import Path

import pytest

import margrave
from importing.libsvm_reference import FIXTURE_DIRECTORY

REQUIRED_JSON_KEYS = {"task", "support_vectors", "converged", "kkt_gap", "objective"}


def test_train_and_inspect_json_match_analytic_solution(cli):
    Path("line.csv").write_text("x,label\n-2,a\n-1,a\n1,b\n2,b\n")
    options = ["--kernel", "linear", "-C", "inf", "--scale", "none", "--tol", "1e-9", "--json"]
    train_json = cli("train", "line.csv", "-o", "m", *options).json
    assert (train_json["task"], train_json["support_vectors"], train_json["converged"]) == (
        "classify",
        2,
        True,
    )
    assert (train_json["margin"], train_json["objective"]) == pytest.approx((1, -0.5))
    inspect_json = cli("inspect", "m", "--json").json
    assert inspect_json.keys() >= REQUIRED_JSON_KEYS and inspect_json.items() <= train_json.items()
    assert inspect_json["C"] == "inf" and "hard margin" in cli("inspect", "m").out


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("--target last -C 3 --gamma 0.5", {"target": "churn", "C": 3, "gamma": 0.5}),
        (
            "--target 5 --kernel poly --degree 2 --coef0 -1 --gamma auto --scale minmax --weight spend",
            {"target": "churn", "kernel": "poly", "degree": 2, "coef0": -1, "gamma": "auto"}
            | {"scale": "minmax", "weight": "spend"},
        ),
        (
            "--target churn --nu 0.2 --class-weight yes=2,no=1 --threshold 0.3 --seed 4",
            {"target": "churn", "nu": 0.2, "class_weight": {"yes": 2}, "threshold": 0.3, "seed": 4},
        ),
        (
            "--target region --multiclass ovr --drop age --drop churn --numeric id --memory 50MB --threads 1",
            {"target": "region", "multiclass": "ovr", "drop": ["age", "churn"], "numeric": "id"},
        ),
        ("--target spend --epsilon 0.3 --max-time 60", {"target": "spend", "epsilon": 0.3}),
        ("--task novelty --separator , --header", {"task": "novelty"}),
    ],
)
def test_cli_options_match_python_api(cli, churn_csv, flags, keywords):
    cli("train", churn_csv, "-o", "m", *flags.split())
    assert margrave.load("m").version == margrave.train(churn_csv, **keywords).version


def test_class_weight_accepts_negative_label(cli):
    Path("d.svm").write_text("-1 1:0\n-1 1:2\n+1 1:1\n+1 1:3\n")
    cli("train", "d.svm", "-o", "m", "--class-weight", "-1=5,1=1")
    assert margrave.load("m").version == margrave.train("d.svm", class_weight={-1: 5}).version


def test_summary_describes_column_preprocessing(cli, churn_csv):
    summary = " ".join(cli("train", churn_csv, "--target", "churn", "-o", "m").out.split())
    for expected_text in (
        "Left out id: ",
        "region (3)",
        "2 of 5 columns standardized",
        "Margin 1/||w||",
        "converged",
    ):
        assert expected_text in summary
    Path("words.svm").write_text("".join(f"{row % 2} {row + 1}:0.5\n" for row in range(60)))
    assert "sparse with a common unit" in cli("train", "words.svm", "-o", "m").out
    assert "sparse with a common unit" not in cli("train", "words.svm", "-o", "m", "--scale", "none").out


def test_user_text_markup_and_control_codes_are_escaped(cli):
    rows = "".join(f"{x},{'[/b]:smile:' if x > 5 else chr(27) + '[2J'}\n" for x in (1.5, 2.1, 7.3, 9.9))
    Path("[b].csv").write_text(f"[red],label\n{rows}")
    for command in ("train", "[b].csv", "-o", "m"), ("inspect", "m"), ("evaluate", "m", "[b].csv"):
        stdout = cli(*command).out
        assert "[/b]:smile:" in stdout and "\\x1b[2J" in stdout and "\x1b" not in stdout
    assert "[red]" in cli("inspect", "m").out
    error = cli("train", "[b].csv", "-o", "m", "--drop", "[/x]", code=2).err
    assert "[/x]" in error and "[red]" in error
    assert "\x1b" not in cli("inspect", "\x1b[2J", code=2).err


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        ("--target nope", "nope"),
        ("--target churn -C 0", "C must be"),
        ("--target churn -C nan", "C must be"),
        ("--target churn -C 1,10", "-C"),
        ("--target churn --gamma wide", "gamma must be"),
        ("--target churn --kernel cubic", "cubic"),
        ("--target churn --memory lots", "memory"),
        ("--target churn --colour", "--colour"),
        ("--target churn --nu 0.99", "nu"),
        ("--target churn --decimal x", "decimal"),
        ("--target churn --report nowhere/r.html", "no directory"),
    ],
)
def test_invalid_input_prints_one_error_and_preserves_output(cli, churn_csv, flags, expected_text):
    Path("m").write_text("old")
    result = cli("train", churn_csv, "-o", "m", *flags.split(), code=2)
    assert result.out == "" and expected_text in result.err.splitlines()[-1]
    assert result.err.count("Error") == 1
    assert list(Path().iterdir()) == [Path("m")] and Path("m").read_text() == "old"


def test_unknown_command_suggests_closest_match(cli):
    assert "train" in cli("trian", code=2).err


def test_nonconvergence_exits_with_3_and_preserves_output(cli, churn_csv):
    Path("m").write_text("old")
    flags = [
        "--target",
        "churn",
        "-C",
        "1e6",
        "--tol",
        "1e-300",
        "--max-time",
        "1e-9",
        "--json",
        "--report",
        "r.html",
    ]
    result = cli("train", churn_csv, "-o", "m", *flags, code=3)
    assert result.json["converged"] is False and "not converged" in result.err
    assert list(Path().iterdir()) == [Path("m")] and Path("m").read_text() == "old"


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("-o nowhere/m", "no directory"),
        ("-o bad.csv/m", "no directory"),
        ("-o .", "is a directory"),
        ("-o ./bad.csv", "also the input"),
        ("-o soft", "also the input"),
        ("-o hard", "also the input"),
        ("-o m --report bad.csv", "also the input"),
        ("-o m --report m", "also the path of -o"),
        (f"-o {'m' * 300}", "too long"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_output_path_is_rejected_before_reading_data(cli, outputs, message):
    Path("bad.csv").write_bytes(b"\0\1")
    Path("soft").symlink_to("bad.csv")
    os.link("bad.csv", "hard")
    assert message in cli("train", "bad.csv", *outputs.split(), code=2).err
    assert Path("bad.csv").read_bytes() == b"\0\1"


def test_no_command_overwrites_its_inputs(cli, churn_csv, churn_model_path):
    for command in (
        ("predict", churn_model_path, churn_csv, "-o", churn_csv),
        ("predict", churn_model_path, churn_csv, "-o", churn_model_path),
        ("evaluate", churn_model_path, churn_csv, "--report", churn_model_path),
        ("convert", "model", "--range", churn_csv, "-o", churn_csv),
    ):
        assert "also the input" in cli(*command, code=2).err


def test_evaluate_accuracy_matches_predictions(cli, churn_csv, churn_model_path):
    rows = cli("predict", churn_model_path, churn_csv, "--keep", "churn").rows
    accuracy = sum(row["churn"] == row["prediction"] for row in rows) / len(rows)
    assert cli("evaluate", churn_model_path, churn_csv, "--json").json["accuracy"] == pytest.approx(accuracy)
    stdout = cli("evaluate", churn_model_path, churn_csv).out
    assert f"{accuracy:.5f}" in stdout and "True \\ predicted" in stdout


@pytest.mark.parametrize(
    ("flags", "metric_label"), [("--target spend", "R2"), ("--task novelty", "Fraction flagged")]
)
def test_evaluate_regression_and_novelty(cli, churn_csv, flags, metric_label):
    cli("train", churn_csv, "-o", "m", *flags.split())
    assert metric_label in cli("evaluate", "m", churn_csv).out


def test_train_writes_report(cli, churn_csv):
    cli("train", churn_csv, "--target", "churn", "-o", "m", "--report", "r.html")
    assert "training" in Path("r.html").read_text()


def test_converted_model_supports_evaluate_and_report(cli):
    Path("range").write_text("x\n-1 1\n" + "".join(f"{index} -9 9\n" for index in range(1, 6)))
    Path("test.svm").write_text("7 1:9\n-2 2:9\n3 3:9 8:1\n")
    payload = cli("convert", FIXTURE_DIRECTORY / "c_svc.model", "-o", "m", "--range", "range", "--json").json
    assert (payload["classes"], payload["scale"], payload["converged"]) == ([-2, 3, 7], "minmax", None)
    assert (
        margrave.load("m").version == margrave.from_libsvm(FIXTURE_DIRECTORY / "c_svc.model", "range").version
    )
    assert "Imported from LIBSVM" in cli("inspect", "m").out
    assert cli("evaluate", "m", "test.svm", "--report", "r.html", "--json").json["rows"] == 3
    assert Path("r.html").exists()
    assert "not a LIBSVM model" in cli("convert", "test.svm", "-o", "m", code=2).err


@pytest.mark.parametrize(
    ("command", "page"), [("train", "training"), ("predict", "training"), ("convert", "importing")]
)
def test_docs_list_every_option(cli, command, page):
    options = set(re.findall(r"--[a-z][\w-]+", cli(command, "--help").out)) - {"--output"}
    page_text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    assert len(options) > 3 and options <= set(re.findall(r"--[\w-]+", page_text))
