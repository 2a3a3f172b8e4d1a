"""Find explicit features Z with K = Z Z' for a kernel of low numerical rank."""

import numpy as np
from scipy.linalg import lapack, solve_triangular

from margrave.arrays import Indices, Matrix
from margrave.kernels.gram.matrix import GramMatrix
from margrave.parallel.blas import limit_blas_threads
from margrave.parallel.limits import ResourceLimits

_MAX_RANK, _PIVOTS_PER_BLOCK = 640, 128
_RANK_TOLERANCE = 1e-14


def get_linear_features(gram: GramMatrix) -> Matrix | None:
    """Return the linear kernel's features if they have at most _MAX_RANK columns, else None."""
    is_narrow = gram.features is not None and gram.features.shape[1] <= _MAX_RANK
    return gram.features if is_narrow else None


@limit_blas_threads()
def compute_low_rank_features(
    gram: GramMatrix, row_indices: Indices, limits: ResourceLimits
) -> Matrix | None:
    """Factor the kernel among `row_indices` by blocked pivoted Cholesky; None unless its rank is low."""
    if (linear_features := get_linear_features(gram)) is not None:
        return linear_features[row_indices]
    max_rank = min(_MAX_RANK, max(limits.memory, 10**8) // (24 * len(row_indices)), len(row_indices) // 3)
    features, residual_diagonal = np.empty((len(row_indices), 0)), gram.diagonal[row_indices].copy()
    tolerance = _RANK_TOLERANCE * residual_diagonal.max()
    while residual_diagonal.max() > 4 * tolerance:
        if (
            features.shape[1] >= max_rank
            or residual_diagonal.min() < -1e3 * tolerance
            or not limits.should_continue()
        ):
            return None
        pivot_candidates = np.argsort(-residual_diagonal)[: min(_PIVOTS_PER_BLOCK, max_rank)]
        columns = (
            gram.compute_submatrix(row_indices[pivot_candidates], row_indices)
            - features[pivot_candidates] @ features.T
        )
        factor, pivots, rank, _ = lapack.dpstrf(
            columns[:, pivot_candidates], tol=max(tolerance, 1e-3 * residual_diagonal.max()), lower=1
        )
        if rank == 0:
            break
        new_features = solve_triangular(
            factor[:rank, :rank], columns[pivots[:rank] - 1], lower=True, check_finite=False
        ).T
        features = np.hstack([features, new_features])
        residual_diagonal -= np.einsum("ij,ij->i", new_features, new_features)
    return features if features.shape[1] and residual_diagonal.min() >= -1e3 * tolerance else None
