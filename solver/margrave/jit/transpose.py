"""In-register transpose of a square block, which numba would compile to scalar loads and stores."""

from typing import Any

from llvmlite import ir
from numba import types

from margrave.jit.compiler import intrinsic

TRANSPOSE_SIZE = 8


@intrinsic
def transpose_block(_: Any, matrix: Any, row_indices: Any, column: Any, panel: Any, lane: Any) -> Any:
    """Set panel[column + c, lane + r] = matrix[row_indices[r], column + c] for r, c < TRANSPOSE_SIZE."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, index_array, target = (
            context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 1, 3)
        )
        vector_type, half = ir.VectorType(source.data.type.pointee, TRANSPOSE_SIZE), TRANSPOSE_SIZE // 2

        def emit_pointer(array: Any, row: Any, column: Any) -> Any:
            flat_index = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
            return builder.bitcast(builder.gep(array.data, [flat_index]), vector_type.as_pointer())

        def emit_interleave(a: Any, b: Any, start: int) -> Any:
            shuffle_mask = [start + i // 2 + i % 2 * TRANSPOSE_SIZE for i in range(TRANSPOSE_SIZE)]
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), TRANSPOSE_SIZE)(shuffle_mask))

        offsets = [ir.IntType(64)(offset) for offset in range(TRANSPOSE_SIZE)]
        source_rows = [builder.load(builder.gep(index_array.data, [offset])) for offset in offsets]
        vectors = [builder.load(emit_pointer(source, row, values[2]), align=1) for row in source_rows]
        # each perfect shuffle swaps one bit of the row and column indices
        for _ in range(half.bit_length()):
            vectors = [
                emit_interleave(vectors[i], vectors[i + half], start)
                for i in range(half)
                for start in (0, half)
            ]
        for offset, vector in zip(offsets, vectors, strict=True):
            builder.store(vector, emit_pointer(target, builder.add(values[2], offset), values[4]), align=1)

    return types.void(matrix, row_indices, types.intp, panel, types.intp), generate
