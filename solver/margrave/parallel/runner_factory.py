"""Create the Runner that the `scheduler` option selects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from margrave.extras import require_extra
from margrave.parallel.runner import Runner
from margrave.parallel.thread_runner import ThreadRunner


@contextmanager
def open_runner(scheduler: Any, threads: int | None) -> Iterator[Runner]:
    """Yield a Runner for `scheduler`: None (local threads), a Dask address, or a Dask Client (left open)."""
    if scheduler is None:
        yield ThreadRunner(threads)
        return
    with require_extra("cluster", "A scheduler"):
        from margrave.parallel.dask_runner import open_dask_runner
    with open_dask_runner(scheduler) as runner:
        yield runner
