"""End-to-end smoke test of the installed Margrave package. Requires no test dependencies.

python tests/smoke.py [EMULATOR]
"""

import csv
import io
import json
import platform
import re
import subprocess
import sys
import tempfile
import urllib.request
import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from sklearn import svm
from sklearn.metrics.pairwise import pairwise_kernels

import margrave

COMMAND = [*sys.argv[1:], sys.executable, "-m", "margrave"]
PENGUINS_CSV = Path(str(files("margrave.cli.demo") / "penguins.csv"))
PENGUIN_RECORD = {
    "island": "Biscoe",
    "bill_length_mm": 48.1,
    "bill_depth_mm": 15.2,
    "flipper_length_mm": 217,
    "body_mass_g": 5200,
    "sex": "male",
}


def run_cli(*arguments, stdin=b""):
    process_result = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True)
    assert process_result.returncode == 0, process_result.stderr.decode(errors="replace")
    return process_result.stdout.decode()


def read_csv_column(text, name):
    return [row[name] for row in csv.DictReader(io.StringIO(text))]


def check_solver():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(2500, 6))
    labels = rows[:, 0] * rows[:, 1] + rng.normal(0, 0.3, len(rows)) > 0
    for kernel, row_count in ("rbf", 2500), ("laplacian", 200):
        gram_matrix = pairwise_kernels(rows[:row_count], metric=kernel, gamma=0.2)
        reference = svm.SVC(kernel="precomputed", tol=1e-6).fit(gram_matrix, labels[:row_count])
        actual = margrave.SVC(kernel=kernel, gamma=0.2, tol=1e-6).fit(rows[:row_count], labels[:row_count])
        decisions = actual.decision_function(rows[:row_count])
        np.testing.assert_allclose(decisions, reference.decision_function(gram_matrix), atol=1e-4)
        np.testing.assert_array_equal(actual.predict(rows[:row_count]), decisions > 0)


def check_train_and_predict(directory):
    model_path = directory / "penguins.margrave"
    run_cli("train", PENGUINS_CSV, "--target", "species", "--drop", "year", "-o", model_path)
    predictions_csv = run_cli("predict", model_path, PENGUINS_CSV)
    y_true = read_csv_column(PENGUINS_CSV.read_text(), "species")
    assert np.mean(np.equal(read_csv_column(predictions_csv, "prediction"), y_true)) > 0.98
    assert run_cli("predict", model_path, "-", stdin=PENGUINS_CSV.read_bytes()) == predictions_csv
    with zipfile.ZipFile(directory / "penguins.zip", "w") as archive:
        archive.write(PENGUINS_CSV, "penguins.csv")
    run_cli("predict", model_path, directory / "penguins.zip", "-o", directory / "answers.csv")
    assert (directory / "answers.csv").read_bytes().decode() == predictions_csv
    return model_path


def check_serve(source):
    command = [*COMMAND, "serve", str(source), "--port", "0"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            output_lines = []
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", "".join(output_lines))):
                output_lines.append(server.stdout.readline())
                assert output_lines[-1], "".join(output_lines)
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            body = json.dumps({"instances": [PENGUIN_RECORD]}).encode()
            with opener.open(f"{address[0]}/predict", body, timeout=120) as response:
                assert json.load(response)["predictions"] == ["Gentoo"]
        finally:
            server.terminate()


def main():
    print(
        f"Margrave at {Path(margrave.__file__).parent}, {platform.system()} {platform.machine()}", flush=True
    )
    check_solver()
    print("Fits agree with scikit-learn's.", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        model = check_train_and_predict(Path(directory))
        print("train and predict work.", flush=True)
        assert len(read_csv_column(run_cli("explain", model, PENGUINS_CSV), "island")) == 344
        store = Path(directory) / "models"
        run_cli("publish", model, store, "--test", PENGUINS_CSV)
        check_serve(store)
        print("explain, publish and serve work.", flush=True)


if __name__ == "__main__":
    main()
