"""`python -m margrave.cli.precompiling DIRECTORY`: compile the serving code for each CPU target."""

import os
import pickle
import platform
import subprocess
import sys
from importlib import import_module

from numba.core.dispatcher import Dispatcher

from margrave.cli import warmup
from margrave.jit.cpu_targets import CPU_TARGETS
from margrave.parallel.compilation import SCORING_WORKLOADS


def _collect_signatures() -> bytes:
    """Return the pickled (module, name, signatures) of every JIT function that serving calls.

    They are found by running the scoring workloads, which is possible only for the host CPU.
    """
    for name in SCORING_WORKLOADS:
        getattr(warmup, name)()
    modules = {name: module for name, module in sys.modules.items() if name.startswith("margrave.")}
    return pickle.dumps(
        [
            (module, name, function.signatures)
            for module in modules
            for name, function in vars(modules[module]).items()
            if isinstance(function, Dispatcher) and not function.targetoptions.get("no_cpython_wrapper")
        ]
    )


def compile_signatures() -> None:
    for module, name, signatures in pickle.load(sys.stdin.buffer):
        for signature in signatures:
            getattr(import_module(module), name).compile(signature)


def compile_all_targets(cache_directory: str) -> None:
    """Compile for every CPU target of this architecture, even those that the host cannot run."""
    signatures = _collect_signatures()
    code = "from margrave.cli.precompiling import compile_signatures; compile_signatures()"
    for target in CPU_TARGETS.get(platform.machine(), ()):
        command = [sys.executable, "-P", "-c", code]
        subprocess.run(
            command, input=signatures, env=os.environ | target.build_environment(cache_directory), check=True
        )


if __name__ == "__main__":
    compile_all_targets(sys.argv[1])
