import json
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.datasets import load_iris

import margrave
from margrave.cli import main
from margrave.progress import Progress


@pytest.fixture
def run_tune(tmp_path, capsys):
    frame = load_iris(as_frame=True).frame.assign(plot=np.arange(150) % 10)
    frame.to_csv(tmp_path / "iris.csv", index=False)

    def run_command(options):
        exit_code = main(
            ["tune", str(tmp_path / "iris.csv"), "-o", str(tmp_path / "m.margrave"), *options.split()]
        )
        return exit_code, *capsys.readouterr()

    return run_command


def test_json_output_matches_python_api(run_tune, tmp_path):
    exit_code, stdout, _ = run_tune(
        "-C 1,10 --gamma 0.1,scale --folds 3 --seed 4 --metric f1_macro --group plot --json"
    )
    payload = json.loads(stdout)
    result = margrave.tune(
        tmp_path / "iris.csv",
        C=[1, 10],
        gamma=[0.1, "scale"],
        folds=3,
        seed=4,
        metric="f1_macro",
        group="plot",
    )
    assert exit_code == 0
    assert (payload["best"], payload["best_score"], payload["cells"]) == (
        result.best,
        result.best_score,
        result.cells,
    )
    assert payload["converged"] and payload["kkt_gap"] <= 1e-3 and payload["task"] == "classify"
    assert margrave.load(tmp_path / "m.margrave").version == result.model.version


def test_infinite_c_is_serialized_in_json(run_tune):
    _, stdout, _ = run_tune("-C inf --gamma 1 --json")
    assert json.loads(stdout)["best"] == {"C": "inf", "gamma": 1}


def test_summary_and_report_contents(run_tune, tmp_path):
    exit_code, stdout, _ = run_tune(
        f"-C 0.01,0.1 --gamma 0.1 --kernel rbf,poly --degree 1,2 --report {tmp_path}/r.html"
    )
    header, *lines = stdout.splitlines()
    assert exit_code == 0
    assert header.split()[:3] == ["C", "gamma", "kernel"] and header.endswith("std  support vectors")
    assert lines.index("") == 6
    assert "The best C, 0.1, is on the grid's edge" in stdout
    assert "out-of-fold" in (tmp_path / "r.html").read_text(encoding="utf-8").lower().replace(" of ", "-of-")


@pytest.mark.parametrize(
    ("options", "expected_exit_code", "message"),
    [
        ("-C 1,,10", 2, "C must be"),
        ("-C -1,1", 2, "C must be above 0"),
        ("--degree 2.5", 2, "degree must be an integer"),
        ("--kernel rbf,cubic", 2, "kernel must be one of"),
        ("--metric f1", 2, "f1_macro"),
        ("--max-time 1e-9", 3, "time limit"),
    ],
)
def test_failure_preserves_existing_output(run_tune, tmp_path, options, expected_exit_code, message):
    (tmp_path / "m.margrave").write_text("before")
    exit_code, stdout, stderr = run_tune(options)
    assert (exit_code, stdout) == (expected_exit_code, "") and message in stderr
    assert (tmp_path / "m.margrave").read_text() == "before"


def test_progress_estimates_remaining_time(monkeypatch):
    class RecordingProgress(list):
        def start_stage(self, *args):
            self.append(args)

        update = start_stage

    bar, clock = RecordingProgress(), iter([0, 100, 130])
    with monkeypatch.context() as patch:
        patch.setattr("margrave.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
        on_progress = Progress.create_search_callback(bar)
        on_progress("8 cells", 0, 40)
        on_progress("8 cells", 10, 40)
    assert bar == [("8 cells",), (0.25, "10 of 40 fits, about 1:30 left")]
