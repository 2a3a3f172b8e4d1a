"""Vectorized 2**x: a polynomial in the fractional part of x, with the integer part added to the exponent."""

import math
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numpy.polynomial import Chebyshev, Polynomial

from margrave.jit.compiler import intrinsic
from margrave.jit.simd import (
    HAS_AVX512,
    emit_bitcast_to_int,
    emit_compare_select,
    emit_fma,
    get_element_bits,
    make_constant,
    make_elementwise_codegen,
)

# Keyed by bit width. Clamping x at _MIN_EXPONENT keeps later products from becoming subnormal, which is slow
# on some CPUs.
_MANTISSA_BITS, _DEGREE, _MIN_EXPONENT = {32: 23, 64: 52}, {32: 5, 64: 11}, {32: -80.0, 64: -900.0}
# With AVX-512, two registers hold a lookup table for the fraction's leading bits, which lowers the
# polynomial's degree.
_TABLE_BITS, _DEGREE_WITH_TABLE = {32: 5, 64: 4}, {32: 2, 64: 6}
_ROUND_DOWN_NO_EXCEPTIONS, _CURRENT_ROUNDING_MODE = 9, 4


def _emit_polynomial(builder: Any, fraction: Any, start: float, stop: float, degree: int) -> Any:
    """Emit a near-minimax polynomial for 2**x on [start, stop] that is exactly 1 at 0."""
    taylor_series = Polynomial([math.log(2) ** order / math.factorial(order) for order in range(1, 22)])
    chebyshev_series = taylor_series.convert(kind=Chebyshev, domain=[start, stop]).truncate(degree)
    result, *coefficients = (
        make_constant(fraction.type, float(term))
        for term in chebyshev_series.convert(kind=Polynomial).coef[::-1]
    )
    for coefficient in (*coefficients, make_constant(fraction.type, 1.0)):
        result = emit_fma(builder, result, fraction, coefficient)
    return result


def _emit_exp2_portable(builder: Any, x: Any) -> Any:
    mantissa_bits = _MANTISSA_BITS[get_element_bits(x)]
    # Adding this constant rounds `x` to an integer, which ends up in the low mantissa bits.
    magic_constant = make_constant(x.type, 1.5 * 2.0**mantissa_bits)
    biased_sum = builder.fadd(x, magic_constant)
    fraction = builder.fsub(x, builder.fsub(biased_sum, magic_constant))
    result = _emit_polynomial(builder, fraction, -0.5, 0.5, _DEGREE[get_element_bits(x)])
    integer_part = emit_bitcast_to_int(builder, biased_sum)
    exponent = builder.shl(integer_part, make_constant(integer_part.type, mantissa_bits))
    return builder.bitcast(builder.add(emit_bitcast_to_int(builder, result), exponent), x.type)


def _emit_exp2_register(builder: Any, x: Any) -> Any:
    bits, vector_type, int32 = get_element_bits(x), x.type, ir.IntType(32)
    table_size, all_lanes_mask = 2 ** _TABLE_BITS[bits], ir.IntType(vector_type.count)(-1)

    def emit_call(name: str, *operands: Any) -> Any:
        name = f"llvm.x86.avx512.{name}.{'ps' if bits == 32 else 'pd'}.512"
        function_type = ir.FunctionType(vector_type, [operand.type for operand in operands])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)

    # Adding this constant leaves the table index in the low mantissa bits.
    magic_constant = make_constant(vector_type, 1.5 * 2.0 ** _MANTISSA_BITS[bits] / table_size)
    index = emit_bitcast_to_int(
        builder, emit_call("add", x, magic_constant, int32(_ROUND_DOWN_NO_EXCEPTIONS))
    )
    table = [2.0 ** (entry / table_size) for entry in range(table_size)]
    table_value = emit_call(
        "vpermi2var", vector_type(table[: vector_type.count]), index, vector_type(table[vector_type.count :])
    )
    control = int32(_TABLE_BITS[bits] << 4 | _ROUND_DOWN_NO_EXCEPTIONS)
    remainder = emit_call("mask.reduce", x, control, x, all_lanes_mask, int32(_CURRENT_ROUNDING_MODE))
    correction = _emit_polynomial(builder, remainder, 0.0, 1 / table_size, _DEGREE_WITH_TABLE[bits])
    return builder.fmul(
        emit_call("mask.scalef", table_value, x, x, all_lanes_mask, int32(_CURRENT_ROUNDING_MODE)), correction
    )


def _emit_exp2_avx512(builder: Any, x: Any) -> Any:
    """Emit 2**x one register at a time, because the AVX-512 intrinsics accept no wider vector."""
    register_lanes = 512 // get_element_bits(x)

    def slice_lanes(first: Any, second: Any, start: int, stop: int) -> Any:
        shuffle_mask = ir.VectorType(ir.IntType(32), stop - start)(list(range(start, stop)))
        return builder.shuffle_vector(first, second, shuffle_mask)

    a, b, c, d = (
        _emit_exp2_register(builder, slice_lanes(x, x, start, start + register_lanes))
        for start in range(0, 4 * register_lanes, register_lanes)
    )
    return slice_lanes(
        slice_lanes(a, b, 0, 2 * register_lanes),
        slice_lanes(c, d, 0, 2 * register_lanes),
        0,
        4 * register_lanes,
    )


def _emit_exp2(builder: Any, x: Any) -> Any:
    x = emit_compare_select(">", builder, x, make_constant(x.type, _MIN_EXPONENT[get_element_bits(x)]))
    return (_emit_exp2_avx512 if HAS_AVX512 else _emit_exp2_portable)(builder, x)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """Return 2**x for `x` below 100, accurate to about 4 ULP."""
    return x(x), make_elementwise_codegen(_emit_exp2)
