"""Processing more rows than fit in memory: the size of an in-memory sample, and a map over chunks."""

from collections.abc import Callable, Sequence
from typing import Any

from margrave.arrays import Matrix
from margrave.errors import NotConvergedError
from margrave.parallel.limits import ResourceLimits
from margrave.parallel.runner import Runner
from margrave.progress import Progress

_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS, _SAMPLE_COPIES = 2000, 600_000, 6


def estimate_row_bytes(matrix: Matrix) -> int:
    """Estimate the bytes per row in dense or sparse storage, whichever is smaller."""
    sample = matrix[:: matrix.shape[0] // _MIN_SAMPLE_ROWS + 1]
    return min(8 * matrix.shape[1], 32 * int((sample != 0).sum()) // sample.shape[0] + 8)


def get_max_sample_rows(row_bytes: int, memory: int) -> int:
    """Return the maximum size of the in-memory training sample for a budget of `memory` bytes."""
    return min(_MAX_SAMPLE_ROWS, max(_MIN_SAMPLE_ROWS, memory // (_SAMPLE_COPIES * row_bytes)))


def map_in_order[Shared, Result](
    runner: Runner,
    function: Callable[[Shared, Any, ResourceLimits], Result],
    shared: Shared,
    chunks: Sequence[Any],
    limits: ResourceLimits,
    on_result: Callable[[Result], None],
    chunk_bytes: int,
    progress: Progress,
) -> None:
    """Call `on_result` in the order of `chunks`, so that sums do not depend on scheduling.

    Raises NotConvergedError if the deadline passes before all chunks are processed.
    """
    index_by_id = {id(chunk): index for index, chunk in enumerate(chunks)}
    buffered_results: dict[int, Result] = {}
    delivered_count = 0

    def buffer_result(chunk: Any, result: Result) -> None:
        nonlocal delivered_count
        buffered_results[index_by_id[id(chunk)]] = result
        while delivered_count in buffered_results:
            on_result(buffered_results.pop(delivered_count))
            delivered_count += 1
        progress.update(delivered_count / len(chunks), f"chunk {delivered_count:,} of {len(chunks):,}")

    runner.run(function, shared, chunks, limits, buffer_result, chunk_bytes)
    if delivered_count < len(chunks):
        raise NotConvergedError(
            f"not converged: max_time was exceeded after {delivered_count:,} of {len(chunks):,} chunks of data. "
            "Increase --max-time."
        )
