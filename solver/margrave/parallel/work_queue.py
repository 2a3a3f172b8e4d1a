"""A lock-free work queue for compiled code, where an SMO round is too short for a call into Python.

The leader thread posts numbered chunks, and it and the workers claim them until none remains. The leader
waits only for claimed chunks, so a worker that is never scheduled blocks nothing.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from margrave.arrays import Indices
from margrave.jit.compiler import intrinsic, jit_inline

# Indices into the queue array. Counters that different threads write are in different cache lines.
_POSTED, _CLAIMED, _DONE, _CLOSED, _FIRST_SEQUENCE_NUMBER = 0, 16, 32, 48, 49
PAYLOAD_START = 50  # from this index on, the leader describes the task
NO_CHUNK = -1
_SPINS_BEFORE_YIELDING = 2000
_YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


def _emit_element_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def _atomic_load(_: Any, queue: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_emit_element_pointer(context, builder, signature, values), "acquire", 8)

    return types.int64(queue, types.intp), generate


@intrinsic
def _atomic_add(_: Any, queue: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            "add", _emit_element_pointer(context, builder, signature, values), values[2], "acq_rel"
        )

    return types.int64(queue, types.intp, types.int64), generate


@intrinsic
def _compare_and_increment(_: Any, queue: Any, index: Any, expected: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        next_value = builder.add(values[2], values[2].type(1))
        pointer = _emit_element_pointer(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(pointer, values[2], next_value, "acq_rel", "acquire"), 1)

    return types.boolean(queue, types.intp, types.int64), generate


@intrinsic
def _yield_cpu(_: Any) -> Any:
    def generate(_: Any, builder: Any, *__: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, _YIELD_FUNCTION), []
        )

    return types.int32(), generate


def create_queue(last_payload_index: int) -> Indices:
    return np.zeros(last_payload_index + 1, np.int64)


def close_queue(queue: Indices) -> None:
    queue[_CLOSED] = 1


@jit_inline
def post_chunks(queue: Indices, chunk_count: int) -> None:
    queue[_FIRST_SEQUENCE_NUMBER] = queue[_POSTED]
    _atomic_add(queue, _POSTED, chunk_count)


@jit_inline
def claim_chunk(queue: Indices) -> int:
    """Claim a chunk and return its index, or NO_CHUNK. The caller must then call `finish_chunk`."""
    while True:
        sequence_number = _atomic_load(queue, _CLAIMED)
        if sequence_number >= _atomic_load(queue, _POSTED):
            return NO_CHUNK
        if _compare_and_increment(queue, _CLAIMED, sequence_number):
            return sequence_number - queue[_FIRST_SEQUENCE_NUMBER]


@jit_inline
def finish_chunk(queue: Indices) -> None:
    _atomic_add(queue, _DONE, 1)


@jit_inline
def wait_for_chunks(queue: Indices) -> None:
    spin_count = 0
    while _atomic_load(queue, _DONE) < queue[_POSTED]:
        spin_count += 1
        if spin_count > _SPINS_BEFORE_YIELDING:
            _yield_cpu()


@jit_inline
def yield_and_check_open(queue: Indices) -> bool:
    _yield_cpu()
    return not _atomic_load(queue, _CLOSED)
