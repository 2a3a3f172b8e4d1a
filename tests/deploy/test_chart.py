"""Manifests rendered by the Helm chart, and validation of its values."""

import dataclasses
import json
import os
import re
import tomllib

import pytest
import yaml

from deploy.chart import (
    ALL_FEATURES_VALUES,
    CHART_DIRECTORY,
    TRAINING_VALUES,
    get_pod_template,
    render_chart,
    run_helm_template,
)
from deploy.processes import REPOSITORY_ROOT, build_environment, find_tool, run_process
from margrave_service.server_options import ServerOptions

CLAIM_MODEL = {"existingClaim": "models"}
BUCKET_MODEL = {"store": "s3://models/live/"}
FETCH_CONTAINER = {"image": "fetch"}
ENABLED = {"enabled": True}


def build_training_values(**overrides):
    return {"model": CLAIM_MODEL, "training": TRAINING_VALUES | overrides}


def get_container_env(manifest):
    return {entry["name"]: entry for entry in get_pod_template(manifest)["spec"]["containers"][0]["env"]}


def test_app_version_matches_project_version():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART_DIRECTORY / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_values_schema_matches_server_options():
    schema = json.loads((CHART_DIRECTORY / "values.schema.json").read_text())
    schema_properties = schema["properties"]["server"]["properties"]
    options = {
        field.name for field in dataclasses.fields(ServerOptions) if not field.name.startswith(("tls", "api"))
    }
    assert {re.sub("[A-Z]", r"_\g<0>", name).lower() for name in schema_properties} == options


@pytest.mark.parametrize("values", [{}, ALL_FEATURES_VALUES], ids=["defaults", "all-features"])
def test_lint(values):
    command = [find_tool("helm"), "lint", "--strict", CHART_DIRECTORY, "--values=-"]
    assert (
        "0 chart(s) failed"
        in run_process(command, build_environment(KUBECONFIG=os.devnull), stdin=json.dumps(values)).stdout
    )


@pytest.mark.deployment
@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"replicas": 3}, "replicas"),
        ({"server": {"maxRow": 3}}, "maxRow"),
        ({"resources": {"limit": {}}}, "limit"),
        ({"server": {"port": 80}}, "port"),
        ({"image": {"tag": "1", "digest": "sha256:" + "0" * 64}}, "tag"),
        ({"model": CLAIM_MODEL | {"existingSecret": "s"}}, "existingSecret"),
        ({"model": CLAIM_MODEL | {"createClaim": True}}, "createClaim"),
        ({"model": {"createClaim": True, "initContainer": FETCH_CONTAINER}}, "initContainer"),
        ({"model": {"existingSecret": "s", "initContainer": FETCH_CONTAINER}}, "initContainer"),
        ({"model": {"initContainer": {"command": ["true"]}}}, "image"),
        ({"model": {"file": "m.margrave"}}, "file"),
        ({"training": TRAINING_VALUES}, "existingClaim"),
        (build_training_values() | {"model": CLAIM_MODEL | {"accessMode": "ReadOnlyMany"}}, "accessMode"),
        (build_training_values() | {"model": CLAIM_MODEL | {"file": "other.margrave"}}, "never be served"),
        (build_training_values(output="model.bin"), "output"),
        (build_training_values(data="d.csv"), "data"),
        (build_training_values(dataClaim=""), "dataClaim"),
        (build_training_values(initContainer=FETCH_CONTAINER), "initContainer"),
        (build_training_values(runOnChange=False), "schedule"),
        ({"autoscaling": ENABLED, "resources": {"requests": {"cpu": None}}}, "cpu"),
        ({"autoscaling": ENABLED | {"minReplicas": 11}}, "maxReplicas"),
        ({"podDisruptionBudget": {"maxUnavailable": 0}}, "maxUnavailable"),
        ({"prometheusRule": ENABLED}, "serviceMonitor"),
        ({"networkPolicy": ENABLED, "serviceMonitor": ENABLED}, "from"),
        ({"ingress": {"tlsSecret": "tls"}}, "host"),
        ({"ingress": ENABLED}, "apiKey.existingSecret"),
        ({"service": {"type": "LoadBalancer"}}, "apiKey.existingSecret"),
        ({"model": CLAIM_MODEL | {"store": "s3://models"}}, "existingClaim"),
        ({"model": {"store": "/models"}}, "store"),
        (
            {"model": BUCKET_MODEL, "training": TRAINING_VALUES | {"data": "/models/d.csv"}},
            "mounts only /data",
        ),
        (build_training_values(publish={"test": "/elsewhere/t.csv"}), "training.publish.test"),
        (build_training_values(publish={"minScore": 85}), "minScore"),
        ({"servingImage": {"tag": "1"}}, "servingImage"),
        ({"sidecars": [{"name": "nameless"}]}, "image"),
        ({"resources": {"limits": {"memory": "0.5Gi"}}}, "needs 762Mi"),
        ({"resources": {"limits": {"memory": "780M"}}}, "needs 762Mi"),
        ({"server": {"maxMemoryMb": 2048}}, "resources.limits.memory is 1280Mi"),
        ({"extraEnv": [{"name": "MARGRAVE_PORT", "value": "1"}]}, "extraEnv"),
    ],
)
def test_invalid_values_error_names_the_key(values, expected_message):
    result = run_helm_template(values, check=False)
    assert result.returncode != 0
    assert expected_message in result.stderr


