"""Size limits, timeouts and load shedding."""

import gzip
import socket
import struct
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from litestar.testing import TestClient

import margrave
from margrave.model import get_explainer, get_scorer
from margrave_service import create_app
from stopped_clock.clock import ManualClock

SINGLE_ROW_BODY = {"instances": [[0, 0, 0]]}
PREDICT_PATH = "/models/rings/predict"


def build_slow_request(models, seconds):
    """Return a request body whose estimated cost on the "slow" model is `seconds` of CPU time."""
    return {"instances": [[0, 0, 0]] * int(seconds / get_scorer(models["slow"]).row_seconds)}


def is_idle(server):
    gauges = ("requests_in_flight", "bytes_in_flight", "backlog_seconds")
    return not any(server.get_metric(f"margrave_{name}") for name in gauges)


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return ManualClock(tmp_path_factory.mktemp("clock"))


@pytest.fixture(scope="module")
def limited_server(start_server, model_directory, clock):
    size_options = ["--max-body-mb", 1, "--max-rows", 50_000, "--max-memory-mb", 8, "--max-requests", 8]
    timeout_options = [
        "--header-timeout",
        1,
        "--body-timeout",
        1,
        "--idle-timeout",
        10_000,
        "--max-backlog",
        0.2,
    ]
    with start_server(
        model_directory, "--threads", 1, *size_options, *timeout_options, **clock.environment
    ) as server:
        server.client.headers["Connection"] = "close"
        yield server
        server.wait_until(lambda: is_idle(server))


@pytest.mark.parametrize("seconds", [0.01, 0.15], ids=["brief", "long"])
def test_burst_returns_only_200_and_503(limited_server, models, seconds):
    body = build_slow_request(models, seconds)
    initial_rejection_count = limited_server.get_metric("margrave_refusals_total", reason="overloaded")
    connections = []
    for _ in range(150):
        connections.append(limited_server.open_connection().post("/models/slow/predict", body))
    assert limited_server.get("/healthz").status_code == limited_server.get("/readyz").status_code == 200
    responses = [connection.read_response() for connection in connections]
    status_counts = Counter(response.status_code for response in responses)
    assert status_counts.keys() == {200, 503}
    assert all(
        response.headers["retry-after"] == "1" for response in responses if response.status_code == 503
    )
    assert (
        limited_server.get_metric("margrave_refusals_total", reason="overloaded") - initial_rejection_count
        == status_counts[503]
    )
    assert limited_server.post("/models/slow/predict", json=body).status_code == 200


def test_long_request_does_not_block_others_and_is_canceled_on_disconnect(shared_server, models):
    body = {"instances": [[0, 0, 0]] * 100_000}
    initial_row_count = shared_server.get_metric("margrave_rows_total", model="slow")
    connection = shared_server.open_connection().post("/models/slow/decision", body)
    shared_server.wait_until(lambda: shared_server.get_metric("margrave_backlog_seconds") > 1)
    assert shared_server.post(PREDICT_PATH, json=SINGLE_ROW_BODY).status_code == 200
    assert shared_server.post("/models/slow/predict", json=SINGLE_ROW_BODY).status_code == 200
    assert shared_server.get_metric("margrave_requests_in_flight") == 1
    connection.close()
    shared_server.wait_until(lambda: is_idle(shared_server))
    assert shared_server.get_metric("margrave_rows_total", model="slow") - initial_row_count < len(
        body["instances"]
    )


def test_oversized_body_returns_413_during_upload(limited_server):
    oversized_body = b'{"instances": [[0, 0, 0]]' + b" " * 2**23 + b"}"
    responses = [
        limited_server.open_connection()
        .post(PREDICT_PATH, oversized_body, "Connection: close\r\n")
        .read_response(),
        limited_server.post(PREDICT_PATH, content=iter([oversized_body])),
        limited_server.post(
            PREDICT_PATH, content=gzip.compress(oversized_body), headers={"Content-Encoding": "gzip"}
        ),
    ]
    assert [(response.status_code, "--max-body-mb" in response.text) for response in responses] == [
        (413, True)
    ] * 3


def test_small_body_exceeding_memory_limit_returns_413(limited_server):
    body = {"instances": [[1, "EU", 1]] * 40_000, "probabilities": True}
    response = limited_server.post("/models/plans/predict", json=body)
    assert (response.status_code, "--max-memory-mb" in response.text) == (413, True)


