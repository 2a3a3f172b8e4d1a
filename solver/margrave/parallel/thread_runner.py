"""A Runner that executes tasks on local threads."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from margrave.jit.compiler import read_clock
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import FitCancelledError, ResourceLimits
from margrave.parallel.thread_pool import count_usable_cores, parallel_map


class ThreadRunner:
    def __init__(self, threads: int | None) -> None:
        self.slot_count = threads or count_usable_cores()

    def run[Shared, Item, Result](
        self,
        function: Callable[[Shared, Item, ResourceLimits], Result],
        shared: Shared,
        items: Sequence[Item],
        limits: ResourceLimits,
        on_result: Callable[[Item, Result], None],
        task_bytes: int = 0,
    ) -> None:
        """Run one task per core. If fewer tasks fit in memory or remain, divide the cores among them."""
        concurrency = max(1, min(self.slot_count, len(items), limits.memory // max(task_bytes, 1)))
        memory, callback_lock = limits.memory // concurrency, threading.Lock()
        errors: list[BaseException] = []

        def run_item(index: int) -> None:
            if read_clock() >= limits.deadline:
                return
            thread_count = self.slot_count // min(concurrency, len(items) - index)
            try:
                result = function(shared, items[index], replace(limits, threads=thread_count, memory=memory))
                with callback_lock:
                    on_result(items[index], result)
            except BaseException as error:
                errors.append(error)
                limits.cancel_event.set()
                raise

        try:
            with limit_blas_threads():
                parallel_map(run_item, range(len(items)), concurrency)
        except BaseException as error:
            limits.cancel_event.set()
            raise next(
                (task_error for task_error in errors if not isinstance(task_error, FitCancelledError)), error
            ) from None
