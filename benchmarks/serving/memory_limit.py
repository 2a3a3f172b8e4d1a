"""Compare the server's peak memory under worst-case requests with --max-memory-mb."""

import gzip
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

import numpy as np

import margrave
from benchmarks.serving.harness import Request, Server, encode_compact_json, run_margrave_server

COLUMN_COUNT, CLASS_COUNT = 20, 1000


class Case(NamedTuple):
    title: str
    request: Request
    client_count: int = 1
    requests_per_client: int = 1


def _build_instances_request(
    model_name: str, action: str, row: bytes, row_count: int, options: bytes = b""
) -> Request:
    return Request(
        f"/models/{model_name}/{action}", b'{%b"instances":[%b]}' % (options, b",".join([row] * row_count))
    )


def _build_tensor_request(row_count: int, column_count: int, data: bytes) -> Request:
    tensor = b'{"name":"input","datatype":"FP64","shape":[%d,%d],"data":[%b]}' % (
        row_count,
        column_count,
        data,
    )
    return Request("/v2/models/binary/infer", b'{"inputs":[%b]}' % tensor)


def _generate_cases() -> Iterator[Case]:
    row = encode_compact_json(np.random.default_rng(0).normal(size=COLUMN_COUNT).tolist())
    large_request = _build_instances_request("binary", "decision", row, 100_000)
    yield Case("a flat list, 21 MB", _build_instances_request("binary", "predict", b"1", 11_000_000))
    yield Case("empty rows, 12 MB", _build_instances_request("binary", "predict", b"[]", 4_000_000))
    yield Case(
        "one row of objects, 4 MB",
        _build_instances_request("binary", "predict", b"[%b]" % b",".join([b"{}"] * 1_300_000), 1),
        8,
    )
    yield Case("a flat tensor, 60 MB", _build_tensor_request(1, COLUMN_COUNT, b",".join([b"1"] * 30_000_000)))
    yield Case(
        "a tensor of strings, 15 MB",
        _build_tensor_request(1, COLUMN_COUNT, b",".join([b'"ab"'] * 3_000_000)),
        4,
    )
    yield Case("100,000 rows, 39 MB", large_request, 32, 3)
    yield Case("20,000 rows, 8 MB", _build_instances_request("binary", "decision", row, 20_000), 100, 2)
    compressed_request = Request(
        large_request.path, gzip.compress(large_request.body, 1), {"Content-Encoding": "gzip"}
    )
    yield Case("the same 39 MB, compressed", compressed_request, 32)
    yield Case("1,000 rows", _build_instances_request("binary", "predict", row, 1000), 400, 2)
    yield Case("explaining 10,000 rows", _build_instances_request("binary", "explain", row, 10_000), 8)
    yield Case("1,000 classes, 100 rows", _build_instances_request("multiclass", "decision", row, 100), 4)
    yield Case(
        "1,000 classes, every pair",
        _build_instances_request("multiclass", "decision", row, 3, b'"pairwise":true,'),
        8,
    )


def _post_for_status(server: Server, request: Request) -> int:
    try:
        server.post(request)
    except HTTPError as error:
        error.close()
        return error.code
    return 200


def measure_peak_memory(work_directory: Path) -> Iterator[list[str]]:
    rng, store = np.random.default_rng(0), work_directory / "limits"
    store.mkdir()
    rows = rng.normal(size=(2 * CLASS_COUNT, COLUMN_COUNT))
    margrave.train(rows[:300], rows[:300, 0] > 0).save(store / "binary.margrave")
    margrave.train(rows, np.arange(len(rows)) % CLASS_COUNT, task="classify").save(
        store / "multiclass.margrave"
    )
    yield ["requests, with --max-memory-mb 512", "clients", "responses", "peak MB over the idle server's"]
    with run_margrave_server(store, "--threads", 2) as server:
        idle_mb = server.read_resident_mb()
        for title, request, client_count, requests_per_client in _generate_cases():
            print(title, file=sys.stderr)
            server.reset_peak_memory()
            with ThreadPoolExecutor(client_count) as pool:
                status_counts = Counter(
                    pool.map(
                        _post_for_status,
                        [server] * client_count * requests_per_client,
                        [request] * client_count * requests_per_client,
                    )
                )
            status_summary = ", ".join(
                f"{count} x {status}" for status, count in sorted(status_counts.items())
            )
            yield [title, str(client_count), status_summary, f"{server.read_peak_mb() - idle_mb:.0f}"]
    yield ["idle", "", "", f"{idle_mb:.0f} total"]
