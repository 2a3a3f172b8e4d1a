"""The scaler and kernel expansion as ONNX nodes: from encoded rows to subproblem margins."""

import numpy as np

from margrave.arrays import Floats, to_dense
from margrave.errors import InputError
from margrave.exporting.graph import BOOL, DOUBLE, INT64, Tensor, check_constant_size
from margrave.kernels.expansion.evaluator import compute_primal_weights
from margrave.model import Kernel, Model

# The maximum margin error, conservatively estimated, allowed for expanding |x - z|^2 into inner products.
_MAX_CANCELLATION_ERROR = 1e-10


def build_margins(matrix: Tensor, model: Model) -> Tensor:
    """Return the margins of the encoded `matrix`, with shape (row_count, subproblem_count)."""
    _, offset, scale = model.scaler
    scaled_rows = (matrix - offset) * scale
    subproblem_count, vector_count = model.alphas.shape
    if model.kernel.name == "linear" or not vector_count:
        check_constant_size("weights", subproblem_count, len(scale))
        weights = to_dense(compute_primal_weights(model.support_vectors, model.alphas, offset, scale))
        return scaled_rows @ weights.T + model.biases
    check_constant_size("support vectors and their alphas", vector_count, len(scale) + subproblem_count)
    vectors, alphas = (to_dense(model.support_vectors) - offset) * scale, model.alphas.toarray().T
    if not model.kernel.is_local:
        return _build_inner_product_kernel(scaled_rows @ vectors.T, model.kernel) @ alphas + model.biases
    centroid = vectors.mean(axis=0)
    squared_norms = np.square(vectors - centroid).sum(axis=1)
    cancellation_error = (
        4 * np.finfo(float).eps * model.kernel.gamma * np.hypot.reduce(squared_norms[:, None] * alphas).max()
    )
    if model.kernel.kind.power == 2 and cancellation_error < _MAX_CANCELLATION_ERROR:
        scaled_rows = scaled_rows - centroid
        squared_distances = (
            scaled_rows @ (-2 * (vectors - centroid).T)
            + squared_norms
            + (scaled_rows * scaled_rows).sum(1, keepdims=True)
        )
        return (squared_distances * -model.kernel.gamma).apply("Exp") @ alphas + model.biases
    return _build_distance_kernel_loop(scaled_rows, model.kernel, vectors, alphas) + model.biases


def _build_inner_product_kernel(inner_products: Tensor, kernel: Kernel) -> Tensor:
    kernel_argument = inner_products * float(kernel.gamma) + float(kernel.coef0)
    match kernel.name:
        case "poly":
            return kernel_argument.apply("Pow", float(kernel.degree))
        case "sigmoid":
            return kernel_argument.apply("Tanh")
    raise InputError(f"The {kernel.kind.title} kernel cannot be exported to ONNX.")


def _build_distance_kernel_loop(rows: Tensor, kernel: Kernel, vectors: Floats, alphas: Floats) -> Tensor:
    """Return the kernel sums from explicit differences, which avoid cancellation, in an ONNX Loop over rows.

    The differences of all rows at once would have shape (row_count, vector_count, column_count).
    """
    body = rows.graph.create_subgraph()
    row_index = body.add_input(body.generate_name("row"), INT64, [])
    differences = body.add_node("Gather", rows, row_index) - vectors
    condition = body.add_input(body.generate_name("condition_in"), BOOL, [])
    body.add_output(body.generate_name("condition_out"), condition, BOOL, [])
    distances = differences.apply(
        "ReduceL1" if kernel.kind.power == 1 else "ReduceSumSquare", [1], keepdims=False
    )
    sums = (distances * -float(kernel.gamma)).apply("Exp").expand_dims(0) @ alphas
    body.add_output(body.generate_name("sums"), sums.take(0, axis=0), DOUBLE, [alphas.shape[1]])
    return rows.apply("Shape").take(0, axis=0).apply("Loop", True, body=body.to_proto("row"))
