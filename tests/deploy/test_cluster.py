"""The chart against a real API server and its controllers, in namespaces that enforce `restricted`."""

import json
from collections import Counter

import pytest

from deploy.chart import ALL_FEATURES_VALUES, CHART_DIRECTORY, TRAINING_VALUES, get_pod_template, render_chart
from deploy.processes import find_tool, run_process, wait_until

pytestmark = pytest.mark.deployment

RESOURCE_KINDS = "deploy,svc,job,cronjob,hpa,pdb,ingress,netpol,configmap,pvc,servicemonitor,prometheusrule"
DRY_RUN_ARGUMENTS = (
    "create",
    "--dry-run=server",
    "--warnings-as-errors",
    "--validate=strict",
    "--filename=-",
)


def get_chart_resources(cluster, namespace):
    resources = cluster.list_resources(namespace, RESOURCE_KINDS)
    return {item["kind"]: item for item in resources if "helm.sh/chart" in item["metadata"].get("labels", {})}


def count_pods_by_component(cluster, namespace):
    pods = cluster.list_resources(namespace, "pods")
    return Counter(pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in pods)


def get_container_image(workload):
    return get_pod_template(workload)["spec"]["containers"][0]["image"]


def test_default_release_lifecycle(cluster):
    namespace = cluster.create_restricted_namespace("defaults")
    namespace_option = f"--namespace={namespace}"
    cluster.run_helm("install", "margrave", CHART_DIRECTORY, namespace_option)
    initial_resources = get_chart_resources(cluster, namespace)
    assert set(initial_resources) == {"Deployment", "Service"}
    wait_until(lambda: count_pods_by_component(cluster, namespace) == {"server": 2})

    cluster.run_helm("upgrade", "margrave", CHART_DIRECTORY, namespace_option, "--set=image.tag=2")
    assert get_container_image(get_chart_resources(cluster, namespace)["Deployment"]) == "margrave:2"
    wait_until(lambda: count_pods_by_component(cluster, namespace) == {"server": 3})

    cluster.run_helm("rollback", "margrave", "1", namespace_option)
    assert get_container_image(get_chart_resources(cluster, namespace)["Deployment"]) == get_container_image(
        initial_resources["Deployment"]
    )

    # Upgrading from the defaults to all features changes no immutable field.
    cluster.run_helm("upgrade", "margrave", CHART_DIRECTORY, namespace_option, values=ALL_FEATURES_VALUES)
    cluster.run_helm("rollback", "margrave", "1", namespace_option)
    cluster.run_helm("uninstall", "margrave", namespace_option)
    assert set(get_chart_resources(cluster, namespace)) == {"PersistentVolumeClaim"}


def test_all_features_release_lifecycle(cluster):
    namespace = cluster.create_restricted_namespace("all-features")
    namespace_option = f"--namespace={namespace}"
    # The longest release name that Helm accepts. It is not a valid Service name.
    release_name = "1." + "x" * 51
    cluster.run_helm("install", release_name, CHART_DIRECTORY, namespace_option, values=ALL_FEATURES_VALUES)
    initial_resources = get_chart_resources(cluster, namespace)
    assert len(initial_resources) == len(RESOURCE_KINDS.split(","))
    wait_until(lambda: count_pods_by_component(cluster, namespace) == {"server": 1, "training": 1})

    # Simulate the autoscaler. An upgrade must preserve this replica count.
    cluster.run_kubectl(
        "scale",
        "deployment",
        initial_resources["Deployment"]["metadata"]["name"],
        "--replicas=4",
        namespace_option,
    )
    cluster.run_helm(
        "upgrade",
        release_name,
        CHART_DIRECTORY,
        namespace_option,
        "--set=training.command=tune",
        values=ALL_FEATURES_VALUES,
    )
    upgraded_resources = get_chart_resources(cluster, namespace)
    assert upgraded_resources["Deployment"]["spec"]["replicas"] == 4
    assert (
        upgraded_resources["Deployment"]["spec"]["template"]
        == initial_resources["Deployment"]["spec"]["template"]
    )
    assert get_pod_template(upgraded_resources["Job"])["spec"]["initContainers"][-1]["args"][0] == "tune"

    cluster.run_helm(
        "upgrade",
        release_name,
        CHART_DIRECTORY,
        namespace_option,
        "--reuse-values",
        "--set=podAnnotations.note=new",
    )
    assert (
        get_chart_resources(cluster, namespace)["Job"]["metadata"]["uid"]
        == upgraded_resources["Job"]["metadata"]["uid"]
    )

    cluster.run_helm("rollback", release_name, "1", namespace_option)
    assert (
        get_chart_resources(cluster, namespace)["Job"]["metadata"]["name"]
        == initial_resources["Job"]["metadata"]["name"]
    )

    cluster.run_helm("uninstall", release_name, namespace_option)
    assert set(get_chart_resources(cluster, namespace)) == {"PersistentVolumeClaim"}
    wait_until(lambda: not count_pods_by_component(cluster, namespace))