def test_long_text_counts_against_memory_limit_in_both_protocols(model_directory, models):
    row = models["tickets"].encoder.get_example() | {"message": "fire " * 400_000}
    inputs = [
        {"name": name, "datatype": "BYTES", "shape": np.shape([cell]), "data": [cell]}
        for name, cell in row.items()
    ]
    bodies = {"/predict": {"instances": [row]}, "/v2/models/tickets/infer": {"inputs": inputs}}
    for megabytes, status in (64, 413), (512, 200):
        with TestClient(create_app(model_directory / "tickets.margrave", max_memory_mb=megabytes)) as client:
            assert [client.post(path, json=body).status_code for path, body in bodies.items()] == [status] * 2


def test_wide_encoded_rows_are_rejected_before_allocation(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(20, 4096))
    margrave.train([{"vector": row.tolist(), "target": row[0] > 0} for row in vectors]).save(
        tmp_path / "m.margrave"
    )
    with TestClient(create_app(tmp_path, max_memory_mb=64)) as client:
        tracemalloc.start()
        status = client.post("/predict", json={"instances": [[None]] * 5000}).status_code
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (status, peak_bytes < 64 * 2**20) == (413, True)


def test_stalled_clients_time_out_and_hold_no_request_slot(limited_server, clock):
    complete_request = limited_server.open_connection().build_request(PREDICT_PATH, SINGLE_ROW_BODY)
    stalled_connections = [limited_server.open_connection() for _ in range(30)]
    for index, connection in enumerate(stalled_connections):
        connection.send(complete_request[: -5 if index % 2 else 20])
    silent_connection, idle_connection = limited_server.open_connection(), limited_server.open_connection()
    assert idle_connection.post(PREDICT_PATH, SINGLE_ROW_BODY).read_response().status_code == 200
    clock.advance_until(
        lambda: all(connection.is_readable() for connection in [*stalled_connections, silent_connection]),
        step=1,
    )
    for index, connection in enumerate(stalled_connections):
        response = connection.read_response()
        assert response.status_code == 408
        assert ("body" if index % 2 else "headers") in response.json()["error"]
        assert connection.socket.recv(1) == b""
    assert silent_connection.socket.recv(1) == b""
    assert idle_connection.post(PREDICT_PATH, SINGLE_ROW_BODY).read_response().status_code == 200
    assert clock.advance_until(idle_connection.is_readable, step=5_000) > 10_000
    assert idle_connection.socket.recv(1) == b""
    assert limited_server.get_metric("margrave_request_duration_seconds_count", status="408") == 15


def test_client_that_does_not_read_is_disconnected(limited_server, clock):
    initial_count = limited_server.get_metric("margrave_refusals_total", reason="stalled")
    connection = limited_server.open_connection()
    connection.send(
        b"GET /docs HTTP/1.1\r\nHost: test\r\n\r\n" * 50
        + b"GET /openapi.json HTTP/1.1\r\nHost: test\r\n\r\n" * 200
    )
    clock.advance_until(
        lambda: limited_server.get_metric("margrave_refusals_total", reason="stalled") > initial_count, step=1
    )


def test_connection_reset_releases_reservations(limited_server, points):
    for row_count in (1, 300):
        for end_index in (10, -5, None):
            connection = limited_server.open_connection()
            connection.send(
                connection.build_request("/models/slow/predict", {"instances": points[:row_count].tolist()})[
                    :end_index
                ]
            )
            connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()
    limited_server.wait_until(lambda: is_idle(limited_server))
    assert limited_server.post(PREDICT_PATH, json=SINGLE_ROW_BODY).status_code == 200


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [(b"\x16\x03\x01 hello", 400), (b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 2**16, 431)],
    ids=["not-http", "endless-header"],
)
def test_malformed_http_returns_json_error(limited_server, request_bytes, status):
    connection = limited_server.open_connection()
    connection.send(request_bytes)
    response = connection.read_response()
    assert (response.status_code, list(response.json())) == (status, ["error"])


def test_explanations_cannot_starve_predictions(limited_server, models):
    body = {"instances": [[0, 0, 0]] * int(1 + 30 / get_explainer(models["slow"]).row_seconds)}
    connections = [limited_server.open_connection().post("/models/slow/explain", body) for _ in range(12)]
    assert connections[-1].read_response().status_code == 503
    for predict_body in SINGLE_ROW_BODY, build_slow_request(models, 0.05):
        assert limited_server.post("/models/slow/predict", json=predict_body).status_code == 200
    assert limited_server.get_metric("margrave_explained_rows_total") < len(body["instances"])
    for connection in connections:
        connection.close()
    limited_server.wait_until(lambda: is_idle(limited_server))
