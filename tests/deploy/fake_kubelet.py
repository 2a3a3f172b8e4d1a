"""A fake kubelet that runs a rendered pod's containers as local processes.

Commands, arguments, environment and probes come from the manifest. Only the address, the port and the volume
mount paths are replaced.
"""

import math
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

from deploy.chart import get_pod_template
from deploy.processes import build_environment, find_free_port, get, run_process, start_process, wait_until


class FakeNode:
    def __init__(self, directory, secrets):
        self._directory, self.secrets = directory, secrets
        self._service_urls = {}

    def get_volume_directory(self, name):
        """Return the directory that backs the claim, Secret or ConfigMap `name`, creating it if necessary."""
        directory = self._directory / name
        directory.mkdir(exist_ok=True)
        return directory

    def run(self, manifest):
        """Run a pod to completion. Return the result of the last container run, with its name in `container`."""
        spec = get_pod_template(manifest)["spec"]
        volume_directories = self._resolve_volumes(spec)
        for container in spec.get("initContainers", []) + spec["containers"]:
            result = run_process(*self._build_command_and_env(container, volume_directories), check=False)
            result.container = container["name"]
            if result.returncode:
                break
        return result

    @contextmanager
    def serve(self, manifests, **variables):
        """Start the Deployment's pod behind the Service, and wait for its startup probe."""
        spec, service = get_pod_template(manifests["Deployment"])["spec"], manifests["Service"]
        [container, *_sidecars], [service_port] = spec["containers"], service["spec"]["ports"]
        volume_directories = self._resolve_volumes(spec)
        for init_container in spec.get("initContainers", []):
            run_process(*self._build_command_and_env(init_container, volume_directories))
        command, env = self._build_command_and_env(container, volume_directories)
        env |= variables
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        assert env["MARGRAVE_HOST"] == "0.0.0.0"
        assert int(env["MARGRAVE_PORT"]) == ports[service_port["targetPort"]]
        port = find_free_port()
        url = f"http://127.0.0.1:{port}"
        self._service_urls[f"http://{service['metadata']['name']}:{service_port['port']}"] = url

        def run_probe(kind):
            request = container[f"{kind}Probe"]["httpGet"]
            assert request["port"] == service_port["targetPort"]
            return get(url + request["path"]).is_success

        with start_process(
            command, env | {"MARGRAVE_HOST": "127.0.0.1", "MARGRAVE_PORT": str(port)}
        ) as process:
            process.url, process.probe = url, run_probe
            wait_until(lambda: run_probe("startup"), process)
            yield process

    def _resolve_volumes(self, spec):
        return {volume["name"]: self._resolve_volume(volume) for volume in spec.get("volumes", [])}

    def _resolve_volume(self, volume):
        match volume:
            case {"emptyDir": _}:
                return Path(tempfile.mkdtemp(dir=self._directory))
            case (
                {"persistentVolumeClaim": {"claimName": name}}
                | {"secret": {"secretName": name}}
                | {"configMap": {"name": name}}
            ):
                return self.get_volume_directory(name)
        raise NotImplementedError(volume)

    def _build_command_and_env(self, container, volume_directories):
        mounts = {
            mount["mountPath"]: volume_directories[mount["name"]]
            for mount in container.get("volumeMounts", [])
        }

        def localize_argument(argument):
            argument = self._service_urls.get(argument, argument)
            assert not argument.startswith("http://") or argument in self._service_urls.values(), (
                f"no Service has the URL {argument}"
            )
            return re.sub(r"^/\w+", lambda mount_match: str(mounts[mount_match[0]]), argument)

        env = {}
        for source in container.get("envFrom", []):
            env |= self.secrets[source["secretRef"]["name"]]
        env |= {
            entry["name"]: self._resolve_env_value(entry, container) for entry in container.get("env") or []
        }
        command = [*map(localize_argument, container["command"] + container.get("args", []))]
        return command, build_environment(**env)

    def _resolve_env_value(self, entry, container):
        match entry:
            case {"value": str(value)}:
                return value
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.secrets[name][key]
            case {"valueFrom": {"resourceFieldRef": {"resource": "limits.cpu" | "requests.cpu" as field}}}:
                cpu = str(container["resources"][field.removesuffix(".cpu")]["cpu"])
                return math.ceil(float(cpu.replace("m", "e-3")))
        raise NotImplementedError(entry)
