"""Every complete request gets a response, in order, regardless of what follows it on the connection."""

import asyncio
import gzip
import json
import re
import socket
from unittest.mock import Mock

import pytest
import uvicorn
from uvicorn.server import ServerState

from margrave_service.connection import Connection
from margrave_service.metrics import Metrics
from margrave_service.server_options import ServerOptions

PREDICT_PATH = "/models/rings/predict"
NEGATIVE_BODY, POSITIVE_BODY = {"instances": [[0, 0, 0]]}, {"instances": [[2, 1, 0]]}
CHUNKED_REQUEST_HEAD = (
    f"POST {PREDICT_PATH} HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
)


def read_responses_until_eof(connection):
    """Return the (status, body) of each response, skipping 100 Continue."""
    responses = []
    with connection.socket.makefile("rb") as stream:
        while line := stream.readline():
            status = int(re.fullmatch(rb"HTTP/1\.1 (\d{3}) [\w ]+\r\n", line)[1])
            headers = dict(header.split(b": ", 1) for header in iter(stream.readline, b"\r\n"))
            if status != 100:
                responses.append((status, json.loads(stream.read(int(headers[b"content-length"])))))
    return responses


def test_pipelined_requests_are_answered_in_order(shared_server):
    connection = (
        shared_server.open_connection()
        .post(PREDICT_PATH, NEGATIVE_BODY)
        .post(PREDICT_PATH, POSITIVE_BODY)
        .post(PREDICT_PATH, NEGATIVE_BODY, "Connection: close\r\n")
    )
    assert [body["predictions"] for _, body in read_responses_until_eof(connection)] == [
        [False],
        [True],
        [False],
    ]


@pytest.mark.parametrize("headers", ["", "Connection: close\r\n", "Expect: 100-continue\r\n"])
@pytest.mark.parametrize(("name", "row_count"), [("rings", 1), ("rings", 30_000), ("slow", 1), ("slow", 300)])
def test_half_closed_connection_receives_response(shared_server, models, name, row_count, headers):
    connection = shared_server.open_connection().post(
        f"/models/{name}/decision", {"instances": [[2, 1, 0]] * row_count}, headers
    )
    connection.socket.shutdown(socket.SHUT_WR)
    [(status, body)] = read_responses_until_eof(connection)
    assert (status, body["decisions"]) == (200, models[name].decision([[2, 1, 0]]).tolist() * row_count)


@pytest.mark.parametrize("partial_request", [b"", b"POST /pre", CHUNKED_REQUEST_HEAD + b"9\r\n{"])
def test_half_closed_connection_receives_all_pipelined_responses(shared_server, partial_request):
    connection = shared_server.open_connection()
    gzip_request = connection.build_request(
        PREDICT_PATH, gzip.compress(json.dumps(POSITIVE_BODY).encode()), "Content-Encoding: gzip\r\n"
    )
    connection.send(
        gzip_request
        + connection.build_request(PREDICT_PATH, b"{")
        + b"GET /model HTTP/1.1\r\nHost: test\r\n\r\n"
        + gzip_request
        + partial_request
    )
    connection.socket.shutdown(socket.SHUT_WR)
    assert [status for status, _ in read_responses_until_eof(connection)] == [200, 400, 404, 200]


@pytest.mark.parametrize("valid_request_count", [1, 3])
@pytest.mark.parametrize(
    "malformed_request",
    [b"\x00junk", b"\x00" * 2**17, CHUNKED_REQUEST_HEAD + b"junk\r\n", b"CONNECT test:80 HTTP/1.1\r\n\r\n"],
    ids=["short", "long", "in-body", "upgrade"],
)
def test_malformed_request_is_rejected_after_preceding_responses(
    shared_server, valid_request_count, malformed_request
):
    initial_count = shared_server.get_metric("margrave_refusals_total", reason="malformed")
    connection = shared_server.open_connection()
    connection.send(
        connection.build_request("/models/slow/predict", NEGATIVE_BODY) * valid_request_count
        + malformed_request
    )
    assert [status for status, _ in read_responses_until_eof(connection)] == [200] * valid_request_count + [
        400
    ]
    assert shared_server.get_metric("margrave_refusals_total", reason="malformed") == initial_count + 1


def test_every_keep_alive_response_is_sent_in_one_write():
    writes = []
    transport = Mock(write=writes.append, writelines=lambda chunks: writes.append(b"".join(chunks)))
    transport.is_closing.return_value, transport.get_extra_info.return_value = False, None

    async def send_ok(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})

    async def send_requests():
        config, state = uvicorn.Config(send_ok, log_config=None, access_log=False, ws="none"), ServerState()
        connection = Connection(ServerOptions(), Metrics(), config=config, server_state=state, app_state={})
        connection.connection_made(transport)
        for _ in range(3):
            connection.data_received(b"POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\n\r\n")
            await asyncio.gather(*state.tasks)

    asyncio.run(send_requests())
    assert [write.partition(b"\r\n\r\n")[2] for write in writes] == [b"ok"] * 3
