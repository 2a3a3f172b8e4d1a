"""Short locust runs on loopback."""

import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import margrave
from deploy.chart import render_chart
from deploy.processes import REPOSITORY_ROOT, build_environment, run_process, skip_or_fail_in_ci

pytestmark = pytest.mark.deployment

# The machine may be under load, so runs that should pass have effectively no latency threshold.
RELAXED_LATENCY_OPTION = "--max-p99-ms=60000"
LOCUSTFILES = "loadtests/locustfile.py", "tests/deploy/request_count_clock.py"
LOCUSTFILE_OPTION = "--locustfile=" + ",".join(str(REPOSITORY_ROOT / path) for path in LOCUSTFILES)


@pytest.fixture(autouse=True)
def _locust_installed():
    # Importing locust would apply gevent's monkey patches to this process.
    if not find_spec("locust"):
        skip_or_fail_in_ci("locust is not installed; it is in the extra [loadtest]")


def run_locust(host, *options, **env):
    command = [sys.executable, "-m", "locust", LOCUSTFILE_OPTION, "--headless", "--json"]
    return run_process(
        [*command, f"--host={host}", "--run-time=2s", *options], build_environment(**env), check=False
    )


def test_local_run_passes_and_writes_report(tmp_path):
    rows = np.random.default_rng(0).normal(size=(50, 3))
    margrave.train(rows, rows.sum(axis=1)).save(tmp_path / "sum.margrave")
    options = [f"--serve={tmp_path}", f"--html={tmp_path}/report.html", "--shape=step", "--run-time=2s"]
    # The first step sends 20 requests, regardless of machine speed.
    options += ["--users=100", "--user-rate=2"]
    run_process(
        [
            sys.executable,
            REPOSITORY_ROOT / "loadtests/local.py",
            *options,
            "--max-error-rate=0",
            RELAXED_LATENCY_OPTION,
        ]
    )
    assert "/predict row" in (tmp_path / "report.html").read_text()


def test_run_fails_when_latency_threshold_is_exceeded(release):
    options = ["--model-name=churn", "--users=30", "--batch-rows=500", "--max-p99-ms=0"]
    result = run_locust(release.url, *options, MARGRAVE_API_KEY=release.key)
    assert result.returncode == 1
    assert "above --max-p99-ms 0" in result.stderr
    endpoint_stats = json.loads(result.stdout)
    assert {entry["name"] for entry in endpoint_stats} == {
        "/predict row",
        "/predict batch",
        "/decision row",
        "/decision batch",
    }
    assert sum(entry["num_failures"] for entry in endpoint_stats) == 0


def test_run_fails_when_error_rate_threshold_is_exceeded(node, release):
    claim = {"existingClaim": "churn-margrave-models"}
    with node.serve(render_chart({"model": claim, "server": {"maxRows": 8}}, "strict")) as pod:
        result = run_locust(pod.url, "--users=30", RELAXED_LATENCY_OPTION)
    assert result.returncode == 1
    assert "above --max-error-rate" in result.stderr


def test_run_fails_when_no_request_succeeds(release):
    result = run_locust(release.url)
    assert result.returncode == 1
    assert "401" in result.stderr
    assert "no request completed" in result.stderr