def test_null_list_or_map_is_treated_as_empty():
    def replace_empty_with_null(values):
        nested = {
            key: replace_empty_with_null(value)
            for key, value in values.items()
            if value and isinstance(value, dict)
        }
        return nested | {key: None for key, value in values.items() if value in ({}, [])}

    default_values = yaml.safe_load((CHART_DIRECTORY / "values.yaml").read_text())
    assert render_chart(replace_empty_with_null(default_values)) == render_chart({})


def test_allow_anonymous_permits_ingress_without_api_key():
    assert "Ingress" in render_chart({"ingress": ENABLED, "apiKey": {"allowAnonymous": True}})


def test_selectors_match_only_server_pods():
    manifests = render_chart(ALL_FEATURES_VALUES | {"podLabels": {"app.kubernetes.io/component": "mine"}})

    def get_matching_kinds(labels):
        pods = {kind: get_pod_template(manifests[kind]) for kind in ("Deployment", "Job", "CronJob", "Pod")}
        return [kind for kind, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()]

    policy = manifests["NetworkPolicy"]["spec"]
    assert get_matching_kinds(manifests["Service"]["spec"]["selector"]) == ["Deployment"]
    assert get_matching_kinds(manifests["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]) == [
        "Deployment"
    ]
    assert get_matching_kinds(policy["podSelector"]["matchLabels"]) == ["Deployment"]
    assert get_matching_kinds(policy["ingress"][0]["from"][0]["podSelector"]["matchLabels"]) == ["Pod"]
    monitor_labels = manifests["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert monitor_labels.items() <= manifests["Service"]["metadata"]["labels"].items()


def test_grace_period_exceeds_drain_delay_plus_shutdown_timeout():
    deployment = render_chart({"server": {"drainDelay": 30.5, "shutdownTimeout": 60}})["Deployment"]
    assert get_pod_template(deployment)["spec"]["terminationGracePeriodSeconds"] > 90.5


def test_threads_default_to_cpu_limit_then_cpu_request():
    def render_threads_entry(values):
        return get_container_env(render_chart(values)["Deployment"]).get("MARGRAVE_THREADS")

    assert render_threads_entry({})["valueFrom"]["resourceFieldRef"]["resource"] == "requests.cpu"
    assert (
        render_threads_entry(ALL_FEATURES_VALUES)["valueFrom"]["resourceFieldRef"]["resource"] == "limits.cpu"
    )
    assert render_threads_entry({"server": {"threads": 3}})["value"] == "3"
    assert (
        render_threads_entry({"resources": {"requests": None}})
        is render_threads_entry({"resources": None})
        is None
    )


def test_job_changes_only_with_training_values():
    def render_job(values):
        manifest = render_chart(values)["Job"]
        return manifest["metadata"]["name"], manifest["spec"]

    server_only_keys = ("podAnnotations", "podLabels", "commonLabels", "servingImage", "sidecars", "envFrom")
    overrides = {
        key: ALL_FEATURES_VALUES[key] for key in (*server_only_keys, "extraVolumes", "extraVolumeMounts")
    }
    assert render_job(build_training_values()) == render_job(
        build_training_values() | overrides | {"replicaCount": 5}
    )
    assert render_job(build_training_values())[0] != render_job(build_training_values(args=["-C", 2]))[0]


def test_suspend_applies_to_both_workloads_and_keeps_job_name():
    active, suspended = (
        render_chart(build_training_values(schedule="0 3 * * *", suspend=suspend))
        for suspend in (False, True)
    )
    for kind in "Job", "CronJob":
        assert (active[kind]["spec"]["suspend"], suspended[kind]["spec"]["suspend"]) == (False, True)
    assert active["Job"]["metadata"]["name"] == suspended["Job"]["metadata"]["name"]
    assert active["CronJob"]["spec"]["startingDeadlineSeconds"] == 300


def test_common_labels_apply_to_objects_but_not_selectors():
    manifests = render_chart(ALL_FEATURES_VALUES)
    for resource in (
        *manifests.values(),
        get_pod_template(manifests["Deployment"]),
        get_pod_template(manifests["CronJob"]),
    ):
        assert resource["metadata"]["labels"]["cost-centre"] == "a1"
    assert "cost-centre" not in manifests["Deployment"]["spec"]["selector"]["matchLabels"]


@pytest.mark.parametrize("memory", ["762Mi", "0.75Gi", "800M", "1e9", 1000000000, None])
def test_sufficient_memory_limit_is_accepted_in_any_notation(memory):
    assert "Deployment" in render_chart({"resources": {"limits": {"memory": memory}}})


@pytest.mark.parametrize(
    ("cpu", "target", "expected"),
    [
        ("500m", "", {"type": "Utilization", "averageUtilization": 70}),
        (2, "", {"type": "AverageValue", "averageValue": "700m"}),
        ("1500m", "", {"type": "AverageValue", "averageValue": "700m"}),
        (4, "2800m", {"type": "AverageValue", "averageValue": "2800m"}),
    ],
)
def test_default_autoscaling_target_is_below_one_core(cpu, target, expected):
    values = {"autoscaling": ENABLED | {"targetCPU": target}, "resources": {"requests": {"cpu": cpu}}}
    [metric] = render_chart(values)["HorizontalPodAutoscaler"]["spec"]["metrics"]
    assert metric["resource"]["target"] == expected


def test_only_deployment_uses_serving_image():
    manifests = render_chart(
        build_training_values() | {"servingImage": {"repository": "small"}, "image": {"tag": "2"}}
    )
    images = {
        kind: get_pod_template(manifests[kind])["spec"]["containers"][0]["image"]
        for kind in ("Deployment", "Job")
    }
    assert images == {"Deployment": "small:2", "Job": "margrave:2"}


def test_zero_threshold_is_passed_to_publish():
    job = render_chart(build_training_values(publish={"maxDrop": 0}))["Job"]
    [container] = get_pod_template(job)["spec"]["containers"]
    assert container["args"] == ["publish", "/tmp/m.margrave", "/models", "--max-drop", "0"]


def test_single_node_claim_adds_pod_affinity():
    manifests = render_chart(ALL_FEATURES_VALUES)
    for kind in ("Deployment", "Job", "CronJob"):
        affinity = get_pod_template(manifests[kind])["spec"]["affinity"]
        [term] = affinity["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert term["topologyKey"] == "kubernetes.io/hostname"
        assert ("nodeAffinity" in affinity) == (kind == "Deployment")
    assert "affinity" not in get_pod_template(render_chart(build_training_values())["Deployment"])["spec"]


def test_network_policy_allows_egress_to_fetch_model():
    for model in {}, {"initContainer": FETCH_CONTAINER}, BUCKET_MODEL:
        expected_policy_types = ["Ingress"] if model else ["Ingress", "Egress"]
        assert (
            render_chart({"networkPolicy": ENABLED, "model": model})["NetworkPolicy"]["spec"]["policyTypes"]
            == expected_policy_types
        )


def test_documented_values_examples_render():
    examples = re.findall(
        r"```yaml\n(.*?)```", (REPOSITORY_ROOT / "docs/deploying.md").read_text(), re.DOTALL
    )
    assert examples
    for example in examples:
        assert "Deployment" in render_chart(yaml.safe_load(example))
