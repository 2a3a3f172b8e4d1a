"""`make image`: build both of the Dockerfile's images with buildah, then train, publish and serve in them.

Without --base it needs no image registry: it builds on a minimal Debian made by debootstrap, with
conda-forge's Python. Run it as root.
"""

import argparse
import json
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil

from deploy.processes import REPOSITORY_ROOT, find_free_port, get, post, start_process, wait_until

PENGUINS = REPOSITORY_ROOT / "solver/margrave/cli/demo/penguins.csv"
BUILD_TOOLS = ("cc", "gcc", "g++", "make", "git", "pytest", "hatchling")
TRAINING_COMMANDS = {
    "species": ("train", "--target=species", "--probability"),
    "tuned": ("tune", "--target=species", "--kernel=laplacian"),
    "mass": ("train", "--target=body_mass_g", "--task=regress", "--kernel=linear"),
}


class Buildah:
    """Runs buildah with private storage and without a container runtime."""

    def __init__(self, storage_directory):
        self.command = [
            "buildah",
            "--root",
            storage_directory / "root",
            "--runroot",
            storage_directory / "run",
            "--storage-driver=vfs",
        ]

    def __call__(self, *arguments):
        result = subprocess.run([*self.command, *arguments], check=True, stdout=subprocess.PIPE, text=True)
        return result.stdout.strip()


def build_base_image(buildah):
    """Build a minimal Debian image with conda-forge's Python, and return its tag."""
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    packages = "--include=ca-certificates"
    subprocess.run(
        ["debootstrap", "--variant=minbase", packages, "bookworm", root],
        check=True,
        stdout=subprocess.DEVNULL,
    )
    prefixes = f"--prefix={root}/usr/local/python", "--relocate-prefix=/usr/local/python"
    channel = "--override-channels", "--channel=conda-forge"
    subprocess.run(["micromamba", "create", "-qy", "--copy", *prefixes, *channel, "python=3.15"], check=True)
    (root / "usr/local/bin/python3").symlink_to("../python/bin/python3")
    for unused_directory in (
        "var/cache/apt",
        "var/lib/apt/lists",
        "usr/share/doc",
        "usr/share/locale",
        "usr/share/man",
    ):
        shutil.rmtree(root / unused_directory)
    # Give pip the host's CA bundle, which it needs behind a TLS proxy.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/certs/ca-certificates.crt")
    buildah("commit", "--quiet", "--rm", container, "localhost/minimal-base")
    return "localhost/minimal-base"


class Container:
    """Runs an image's entry point as the image's user, listening on loopback."""

    def __init__(self, buildah, image):
        self.config = json.loads(buildah("inspect", "--type=image", image))["OCIv1"]["config"]
        self._buildah, self._name, self._port = buildah, buildah("from", image), find_free_port()
        self.root, self.url = Path(buildah("mount", self._name)), f"http://127.0.0.1:{self._port}"

    def build_command(self, *arguments, **variables):
        variables |= {"MARGRAVE_HOST": "127.0.0.1", "MARGRAVE_PORT": self._port}
        options = [f"--env={name}={value}" for name, value in variables.items()]
        run_command = [*self._buildah.command, "run", "--isolation=chroot", *options, self._name, "--"]
        return [*run_command, *self.config["Entrypoint"], *arguments]

    def run(self, *arguments):
        subprocess.run(self.build_command(*arguments), check=True, stdout=subprocess.DEVNULL)

    def serve(self, *arguments, **variables):
        """Start the server. Return each model's decision for its example row, and whether JIT compilation ran."""
        with start_process(self.build_command(*arguments, **variables), os.environ) as process:
            wait_until(lambda: get(f"{self.url}/readyz").is_success, process)
            [server] = [
                child for child in psutil.Process(process.pid).children(True) if child.name() == "margrave"
            ]
            cpu_seconds = sum(server.cpu_times()[:2])
            decisions = {}
            for name in (model["name"] for model in get(f"{self.url}/models").json()["models"]):
                route = f"{self.url}/models/{name}"
                request = {"instances": [get(f"{route}/model").json()["example"]] * 100}
                for operation in "predict", "explain", "decision":
                    response = post(f"{route}/{operation}", json=request).raise_for_status()
                decisions[name] = response.json()["decisions"][0]
            get(f"{self.url}/metrics").raise_for_status()
            assert server.uids().effective != 0, "the server runs as root"
            server.terminate()
            assert process.wait(30) == 0, "SIGTERM did not end the server cleanly"
            has_compiled = "compiling" in process.log.read_text()
        print(
            *arguments, *variables, f"was ready after {cpu_seconds:.1f} CPU seconds; compiled: {has_compiled}"
        )
        return decisions, has_compiled

    def check_contents(self):
        user_id = int(self.config["User"].partition(":")[0])
        written_directories = {
            path.relative_to(self.root).parts[0]
            for path in self.root.rglob("*")
            if path.lstat().st_uid == user_id
        }
        assert written_directories == {"tmp"}, (
            f"a read-only root filesystem would fail: the container wrote to {written_directories}"
        )
        path_directories = dict(entry.split("=", 1) for entry in self.config["Env"])["PATH"].split(":")
        installed_tools = [
            tool
            for tool in BUILD_TOOLS
            for directory in path_directories
            if os.path.lexists(f"{self.root}{directory}/{tool}")
        ]
        assert not installed_tools, f"the image contains build tools: {installed_tools}"


