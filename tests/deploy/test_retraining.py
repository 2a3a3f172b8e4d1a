"""End-to-end retraining with real processes, from the data export to the clients' responses."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby

import httpx
import numpy as np
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

import margrave
from deploy.chart import render_chart
from deploy.processes import (
    HTTP_CLIENT_OPTIONS,
    find_free_port,
    find_tool,
    get,
    run_process,
    start_process,
    wait_until,
)
from deploy.s3 import BUCKET, configure_s3_clients, start_s3_server
from margrave.publishing.stores import open_store

CLIENT_COUNT = 4


def generate_churn_data(row_count, seed):
    rng = np.random.default_rng(seed)
    age, spend = rng.uniform(18, 80, row_count), rng.normal(100, 30, row_count)
    churn_mask = (age - 50) / 15 - (spend - 100) / 30 + rng.normal(0, 0.3, row_count) > 0
    return pl.DataFrame({"age": age, "spend": spend, "target": np.where(churn_mask, "yes", "no")})


def get_gauge_value(url, name):
    families = text_string_to_metric_families(get(f"{url}/metrics").text)
    return next(family.samples[0].value for family in families if family.name == name)


@contextmanager
def generate_load(url, rows):
    """Send requests until the block exits. Yield one growing list of responses per client."""
    stop_event, responses = threading.Event(), [[] for _ in range(CLIENT_COUNT)]

    def send_requests(client_responses):
        with httpx.Client(base_url=url, **HTTP_CLIENT_OPTIONS) as client:
            while not stop_event.wait(0.02):
                client_responses.append(
                    client.post("/decision", json={"instances": rows}).raise_for_status().json()
                )

    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        clients = [pool.submit(send_requests, client_responses) for client_responses in responses]
        try:
            yield responses
        finally:
            stop_event.set()
            for client in clients:
                client.result()


def test_publish_rejection_and_rollback_under_load(tmp_path):
    store, candidate_path, port = tmp_path / "store", tmp_path / "churn.margrave", find_free_port()
    url, rows = f"http://127.0.0.1:{port}", generate_churn_data(8, seed=9).drop("target").to_dicts()
    initial_model, undertrained_model, retrained_model = (
        margrave.train(generate_churn_data(row_count, seed))
        for seed, row_count in enumerate([1000, 10, 1100])
    )

    def run_cli(*arguments):
        return run_process([find_tool("margrave"), *arguments], check=False)

    def publish_model(model):
        model.save(candidate_path)
        return run_cli("publish", candidate_path, store)

    def wait_until_clients_receive(model):
        wait_until(
            lambda: all(
                client_responses and client_responses[-1]["version"] == model.version
                for client_responses in responses
            ),
            server,
        )

    store.mkdir()
    with start_process([find_tool("margrave"), "serve", store, f"--port={port}"]) as server:
        assert publish_model(initial_model).returncode == 0
        wait_until(lambda: get(f"{url}/readyz").is_success, server)
        with generate_load(url, rows) as responses:
            wait_until_clients_receive(initial_model)
            rejected_result = publish_model(undertrained_model)
            assert rejected_result.returncode == 4
            assert "10 rows" in rejected_result.stderr
            assert "1,000 rows" in rejected_result.stderr
            assert publish_model(retrained_model).returncode == 0
            wait_until_clients_receive(retrained_model)
            assert run_cli("rollback", store, "churn").returncode == 0
            wait_until_clients_receive(initial_model)

    decisions = {model.version: model.decision(rows).tolist() for model in (initial_model, retrained_model)}
    for client_responses in responses:
        observed_versions = [
            version for version, _ in groupby(response["version"] for response in client_responses)
        ]
        assert observed_versions == [initial_model.version, retrained_model.version, initial_model.version]
        assert all(response["decisions"] == decisions[response["version"]] for response in client_responses)
    assert (store / "churn.margrave").read_bytes() == initial_model.to_bytes()


@pytest.mark.deployment
def test_chart_trains_and_serves_from_s3_and_tolerates_outage(node, tmp_path, monkeypatch):
    env_from = [{"secretRef": {"name": "bucket"}}]
    training = {"data": f"s3://{BUCKET}/exports/churn.csv", "output": "churn.margrave", "envFrom": env_from}
    model = {"store": f"s3://{BUCKET}/live", "file": "churn.margrave"}
    manifests = render_chart(
        {"model": model, "envFrom": env_from, "training": training | {"enabled": True}}, "cloud"
    )
    assert "persistentVolumeClaim" not in json.dumps(manifests)
    with start_s3_server(tmp_path) as s3:
        node.secrets["bucket"] = s3.variables
        configure_s3_clients(s3, monkeypatch)
        open_store(f"s3://{BUCKET}").write(
            "exports/churn.csv", generate_churn_data(200, seed=0).write_csv().encode()
        )
        with node.serve(manifests) as pod:
            assert not pod.probe("readiness")
            result = node.run(manifests["Job"])
            assert result.returncode == 0, result.stderr
            wait_until(lambda: pod.probe("readiness"), pod)
            assert get_gauge_value(pod.url, "margrave_store_unreachable") == 0
            with generate_load(pod.url, [[30, 100]]) as responses:
                s3.kill()
                wait_until(lambda: get_gauge_value(pod.url, "margrave_store_unreachable") == 1, pod)
                response_count = len(responses[0])
                wait_until(lambda: len(responses[0]) > response_count, pod)
            assert responses[0][-1]["version"] in result.stdout
            assert pod.probe("readiness")
