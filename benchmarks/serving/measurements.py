"""The serving benchmarks on the ijcnn1 model. Each yields the rows of a table, header first."""

import os
import sys
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.serving.harness import SERVER_CORE, LoadResult, Request, Server, encode_compact_json
from benchmarks.serving.implementations import (
    MODEL_NAME,
    TITLES,
    ServerFactory,
    build_predict_request,
    parse_labels,
)

type TableRows = Iterator[list[str]]

BATCH_SIZES = (1, 64, 1000)
# The peers fit their own models to the same tolerance, so labels near the boundary may differ.
MIN_AGREEMENT = 0.99
MIN_REQUESTS_PER_SECOND = 25


def _format_timing_cells(result: LoadResult) -> list[str]:
    rate = (
        f"{result.requests_per_second:,.0f}"
        if result.requests_per_second >= 100
        else f"{result.requests_per_second:.1f}"
    )
    return [rate, f"{result.p50_ms:.2f}", f"{result.p99_ms:.2f}", f"{result.cpu_us:,.0f}"]


def _check_labels(servers: ServerFactory, title: str, labels: list[int]) -> None:
    agreement = np.mean(servers.model.predict(servers.test_rows) == labels)
    if agreement < MIN_AGREEMENT:
        raise SystemExit(f"{title} agrees with the model on only {agreement:.1%} of the rows.")


def _measure_load(server: Server, request: Request, seconds: int) -> LoadResult:
    """Warm up and run a load test, longer than `seconds` if a slow server completes too few requests."""
    for _ in range(3):
        start_time = time.perf_counter()
        server.post(request)
    duration_factor = MIN_REQUESTS_PER_SECOND * (time.perf_counter() - start_time)
    return server.run_load_test(request, round(seconds * max(1, duration_factor)))


def measure_throughput(servers: ServerFactory, peers: list[str], seconds: int) -> TableRows:
    results = {}
    for name in ["margrave", *peers]:
        print(f"Measuring {TITLES[name]}", file=sys.stderr)
        with servers.start_server(name) as server:
            _check_labels(
                servers, name, parse_labels(server.post(build_predict_request(name, servers.test_rows)))
            )
            for batch_size in BATCH_SIZES:
                results[batch_size, name] = _measure_load(
                    server, build_predict_request(name, servers.test_rows[:batch_size]), seconds
                )
    yield [
        "rows",
        "server",
        "requests/s",
        "p50 ms",
        "p99 ms",
        "CPU µs per request",
        "ratio to the fastest peer",
    ]
    for batch_size in BATCH_SIZES:
        fastest_peer_rate = max((results[batch_size, name].requests_per_second for name in peers), default=0)
        for name in ["margrave", *peers]:
            ratio = (
                f"{results[batch_size, name].requests_per_second / fastest_peer_rate:.2f}"
                if fastest_peer_rate
                else ""
            )
            yield [f"{batch_size:,}", TITLES[name], *_format_timing_cells(results[batch_size, name]), ratio]


def measure_named_rows(servers: ServerFactory, seconds: int) -> TableRows:
    names = [feature.name for feature in servers.model.encoder.features]
    named_rows = [dict(zip(names, row, strict=True)) for row in servers.test_rows.tolist()]
    yield ["rows", "lists, requests/s", "named objects, requests/s", "time relative to lists"]
    with servers.start_server("margrave") as server:
        named_requests = {
            batch_size: Request("/predict", encode_compact_json({"instances": named_rows[:batch_size]}))
            for batch_size in BATCH_SIZES
        }
        _check_labels(servers, "Named rows", parse_labels(server.post(named_requests[BATCH_SIZES[-1]])))
        for batch_size in BATCH_SIZES:
            list_rate = _measure_load(
                server, build_predict_request("margrave", servers.test_rows[:batch_size]), seconds
            ).requests_per_second
            named_rate = _measure_load(server, named_requests[batch_size], seconds).requests_per_second
            yield [
                f"{batch_size:,}",
                f"{list_rate:,.0f}",
                f"{named_rate:,.0f}",
                f"{list_rate / named_rate:.2f}",
            ]


def measure_binary_tensors(servers: ServerFactory, seconds: int) -> TableRows:
    model, rows = servers.model, servers.test_rows
    tensor = {"name": "input", "shape": rows.shape, "datatype": "FP64"}
    tensor["parameters"] = {"binary_data_size": rows.nbytes}
    yield [f"output, {len(rows):,} rows", "library call, ms", "binary tensors, ms per request", "ratio"]
    with servers.start_server("margrave") as server:
        for output in ("predict", "decision"):
            outputs = [{"name": output, "parameters": {"binary_data": True}}]
            json_part = encode_compact_json({"inputs": [tensor], "outputs": outputs})
            headers = {"Inference-Header-Content-Length": str(len(json_part))}
            request = Request(f"/v2/models/{MODEL_NAME}/infer", json_part + rows.tobytes(), headers)
            if not server.post(request).endswith(getattr(model, output)(rows).tobytes()):
                raise SystemExit(f"The binary {output} output differs from the library's.")
            server_ms = 1e3 / _measure_load(server, request, seconds).requests_per_second

            original_cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, {SERVER_CORE})
            call_count, start_time = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start_time) < seconds:
                model.score(rows, (output,), threads=1)
                call_count += 1
            os.sched_setaffinity(0, original_cores)
            library_ms = 1e3 * elapsed / call_count
            yield [output, f"{library_ms:.3f}", f"{server_ms:.3f}", f"{server_ms / library_ms:.2f}"]


def measure_startup(servers: ServerFactory) -> TableRows:
    yield ["compile cache", "seconds to ready, one core", "resident MB"]
    for cache_state in ("none", "warm"):
        with servers.start_server(
            "margrave", NUMBA_CACHE_DIR=str(servers.work_directory / "cache")
        ) as server:
            yield [cache_state, f"{server.seconds_to_ready:.2f}", f"{server.read_resident_mb():.0f}"]


def measure_memory_growth(servers: ServerFactory, request_count: int) -> TableRows:
    request, completed_count = build_predict_request("margrave", servers.test_rows[:1]), 0
    yield ["requests completed", "resident MB"]
    with servers.start_server("margrave") as server:
        yield ["0", f"{server.read_resident_mb():.1f}"]
        for fraction in (0.1, 0.25, 0.5, 0.75, 1):
            if completed_count < fraction * request_count:
                while completed_count < fraction * request_count:
                    completed_count += server.run_load_test(request, 1).request_count
                yield [f"{completed_count:,}", f"{server.read_resident_mb():.1f}"]
