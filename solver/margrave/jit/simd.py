"""A SIMD vector type for numba, which neither vectorizes `exp` nor keeps a tile in registers by itself.

A `Vector` is as wide as one row of a tile: several machine registers, which LLVM splits for the target CPU.
The operators broadcast scalars, and the elementwise functions also accept scalars alone.
"""

import operator
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

from margrave.jit.compiler import intrinsic

_CONFIGURED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
CPU_FEATURES = (get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES).split(",")


def _select_vector_bytes() -> int:
    """Return the widest `Vector` for which six accumulators, an operand and a broadcast fit in registers."""
    if "+avx512f" in CPU_FEATURES:
        return 4 * 64
    if "+avx" in CPU_FEATURES:
        return 2 * 32
    # Every 64-bit Arm has 32 NEON registers, though LLVM may list no features for Apple's.
    return 4 * 16 if platform.machine().lower() in ("aarch64", "arm64") else 2 * 16


VECTOR_BYTES = _select_vector_bytes()
HAS_AVX512 = VECTOR_BYTES == 4 * 64


def get_dtype_lane_count(dtype: Any) -> int:
    return VECTOR_BYTES // np.dtype(dtype).itemsize


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype} x {self.count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.count))


def emit_broadcast(builder: Any, scalar: Any, lane_count: int) -> Any:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(ir.IntType(32), lane_count)(None))


def emit_cast(context: Any, builder: Any, value: Any, source_type: Any, target_type: Any) -> Any:
    """Cast `value` to `target_type`, broadcasting a scalar if that type is a `Vector`."""
    if isinstance(source_type, Vector):
        return value
    if not isinstance(target_type, Vector):
        return context.cast(builder, value, source_type, target_type)
    return emit_broadcast(
        builder, context.cast(builder, value, source_type, target_type.dtype), target_type.count
    )


def _promote_types(*operand_types: Any) -> Any:
    return next(
        (operand_type for operand_type in operand_types if isinstance(operand_type, Vector)), operand_types[0]
    )


def make_elementwise_codegen(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that casts every operand to the return type and then calls `emit`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(emit_cast(context, builder, *pair, signature.return_type) for pair in pairs))

    return generate


def _define_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def make_typer(_: Any) -> Any:
        return lambda a, b: _promote_types(a, b) if isinstance(_promote_types(a, b), Vector) else None

    generate = make_elementwise_codegen(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(operation, *operands)(generate)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def get_element_type(value: Any) -> Any:
    return getattr(value.type, "element", value.type)


def get_element_bits(value: Any) -> int:
    return 32 if isinstance(get_element_type(value), ir.FloatType) else 64


def _make_type_like(value: Any, element_type: Any) -> Any:
    """Return `element_type`, as a vector type with the lane count of `value` if that is a vector."""
    return (
        ir.VectorType(element_type, value.type.count)
        if isinstance(value.type, ir.VectorType)
        else element_type
    )


def make_constant(value_type: Any, number: float) -> Any:
    return (
        value_type([number] * value_type.count)
        if isinstance(value_type, ir.VectorType)
        else value_type(number)
    )


def emit_bitcast_to_int(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, _make_type_like(value, ir.IntType(get_element_bits(value))))


def _emit_intrinsic_call(builder: Any, name: str, return_type: Any, *operands: Any, **options: Any) -> Any:
    operand_type = operands[0].type
    suffix = (
        f"v{operand_type.count}" if isinstance(operand_type, ir.VectorType) else ""
    ) + f"f{get_element_bits(operands[0])}"
    function_type = ir.FunctionType(return_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}")
    return builder.call(function, operands, **options)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _emit_intrinsic_call(builder, "fmuladd", a.type, a, b, c)


def emit_compare_select(comparison: str, builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _emit_element_pointer(context: Any, builder: Any, signature: Any, values: Any, pointee_type: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), pointee_type.as_pointer())


@intrinsic
def get_lane_count(_: Any, array: Any) -> Any:
    """Return the lane count for the dtype of `array`, as a compile-time constant."""
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, Vector(array.dtype).count)


@intrinsic
def splat(_: Any, like: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane, in the dtype of the array `like`."""
    vector = Vector(like.dtype)
    return vector(like, scalar), lambda context, builder, _, values: emit_cast(
        context, builder, values[1], scalar, vector
    )


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector at the flat `offset` of a contiguous array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointee_type = context.get_value_type(signature.return_type)
        return builder.load(_emit_element_pointer(context, builder, signature, values, pointee_type), align=1)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(
            values[2], _emit_element_pointer(context, builder, signature, values, values[2].type), align=1
        )

    return types.void(array, types.intp, Vector(array.dtype)), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at the flat `offset` into L2. An out-of-bounds `offset` cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_element_pointer(context, builder, signature, values, ir.IntType(8))
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # read, locality 2, data cache
        builder.call(function, [address, int32(0), int32(2), int32(1)])

    return types.void(array, types.intp), generate


@intrinsic
def accumulate(_: Any, totals: Any, offset: Any, vector: Any) -> Any:
    """Add a float32 or float64 `vector` to the float64 array `totals` at the flat `offset`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        float64_type = _make_type_like(values[2], ir.DoubleType())
        addend = values[2] if values[2].type == float64_type else builder.fpext(values[2], float64_type)
        address = _emit_element_pointer(context, builder, signature, values, float64_type)
        builder.store(builder.fadd(builder.load(address, align=1), addend), address, align=1)

    return types.void(totals, types.intp, vector), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, fused if the CPU has FMA, with the same rounding for scalars and vectors."""
    return _promote_types(a, b, c)(a, b, c), make_elementwise_codegen(emit_fma)


@intrinsic
def add_reassociable(_: Any, total: Any, term: Any) -> Any:
    """Add two scalars with LLVM's `reassoc` flag, so that a reduction loop can be vectorized."""
    return total(total, term), make_elementwise_codegen(
        lambda builder, a, b: builder.fadd(a, b, flags=("reassoc",))
    )


@intrinsic
def max_no_nan(_: Any, current_max: Any, term: Any) -> Any:
    """Return the maximum of two scalars that are not NaN, so that a reduction loop can be vectorized."""
    return current_max(current_max, term), make_elementwise_codegen(
        lambda builder, a, b: _emit_intrinsic_call(builder, "maxnum", a.type, a, b, fastmath=("nnan", "nsz"))
    )


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the elementwise maximum in one instruction; `b` where either operand is NaN."""
    return _promote_types(a, b)(a, b), make_elementwise_codegen(partial(emit_compare_select, ">"))


@intrinsic
def minimum(_: Any, a: Any, b: Any) -> Any:
    return _promote_types(a, b)(a, b), make_elementwise_codegen(partial(emit_compare_select, "<"))


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return _emit_intrinsic_call(
            builder, "vector.reduce.fmax", get_element_type(values[0]), values[0], fastmath=("nnan", "nsz")
        )

    return vector.dtype(vector), generate


@intrinsic
def reduce_add(_: Any, vector: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> Any:
        partial_sums = values[0]
        while partial_sums.type.count > 1:
            half_count = partial_sums.type.count // 2
            low, high = (
                ir.VectorType(ir.IntType(32), half_count)(list(range(start, start + half_count)))
                for start in (0, half_count)
            )
            partial_sums = builder.fadd(
                builder.shuffle_vector(partial_sums, partial_sums, low),
                builder.shuffle_vector(partial_sums, partial_sums, high),
            )
        return builder.extract_element(partial_sums, ir.IntType(32)(0))

    return vector.dtype(vector), generate
