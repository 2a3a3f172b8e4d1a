"""Vectorized argmax, through indices packed into the low mantissa bits."""

from typing import Any

from llvmlite import ir
from numba import types

from margrave.jit.compiler import intrinsic
from margrave.jit.simd import (
    Vector,
    emit_bitcast_to_int,
    emit_broadcast,
    get_element_bits,
    get_element_type,
    make_constant,
)


def _get_index_mask(value: Any) -> int:
    return (1 << (11 if get_element_bits(value) == 32 else 28)) - 1


@intrinsic
def pack_index(_: Any, value: Any, index: Any) -> Any:
    """Store each lane's index in its low mantissa bits, so that a maximum also gives the argmax.

    `index` is below 2**11 in float32 and 2**28 in float64. For a vector it is the index of the first lane, a
    multiple of the lane count.
    """

    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = emit_bitcast_to_int(builder, values[0])
        indices = builder.trunc(values[1], get_element_type(bits))
        if isinstance(value, Vector):
            indices = builder.or_(
                emit_broadcast(builder, indices, value.count), bits.type(list(range(value.count)))
            )
        high_bits = builder.and_(bits, make_constant(bits.type, ~_get_index_mask(values[0])))
        return builder.bitcast(builder.or_(high_bits, indices), values[0].type)

    return value(value, types.intp), generate


@intrinsic
def unpack_index(_: Any, scalar: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        bits = emit_bitcast_to_int(builder, values[0])
        return builder.zext(builder.and_(bits, bits.type(_get_index_mask(values[0]))), ir.IntType(64))

    return types.intp(scalar), generate
