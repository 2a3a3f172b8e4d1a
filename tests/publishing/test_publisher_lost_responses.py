"""Bucket writes that are applied, but whose responses a loopback proxy drops."""

import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import margrave


class DroppingHandler(BaseHTTPRequestHandler):
    """Forwards requests, and drops the responses to `drop_count` PUTs whose path ends with `key_suffix`."""

    def forward_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection(proxy.upstream_address, timeout=30)) as connection:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            content = response.read()
        if self.command == "PUT" and self.path.endswith(proxy.key_suffix) and proxy.drop_count:
            proxy.drop_count -= 1
            return
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = forward_request


@pytest.fixture
def proxy(bucket, s3, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), DroppingHandler) as server:
        server.upstream_address = s3.variables["AWS_ENDPOINT_URL"].removeprefix("http://")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("key_suffix", ["/m.margrave", "/versions.json"])
@pytest.mark.parametrize("drop_count", [1, 3])
def test_applied_write_with_lost_response_succeeds(bucket, proxy, model_factory, key_suffix, drop_count):
    good, bad = model_factory(), model_factory()
    proxy.key_suffix = key_suffix
    for model in good, bad:
        proxy.drop_count = drop_count
        assert margrave.publish(model, bucket, name="m").changed
        assert proxy.drop_count < drop_count
    proxy.drop_count = drop_count
    assert margrave.rollback(bucket, "m").version == good.version
    assert [(entry.version, entry.how, entry.rolled_back) for entry in margrave.history(bucket, "m")] == [
        (good.version, "restored", False),
        (bad.version, "published", True),
    ]
