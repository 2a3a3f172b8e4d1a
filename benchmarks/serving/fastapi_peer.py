"""Serve another SVM runtime with FastAPI: `python fastapi_peer.py RUNTIME PORT`, in the peers' environment.

It uses the fastest configuration: orjson, uvloop and httptools, with no validation, metrics or thread pool.
"""

import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import uvicorn
from fastapi import FastAPI, Request, Response

Predictor = tuple[Callable[[Any], Any], type]


def load_sklearn_predictor() -> Predictor:
    import sklearn

    sklearn.set_config(assume_finite=True)
    return pickle.loads(Path("svc.pickle").read_bytes()).predict, np.float64


def load_onnx_predictor() -> Predictor:
    import onnxruntime
    from skl2onnx import to_onnx

    estimator = pickle.loads(Path("svc.pickle").read_bytes())
    graph = to_onnx(estimator, np.zeros((1, estimator.n_features_in_), np.float32), options={"zipmap": False})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return lambda rows: session.run(["label"], {"X": rows})[0], np.float32


def fit_intelex_predictor() -> Predictor:
    import sklearnex
    from sklearnex.svm import SVC

    sklearnex.set_config(assume_finite=True)
    training_data = np.load("training.npz")
    estimator = SVC(C=float(training_data["C"]), gamma=float(training_data["gamma"]))
    estimator.fit(training_data["rows"].astype(np.float32), training_data["labels"])
    return estimator.predict, np.float32


def main(runtime: str, port: str) -> None:
    predict, dtype = {
        "scikit-learn": load_sklearn_predictor,
        "onnx": load_onnx_predictor,
        "intelex": fit_intelex_predictor,
    }[runtime]()
    app = FastAPI()

    @app.post("/predict")
    async def handle_predict(request: Request) -> Response:
        rows: np.ndarray = np.array(orjson.loads(await request.body())["instances"], dtype)
        return Response(orjson.dumps({"predictions": predict(rows).tolist()}), media_type="application/json")

    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False, proxy_headers=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
