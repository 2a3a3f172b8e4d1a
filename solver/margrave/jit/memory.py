"""Cache-aligned allocation and allocator tuning."""

from functools import cache
from typing import Any

import numpy as np

from margrave.arrays import Array

CACHE_LINE_BYTES = 64
CPU_CACHE_BYTES = 8_000_000  # larger arrays are read from main memory


def allocate_aligned(count: int, dtype: Any) -> Array:
    """Return an uninitialized array aligned to a cache line, so that no vector load straddles two."""
    buffer = np.empty(count + CACHE_LINE_BYTES, dtype)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + count]


@cache
def raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold by freeing one large array.

    Until then glibc returns freed arrays to the system, and the page faults on reallocation can take a third
    of an easy fit. This array's pages are never touched.
    """
    np.empty(2**24, np.uint8)
