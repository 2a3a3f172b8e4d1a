"""The chart's commands, environments and probes, executed as local processes."""

import json
import shutil

import pytest

from deploy.chart import ALL_FEATURES_VALUES, get_pod_template, render_chart
from deploy.processes import get, post, wait_until
from stopped_clock.clock import ManualClock

pytestmark = pytest.mark.deployment


def render_with_training(**overrides):
    return render_chart(ALL_FEATURES_VALUES | {"training": ALL_FEATURES_VALUES["training"] | overrides})


def is_non_retryable(job, result):
    """Return whether the pod failure policy of `job` fails it on `result` without a retry."""
    rules = [
        rule["onExitCodes"]
        for rule in job["spec"]["podFailurePolicy"]["rules"]
        if rule["action"] == "FailJob"
    ]
    return any(
        rule["containerName"] == result.container and result.returncode in rule["values"] for rule in rules
    )


def get_served_version(release):
    return release.client.get("/model").json()["version"]


def test_defaults_serve_the_demo_and_pass_helm_test(node):
    manifests = render_chart({})
    with node.serve(manifests) as pod:
        assert pod.probe("readiness")
        assert pod.probe("liveness")
        assert json.loads(node.run(manifests["Pod"]).stdout)["model"] == "penguins"
        assert '"threads":1' in pod.log.read_text()


def test_helm_test_sends_api_key_and_fails_without_it(node, release):
    manifests = render_chart(ALL_FEATURES_VALUES | {"apiKey": {"allowAnonymous": True}})
    assert json.loads(node.run(release.manifests["Pod"]).stdout)["version"] == get_served_version(release)
    unauthenticated_result = node.run(manifests["Pod"])
    assert unauthenticated_result.returncode == 1
    assert "401" in unauthenticated_result.stderr


def test_scheduled_tuning_replaces_model(node, release):
    previous_version = get_served_version(release)
    tune_arguments = ["--target", "species", "--probability", "-C", "1,3", "--gamma", 0.1, "--folds", 2]
    result = node.run(render_with_training(command="tune", args=tune_arguments)["CronJob"])
    assert result.returncode == 0, result.stderr
    wait_until(lambda: get_served_version(release) != previous_version, release)


@pytest.mark.parametrize(
    ("overrides", "exit_code"),
    [
        ({"args": ["--target", "absent"]}, 2),
        ({"args": ["--target", "species", "--max-time", 1e-9]}, 3),
        ({"data": "/export/subsample.csv", "publish": {}}, 4),
    ],
    ids=["bad input", "not converged", "rejected"],
)
def test_failed_job_is_not_retried_and_preserves_model(node, release, penguins_csv, overrides, exit_code):
    (node.get_volume_directory("export") / "subsample.csv").write_text(
        "\n".join(penguins_csv.read_text().splitlines()[::8])
    )
    job = render_with_training(**overrides)["Job"]
    model_directory = node.get_volume_directory("churn-margrave-models")
    original_contents = {path: path.read_bytes() for path in model_directory.rglob("*.margrave")}
    result = node.run(job)
    assert result.returncode == exit_code, result.stderr
    assert is_non_retryable(job, result)
    assert {path: path.read_bytes() for path in model_directory.rglob("*.margrave")} == original_contents
    assert release.probe("readiness")


@pytest.mark.parametrize(
    "model",
    [
        {"existingSecret": "stored", "file": "churn.margrave"},
        {
            "initContainer": {
                "image": "fetch",
                "command": ["cp", "/bucket/churn.margrave", "/models"],
                "volumeMounts": [{"name": "bucket", "mountPath": "/bucket"}],
            }
        },
    ],
    ids=["secret", "init container"],
)
def test_pod_serves_model_source_then_drains(node, release, model, tmp_path):
    shutil.copy(
        node.get_volume_directory("churn-margrave-models") / "churn.margrave",
        node.get_volume_directory("stored"),
    )
    bucket = {"name": "bucket", "configMap": {"name": "stored"}}
    manifests = render_chart({"model": model, "extraVolumes": [bucket], "server": {"drainDelay": 2}}, "other")
    clock = ManualClock(tmp_path)
    with node.serve(manifests, **clock.environment) as pod:
        request = {"instances": [get(f"{pod.url}/model").json()["example"]]}
        pod.terminate()
        wait_until(lambda: not pod.probe("readiness"), pod)
        assert pod.probe("liveness")
        assert post(f"{pod.url}/predict", json=request).json()["version"] == get_served_version(release)
        assert get_pod_template(manifests["Deployment"])["spec"]["terminationGracePeriodSeconds"] > 2
        clock.advance_until(lambda: pod.poll() is not None, step=1)
        assert pod.returncode == 0
