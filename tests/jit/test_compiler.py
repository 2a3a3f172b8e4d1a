"""The on-disk cache of compiled code."""

import os
import subprocess
import sys

_SCRIPT = """
import numpy as np
from margrave.smo.problem import compute_kkt_gap
beta, lower, upper = np.zeros(2), -np.ones(2), np.ones(2)
print(compute_kkt_gap(beta, lower, upper, np.zeros(2, np.uint8), np.array([3.0, 1.0]), np.empty((3, 1))))
print(sum(compute_kkt_gap.stats.cache_hits.values()))
"""


def test_truncated_cache_file_is_recompiled(tmp_path):
    def run_script():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", _SCRIPT], env=environment, text=True).split()

    assert run_script() == ["2.0", "0"]
    (cache_file,) = tmp_path.rglob("*.nbc")
    cache_file.write_bytes(cache_file.read_bytes()[:-100])
    assert run_script() == ["2.0", "0"]
    assert run_script() == ["2.0", "1"]
