"""The JIT warm-up routines that `margrave compile` runs."""

import subprocess
import sys

import psutil
import pytest

from margrave.parallel.compilation import ALL_WORKLOADS, SCORING_WORKLOADS, WarmupPool

# Runs every warm-up routine, then prints whether each Python-callable JIT function was compiled.
COMPILE_COVERAGE_SCRIPT = """
import importlib, pkgutil, margrave
from numba.core.dispatcher import Dispatcher
from margrave.parallel import compilation
from margrave.cli import warmup

for name in compilation.ALL_WORKLOADS:
    getattr(warmup, name)()
for module_info in pkgutil.walk_packages(margrave.__path__, "margrave."):
    if "@jit" in open(importlib.util.find_spec(module_info.name).origin, encoding="utf-8").read():
        for name, value in vars(importlib.import_module(module_info.name)).items():
            if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper"):
                print(name, bool(value.overloads))
"""


def run_script(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout


def test_warmup_compiles_every_jit_function():
    compiled_by_name = dict(map(str.split, run_script(COMPILE_COVERAGE_SCRIPT).splitlines()))
    assert compiled_by_name["run_rounds"] == "True"
    assert [name for name in compiled_by_name if compiled_by_name[name] == "False"] == []


def test_scoring_warmup_imports_no_training_dependencies():
    calls = "; ".join(f"warmup.{name}()" for name in SCORING_WORKLOADS)
    module_names = run_script(
        f"import sys; from margrave.cli import warmup; {calls}; print(*sys.modules)"
    ).split()
    assert "numba" in module_names
    assert not {"sklearn", "polars", "matplotlib"}.intersection(module_names)


def test_warmup_failure_is_raised_and_exit_terminates_workers():
    initial_children = set(psutil.Process().children())
    with (
        WarmupPool(["unknown_workload", *ALL_WORKLOADS], 2) as warmup,
        pytest.raises(RuntimeError, match="unknown_workload"),
    ):
        warmup.futures[0].result()
    assert set(psutil.Process().children()) <= initial_children
