"""Helpers that locate the deployment tools and run programs on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
TOOL_SEARCH_PATH = os.pathsep.join(
    [str(Path(sys.executable).parent), str(REPOSITORY_ROOT / ".tools/bin"), os.environ["PATH"]]
)
# By default httpx times out after 5 s, and sends loopback requests through the environment's proxy.
HTTP_CLIENT_OPTIONS = {"timeout": 60, "trust_env": False}
get, post = partial(httpx.get, **HTTP_CLIENT_OPTIONS), partial(httpx.post, **HTTP_CLIENT_OPTIONS)


def skip_or_fail_in_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_tool(name):
    return shutil.which(name, path=TOOL_SEARCH_PATH) or skip_or_fail_in_ci(
        f"{name} is not installed; .ci/install-tools installs it"
    )


def build_environment(**variables):
    """Return an environment that inherits only NUMBA_CACHE_DIR and TMPDIR: no kubeconfig, proxy or API key."""
    inherited_variables = {
        name: os.environ[name] for name in ("NUMBA_CACHE_DIR", "TMPDIR") if name in os.environ
    }
    return {
        "PATH": TOOL_SEARCH_PATH,
        **inherited_variables,
        **{name: str(value) for name, value in variables.items()},
    }


def run_process(command, env=None, *, stdin="", check=True):
    result = subprocess.run(
        command, env=env or build_environment(), input=stdin, capture_output=True, text=True, timeout=180
    )
    assert result.returncode == 0 or not check, f"{command} failed:\n{result.stdout}{result.stderr}"
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_process(command, env=None):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, env=env or build_environment(), stdout=log, stderr=log)
        process.log = Path(log.name)
        try:
            yield process
        finally:
            process.kill()
            process.wait()


def wait_until(condition, process=None, timeout=180):
    """Poll `condition` and return its first truthy value, ignoring connection errors.

    Raise AssertionError after `timeout` seconds, or as soon as `process` exits.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and (process is None or process.poll() is None):
        with suppress(httpx.TransportError):
            if value := condition():
                return value
        time.sleep(0.1)
    raise AssertionError(
        f"timeout or process exit before the condition held\n{process.log.read_text()[-4000:] if process else ''}"
    )
