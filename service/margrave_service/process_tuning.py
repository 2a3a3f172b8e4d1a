"""Process-wide interpreter and allocator settings. `margrave serve` applies them; `create_app` does not."""

import ctypes
import gc
import platform
import sys

from margrave_service.server_options import MEGABYTE

# Scoring threads acquire the GIL briefly between kernels. With the default, each acquisition waits 5 ms.
SWITCH_INTERVAL_SECONDS = 5e-4
# Decoding allocates thousands of short-lived lists, which should not trigger garbage collection.
GC_THRESHOLD = 20_000
# By default glibc retains freed request bodies in per-thread arenas, which doubles the resident memory.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 8 * MEGABYTE, M_MMAP_THRESHOLD: 2 * MEGABYTE, M_ARENA_MAX: 1}


def tune_process() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()
    gc.set_threshold(GC_THRESHOLD)
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
