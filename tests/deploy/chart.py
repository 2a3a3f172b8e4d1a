"""Helpers that render the Helm chart."""

import json
import os
from pathlib import Path

import yaml

from deploy.processes import REPOSITORY_ROOT, build_environment, find_tool, run_process

CHART_DIRECTORY = REPOSITORY_ROOT / "helm"
ALL_FEATURES_VALUES = yaml.safe_load(Path(__file__).with_name("all_features.yaml").read_text())
TRAINING_VALUES = {"enabled": True, "data": "/data/d.csv", "dataClaim": "data", "output": "m.margrave"}


def run_helm_template(values, release="churn", check=True):
    command = [find_tool("helm"), "template", release, CHART_DIRECTORY, "--namespace=ml", "--values=-"]
    return run_process(
        command, build_environment(KUBECONFIG=os.devnull), stdin=json.dumps(values), check=check
    )


def render_chart(values, release="churn"):
    """Return the rendered manifests keyed by kind. The chart has at most one of each kind."""
    manifests = [
        manifest for manifest in yaml.safe_load_all(run_helm_template(values, release).stdout) if manifest
    ]
    by_kind = {manifest["kind"]: manifest for manifest in manifests}
    assert len(by_kind) == len(manifests)
    return by_kind


def get_pod_template(manifest):
    """Return the pod template (metadata and spec) of a workload, or `manifest` itself if it is a Pod."""
    if manifest["kind"] == "Pod":
        return manifest
    return manifest["spec"].get("jobTemplate", manifest)["spec"]["template"]
