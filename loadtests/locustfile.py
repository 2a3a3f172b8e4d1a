"""A load test for any Margrave server. It exits with status 1 if a threshold is exceeded.

locust -f loadtests/locustfile.py --headless --host http://127.0.0.1:8000 --users 50 --run-time 2m
"""

import logging
import math
import os
import random
from argparse import ArgumentParser, Namespace
from typing import cast
from urllib.parse import quote

import requests
from locust import FastHttpUser, LoadTestShape, events, task
from locust.env import Environment
from locust.exception import StopUser
from locust.runners import Runner, WorkerRunner
from shapes import SHAPES
from workload import Workload

HEADERS = {"Content-Type": "application/json"}
if api_key := os.environ.get("MARGRAVE_API_KEY"):
    HEADERS["Authorization"] = f"Bearer {api_key.strip()}"


@events.init_command_line_parser.add_listener
def add_options(parser: ArgumentParser) -> None:
    # `stop_timeout` waits for the last requests, so that those that hang are counted.
    parser.set_defaults(num_users=20, run_time="60s", stop_timeout="15s")
    add_argument = parser.add_argument_group("Margrave").add_argument
    add_argument(
        "--shape", choices=list(SHAPES), default="steady", help="How the load varies; --users is its peak"
    )
    add_argument("--model-name", default="", help="The model to test, if several are served")
    add_argument(
        "--user-rate", type=parse_positive_float, default=10.0, help="Mean requests per second per user"
    )
    add_argument("--batch-rows", type=parse_positive_int, default=64, help="Rows in a batch")
    add_argument("--max-p99-ms", type=float, default=250.0, help="Fail if any request type has a higher p99")
    add_argument(
        "--max-error-rate", type=float, default=0.001, help="Fail if a larger fraction of requests fails"
    )


def parse_positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def parse_positive_int(text: str) -> int:
    parse_positive_float(text)
    return int(text)


def get_options(environment: Environment) -> Namespace:
    """Return the parsed options, which are None only when Locust is used as a library."""
    return cast(Namespace, environment.parsed_options)


def fetch_workload(url: str, batch_rows: int) -> Workload:
    response = requests.get(url, headers=HEADERS, timeout=30)
    if not response.ok:
        raise OSError(f"{response.status_code} {response.text[:300]!r}")
    return Workload(response.json(), batch_rows)


def get_route_prefix(environment: Environment) -> str:
    name = get_options(environment).model_name
    return f"/models/{quote(name)}" if name else ""


@events.test_start.add_listener
def initialize_workload(environment: Environment, **_: object) -> None:
    url = f"{(environment.host or '').rstrip('/')}{get_route_prefix(environment)}/model"
    Client.has_setup_failed = False
    try:
        Client.workload = fetch_workload(url, get_options(environment).batch_rows)
    except OSError as error:
        logging.error("Cannot read %s: %s. Check --host, --model-name and MARGRAVE_API_KEY.", url, error)
        Client.has_setup_failed = True


class Client(FastHttpUser):
    """A simulated user. 80% of its requests have one row, and 75% go to /predict."""

    default_headers = HEADERS
    insecure = False
    network_timeout = connection_timeout = 10.0
    workload: Workload
    has_setup_failed = False  # The request for /model failed.

    def wait_time(self) -> float:
        """Return an exponentially distributed delay. With a constant delay, users would synchronize."""
        return random.expovariate(get_options(self.environment).user_rate)

    @task
    def send_request(self) -> None:
        if self.has_setup_failed:
            raise StopUser
        action = "predict" if random.random() < 0.75 else "decision"
        is_batch = random.random() < 0.2
        request = self.workload.sample_request(action, is_batch)
        name = f"/{action} {'batch' if is_batch else 'row'}"
        path = f"{get_route_prefix(self.environment)}/{action}"
        with self.client.post(path, data=request.body, name=name, catch_response=True) as response:
            if response.status_code != 200:
                response.failure(f"status {response.status_code}" if response.status_code else response.error)
                return
            try:
                error_message = self.workload.find_response_error(request, response.json())
            except ValueError:
                error_message = "the response is not valid JSON"
            if error_message:
                response.failure(error_message)


class LoadShape(LoadTestShape):
    use_common_options = True

    def tick(self) -> tuple[int, float] | None:
        options = get_options(cast(Runner, self.runner).environment)
        progress = self.get_run_time() / options.run_time
        if progress >= 1 or Client.has_setup_failed:
            return None
        return math.ceil(options.num_users * SHAPES[options.shape](progress)), 100


@events.quitting.add_listener
def check_thresholds(environment: Environment, **_: object) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    options = get_options(environment)
    total = environment.stats.total
    # Check each request type separately, so that the many single-row requests cannot mask slow batches.
    violations = [
        f"{entry.name} has a p99 of {p99} ms, above --max-p99-ms {options.max_p99_ms:g}"
        for entry in environment.stats.entries.values()
        if (p99 := entry.get_response_time_percentile(0.99)) > options.max_p99_ms
    ]
    if total.fail_ratio > options.max_error_rate:
        violations.append(
            f"the error rate is {total.fail_ratio:.3g}, above --max-error-rate {options.max_error_rate:g}"
        )
    if not total.num_requests:
        violations.append("no request completed")
    if environment.runner and environment.runner.exceptions:
        violations.append("the test itself raised an exception")
    for reason in violations:
        logging.error("Failed: %s.", reason)
    environment.process_exit_code = 1 if violations else 0
