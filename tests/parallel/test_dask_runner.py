"""Run against a real Dask scheduler and worker processes on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack

import pytest
from sklearn.datasets import load_digits

import margrave
from fit_helpers import make_noisy_problem
from margrave import InputError
from margrave.cli import main
from margrave.dataset.loading import load_dataset
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner_factory import open_runner
from margrave.tuning.search import tune_dataset
from margrave.tuning.search_config import SearchConfig

distributed = pytest.importorskip("distributed")

GRID = {"C": [1.0, 10.0], "gamma": [0.03, 0.1, 0.3, 1.0]}
# The scheduler's health endpoint listens even without a dashboard, by default on all interfaces.
LOOPBACK_OPTIONS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}


class DaskCluster:
    def __init__(self, directory):
        self.directory, self.processes, self.exit_stack = directory, [], ExitStack()
        self.scheduler = self.exit_stack.enter_context(
            distributed.LocalCluster(
                n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=LOOPBACK_OPTIONS
            )
        )
        self.address = self.scheduler.scheduler_address
        self.client = self.exit_stack.enter_context(distributed.Client(self.address, set_as_default=False))

    def ensure_workers(self, worker_count):
        command = [sys.executable, "-m", "dask", "worker", self.address, "--nthreads", "1", "--no-nanny"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--local-directory", str(self.directory), "--death-timeout", "60"]
        while len(self.processes) < worker_count:
            self.processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=self.directory))
        if worker_count:
            self.client.wait_for_workers(worker_count, timeout=120)

    def kill_worker(self):
        worker = self.processes.pop(0)
        worker.kill()
        worker.wait()

    def close(self):
        while self.processes:
            self.kill_worker()
        self.exit_stack.close()


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory):
    cluster = DaskCluster(tmp_path_factory.mktemp("workers"))
    yield cluster
    cluster.close()


@pytest.fixture
def two_worker_cluster(dask_cluster):
    dask_cluster.ensure_workers(2)
    return dask_cluster


def run_search_with_action(action, scheduler, rows, targets):
    """Run a search and call `action` once, after the first results arrive."""
    progress_fractions = []

    def on_progress(_, completed_count, total_count):
        if completed_count and not progress_fractions:
            progress_fractions.append(completed_count / total_count)
            action()

    with open_runner(scheduler, None) as runner:
        dataset = load_dataset(rows, targets)
        result = tune_dataset(dataset, SearchConfig.from_options(GRID), runner, on_progress)
    assert progress_fractions[0] < 0.5
    return result


def get_executed_task_counts(client):
    return list(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_distributed_search_matches_local(two_worker_cluster):
    rows, targets = make_noisy_problem(0, 600, 4, "regress")
    local = margrave.tune(rows, targets, **GRID)
    initial_task_count = sum(get_executed_task_counts(two_worker_cluster.client))
    remote = margrave.tune(rows, targets, **GRID, scheduler=two_worker_cluster.client)
    assert remote.cells == local.cells and remote.model.version == local.model.version
    assert sum(get_executed_task_counts(two_worker_cluster.client)) - initial_task_count >= 20
    assert min(get_executed_task_counts(two_worker_cluster.client)) > 0
    assert two_worker_cluster.client.status == "running"


def count_shared_data_plugins(client):
    plugins_by_worker = client.run(
        lambda dask_worker: [name for name in dask_worker.plugins if "margrave" in name]
    )
    return sum(map(len, plugins_by_worker.values()))


def test_shared_data_is_sent_once_per_worker_despite_memory_manager(two_worker_cluster):
    class Shared:
        def __reduce__(self):
            return uuid.uuid4, ()  # Each deserialization yields a new UUID.

    shared, seen, client = Shared(), set(), two_worker_cluster.client
    with open_runner(client, None) as runner:
        for _ in range(3):
            runner.run(
                lambda copy, *_: (os.getpid(), copy),
                shared,
                range(8),
                ResourceLimits(),
                lambda _, result: seen.add(result),
            )
            client.amm.run_once()
        assert count_shared_data_plugins(client) == 2
    assert len(seen) == len({worker for worker, _ in seen}) == 2
    assert count_shared_data_plugins(client) == 0


def test_disconnected_client_data_is_released(two_worker_cluster):
    client = distributed.Client(two_worker_cluster.address, set_as_default=False)
    with open_runner(client, None) as runner:
        runner.run(lambda *_: None, "rows", [0], ResourceLimits(), print)
        client.close()
    deadline = time.monotonic() + 120
    while count_shared_data_plugins(two_worker_cluster.client) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert count_shared_data_plugins(two_worker_cluster.client) == 0


def test_interrupt_cancels_running_tasks(two_worker_cluster, tmp_path):
    def run_task(directory, should_wait, limits):
        if should_wait:
            (directory / "started").touch()
            (directory / f"cancelled {limits.cancel_event.wait(100)}").touch()
        while not (directory / "started").exists():
            time.sleep(0.02)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), open_runner(two_worker_cluster.client, None) as runner:
        runner.run(run_task, tmp_path, [True, False], ResourceLimits(), raise_interrupt)
    deadline = time.monotonic() + 120
    while not list(tmp_path.glob("cancelled*")) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (tmp_path / "cancelled True").exists()


def test_distributed_automatic_search_matches_local(two_worker_cluster):
    rows, targets = make_noisy_problem(0, 150, 3)
    remote = margrave.tune(rows, targets, folds=2, scheduler=two_worker_cluster.address)
    assert remote.model.version == margrave.tune(rows, targets, folds=2).model.version


def test_distributed_multiclass_fit_matches_local(two_worker_cluster, tmp_path, capsys):
    rows, targets = load_digits(return_X_y=True)
    initial_task_count = sum(get_executed_task_counts(two_worker_cluster.client))
    remote = margrave.train(rows, targets, probability=True, scheduler=two_worker_cluster.client)
    assert remote.version == margrave.train(rows, targets, probability=True).version
    assert sum(get_executed_task_counts(two_worker_cluster.client)) > initial_task_count

    data = tmp_path / "digits.csv"
    load_digits(as_frame=True).frame[:300].to_csv(data, index=False)
    for command in "train", "tune":
        arguments = [
            command,
            str(data),
            "-o",
            os.fspath(tmp_path / "m"),
            "-C",
            "3",
            "--gamma",
            "0.01",
            "--json",
        ]
        initial_task_count, versions = sum(get_executed_task_counts(two_worker_cluster.client)), []
        for extra in [], ["--scheduler", two_worker_cluster.address]:
            assert main([*arguments, *extra]) == 0
            versions.append(json.loads(capsys.readouterr().out)["version"])
        assert (
            versions[0] == versions[1]
            and sum(get_executed_task_counts(two_worker_cluster.client)) > initial_task_count
        )


def test_search_survives_worker_loss(two_worker_cluster):
    rows, targets = make_noisy_problem(1, 1500, 4)
    result = run_search_with_action(two_worker_cluster.kill_worker, two_worker_cluster.address, rows, targets)
    assert len(two_worker_cluster.client.nthreads()) == 1
    assert result.cells == margrave.tune(rows, targets, **GRID).cells


def test_search_survives_loss_of_all_workers(dask_cluster):
    def replace_workers():
        while dask_cluster.processes:
            dask_cluster.kill_worker()
        dask_cluster.ensure_workers(1)

    dask_cluster.ensure_workers(1)
    rows, targets = make_noisy_problem(1, 1500, 4)
    result = run_search_with_action(replace_workers, dask_cluster.client, rows, targets)
    assert result.cells == margrave.tune(rows, targets, **GRID).cells


def test_lost_connection_raises(dask_cluster):
    dask_cluster.ensure_workers(1)
    client = distributed.Client(dask_cluster.address, set_as_default=False)
    with pytest.raises(InputError, match="Lost the connection"):
        run_search_with_action(client.close, client, *make_noisy_problem(1, 1500, 4))


def test_scheduler_without_workers_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("margrave.parallel.dask_runner.WORKER_TIMEOUT_SECONDS", 0.2)
    idle = DaskCluster(tmp_path)
    with idle.exit_stack, pytest.raises(InputError, match=r"no workers.*dask worker tcp://127\.0\.0\.1"):
        margrave.tune(*make_noisy_problem(0, 40, 2), scheduler=idle.address)


@pytest.mark.parametrize("is_listening", [False, True])
def test_closed_or_unresponsive_port_raises(is_listening, monkeypatch):
    monkeypatch.setattr("margrave.parallel.dask_runner.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as test_socket:
        test_socket.bind(("127.0.0.1", 0))
        if is_listening:
            test_socket.listen()
        address = f"tcp://127.0.0.1:{test_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=f"Cannot reach a Dask scheduler at '{address}'"):
            margrave.tune(*make_noisy_problem(0, 40, 2), scheduler=address)


def test_missing_dask_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.delitem(sys.modules, "margrave.parallel.dask_runner", raising=False)
    with (
        pytest.raises(InputError, match=r"pip install .*\[cluster\]"),
        open_runner("tcp://127.0.0.1:1", None),
    ):
        pass
