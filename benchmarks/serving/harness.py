"""Run a server on one core and wrk on another, over loopback only."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

CONNECTION_COUNT = 16
STARTUP_TIMEOUT_SECONDS = 120
_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = _CORES[-1], _CORES[0]
_open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@dataclass(frozen=True)
class Request:
    path: str
    body: bytes
    headers: dict[str, str] = field(default_factory=lambda: {"Content-Type": "application/json"})


class LoadResult(NamedTuple):
    request_count: int
    requests_per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us: float  # Server CPU time per request.


def encode_compact_json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    seconds_to_ready: float

    def post(self, request: Request) -> bytes:
        with _open_url(
            urllib.request.Request(self.url + request.path, request.body, request.headers)
        ) as response:
            return response.read()

    def read_resident_mb(self) -> float:
        return self._read_status_mb("VmRSS")

    def read_peak_mb(self) -> float:
        return self._read_status_mb("VmHWM")

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def _read_status_mb(self, field: str) -> float:
        return int(Path(f"/proc/{self.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 2**10

    def read_cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        user_ticks, system_ticks = fields[11:13]
        return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")

    def run_load_test(self, request: Request, seconds: int) -> LoadResult:
        start_cpu_seconds = self.read_cpu_seconds()
        with tempfile.NamedTemporaryFile() as body_file:
            Path(body_file.name).write_bytes(request.body)
            command = [
                *("taskset", "-c", str(CLIENT_CORE), "wrk", "-t1", f"-c{CONNECTION_COUNT}", f"-d{seconds}s"),
                *("--timeout", "30s", "-s", str(Path(__file__).with_name("post.lua"))),
                *(self.url + request.path, "--", body_file.name),
                *(part for header in request.headers.items() for part in header),
            ]
            output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        cpu_seconds = self.read_cpu_seconds() - start_cpu_seconds
        request_count, microseconds, p50, p99, failure_count = map(
            int, output.rpartition("result")[2].split()
        )
        if failure_count:
            raise SystemExit(
                f"{failure_count} of {request_count} requests to {request.path} failed:\n{output}"
            )
        self.post(request)  # Wait for the requests that wrk left in flight.
        return LoadResult(
            request_count,
            request_count / microseconds * 1e6,
            p50 / 1e3,
            p99 / 1e3,
            cpu_seconds / max(request_count, 1) * 1e6,
        )


@contextmanager
def run_server_process(
    command: list[Any], port: int, ready_path: str, work_directory: Path, **environment_variables: str
) -> Iterator[Server]:
    """Start `command` on the server core, yield when `ready_path` responds, and kill the process on exit."""
    url, log_path = f"http://127.0.0.1:{port}", work_directory / "server.log"
    start_time = time.perf_counter()
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            ["taskset", "-c", str(SERVER_CORE), *map(str, command)],
            stdout=log_file,
            stderr=log_file,
            cwd=work_directory,
            env=os.environ | {"OMP_NUM_THREADS": "1"} | environment_variables,
        )
    try:
        while not _is_responding(url + ready_path):
            if process.poll() is not None or time.perf_counter() - start_time > STARTUP_TIMEOUT_SECONDS:
                raise SystemExit(f"{command} did not start:\n{log_path.read_text()}")
            time.sleep(0.02)
        yield Server(url, process.pid, time.perf_counter() - start_time)
    finally:
        process.kill()
        process.wait()


def run_margrave_server(
    model_path: Path, *options: Any, **environment_variables: str
) -> AbstractContextManager[Server]:
    port = find_free_port()
    command = [sys.executable, "-m", "margrave", "serve", model_path, "--port", port, *options]
    return run_server_process(command, port, "/readyz", model_path.parent, **environment_variables)


def _is_responding(url: str) -> bool:
    with suppress(OSError), _open_url(url, timeout=STARTUP_TIMEOUT_SECONDS):
        return True
    return False
