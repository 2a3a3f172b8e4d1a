"""Contents of the container images. `make image` builds them and checks that serving needs no compilation."""

import platform
import re
import sys

import pytest
from llvmlite.binding import get_host_cpu_features

from deploy.processes import REPOSITORY_ROOT, build_environment, run_process
from margrave.jit.cpu_targets import CPU_TARGETS, select_target

HASWELL_FEATURES = (
    "cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave aes"
)


@pytest.mark.parametrize(
    ("machine", "features", "expected"),
    [
        ("x86_64", f"{HASWELL_FEATURES} avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni", "x86-64-v4"),
        ("x86_64", f"{HASWELL_FEATURES} avx512f avx512cd", "x86-64-v3"),
        ("x86_64", HASWELL_FEATURES.replace("fma", ""), None),
        ("aarch64", "neon fp-armv8 lse", "generic"),
        ("riscv64", "", None),
    ],
)
def test_cpu_target_requires_all_its_features(machine, features, expected):
    target = select_target(machine, features.split())
    assert (target and target.cpu) == expected


def test_precompiled_target_is_used_only_if_present_and_not_overridden(tmp_path):
    def get_selected_cpu_name(**variables):
        script = "import margrave.jit.cpu_targets as t, os; t.activate_precompiled_target(); "
        script += "print(os.environ.get('NUMBA_CPU_NAME'))"
        return run_process(
            [sys.executable, "-c", script], build_environment(MARGRAVE_COMPILED=tmp_path, **variables)
        ).stdout.strip()

    best_target = select_target(
        platform.machine(), [name for name, is_supported in get_host_cpu_features().items() if is_supported]
    )
    if best_target is None:
        pytest.skip("this CPU supports no precompiled target")
    assert get_selected_cpu_name() == "None"
    for target in CPU_TARGETS[platform.machine()]:
        (tmp_path / target.cpu).mkdir(exist_ok=True)
    assert get_selected_cpu_name() == best_target.cpu
    assert get_selected_cpu_name(NUMBA_CPU_NAME="mine") == "mine"


def test_serving_commands_run_without_excluded_packages(tmp_path):
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    excluded_packages = re.search(r"grep -Ev '\^\((.*?)\)", dockerfile)[1].split("|")
    modules = [{"scikit-learn": "sklearn"}.get(name, name) for name in excluded_packages]
    model, store = str(REPOSITORY_ROOT / "tests/model/format_1/classify.margrave"), str(tmp_path)
    script = f"""
import sys
sys.modules.update(dict.fromkeys({modules}))
import margrave.cli.precompiling, margrave.cli.rollback, margrave_service.server
from margrave.cli import main
sys.exit(main(["inspect", {model!r}]) or main(["publish", {model!r}, {store!r}]) or main(["history", {store!r}]))
"""
    assert "live" in run_process([sys.executable, "-c", script]).stdout