def test_suspended_job_is_not_started_by_upgrade_or_by_unsuspending(cluster):
    namespace = cluster.create_restricted_namespace("suspend")

    def upgrade_release(**training):
        values = {"model": {"store": "s3://models"}, "training": TRAINING_VALUES | training}
        cluster.run_helm(
            "upgrade", "--install", "m", CHART_DIRECTORY, f"--namespace={namespace}", values=values
        )
        return get_chart_resources(cluster, namespace)["Job"]

    upgrade_release()
    wait_until(lambda: count_pods_by_component(cluster, namespace)["training"] == 1)
    upgrade_release(suspend=True)
    wait_until(lambda: count_pods_by_component(cluster, namespace)["training"] == 0)
    assert upgrade_release(suspend=True, command="tune")["spec"]["suspend"]
    job = upgrade_release(command="tune")
    assert job["spec"]["suspend"]
    cluster.run_kubectl(
        "patch",
        "job",
        job["metadata"]["name"],
        f"--namespace={namespace}",
        "-p",
        '{"spec":{"suspend":false}}',
    )
    assert not upgrade_release(command="tune")["spec"]["suspend"]
    wait_until(lambda: count_pods_by_component(cluster, namespace)["training"] == 1)


def test_all_pods_meet_restricted_pod_security_standard(cluster):
    cluster.create_restricted_namespace("ml")
    for values in (
        {},
        ALL_FEATURES_VALUES,
        {"model": {"existingSecret": "m"}},
        {"model": {"store": "s3://models"}, "training": TRAINING_VALUES},
        {"model": {"initContainer": {"image": "i"}}},
    ):
        cluster.run_kubectl(*DRY_RUN_ARGUMENTS, manifests=render_chart(values).values())

    privileged_manifests = render_chart({"securityContext": {"allowPrivilegeEscalation": True}})
    result = cluster.run_kubectl(
        *DRY_RUN_ARGUMENTS, manifests=[privileged_manifests["Deployment"]], check=False
    )
    assert result.returncode != 0
    assert "PodSecurity" in result.stderr


def test_release_notes_commands_return_prediction_and_history(cluster, node, release):
    find_tool("curl"), find_tool("jq")
    namespace_option = f"--namespace={cluster.create_restricted_namespace('notes')}"
    cluster.run_kubectl(
        "create", "secret", "generic", "key", f"--from-literal=api.key={release.key}", namespace_option
    )
    notes = cluster.run_helm(
        "install", "churn", CHART_DIRECTORY, namespace_option, values=ALL_FEATURES_VALUES
    )
    lines = [line for line in notes.splitlines() if line.strip().startswith(("KEY=", "curl"))]
    script = "\n".join(lines).replace("http://127.0.0.1:8000", release.url)
    response = json.loads(run_process(["sh", "-ec", script], cluster.env).stdout)
    assert response["predictions"][0] in ("Adelie", "Chinstrap", "Gentoo")

    function_definition, history_command, _ = (line for line in notes.splitlines() if "in_cluster" in line)
    dry_run_definition = function_definition.replace(
        "--rm -i", "--dry-run=server --warnings-as-errors --output=json"
    )
    cli_pod = json.loads(
        run_process(["sh", "-ec", f"{dry_run_definition}\n{history_command}"], cluster.env).stdout
    )
    assert response["version"] in node.run(cli_pod).stdout
