"""JIT decorators. Compiled code is serial, GIL-free, without reference counts and cached on disk."""

import gc
import hashlib
import os
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numba.extending
import numpy as np
from numba import types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

# Callers of an intrinsic omit its first parameter (the typing context), which no annotation can express.
intrinsic: Callable[[Callable[..., Any]], Any] = numba.extending.intrinsic
# Cast arguments to int64: a literal or a narrower integer would compile another specialization of the callee.
as_int: Callable[[Any], Any] = np.int64


_PACKAGE_ROOT = Path(__file__).parents[1]
_SHARED_PACKAGES = ("jit", "parallel", "kernels")
_LOCK_TIMEOUT_SECONDS = 30  # the process that holds the lock may be suspended


@cache
def _hash_sources(package: Path) -> bytes:
    """Return a digest of numba's version and of every source file that a function in `package` can call."""
    directories = {package, *(_PACKAGE_ROOT / name for name in _SHARED_PACKAGES)}
    sources = sorted(source for directory in directories for source in directory.rglob("*.py"))
    return hashlib.sha256(numba.__version__.encode() + b"".join(map(Path.read_bytes, sources))).digest()


class _CacheFileStore:
    """One cache file per signature and CPU, with a checksum over its contents and the source digest.

    numba's own store keeps stale code when a callee's file changes, accepts truncated files, and numbers its
    files through an index on which two processes can race.
    """

    def __init__(self, directory: str, function: Callable[..., Any]) -> None:
        self._source_digest = _hash_sources(Path(function.__code__.co_filename).parent)
        # keyed by content, so installations share it
        if cache_directory := os.environ.get("NUMBA_CACHE_DIR"):
            directory = f"{cache_directory}/margrave-{self._source_digest.hex()[:16]}"
        self._path_prefix = Path(directory) / f"{function.__module__}.{function.__name__}"
        self._locks: dict[Path, Any] = {}

    def _get_path(self, key: object) -> Path:
        return Path(f"{self._path_prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self._source_digest + payload).digest()

    def _read_file(self, path: Path) -> Any:
        with suppress(OSError), path.open("rb") as file:
            checksum, payload = file.read(len(self._source_digest)), file.read()
            if checksum == self._compute_checksum(payload):
                return pickle.loads(payload)
        return None

    def load(self, key: object) -> Any:
        """Return the cached code, or None if this process must compile it.

        After None, other processes that load `key` block on a file lock until `save`.
        """
        path = self._get_path(key)
        if (compiled := self._read_file(path)) is not None:
            return compiled
        from filelock import FileLock

        if path not in self._locks:  # the lock is still held after a failed compilation
            with suppress(OSError), _compile_timer.time_block():
                self._locks[path] = FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT_SECONDS).acquire().lock
        if (compiled := self._read_file(path)) is not None:
            self._release_lock(path)
        return compiled

    def _release_lock(self, path: Path) -> None:
        if lock := self._locks.pop(path, None):
            lock.release()

    def save(self, key: object, compiled: object) -> None:
        payload = numba.core.serialize.dumps(compiled)
        with suppress(OSError):
            self._path_prefix.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path_prefix.parent) as temporary_directory:
                temporary_file = Path(temporary_directory) / "temporary"
                temporary_file.write_bytes(self._compute_checksum(payload) + payload)
                temporary_file.replace(self._get_path(key))
        self._release_lock(self._get_path(key))


class _LazyImportCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without importing numba's typing rules, which take a sixth of a short command's time."""
        return self._load_overload(signature, context)


class _LinkOnlyLibrary(JITCodeLibrary):
    """An LLVM module that is only linked into its callers.

    numba would optimize it and emit its machine code once for itself and again for each transitive caller.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _LinkOnlyCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state: Any = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), function.__name__)
        state.flags.no_compile = True
        # numba looks a function up by its entry point, which can be any unique built-in method object.
        result = super().compile_extra(function)._replace(entry_point=[].copy)
        state.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


_NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def jit[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls. It cannot allocate, so its output arrays are parameters."""
    dispatcher: Any = numba.njit(function, **_NUMBA_OPTIONS)
    with suppress(RuntimeError):  # no writable cache directory: each process compiles
        disk_cache: Any = _LazyImportCache(function)
        disk_cache._cache_file = _CacheFileStore(disk_cache.cache_path, function)
        dispatcher._cache = disk_cache
    return dispatcher


def jit_internal[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """Compile a function that only compiled code calls."""
    options |= _NUMBA_OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": _LinkOnlyCompiler}
    dispatcher: Any = numba.njit(function, **options)
    return dispatcher


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_internal`, but inline the function, so that its callers' vectors stay in registers."""
    return jit_internal(function, forceinline=True)


def specialize(function: Any, arguments: tuple[Any, ...]) -> Callable[..., Any]:
    """Compile `function` for the types of `arguments`. The returned entry point does no type checks."""
    return function.compile(tuple(map(numba.typeof, arguments)))


@intrinsic
def call_address(_: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled void function at `address`. A call by name would recompile it inside every caller."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        function_type = context.call_conv.get_function_type(types.none, arguments.types)
        function = builder.inttoptr(values[0], function_type.as_pointer())
        argument_values = cgutils.unpack_tuple(builder, values[1])
        context.call_conv.call_function(builder, function, types.none, arguments.types, argument_values)

    return types.void(types.int64, arguments), generate


class _CompileTimer(event.Listener):
    """Accumulates compilation time. numba's lock serializes compilation, and its events nest."""

    depth, start_time, total_seconds = 0, 0.0, 0.0

    def on_start(self, _: event.Event | None) -> None:
        if not self.depth:
            self.start_time, self._gc_was_enabled = time.monotonic(), gc.isenabled()
            gc.disable()  # numba's many small objects would trigger full collections
        self.depth += 1

    def on_end(self, _: event.Event | None) -> None:
        self.depth -= 1
        if not self.depth:
            self.total_seconds += time.monotonic() - self.start_time
            if self._gc_was_enabled:
                gc.enable()

    @contextmanager
    def time_block(self) -> Iterator[None]:
        self.on_start(None)
        try:
            yield
        finally:
            self.on_end(None)


_compile_timer = _CompileTimer()
event.register("numba:compile", _compile_timer)


def read_clock() -> float:
    """Return monotonic seconds excluding compilation, so that time limits also hold on a cold cache."""
    return (
        _compile_timer.start_time if _compile_timer.depth else time.monotonic()
    ) - _compile_timer.total_seconds
