"""Run tile tasks on several threads, in chunks taken from a work queue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
from numba import types

from margrave.arrays import Indices
from margrave.jit.compiler import as_int, call_address, jit, jit_internal, specialize
from margrave.kernels.tiles.tasks import TILE_ROWS, TileTask, run_task
from margrave.parallel import work_queue
from margrave.parallel.thread_pool import get_thread_pool
from margrave.parallel.work_queue import (
    NO_CHUNK,
    PAYLOAD_START,
    claim_chunk,
    finish_chunk,
    post_chunks,
)

_THREAD_COUNT, _ADDRESS, _TASK_INDEX, _ROW_COUNT, _FIRST_CACHED, _LANES_PER_CHUNK = range(
    PAYLOAD_START, PAYLOAD_START + 6
)
_CHUNKS_PER_THREAD = 12


@jit_internal
def _process_chunks(queue: Indices, tasks: tuple[TileTask, TileTask], worker_index: int) -> None:
    while True:
        chunk = claim_chunk(queue)
        if chunk == NO_CHUNK:
            return
        task = tasks[queue[_TASK_INDEX]]
        first_row, stop_row, first_lane, stop_lane = 0, queue[_ROW_COUNT], 0, queue[_LANES_PER_CHUNK]
        if len(task.sums):
            first_lane = chunk * queue[_LANES_PER_CHUNK]
            stop_lane = min(first_lane + queue[_LANES_PER_CHUNK], len(task.packed.row_indices))
        else:
            first_row, stop_row = chunk * TILE_ROWS, min((chunk + 1) * TILE_ROWS, stop_row)
        first_cached = min(queue[_FIRST_CACHED], stop_row)
        call_address(
            queue[_ADDRESS], (task, first_row, first_cached, stop_row, first_lane, stop_lane, worker_index)
        )
        finish_chunk(queue)


@jit_internal
def run_task_parallel(
    queue: Indices, tasks: tuple[TileTask, TileTask], task_index: int, row_count: int, first_cached: int
) -> None:
    """Run `tasks[task_index]` on `row_count` rows: a sum split by lanes, or a square matrix by rows."""
    task = tasks[task_index]
    chunk_count, lanes_per_chunk = -(-row_count // TILE_ROWS), row_count
    if len(task.sums):
        strip_count = len(task.packed.bucket_starts)
        strips_per_chunk = -(-strip_count // (_CHUNKS_PER_THREAD * queue[_THREAD_COUNT]))
        chunk_count = -(-strip_count // strips_per_chunk)
        lanes_per_chunk = strips_per_chunk * task.packed.strip_lanes
    queue[_TASK_INDEX] = task_index
    queue[_LANES_PER_CHUNK] = lanes_per_chunk
    queue[_ROW_COUNT] = row_count
    queue[_FIRST_CACHED] = first_cached
    post_chunks(queue, chunk_count)
    _process_chunks(queue, tasks, as_int(0))
    work_queue.wait_for_chunks(queue)


@jit
def _run_worker(queue: Indices, tasks: tuple[TileTask, TileTask], worker_index: int) -> None:
    while work_queue.yield_and_check_open(queue):
        _process_chunks(queue, tasks, worker_index)


_address_by_dtype: dict[Any, int] = {}
_compiled_worker_dtypes: set[Any] = set()


def get_runner_address(task: TileTask) -> int:
    """Return the address of `run_task` compiled for the dtype of `task`, for `call_address`."""
    if task.values.dtype not in _address_by_dtype:
        signature = numba.typeof(task), *[types.int64] * 6
        run_task.compile(signature)  # type: ignore[attr-defined]
        compiled = run_task.overloads[signature]  # type: ignore[attr-defined]
        _address_by_dtype[task.values.dtype] = compiled.library.get_pointer_to_function(
            compiled.fndesc.llvm_func_name
        )
    return _address_by_dtype[task.values.dtype]


@contextmanager
def start_workers(tasks: tuple[TileTask, TileTask], thread_count: int) -> Iterator[Indices]:
    """Yield a queue for `run_task_parallel`, polled by `thread_count - 1` workers until exit."""
    queue = work_queue.create_queue(_LANES_PER_CHUNK)
    if thread_count > 1 and tasks[0].values.dtype not in _compiled_worker_dtypes:
        # Compile here: in a worker, compilation could outlast the fit and hold numba's lock across a fork.
        specialize(_run_worker, (queue, tasks, 0))
        _compiled_worker_dtypes.add(tasks[0].values.dtype)
    queue[_THREAD_COUNT], queue[_ADDRESS] = thread_count, get_runner_address(tasks[0])
    try:
        for worker_index in range(1, thread_count):
            get_thread_pool().submit(_run_worker, queue, tasks, worker_index)
        yield queue
    finally:
        work_queue.close_queue(queue)
