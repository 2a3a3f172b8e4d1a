"""Batch scoring jobs, and schedule them on the event loop or a thread pool.

Cheap requests are batched on the event loop, as soon as a loop iteration adds no more of them. Expensive
requests are split into slices, which share the threads round-robin. An idle thread batches the queued slices
that have the same key. There is no batching timer.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from margrave.arrays import Array, Matrix
from margrave.encoding import EncodedRows
from margrave.errors import RowError
from margrave_service.errors import build_disconnect_error
from margrave_service.inference.operations import InputRows, Operation, OperationResult
from margrave_service.inference.request import InferenceRequest

MAX_BATCHING_ITERATIONS = 4
MIN_SLICE_SECONDS = 2e-3
TARGET_SLICE_SECONDS = 0.02
# Reading the support vectors makes a single row cost about as much as this many rows within a batch.
MIN_BATCH_ROWS = 8
# A slice has fewer than `MIN_BATCH_ROWS` rows if it would otherwise take longer than this.
MAX_SLICE_SECONDS = 0.1

# The rows, their count, and the future for the result.
type ScoringJob = tuple[InputRows, int, asyncio.Future[OperationResult]]
# Jobs are batched together if they have the same operation and row container type.
type BatchKey = tuple[Operation, type]


class BatchScheduler:
    def __init__(self, thread_count: int, memory_bytes: float, max_inline_seconds: float) -> None:
        """`memory_bytes` is shared by all threads. Jobs up to `max_inline_seconds` run on the event loop."""
        self.thread_count = self._idle_thread_count = thread_count
        self._available_bytes, self._bytes_per_thread = memory_bytes, memory_bytes / thread_count
        self._max_inline_seconds = max_inline_seconds
        self._pool = ThreadPoolExecutor(thread_count, "margrave-score")
        self._inline_queues: defaultdict[BatchKey, deque[ScoringJob]] = defaultdict(deque)
        self._pool_queues: defaultdict[BatchKey, deque[ScoringJob]] = defaultdict(deque)

    def is_single_slice(self, request: InferenceRequest) -> bool:
        return request.row_count <= 1 or request.row_count <= self._compute_rows_per_slice(request)

    def submit(
        self, operation: Operation, rows: InputRows, row_count: int
    ) -> asyncio.Future[OperationResult]:
        """Queue one slice of a request, and return the future for its result."""
        future: asyncio.Future[OperationResult] = asyncio.Future()
        batch_key = operation, type(rows.matrix) if type(rows) is EncodedRows else list
        if (row_count + MIN_BATCH_ROWS) * operation.seconds_per_row <= self._max_inline_seconds:
            if not self._inline_queues:
                future.get_loop().call_soon(self._run_inline_jobs, 0, MAX_BATCHING_ITERATIONS)
            self._inline_queues[batch_key].append((rows, row_count, future))
        else:
            self._pool_queues[batch_key].append((rows, row_count, future))
            self._dispatch_to_pool()
        return future

    async def score_in_slices(
        self,
        request: InferenceRequest,
        matrices: list[Matrix],
        wait_for_disconnect: Callable[[], Awaitable[Any]],
    ) -> list[Array]:
        """Score `matrices`, queuing one slice per thread at a time so as not to starve other requests."""
        slices = _split_into_slices(matrices, self._compute_rows_per_slice(request))
        arrays_by_first_row: dict[int, list[Array]] = {}
        errors: list[RowError] = []
        disconnect_task = asyncio.ensure_future(wait_for_disconnect())

        async def submit_slices() -> None:
            for first_row, matrix in slices:
                if errors or disconnect_task.done():
                    return
                try:
                    rows = EncodedRows(matrix, {}, {})
                    arrays_by_first_row[first_row], _ = await self.submit(
                        request.operation, rows, matrix.shape[0]
                    )
                except RowError as error:
                    errors.append(error.offset_row(first_row))

        try:
            await asyncio.gather(*(submit_slices() for _ in range(self.thread_count)))
            if errors:
                raise min(errors, key=lambda error: error.row)
            if disconnect_task.done():
                raise build_disconnect_error()
        finally:
            disconnect_task.cancel()
        return [
            np.concatenate(parts)
            for parts in zip(*(arrays_by_first_row[row] for row in sorted(arrays_by_first_row)), strict=True)
        ]

    def _compute_max_batch_rows(self, operation: Operation) -> int:
        seconds_per_row = operation.seconds_per_row
        time_limited_rows = max(
            TARGET_SLICE_SECONDS / seconds_per_row, min(MIN_BATCH_ROWS, MAX_SLICE_SECONDS / seconds_per_row)
        )
        return max(1, int(min(time_limited_rows, self._bytes_per_thread / operation.bytes_per_row)))

    def _compute_rows_per_slice(self, request: InferenceRequest) -> int:
        min_rows = max(int(MIN_SLICE_SECONDS / request.operation.seconds_per_row), MIN_BATCH_ROWS)
        return min(
            max(math.ceil(request.row_count / self.thread_count), min_rows),
            self._compute_max_batch_rows(request.operation),
        )

    def _pop_batch(self, operation: Operation, queue: deque[ScoringJob]) -> list[ScoringJob]:
        jobs = [queue.popleft()]
        remaining_capacity = self._compute_max_batch_rows(operation) - jobs[0][1]
        while queue and (remaining_capacity := remaining_capacity - queue[0][1]) >= 0:
            jobs.append(queue.popleft())
        return jobs

    def _run_inline_jobs(self, previous_job_count: int, remaining_iterations: int) -> None:
        # The queues are still growing: wait one more loop iteration.
        if (
            remaining_iterations
            and (job_count := sum(map(len, self._inline_queues.values()))) > previous_job_count
        ):
            asyncio.get_running_loop().call_soon(self._run_inline_jobs, job_count, remaining_iterations - 1)
            return
        while self._inline_queues:
            (operation, _), queue = self._inline_queues.popitem()
            while queue:
                jobs = self._pop_batch(operation, queue)
                _resolve_futures(jobs, _run_jobs(operation, jobs))

    def _dispatch_to_pool(self) -> None:
        # Fewer threads run if a single row needs more than `_bytes_per_thread`.
        while self._idle_thread_count and self._available_bytes > 0 and self._pool_queues:
            batch_key = next(iter(self._pool_queues))
            operation, queue = batch_key[0], self._pool_queues.pop(batch_key)
            jobs = self._pop_batch(operation, queue)
            batch_bytes = operation.bytes_per_row * sum(row_count for _, row_count, _ in jobs)
            self._idle_thread_count -= 1
            self._available_bytes -= batch_bytes
            batch_future = asyncio.get_running_loop().run_in_executor(self._pool, _run_jobs, operation, jobs)
            batch_future.add_done_callback(partial(self._on_batch_done, jobs, batch_bytes))
            if queue:  # Reinsert at the end, for round-robin order among the keys.
                self._pool_queues[batch_key] = queue

    def _on_batch_done(
        self,
        jobs: list[ScoringJob],
        batch_bytes: int,
        batch_future: asyncio.Future[list[OperationResult | Exception]],
    ) -> None:
        self._idle_thread_count += 1
        self._available_bytes += batch_bytes
        self._dispatch_to_pool()
        _resolve_futures(jobs, batch_future.result())


def _split_into_slices(matrices: list[Matrix], rows_per_slice: int) -> Iterator[tuple[int, Matrix]]:
    """Yield each slice of `matrices` with the index of its first row in the whole request."""
    first_row = 0
    for matrix in matrices:
        row_count = matrix.shape[0]
        for start in range(0, row_count, rows_per_slice):
            yield (
                first_row + start,
                matrix if row_count <= rows_per_slice else matrix[start : start + rows_per_slice],
            )
        first_row += row_count


def _run_jobs(operation: Operation, jobs: list[ScoringJob]) -> list[OperationResult | Exception]:
    """Run `jobs` as one batch, and return a result or an exception for each."""
    try:
        return list(operation.run_batch([rows for rows, _, _ in jobs]))
    except Exception as error:
        if len(jobs) == 1:
            return [error]
    # Retry individually, so that one invalid request does not fail the rest of the batch.
    return [result for job in jobs for result in _run_jobs(operation, [job])]


def _resolve_futures(jobs: list[ScoringJob], results: list[OperationResult | Exception]) -> None:
    for (_, _, future), result in zip(jobs, results, strict=True):
        if future.cancelled():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
