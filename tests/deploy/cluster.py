"""A Kubernetes control plane on loopback. It has no node, so pods are created and admitted but never run."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager

from deploy.processes import (
    build_environment,
    find_free_port,
    find_tool,
    get,
    run_process,
    start_process,
    wait_until,
)

CONTROLLERS = "deployment,replicaset,job,serviceaccount,garbagecollector"


class Cluster:
    def __init__(self, env):
        self.env = env

    def run_helm(self, *arguments, values=None):
        values_options = [] if values is None else ["--values=-"]
        return run_process(
            [find_tool("helm"), *arguments, *values_options], self.env, stdin=json.dumps(values)
        ).stdout

    def run_kubectl(self, *arguments, manifests=(), check=True):
        manifest_list = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(manifests)})
        return run_process([find_tool("kubectl"), *arguments], self.env, stdin=manifest_list, check=check)

    def list_resources(self, namespace, kinds):
        result = self.run_kubectl("get", kinds, f"--namespace={namespace}", "--output=json")
        return json.loads(result.stdout)["items"]

    def create_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        self.run_kubectl("create", "--filename=-", manifests=[namespace])
        wait_until(lambda: self.list_resources(name, "serviceaccounts"))
        return name


def _build_monitoring_crd(kind):
    """Return a CustomResourceDefinition for a Prometheus operator `kind`, without field validation."""
    plural, open_schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": open_schema}}
            ],
        },
    }


@contextmanager
def start_control_plane(directory):
    etcd, api_server, controllers = map(find_tool, ("etcd", "kube-apiserver", "kube-controller-manager"))
    etcd_client_url = f"http://127.0.0.1:{find_free_port()}"
    etcd_peer_url = f"http://127.0.0.1:{find_free_port()}"
    port = find_free_port()
    url, token = f"https://127.0.0.1:{port}", secrets.token_hex()
    key_file, certificate_file, token_file, kubeconfig_file = (
        directory / name for name in ("key", "cert", "tokens", "kubeconfig")
    )
    # The same key serves TLS and signs service account tokens.
    openssl_arguments = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    run_process(
        [
            find_tool("openssl"),
            *openssl_arguments,
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-keyout",
            key_file,
            "-out",
            certificate_file,
        ]
    )
    token_file.write_text(f"{token},admin,admin,system:masters\n")
    kubeconfig = {
        "clusters": [
            {"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate_file)}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    kubeconfig_file.touch(0o600)
    kubeconfig_file.write_text(json.dumps(kubeconfig))
    etcd_options = {
        "data-dir": directory / "etcd",
        "listen-client-urls": etcd_client_url,
        "advertise-client-urls": etcd_client_url,
        "listen-peer-urls": etcd_peer_url,
        "initial-advertise-peer-urls": etcd_peer_url,
        "initial-cluster": f"default={etcd_peer_url}",
    }
    api_options = {
        "etcd-servers": etcd_client_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "tls-cert-file": certificate_file,
        "tls-private-key-file": key_file,
        "token-auth-file": token_file,
        "authorization-mode": "RBAC",
        "service-account-issuer": url,
        "service-account-key-file": key_file,
        "service-account-signing-key-file": key_file,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    controller_options = {
        "kubeconfig": kubeconfig_file,
        "secure-port": 0,
        "leader-elect": False,
        "controllers": CONTROLLERS,
    }

    with ExitStack() as stack:

        def start_component(program, options):
            return stack.enter_context(
                start_process([program, *(f"--{name}={value}" for name, value in options.items())])
            )

        start_component(etcd, etcd_options)
        process = start_component(api_server, api_options)
        ssl_context = ssl.create_default_context(cafile=certificate_file)
        auth_headers = {"authorization": f"Bearer {token}"}
        wait_until(lambda: get(f"{url}/readyz", headers=auth_headers, verify=ssl_context).is_success, process)
        cluster = Cluster(build_environment(KUBECONFIG=kubeconfig_file, HOME=directory))
        definitions = map(_build_monitoring_crd, ("ServiceMonitor", "PrometheusRule"))
        cluster.run_kubectl("create", "--filename=-", manifests=definitions)
        start_component(controllers, controller_options)
        yield cluster
