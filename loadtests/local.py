"""`make loadtest`: serve a model on loopback and run a time-limited load test. Other options go to locust."""

import argparse
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

LOCUSTFILE = Path(__file__).with_name("locustfile.py")
DEFAULT_REPORT_PATH = Path("build/loadtest.html")
STARTUP_TIMEOUT_SECONDS = 120


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_port(server: subprocess.Popen[bytes], port: int) -> None:
    """Wait until `server` listens on `port`, which it does after warming up its models."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.1)
    sys.exit("The server did not start.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--serve", metavar="MODEL", help="a model file or directory; the demo by default")
    parser.add_argument(
        "--html",
        type=Path,
        default=DEFAULT_REPORT_PATH,
        help=f"locust's report; {DEFAULT_REPORT_PATH} by default",
    )
    options, locust_options = parser.parse_known_args()
    port = find_free_port()
    command = ["serve", options.serve] if options.serve else ["demo"]
    with subprocess.Popen(
        [sys.executable, "-m", "margrave", *command, "--host=127.0.0.1", f"--port={port}"],
        env=os.environ | {"MARGRAVE_DRAIN_DELAY": "0"},
        stdout=subprocess.DEVNULL,
    ) as server:
        try:
            wait_for_port(server, port)
            locust_command = [sys.executable, "-m", "locust", "-f", str(LOCUSTFILE)]
            default_options = ["--headless", "--only-summary", "--run-time=20s", f"--html={options.html}"]
            exit_code = subprocess.call(
                [*locust_command, *default_options, *locust_options, f"--host=http://127.0.0.1:{port}"]
            )
        finally:
            server.terminate()
    if options.html.exists():
        print(f"The report is in {options.html}.")
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
