"""A real S3 server on loopback. Clients get an explicit endpoint and keys, so they contact no other host."""

import os
from contextlib import contextmanager

from deploy.processes import build_environment, find_free_port, find_tool, get, start_process, wait_until

BUCKET = "models"


def build_client_variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    }


@contextmanager
def start_s3_server(directory):
    """Yield the server process. Its `variables` attribute holds the environment variables for clients."""
    port = find_free_port()
    variables = build_client_variables(port)
    (directory / "drive" / BUCKET).mkdir(parents=True)
    server_env = build_environment(
        HOME=directory,
        MINIO_ROOT_USER=variables["AWS_ACCESS_KEY_ID"],
        MINIO_ROOT_PASSWORD=variables["AWS_SECRET_ACCESS_KEY"],
        MINIO_UPDATE="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_BROWSER="off",
    )
    command = [find_tool("minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}", directory / "drive"]
    with start_process(command, server_env) as server:
        health_url = f"{variables['AWS_ENDPOINT_URL']}/minio/health/cluster"
        wait_until(lambda: get(health_url).is_success, server)
        server.variables = variables
        yield server


def configure_s3_clients(server, monkeypatch):
    """Make this process's S3 clients use `server`, overriding any AWS or proxy environment variables."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
