"""CPU targets for which the serving code is precompiled, so that a container starts without compiling.

`cli/precompiling.py` compiles into a directory, and MARGRAVE_COMPILED=DIRECTORY makes a server use it.
numba reads its target at import, so `activate_precompiled_target` must run before that.
"""

import os
import platform
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


class CpuTarget(NamedTuple):
    cpu: str
    features: str  # every feature the code may use, including those implied by `cpu`

    def build_environment(self, directory: str) -> dict[str, str]:
        return {
            "NUMBA_CPU_NAME": self.cpu,
            "NUMBA_CPU_FEATURES": ",".join(f"+{feature}" for feature in self.features.split()),
            "NUMBA_CACHE_DIR": str(Path(directory, self.cpu)),
        }


_AVX2 = "cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl"
# By architecture, the fastest first.
CPU_TARGETS = {
    "x86_64": (
        CpuTarget("x86-64-v4", f"{_AVX512} avx512vnni"),
        CpuTarget("x86-64-v4", _AVX512),
        CpuTarget("x86-64-v3", _AVX2),
    ),
    "aarch64": (CpuTarget("generic", "neon fp-armv8"),),
}


def select_target(machine: str, features: Collection[str]) -> CpuTarget | None:
    return next(
        (target for target in CPU_TARGETS.get(machine, ()) if set(target.features.split()) <= set(features)),
        None,
    )


def activate_precompiled_target() -> None:
    """Point numba at the precompiled code for this CPU, unless there is none or the user set a target."""
    directory = os.environ.get("MARGRAVE_COMPILED")
    if (
        not directory
        or "numba" in sys.modules
        or {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"} & os.environ.keys()
    ):
        return
    from llvmlite.binding import get_host_cpu_features

    target = select_target(
        platform.machine(), [name for name, is_supported in get_host_cpu_features().items() if is_supported]
    )
    if target and Path(directory, target.cpu).is_dir():
        os.environ.update(target.build_environment(directory))
