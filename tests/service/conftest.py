"""Real server processes on loopback, and one model of each kind for them to serve."""

import http.client
import json
import os
import selectors
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pandas as pd
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.sparse import csr_array

import margrave


def poll_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@pytest.fixture(scope="session")
def wait_until():
    return poll_until


class RawConnection:
    """A raw TCP connection, for requests that an HTTP client library would not send."""

    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.send, self.close = self.socket.sendall, self.socket.close

    @staticmethod
    def build_request(path, body, headers=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        return (
            f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode()
            + body
        )

    def post(self, path, body, headers=""):
        self.send(self.build_request(path, body, headers))
        return self

    def is_readable(self):
        """Return whether a response or EOF is available."""
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def read_response(self):
        with http.client.HTTPResponse(self.socket) as response:
            response.begin()
            return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


class ServerProcess:
    wait_until = staticmethod(poll_until)

    def __init__(self, process, log_file, stack):
        self.process, self.log_file, self._stack = process, log_file, stack
        self.url = poll_until(self._read_listening_url, timeout=240)
        self.port = int(self.url.rpartition(":")[2])
        self.client = stack.enter_context(httpx.Client(base_url=self.url, timeout=60, trust_env=False))
        self.get, self.post = self.client.get, self.client.post

    def _read_listening_url(self):
        assert self.process.poll() is None, self.log_file.read_text()
        return next((line["url"] for line in self.get_log_events("listening")), None)

    def get_log_events(self, event):
        lines = self.log_file.read_text().split("\n")[:-1]
        return [
            line
            for line in (json.loads(text) for text in lines if text.startswith("{"))
            if line["event"] == event
        ]

    def get_metric(self, name, **labels):
        """Return the sum of the samples of metric `name` that match `labels`."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def open_connection(self):
        connection = RawConnection(self.port)
        self._stack.callback(connection.close)
        return connection


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextmanager
    def run_server(*arguments, **variables):
        log_file = tmp_path_factory.mktemp("server") / "log"
        inherited_variables = {
            name: value for name, value in os.environ.items() if not name.startswith("MARGRAVE_")
        }
        with ExitStack() as stack:
            log = stack.enter_context(log_file.open("wb"))
            command = [sys.executable, "-m", "margrave", "serve", *map(str, arguments)]
            environment = inherited_variables | {"MARGRAVE_PORT": "0"} | variables
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=environment))
            stack.callback(process.kill)
            server = ServerProcess(process, log_file, stack)
            yield server
            assert "Traceback" not in log_file.read_text()
            assert '"stack"' not in log_file.read_text()

    return run_server


@pytest.fixture(scope="session")
def points():
    return np.random.default_rng(0).normal(size=(300, 3))


@pytest.fixture(scope="session")
def customers():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, 240).round(1),
            "region": rng.choice(["EU", "NA", "<b>Süd</b>"], 240),
            "member": rng.random(240) < 0.5,
        }
    )
    return frame.assign(plan=np.where(frame.age > 55, "gold", np.where(frame.member, "plus", "free")))


@pytest.fixture(scope="session")
def tickets():
    """A table with every feature type, and with values that no route may expose."""
    rng, row_count = np.random.default_rng(3), 400
    urgent = rng.random(row_count) < 0.5
    return pd.DataFrame(
        {
            "opened": [str(day) for day in np.datetime64("2024-01-01") + rng.integers(0, 700, row_count)],
            "message": [
                f"{'help fire' if is_urgent else 'thanks xylophone'} about item" for is_urgent in urgent
            ],
            "embedding": rng.normal(size=(row_count, 4)).tolist(),
            "agent": [f"Person{index % 40}" for index in range(row_count)],
            "country": ["Tuvalu", "Tuvalu", *rng.choice(["France", "Spain"], row_count - 2)],
            "amount": np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(size=row_count)),
            "urgent": urgent,
        }
    )


@pytest.fixture(scope="session")
def models(points, customers, tickets, tmp_path_factory):
    outside_mask = (points**2).sum(axis=1) > 2.4
    sparse_file = tmp_path_factory.mktemp("data") / "words.svm"
    sparse_file.write_text("".join(f"{i % 2} {1 + i % 2}:1 {3 + i % 397}:0.5\n" for i in range(400)))
    rings_model = margrave.train(points, outside_mask, C=10)
    # Enough support vectors that a few thousand rows take measurable CPU time.
    vectors = np.random.default_rng(2).normal(size=(300_000, 3))
    slow_model = replace(rings_model, support_vectors=vectors, alphas=csr_array(np.sign(vectors[:, :1].T)))
    return {
        "rings": rings_model,
        "slow": slow_model,
        "plans": margrave.train(customers, "plan", probability=True),
        "cubic": margrave.train(points, np.where(outside_mask, 7, -1), kernel="poly", coef0=1),
        "height": margrave.train(points, 100 * points[:, 0], task="regress"),
        "novelty": margrave.train(points, task="novelty"),
        "tickets": margrave.train(tickets, "urgent", text="message", categorical="agent", kernel="rbf"),
        "words": margrave.train(sparse_file),
    }


@pytest.fixture(scope="session")
def model_directory(models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, model in models.items():
        model.save(directory / f"{name}.margrave")
    return directory


@pytest.fixture(scope="session")
def shared_server(start_server, model_directory):
    """A server for all the models, with the default limits."""
    with start_server(model_directory, "--threads", 2) as server:
        yield server