def check_images(full_container, serving_container):
    shutil.copy(PENGUINS, full_container.root / "tmp")
    full_container.serve(*full_container.config["Cmd"])
    for name, (command, *options) in TRAINING_COMMANDS.items():
        full_container.run(
            command, "penguins.csv", *options, "-o", f"{name}.margrave", "--report=report.html"
        )
        shutil.copy(full_container.root / f"tmp/{name}.margrave", serving_container.root / "tmp")
        for container in full_container, serving_container:
            container.run("publish", f"{name}.margrave", "store")

    # Simulate a CPU that matches no precompiled target.
    expected, _ = serving_container.serve("serve", "store", MARGRAVE_COMPILED="")
    for container in full_container, serving_container:
        shutil.rmtree(container.root / "tmp/numba")
        decisions, has_compiled = container.serve("serve", "store")
        assert not has_compiled, "the code compiled for the image does not cover these models"
        for name in TRAINING_COMMANDS:
            np.testing.assert_allclose(decisions[name], expected[name], rtol=1e-9)
        container.check_contents()


def measure_image_size_mb(buildah, image):
    container = buildah("from", image)
    usage = subprocess.check_output(["du", "--summarize", "--bytes", buildah("mount", container)])
    buildah("rm", container)
    return int(usage.split()[0]) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", help="the base image; by default, a minimal Debian is built")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="margrave-image-") as temporary_directory:
        # The image's non-root user must be able to traverse this directory to reach the container root.
        Path(temporary_directory).chmod(0o755)
        buildah = Buildah(Path(temporary_directory))
        base = options.base or build_base_image(buildah)
        images = {"localhost/margrave": [], "localhost/margrave-serving": ["--target=serving"]}
        for image, target in images.items():
            build_options = [f"--build-arg=BASE={base}", f"--tag={image}", *target]
            buildah("build", "--quiet", "--isolation=chroot", *build_options, REPOSITORY_ROOT)
        check_images(*(Container(buildah, image) for image in images))
        print(f"{base} is {measure_image_size_mb(buildah, base):.0f} MB.")
        for index, image in enumerate(images):
            archive = Path(temporary_directory) / f"{index}.tar"
            buildah("push", "--quiet", image, f"oci-archive:{archive}")
            size_mb, compressed_mb = measure_image_size_mb(buildah, image), archive.stat().st_size / 1e6
            print(f"{image} is {size_mb:.0f} MB; compressed, {compressed_mb:.0f} MB.")


if __name__ == "__main__":
    main()
