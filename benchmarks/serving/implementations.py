"""The ijcnn1 model and the server implementations that serve it."""

import json
import os
import pickle
import subprocess
import sys
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file
from sklearn.svm import SVC

import margrave
from benchmarks.serving.harness import (
    Request,
    Server,
    encode_compact_json,
    find_free_port,
    run_margrave_server,
    run_server_process,
)
from margrave.arrays import Floats

MODEL_NAME, C, GAMMA = "ijcnn1", 32, 2
TITLES = {
    "margrave": "Margrave",
    "onnx": "FastAPI + ONNX Runtime",
    "intelex": "FastAPI + intelex",
    "scikit-learn": "FastAPI + scikit-learn",
    "mlserver": "MLServer",
}
# MLServer needs Python 3.12 or earlier and older FastAPI and uvloop, so it has a separate environment.
INTERPRETERS = {"fastapi": sys.executable, "mlserver": os.environ.get("MLSERVER_PYTHON", "python3.12")}
PACKAGES = {
    "fastapi": "fastapi uvicorn uvloop httptools orjson onnxruntime skl2onnx scikit-learn-intelex",
    "mlserver": "mlserver mlserver-sklearn uvloop<0.22",
}


def build_predict_request(implementation: str, rows: Floats) -> Request:
    if implementation != "mlserver":
        return Request("/predict", encode_compact_json({"instances": rows.tolist()}))
    tensor = {"name": "input", "shape": rows.shape, "datatype": "FP64", "data": rows.ravel().tolist()}
    return Request(f"/v2/models/{MODEL_NAME}/infer", encode_compact_json({"inputs": [tensor]}))


def parse_labels(response_body: bytes) -> list[int]:
    decoded = json.loads(response_body)
    return decoded["predictions"] if "predictions" in decoded else decoded["outputs"][0]["data"]


class ServerFactory:
    """Trains the ijcnn1 model and starts each implementation's server for it."""

    def __init__(self, data_directory: Path, work_directory: Path, environments_directory: Path) -> None:
        self.work_directory = work_directory
        self._environments_directory = environments_directory.resolve()
        self._training_file = data_directory / MODEL_NAME / "train.svm.gz"
        self.model = margrave.train(self._training_file, C=C, gamma=GAMMA, scale="none")
        self.model.save(work_directory / f"{MODEL_NAME}.margrave")
        self.test_rows = load_svmlight_file(data_directory / MODEL_NAME / "test.svm.gz")[0][:1000].toarray()

    def start_server(
        self, implementation: str, **environment_variables: str
    ) -> AbstractContextManager[Server]:
        if implementation == "margrave":
            return run_margrave_server(
                self.work_directory / f"{MODEL_NAME}.margrave", **environment_variables
            )
        port = find_free_port()
        if implementation == "mlserver":
            self._configure_mlserver(port)
            command = [self._install_environment("mlserver") / "mlserver", "start", "."]
            return run_server_process(command, port, f"/v2/models/{MODEL_NAME}/ready", self._peer_directory)
        command = [
            self._install_environment("fastapi") / "python",
            Path(__file__).with_name("fastapi_peer.py"),
        ]
        return run_server_process([*command, implementation, port], port, "/docs", self._peer_directory)

    @cached_property
    def _peer_directory(self) -> Path:
        """The directory with the pickled scikit-learn model, and the training data for intelex's own fit."""
        rows, labels = load_svmlight_file(self._training_file)
        rows, labels = rows.toarray(), labels.astype(np.int64)
        estimator = SVC(C=C, gamma=GAMMA, cache_size=1000).fit(rows, labels)
        (self.work_directory / "svc.pickle").write_bytes(pickle.dumps(estimator))
        np.savez(self.work_directory / "training.npz", rows=rows, labels=labels, C=C, gamma=GAMMA)
        return self.work_directory

    def _install_environment(self, environment: str) -> Path:
        """Create the virtual environment if it is missing, and return its bin directory."""
        venv_directory = self._environments_directory / environment
        if not (venv_directory / "installed").exists():
            print(f"Installing peers into {venv_directory}", file=sys.stderr)
            packages = [*PACKAGES[environment].split(), f"scikit-learn=={version('scikit-learn')}"]
            subprocess.run([INTERPRETERS[environment], "-m", "venv", venv_directory], check=True)
            subprocess.run(
                [venv_directory / "bin/python", "-m", "pip", "install", "-q", *packages], check=True
            )
            (venv_directory / "installed").touch()
        return venv_directory / "bin"

    def _configure_mlserver(self, port: int) -> None:
        # On one core, a worker process only adds overhead, as do logging, metrics and compression.
        server_settings = {
            "host": "127.0.0.1",
            "http_port": port,
            "grpc_port": find_free_port(),
            "metrics_endpoint": None,
            "parallel_workers": 0,
            "debug": False,
            "gzip_enabled": False,
        }
        model_settings = {
            "name": MODEL_NAME,
            "implementation": "mlserver_sklearn.SKLearnModel",
            "parameters": {"uri": "./svc.pickle"},
        }
        (self.work_directory / "settings.json").write_bytes(encode_compact_json(server_settings))
        (self.work_directory / "model-settings.json").write_bytes(encode_compact_json(model_settings))
