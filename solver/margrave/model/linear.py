"""Conversion of a linear-kernel model to primal form: one weight vector per subproblem."""

from dataclasses import replace

import numpy as np
from msgspec import structs
from scipy.sparse import csr_array, diags_array

from margrave.arrays import Matrix, to_dense
from margrave.kernels.expansion.evaluator import compute_primal_weights
from margrave.model.model import Model

_DENSE_VALUE_BYTES, _SPARSE_ENTRY_BYTES = 8, 12


def _get_matrix_bytes(matrix: Matrix) -> int:
    return (
        _DENSE_VALUE_BYTES * matrix.size
        if isinstance(matrix, np.ndarray)
        else _SPARSE_ENTRY_BYTES * matrix.nnz
    )


def _estimate_weights_bytes(model: Model) -> int:
    """Bound the weights' size without computing them. With many classes it can exceed the dual form's."""
    vectors, alphas = model.support_vectors, model.alphas
    if isinstance(vectors, np.ndarray):
        return _DENSE_VALUE_BYTES * alphas.shape[0] * vectors.shape[1]
    cumulative_entry_counts = np.append(0, np.diff(vectors.indptr)[alphas.indices].cumsum())
    entry_counts = np.minimum(
        np.diff(cumulative_entry_counts[alphas.indptr]), len(np.unique(vectors.indices))
    )
    return _SPARSE_ENTRY_BYTES * int((entry_counts + np.count_nonzero(model.scaler.offset)).sum())


def convert_to_primal(model: Model) -> Model:
    """Return `model` with weight vectors instead of support vectors; the margins are equal up to rounding.

    Return `model` unchanged if it is not linear, is already primal, or would not become smaller.
    """
    subproblem_count = len(model.biases)
    if model.kernel.name != "linear" or model.summary.weight_vectors:
        return model
    dual_bytes = _get_matrix_bytes(model.support_vectors) + _get_matrix_bytes(model.alphas)
    if _estimate_weights_bytes(model) + _SPARSE_ENTRY_BYTES * subproblem_count >= dual_bytes:
        return model
    _, offset, scale = model.scaler
    return build_primal_model(
        model, compute_primal_weights(model.support_vectors, model.alphas, offset, scale)
    )


def build_primal_model(model: Model, weights: Matrix) -> Model:
    """Return `model` with `weights` for scaled rows, of shape (subproblem_count, column_count)."""
    _, offset, scale = model.scaler
    # Vectors are stored unscaled. Multiplying each by a power of two, which its alpha undoes, prevents loss
    # of precision when the offset is added.
    max_weights = to_dense(abs(weights).max(axis=1)).ravel()
    offset_ratios = np.abs(offset * scale).max() / np.where(max_weights > 0, max_weights, np.inf)
    multipliers = np.ldexp(1.0, np.maximum(np.frexp(offset_ratios)[1], 0))
    inverse_scale = np.divide(1, scale, out=np.zeros(len(scale)), where=scale != 0)
    subproblem_count = len(multipliers)
    if isinstance(weights, np.ndarray):
        vectors = multipliers[:, None] * weights * inverse_scale + offset
    else:
        offsets = csr_array(np.ones((subproblem_count, 1))) @ csr_array(offset[None])
        vectors = csr_array(diags_array(multipliers) @ weights @ diags_array(inverse_scale) + offsets)
    return replace(
        model,
        support_vectors=vectors,
        alphas=csr_array(
            (1 / multipliers, np.arange(subproblem_count), np.arange(subproblem_count + 1)),
            shape=(subproblem_count, subproblem_count),
        ),
        summary=structs.replace(model.summary, weight_vectors=True),
    )
