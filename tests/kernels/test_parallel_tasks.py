"""Worker threads do not compile code, which could outlive the fit."""

import subprocess
import sys

_FIT_WITH_STUB_POOL_SCRIPT = """
import numpy as np, margrave
from types import SimpleNamespace
from margrave.kernels.tiles import parallel_tasks

stub_pool = SimpleNamespace(submit=lambda *_: print(len(parallel_tasks._run_worker.signatures)))
parallel_tasks.get_thread_pool = lambda: stub_pool
rows = np.random.default_rng(0).normal(size=(6000, 10))
margrave.train(rows, rows[:, 0] * rows[:, 1] > 0, threads=2)
"""


def test_worker_function_is_compiled_before_submission():
    command = [sys.executable, "-c", _FIT_WITH_STUB_POOL_SCRIPT]
    assert set(subprocess.check_output(command, text=True).split()) == {"1"}
