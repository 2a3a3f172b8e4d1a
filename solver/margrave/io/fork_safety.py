"""Detect a forked process in which polars would deadlock, because its thread pool does not survive fork."""

import multiprocessing
import os
import threading
from functools import cache

import polars as pl

from margrave.errors import InputError

_IMPORT_PID = os.getpid()
# A fork is not always detectable. A process with no sign of one is more likely under load than deadlocked, so
# it has the longer timeout.
_FORKED_TIMEOUT_SECONDS, _DEFAULT_TIMEOUT_SECONDS = 1.5, 30.0


def _run_probe_query() -> None:
    pl.read_csv(b"a\nb\n").lazy().unique().collect()


@cache
def _probe_thread_pool(pid: int) -> threading.Thread:
    """Run a polars query in a thread, once per `pid`. The thread is still alive if the query timed out."""
    probe_thread = threading.Thread(target=_run_probe_query, daemon=True)
    probe_thread.start()
    is_forked_worker = (
        multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork"
    )
    probe_thread.join(
        _FORKED_TIMEOUT_SECONDS if pid != _IMPORT_PID or is_forked_worker else _DEFAULT_TIMEOUT_SECONDS
    )
    return probe_thread


def check_polars_thread_pool() -> None:
    """Raise InputError if polars' thread pool is unusable.

    Call before reading a file or processing strings. Numeric frames do not use the pool.
    """
    if _probe_thread_pool(os.getpid()).is_alive():
        raise InputError(
            "This process was forked from one that had used polars, so it cannot read files or string columns. "
            "Start it with multiprocessing.get_context('spawn'), or pass arrays or lists of rows."
        )
