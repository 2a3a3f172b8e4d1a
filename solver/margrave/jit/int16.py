"""Pairwise int16 multiply-add (x86 `pmaddwd`), which has twice the throughput of float32.

A pair of int16 values, or an int32 sum, is stored in the bits of one float32, so that the float32 arrays and
vectors can be reused.
"""

from typing import Any

from llvmlite import ir

from margrave.jit.compiler import intrinsic
from margrave.jit.simd import (
    CPU_FEATURES,
    HAS_AVX512,
    emit_bitcast_to_int,
    get_element_bits,
    make_elementwise_codegen,
)

HAS_INT16_MULTIPLY_ADD = ("+avx512bw" if HAS_AVX512 else "+avx2") in CPU_FEATURES


def _emit_multiply_add_int16(builder: Any, a: Any, b: Any, total: Any) -> Any:
    if get_element_bits(total) != 32:
        return total  # compiled for float64 too, but never run
    lane_count, int32 = total.type.count, ir.IntType(32)
    int16_type = ir.VectorType(ir.IntType(16), 2 * lane_count)
    int32_type = ir.VectorType(int32, 2 * lane_count)
    products = builder.mul(
        *(builder.sext(builder.bitcast(operand, int16_type), int32_type) for operand in (a, b))
    )
    even, odd = (
        builder.shuffle_vector(
            products, products, ir.VectorType(int32, lane_count)(list(range(start, 2 * lane_count, 2)))
        )
        for start in (0, 1)
    )
    return builder.bitcast(
        builder.add(emit_bitcast_to_int(builder, total), builder.add(even, odd)), total.type
    )


@intrinsic
def multiply_add_int16(_: Any, vector: Any, pair: Any, total: Any) -> Any:
    return total(vector, pair, total), make_elementwise_codegen(_emit_multiply_add_int16)


@intrinsic
def convert_int32_to_float(_: Any, total: Any) -> Any:
    """Convert the int32 sums from `multiply_add_int16` to float32 values."""

    def convert(builder: Any, bits: Any) -> Any:
        return (
            builder.sitofp(emit_bitcast_to_int(builder, bits), bits.type)
            if get_element_bits(bits) == 32
            else bits
        )

    return total(total), make_elementwise_codegen(convert)
