"""The alerts and the dashboard, against promtool and against a Prometheus that scrapes a live server."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from deploy.chart import ALL_FEATURES_VALUES, render_chart
from deploy.processes import find_free_port, find_tool, get, run_process, start_process, wait_until

pytestmark = pytest.mark.deployment

ALERT_CASES = yaml.safe_load(Path(__file__).with_name("alerts.yaml").read_text())
RELEASE_LABELS = 'namespace="ml", job="churn-margrave"'


@pytest.fixture(scope="module")
def rules():
    return render_chart(ALL_FEATURES_VALUES)["PrometheusRule"]["spec"]


@pytest.fixture(scope="module")
def panel_queries():
    [dashboard] = render_chart(ALL_FEATURES_VALUES)["ConfigMap"]["data"].values()
    dashboard = json.loads(dashboard)
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    return [target["expr"] for target in targets + dashboard["annotations"]["list"]]


@pytest.fixture
def rule_file(rules, tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    return tmp_path / "rules.yaml"


@pytest.fixture(scope="module")
def release_with_traffic(release):
    example = release.client.get("/model").json()["example"]
    row_with_warnings = example | {"island": "Atlantis", "body_mass_g": None}
    release.client.post("/predict", json={"instances": [example, row_with_warnings] * 250}).raise_for_status()
    return release


def test_promtool_accepts_rules(rule_file):
    assert (
        "SUCCESS" in run_process([find_tool("promtool"), "check", "rules", "--lint-fatal", rule_file]).stdout
    )


def test_every_alert_has_test_case(rules):
    alerts = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert alerts == {alert for case in ALERT_CASES.values() for alert in case["expected_alerts"]}


@pytest.mark.parametrize("case", ALERT_CASES.values(), ids=ALERT_CASES)
def test_expected_alerts_fire(case, rule_file, tmp_path):
    series = {'margrave_ready{pod="a"}': "1x30"} | case["series"]
    inputs = [
        {"series": name.replace("{", f"{{{RELEASE_LABELS}, ", 1), "values": values}
        for name, values in series.items()
    ]
    inputs.append({"series": 'margrave_ready{namespace="ml", job="another"}', "values": "1x30"})
    firing_check = {
        "expr": f'count by (alertname) (ALERTS{{alertstate="firing", {RELEASE_LABELS}}})',
        "eval_time": "30m",
        "exp_samples": [
            {"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in case["expected_alerts"]
        ],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing_check]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(rule_file)], "tests": [test]}))
    assert "SUCCESS" in run_process([find_tool("promtool"), "test", "rules", tmp_path / "test.yaml"]).stdout


def test_dashboard_annotates_new_version_but_not_new_pod(panel_queries, tmp_path):
    pods = {
        'version="1", pod="a"': "1x9 stale",
        'version="1", pod="b"': "_x5 1x14 stale",
        'version="2", pod="b"': "_x20 1x9",
    }
    inputs = [
        {"series": f'margrave_model_info{{{RELEASE_LABELS}, model="m", {pod}}}', "values": values}
        for pod, values in pods.items()
    ]
    query = panel_queries[-1].replace("$__interval", "1m")
    annotation = {"labels": '{model="m", version="2"}', "value": 1}
    checks = [
        {"expr": query, "eval_time": f"{minute}m", "exp_samples": [annotation] * (minute == 20)}
        for minute in range(1, 25)
    ]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    assert "SUCCESS" in run_process([find_tool("promtool"), "test", "rules", tmp_path / "test.yaml"]).stdout


def test_every_queried_metric_is_exported(release_with_traffic, rules, panel_queries):
    families = text_string_to_metric_families(release_with_traffic.client.get("/metrics").text)
    exported_metrics = {sample.name for family in families for sample in family.samples}
    for query in [*panel_queries, *(rule["expr"] for rule in rules["groups"][0]["rules"])]:
        queried_metrics = set(re.findall(r"(\w+)\{", query))
        assert queried_metrics
        assert queried_metrics <= exported_metrics | {"kube_job_created", "kube_job_failed"}


def test_every_panel_gets_data_from_prometheus(release_with_traffic, panel_queries, tmp_path):
    [endpoint] = release_with_traffic.manifests["ServiceMonitor"]["spec"]["endpoints"]
    assert endpoint["authorization"]["credentials"] == {"name": "key", "key": "api.key"}
    # The scrape configuration that the operator generates from the ServiceMonitor, with a shorter interval.
    scrape_config = {
        "job_name": release_with_traffic.manifests["Service"]["metadata"]["name"],
        "scrape_interval": "250ms",
        "metrics_path": endpoint["path"],
        "authorization": {"type": endpoint["authorization"]["type"], "credentials": release_with_traffic.key},
        "static_configs": [
            {"targets": [release_with_traffic.url.removeprefix("http://")], "labels": {"namespace": "ml"}}
        ],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"scrape_configs": [scrape_config]}))
    address = f"127.0.0.1:{find_free_port()}"
    options = [f"--config.file={tmp_path}/config.yaml", f"--storage.tsdb.path={tmp_path}/data"]

    def query_series(query):
        query = query.replace("$__rate_interval", "1m").replace("$__interval", "1m")
        response = get(f"http://{address}/api/v1/query", params={"query": query})
        return response.is_success and response.json()["data"]["result"]

    with start_process([find_tool("prometheus"), *options, f"--web.listen-address={address}"]) as prometheus:
        wait_until(lambda: query_series("rate(margrave_rows_total[1m])"), prometheus)
        # After a scrape times out, queries return nothing until the next scrape.
        for query in panel_queries:
            wait_until(partial(query_series, query), prometheus)
