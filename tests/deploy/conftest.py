import shutil
from importlib.resources import files

import httpx
import pytest

from deploy.chart import ALL_FEATURES_VALUES, render_chart
from deploy.cluster import start_control_plane
from deploy.fake_kubelet import FakeNode
from deploy.processes import HTTP_CLIENT_OPTIONS, wait_until

API_KEY = "open-sesame"


@pytest.fixture(scope="session")
def penguins_csv():
    return files("margrave.cli.demo") / "penguins.csv"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_control_plane(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def node(tmp_path_factory, penguins_csv):
    node = FakeNode(
        tmp_path_factory.mktemp("node"), {"key": {"api.key": f"{API_KEY}\n"}, "settings": {"TZ": "UTC"}}
    )
    shutil.copy(penguins_csv, node.get_volume_directory("export") / "churn.csv")
    return node


@pytest.fixture(scope="session")
def release(node):
    """A pod of the chart with every option enabled, serving the model trained by the chart's Job."""
    manifests = render_chart(ALL_FEATURES_VALUES)
    with node.serve(manifests) as pod, httpx.Client(base_url=pod.url, **HTTP_CLIENT_OPTIONS) as client:
        assert pod.probe("liveness")
        assert not pod.probe("readiness")
        training_result = node.run(manifests["Job"])
        assert training_result.returncode == 0, training_result.stderr
        wait_until(lambda: pod.probe("readiness"), pod)
        client.headers["authorization"] = f"Bearer {API_KEY}"
        pod.manifests, pod.client, pod.key = manifests, client, API_KEY
        yield pod
