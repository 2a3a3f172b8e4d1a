"""`margrave compile`."""

from concurrent.futures import as_completed

from margrave.cli.progress import show_progress
from margrave.errors import InputError
from margrave.formatting import format_count
from margrave.parallel.compilation import ALL_WORKLOADS, SCORING_WORKLOADS, WarmupPool


def compile(*, serving: bool = False) -> None:
    """Compile Margrave's code for this CPU and cache it for later runs.

    Parameters
    ----------
    serving
        Compile only what `margrave serve` needs.
    """
    from margrave.parallel.thread_pool import count_usable_cores

    workloads = SCORING_WORKLOADS if serving else ALL_WORKLOADS
    with show_progress("Compiling") as progress, WarmupPool(workloads, count_usable_cores()) as pool:
        for completed_count, _ in enumerate(as_completed(pool.futures), 1):
            progress.update(completed_count / len(workloads))
        compiled_count = sum(future.result() for future in pool.futures)
    if not compiled_count:
        print("All functions are already compiled.")
        return
    with WarmupPool(SCORING_WORKLOADS[:1], 1) as verification_pool:
        if verification_pool.futures[0].result():
            raise InputError(
                "The compiled code could not be cached. Set NUMBA_CACHE_DIR to a writable directory."
            )
    print(f"Compiled {format_count(compiled_count, 'function')} for this CPU.")
