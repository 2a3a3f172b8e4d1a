"""Reference models and outputs from LIBSVM itself. Run this file to regenerate the fixtures."""

import ctypes
import ctypes.util
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import dump_svmlight_file

FIXTURE_DIRECTORY = Path(__file__).parent / "libsvm"
LIBRARY_PATH = ctypes.util.find_library("svm")
IS_INSTALLED = bool(LIBRARY_PATH and shutil.which("svm-train") and shutil.which("svm-scale"))
FIXTURE_OPTIONS = {
    "c_svc": ("-s 0 -t 2 -b 1", [7, -2, 3]),
    "nu_svc": ("-s 1 -t 1 -d 2 -r 1 -n 0.3 -b 1", [2, 5]),
    "one_class": ("-s 2 -t 2 -n 0.3", None),
    "epsilon_svr": ("-s 3 -t 0", None),
    "nu_svr": ("-s 4 -t 3 -g 0.2 -r -0.5", None),
}


class SvmNode(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("value", ctypes.c_double))


def make_dataset(labels, row_count=60, seed=0):
    """Return rows with about 30% zeros, and targets that cycle through `labels` (regression targets if None)."""
    rng = np.random.default_rng(seed)
    class_indices = np.arange(row_count) % len(labels or [0])
    x = (rng.normal(size=(row_count, 5)) + np.eye(5)[class_indices] * 2).round(2) * (
        rng.random((row_count, 5)) < 0.7
    )
    return x, np.array(labels)[class_indices] if labels else np.sin(x[:, 0]) + x[:, 1] / 2


def write_data_file(path, x, y, zero_based=False):
    dump_svmlight_file(x, y, str(path), zero_based=zero_based)
    return path


def run_tool(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def train_model(data_path, options, model_path):
    run_tool("svm-train", "-q", *options.split(), data_path, model_path)
    return model_path


def compute_outputs(model_file, x, index_base=1):
    """Return LIBSVM's outputs for `x`, in its own label order and sign convention."""
    library = ctypes.CDLL(LIBRARY_PATH)
    library.svm_load_model.restype = ctypes.c_void_p
    library.svm_predict_values.restype = ctypes.c_double
    model = ctypes.c_void_p(library.svm_load_model(str(model_file).encode()))
    class_count, is_classifier = library.svm_get_nr_class(model), library.svm_get_svm_type(model) < 2
    labels = (ctypes.c_int * class_count)()
    library.svm_get_labels(model, labels)
    results = {"labels": list(labels) if is_classifier else None}
    for row in x:
        nodes = [*((index + index_base, value) for index, value in enumerate(row) if value), (-1, 0)]
        nodes = (SvmNode * len(nodes))(*nodes)
        values = (ctypes.c_double * (class_count * (class_count - 1) // 2))()
        results.setdefault("predictions", []).append(library.svm_predict_values(model, nodes, values))
        results.setdefault("decisions", []).append(list(values))
        if is_classifier and library.svm_check_probability_model(model):
            probabilities = (ctypes.c_double * class_count)()
            library.svm_predict_probability(model, nodes, probabilities)
            results.setdefault("probabilities", []).append(list(probabilities))
    library.svm_free_and_destroy_model(ctypes.byref(model))
    return results


if __name__ == "__main__":
    for name, (options, labels) in FIXTURE_OPTIONS.items():
        with tempfile.TemporaryDirectory() as directory:
            data = write_data_file(Path(directory) / "data", *make_dataset(labels, row_count=21))
            model = train_model(data, options, FIXTURE_DIRECTORY / f"{name}.model")
        rows = make_dataset(labels, row_count=6, seed=1)[0]
        expected = {"rows": rows.tolist(), **compute_outputs(model, rows)}
        (FIXTURE_DIRECTORY / f"{name}.json").write_text(json.dumps(expected) + "\n")
