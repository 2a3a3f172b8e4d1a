"""Behavior that requires a subprocess: imports, signals, pipes, terminals and memory use."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from rich.progress import Progress

from margrave.cli.progress import ProgressBar

MARGRAVE_COMMAND = [sys.executable, "-m", "margrave"]
HEADER, ROW = "age,spend,region\n", "30.5,10,EU\n"


@contextmanager
def start_process(*command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_help_imports_no_numerical_library():
    script = """
import sys
from margrave.cli import main
from margrave.cli.app import _COMMANDS
for command in "", *_COMMANDS:
    assert main([*command.split(), "--help"]) == 0
assert not {"numpy", "numba", "polars", "litestar"} & sys.modules.keys()
"""
    process_result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process_result.returncode == 0, process_result.stderr
    assert "--class-weight" in process_result.stdout and "MARGRAVE_PORT" in process_result.stdout


def test_first_run_reports_compilation_and_is_interruptible(churn_csv, tmp_path):
    (tmp_path / "m").write_text("old")
    command = *MARGRAVE_COMMAND, "train", churn_csv, "--target", "churn", "-o", tmp_path / "m"
    with start_process(*command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}) as process:
        assert "compiling" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20) == ("", "Interrupted.\n")
    assert process.returncode == 130 and (tmp_path / "m").read_text() == "old"


@pytest.mark.parametrize(
    ("filename", "signal_number"), [("p.csv", signal.SIGTERM), ("p.parquet", signal.SIGINT)]
)
def test_signal_during_read_removes_temporary_file(churn_model_path, tmp_path, filename, signal_number):
    (tmp_path / filename).write_text("old")
    with start_process(
        *MARGRAVE_COMMAND, "predict", churn_model_path, "-", "-o", tmp_path / filename, stdin=subprocess.PIPE
    ) as process:
        process.stdin.write(HEADER + ROW * 500_000)
        process.stdin.flush()
        wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
        process.send_signal(signal_number)
        assert process.wait(20) == 128 + signal_number
        assert "Traceback" not in process.stderr.read()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_signal_terminates_blocking_native_call(tmp_path):
    script = """
import hashlib, pathlib
from margrave.cli import interrupts, outputs
with interrupts.handle_signals(until_exit=True), outputs.open_final_output(pathlib.Path("out")):
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""
    with start_process(sys.executable, "-c", script, cwd=tmp_path) as process:
        wait_until(lambda: any(tmp_path.iterdir()))
        time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 130
    assert not any(tmp_path.iterdir())


def test_closed_stdout_pipe_exits_cleanly(churn_model_path, tmp_path):
    (tmp_path / "d.csv").write_text(HEADER + ROW * 100_000)
    with start_process(*MARGRAVE_COMMAND, "predict", churn_model_path, tmp_path / "d.csv") as process:
        assert process.stdout.readline() == "prediction\n"
        process.stdout.close()
        assert process.wait(60) == 0 and "Error" not in process.stderr.read()


def run_in_terminal(*arguments):
    master_fd, terminal_fd = pty.openpty()
    output, environment = b"", os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with (
        start_process(*MARGRAVE_COMMAND, *arguments, stdout=terminal_fd, stderr=terminal_fd, env=environment),
        suppress(OSError),
    ):
        os.close(terminal_fd)
        while chunk := os.read(master_fd, 4096):
            output += chunk
    os.close(master_fd)
    return output.decode()


def test_terminal_shows_kkt_gap_and_escapes_control_codes(churn_csv, churn_model_path, tmp_path):
    output = run_in_terminal("train", churn_csv, "--target", "churn", "-o", tmp_path / "m")
    assert "Fitting" in output and "(tol 0.001)" in output and "Support vectors" in output
    (tmp_path / "d.csv").write_text(f"note,{HEADER}\x1b[2J,{ROW}")
    output = run_in_terminal("predict", churn_model_path, tmp_path / "d.csv", "--keep", "note")
    assert "\\x1b[2J," in output and "\x1b[2J" not in output


def test_progress_is_monotonic_in_log_kkt_gap():
    display = Progress(disable=True)
    on_progress, fractions = ProgressBar(display).create_fit_callback(1e-4), []
    for completed_count, kkt_gap in (0, 1.0), (0, float("inf")), (0, 1e-2), (0, 0.1), (1, 0.1), (1, 0.0):
        on_progress(completed_count, 2, kkt_gap)
        fractions.append(display.tasks[0].completed)
    assert fractions == pytest.approx([0, 0, 0.25, 0.25, 0.625, 1], abs=2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("filename", ["p.csv", "p.parquet"])
def test_predict_memory_is_bounded(churn_model_path, tmp_path, filename):
    command = *MARGRAVE_COMMAND, "predict", churn_model_path, "-", "-o", tmp_path / filename, "--keep", "note"
    with start_process(*command, stdin=subprocess.PIPE, text=False) as process:

        def feed_and_measure_peak_mb(megabytes):
            for _ in range(megabytes):
                notes = (os.urandom(500).hex() for _ in range(1000))
                process.stdin.write("".join(f"{note},{ROW}" for note in notes).encode())
            status = Path(f"/proc/{process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) / 1000

        process.stdin.write(f"note,{HEADER}".encode())
        early_peak_mb, late_peak_mb = feed_and_measure_peak_mb(20), feed_and_measure_peak_mb(180)
        process.communicate(timeout=60)
    assert process.returncode == 0 and late_peak_mb - early_peak_mb < 60


def test_demo_prints_working_curl_command_and_cleans_up(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with start_process(*MARGRAVE_COMMAND, "demo", "--port", 0, cwd=tmp_path, env=environment) as process:
        _, url, *_, body = shlex.split(next(line for line in process.stdout if line.startswith("curl")))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, body.encode(), timeout=60) as response:
            assert json.load(response)["predictions"][0] in ("Adelie", "Chinstrap", "Gentoo")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130 and "Traceback" not in process.stderr.read()
    assert not any(tmp_path.iterdir())
