"""Limit BLAS to one thread while Margrave calls it.

numpy and scipy each have a thread pool that busy-waits between calls. Contention between those pools and
Margrave's threads makes Newton steps up to ten times slower than single-threaded BLAS.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import Lock
from typing import Any

_lock = Lock()
# The limit is process-wide: the first caller sets it, and the last restores it.
_active_limiters: list[Any] = []


@cache
def _get_blas_controller() -> Any:
    import scipy.linalg  # noqa: F401  (only loaded libraries are found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    with _lock:
        _active_limiters.append(
            _active_limiters[0] if _active_limiters else _get_blas_controller().limit(limits=1)
        )
    try:
        yield
    finally:
        with _lock:
            limiter = _active_limiters.pop()
            if not _active_limiters:
                limiter.restore_original_limits()
