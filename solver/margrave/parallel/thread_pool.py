"""The shared thread pool. Compiled code is serial and releases the GIL, so Python threads run in parallel."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba
import numpy as np

from margrave.jit.simd import get_dtype_lane_count, round_up

# With less work than this per thread, the dispatch overhead exceeds the saving.
MIN_SECONDS_PER_THREAD = 2e-4
_CHUNK_BYTES, _CHUNK_SECONDS = 1 << 21, 0.1


@cache
def count_usable_cores() -> int:
    """Count the cores allowed by affinity, the cgroup quota and NUMBA_NUM_THREADS (set in joblib workers)."""
    import joblib

    return min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


@cache
def get_thread_pool() -> ThreadPoolExecutor:
    # Threads start on demand; callers decide how many they use.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="margrave")


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=get_thread_pool.cache_clear)


def choose_thread_count(work_seconds: float, max_threads: int | None) -> int:
    """Return the thread count for `work_seconds` of CPU time, at most `max_threads` (None: all cores)."""
    useful_count = int(work_seconds / MIN_SECONDS_PER_THREAD)
    return 1 if useful_count < 2 else min(useful_count, max_threads or count_usable_cores())


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], thread_count: int
) -> list[Result]:
    """Map `function` over `items`, starting them in order.

    The calling thread also runs items, so calls can nest. After an exception no further item starts.
    """
    if thread_count == 1 or len(items) <= 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending_items = list(enumerate(items))[::-1]

    def drain_queue() -> None:
        try:
            while True:
                try:
                    index, item = pending_items.pop()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            pending_items.clear()

    futures = [get_thread_pool().submit(drain_queue) for _ in range(min(thread_count, len(items)) - 1)]
    drain_queue()
    started_futures = [future for future in futures if not future.cancel()]
    for future in wait(started_futures).done:
        future.result()
    return results


def split_range(count: int, chunk_size: int) -> list[slice]:
    """Split range(count) into consecutive slices of at most `chunk_size`."""
    return [slice(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


def plan_chunks(
    row_count: int, row_seconds: float, row_bytes: int, strip_rows: int, max_threads: int | None
) -> tuple[list[slice], int]:
    """Return equal slices of the rows, each a multiple of the lane count, and the thread count to use.

    A chunk is small enough to fit in the CPU cache and to keep Ctrl-C responsive, but the cache limit never
    reduces it below `strip_rows`.
    """
    thread_count = choose_thread_count(row_count * row_seconds, max_threads)
    lane_count = get_dtype_lane_count(np.float32)
    max_chunk_rows = min(
        max(_CHUNK_BYTES // row_bytes, 4 * lane_count, strip_rows),
        int(_CHUNK_SECONDS / (row_seconds + 1e-12)),
    )
    chunk_count = round_up(
        -(-row_count // max(max_chunk_rows // lane_count * lane_count, lane_count)), thread_count
    )
    return split_range(row_count, round_up(-(-row_count // chunk_count), lane_count)), thread_count
