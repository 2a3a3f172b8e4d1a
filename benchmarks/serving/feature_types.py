"""Compare the server's CPU time per route with the library's, for date, text and vector features."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import margrave
from benchmarks.serving.harness import Request, Server, encode_compact_json, run_margrave_server
from margrave.model import Model

BATCH_SIZES = (1, 1000)
EMBEDDING_ROWS, EMBEDDING_SIZE = 2000, 384
LIBRARY_SECONDS = 0.2


def _load_tables(data_directory: Path) -> dict[str, pl.DataFrame]:
    vectors = np.random.default_rng(0).normal(size=(EMBEDDING_ROWS, EMBEDDING_SIZE)).astype(np.float32)
    return {
        "dates": pl.read_csv(data_directory / "tables/hotel-train.csv.gz"),
        "texts": pl.read_csv(data_directory / "text/sms-train.csv.gz"),
        "vectors": pl.DataFrame(
            {"embedding": vectors.round(4).tolist(), "target": vectors[:, :9].sum(axis=1) > 0}
        ),
    }


def _build_infer_request(name: str, model: Model, rows: list[dict[str, Any]]) -> Request:
    datatypes = {"number": "FP64", "vector": "FP64", "boolean": "BOOL"}
    inputs = [
        {
            "name": feature.name,
            "datatype": datatypes.get(feature.type, "BYTES"),
            "shape": [len(rows), feature.size or 1],
            "data": [row[feature.name] for row in rows],
        }
        for feature in model.encoder.features
    ]
    return Request(
        f"/v2/models/{name}/infer", encode_compact_json({"inputs": inputs, "outputs": [{"name": "predict"}]})
    )


def _measure_sequential_cpu_us(server: Server, request: Request) -> float:
    """Return server CPU microseconds per request. With wrk, unfinished large requests would count too."""
    call_count, start_time = 0, server.read_cpu_seconds()
    while (elapsed := server.read_cpu_seconds() - start_time) < 2 * LIBRARY_SECONDS:
        server.post(request)
        call_count += 1
    return elapsed / call_count * 1e6


def _measure_library_cpu_us(model: Model, action: str, rows: list[dict[str, Any]]) -> float:
    call = partial(model.explain if action == "explain" else model.score, rows, threads=1)
    call()  # Warm up, to exclude loading compiled code.
    call_count, start_time = 0, time.process_time()
    while (elapsed := time.process_time() - start_time) < LIBRARY_SECONDS:
        call()
        call_count += 1
    return elapsed / call_count * 1e6


def measure_feature_types(data_directory: Path, work_directory: Path, seconds: int) -> Iterator[list[str]]:
    store = work_directory / "features"
    store.mkdir()
    tables = _load_tables(data_directory)
    models = {name: margrave.train(table, "target") for name, table in tables.items()}
    for name, model in models.items():
        model.save(store / f"{name}.margrave")
    yield ["table", "route", "rows", "server, CPU µs per request", "library on decoded rows, µs"]
    with run_margrave_server(store) as server:
        for name, model in models.items():
            for batch_size in BATCH_SIZES:
                rows = tables[name].drop("target").head(batch_size).to_dicts()
                for action in ("predict", "infer", "explain"):
                    request_rows = rows[: max(1, batch_size // 50)] if action == "explain" else rows
                    request = Request(
                        f"/models/{name}/{action}", encode_compact_json({"instances": request_rows})
                    )
                    if action == "infer":
                        request = _build_infer_request(name, model, request_rows)
                    cpu_us = (
                        server.run_load_test(request, seconds).cpu_us
                        if batch_size == 1
                        else _measure_sequential_cpu_us(server, request)
                    )
                    library_cpu_us = _measure_library_cpu_us(model, action, request_rows)
                    yield [name, action, f"{len(request_rows):,}", f"{cpu_us:,.0f}", f"{library_cpu_us:,.0f}"]
