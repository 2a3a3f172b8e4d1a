"""Measurement of elapsed time and peak memory."""

import math
import multiprocessing
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def time_call[Value](function: Callable[[], Value]) -> tuple[float, Value]:
    """Return the elapsed seconds and the result of `function()`."""
    start = time.perf_counter()
    value = function()
    return time.perf_counter() - start, value


def measure_min_time(
    function: Callable[[], object], budget_seconds: float, first_seconds: float = math.inf
) -> float:
    """Return the minimum time of the runs within `budget_seconds`. `first_seconds` is an earlier run."""
    min_seconds = total_seconds = time_call(function)[0] if first_seconds == math.inf else first_seconds
    while total_seconds + min_seconds < budget_seconds:
        seconds = time_call(function)[0]
        min_seconds, total_seconds = min(min_seconds, seconds), total_seconds + seconds
    return min_seconds


@contextmanager
def kill_on_timeout(seconds: float | None) -> Iterator[None]:
    """Terminate the process after `seconds`. SIGALRM's default action also works inside native code."""
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _list_proc_directories() -> list[Path]:
    return [Path("/proc/self"), *(Path(f"/proc/{child.pid}") for child in multiprocessing.active_children())]


def reset_peak_memory() -> None:
    with suppress(OSError):
        for directory in _list_proc_directories():
            (directory / "clear_refs").write_text("5")


def read_peak_memory() -> int | None:
    """Return the peak resident bytes of the process and its workers since the last reset. Linux only."""
    with suppress(OSError):
        statuses = "".join((directory / "status").read_text() for directory in _list_proc_directories())
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))
    return None
