"""Parallel JIT compilation, and callbacks for compilation events.

numba compiles one function at a time per process, so subprocesses run the workloads in `cli/warmup.py` and
write the compiled code to the disk cache.
"""

import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Self

SCORING_WORKLOADS = "warm_exact_scoring", "warm_estimated_scoring", "warm_serving", "warm_encoding"
# The slowest and most urgently needed workloads come first, so that all cores finish at about the same time.
ALL_WORKLOADS = (
    "warm_block_solver",
    *SCORING_WORKLOADS,
    "warm_block_solver_float64",
    "warm_small_problems",
    "warm_special_problems",
    "warm_tuning_and_compression",
)


class WarmupPool:
    """Runs each warm-up workload in its own subprocess. Exiting the context kills any that are running."""

    def __init__(self, workloads: Sequence[str], process_count: int) -> None:
        self._pool, self._lock = ThreadPoolExecutor(process_count), threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False
        self.futures: list[Future[int]] = [
            self._pool.submit(self._run_workload, workload) for workload in workloads
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.kill()
        self._pool.shutdown(cancel_futures=True)

    def _run_workload(self, workload: str) -> int:
        """Run `workload` in a subprocess, and return the number of functions that it compiled."""
        command = [sys.executable, "-P", "-m", "margrave.cli.warmup", workload]
        with self._lock:
            if self._is_closed:
                return 0
            # The subprocess exits when its stdin closes, so it cannot outlive this process.
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            self._processes.append(process)
        with process:
            assert process.stdout is not None
            output = process.stdout.read().decode(errors="replace")
            if process.wait():
                raise RuntimeError(f"The warm-up workload {workload} failed:\n{output}")
        return int(output.split()[-1])


@contextmanager
def listen_for_compilation(on_compile: Callable[[], object]) -> Iterator[None]:
    """Call `on_compile` whenever any thread starts to compile a function inside the context."""
    from numba.core import event

    class Listener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            on_compile()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


def listen_for_first_compilation(on_compile: Callable[[], object]) -> AbstractContextManager[None]:
    """Call `on_compile` once, when any thread first compiles a function inside the context."""
    return listen_for_compilation(cache(on_compile))


@contextmanager
def compile_in_parallel() -> Iterator[None]:
    """On the first compilation in the context, run `SCORING_WORKLOADS` on the other cores.

    Both fitting and scoring need the kernel sums that those workloads compile.
    """
    from margrave.parallel.thread_pool import count_usable_cores

    def start_pool() -> None:
        if count_usable_cores() > 1:
            exit_stack.enter_context(WarmupPool(SCORING_WORKLOADS, count_usable_cores() - 1))

    with ExitStack() as exit_stack, listen_for_first_compilation(start_pool):
        yield
