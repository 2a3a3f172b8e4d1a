"""Solve with a principal submatrix, reusing its Cholesky factor across small changes to the index set.

Each Newton step frees or clips a few variables. A variable added since the factorization borders the factored
matrix with its column, and a removed one with a constraint that it be zero. The border's Schur complement is
small, so a step costs n^2 operations per change instead of n^3 / 3.
"""

import numpy as np
from scipy.linalg import blas, cholesky

from margrave.arrays import Floats, Indices
from margrave.jit.compiler import jit

_MAX_BORDER_FRACTION, _MIN_BORDERED_SIZE = 0.15, 200


@jit
def _gather_upper_triangle(matrix: Floats, indices: Indices, submatrix: Floats) -> None:
    for i, row in enumerate(indices):
        for j in range(np.uint64(i), np.uint64(len(indices))):
            submatrix[i, j] = matrix[row, np.uint64(indices[j])]


class BorderedCholesky:
    """The Cholesky factor of the symmetric `matrix` at `indices`, with `ridge` added to the diagonal."""

    def __init__(self, matrix: Floats, indices: Indices, ridge: float) -> None:
        self._matrix, self._factored_indices, self._ridge = matrix, indices, ridge
        submatrix = np.empty((len(indices), len(indices)))
        _gather_upper_triangle(matrix, indices, submatrix)
        submatrix.flat[:: len(indices) + 1] += ridge
        self._lower_factor = cholesky(submatrix.T, lower=True, overwrite_a=True, check_finite=False)
        self._factored_mask = np.zeros(len(matrix), bool)
        self._factored_mask[indices] = True
        # The border's columns after forward substitution, and their inner products; one per changed variable.
        border_capacity = int(_MAX_BORDER_FRACTION * len(indices)) * (len(indices) >= _MIN_BORDERED_SIZE)
        self._border_columns = np.empty((border_capacity, len(indices)))
        self._border_products = np.empty((border_capacity, border_capacity))
        self._border_indices, self.border_size = np.full(len(matrix), -1), 0

    def _find_changed(self, indices: Indices) -> Indices:
        changed_mask = self._factored_mask.copy()
        changed_mask[indices] ^= True
        return np.flatnonzero(changed_mask)

    def can_solve(self, indices: Indices, ridge: float) -> bool:
        new_count = int(np.count_nonzero(self._border_indices[self._find_changed(indices)] < 0))
        return ridge == self._ridge and self.border_size + new_count <= len(self._border_columns)

    def _solve_triangular(self, right_hand_side: Floats, transpose: bool = False) -> Floats:
        return blas.dtrsm(1.0, self._lower_factor, right_hand_side, lower=True, trans_a=transpose)

    def _extend_border(self, variables: Indices) -> None:
        new_slice = slice(self.border_size, self.border_size + len(variables))
        columns = self._matrix[variables][:, self._factored_indices]
        removed_mask = self._factored_mask[variables]
        columns[removed_mask] = np.equal.outer(variables[removed_mask], self._factored_indices)
        self._border_columns[new_slice] = self._solve_triangular(columns.T).T
        self._border_products[new_slice, : new_slice.stop] = (
            self._border_columns[new_slice] @ self._border_columns[: new_slice.stop].T
        )
        self._border_products[: new_slice.start, new_slice] = self._border_products[
            new_slice, : new_slice.start
        ].T
        self._border_indices[variables] = np.arange(new_slice.start, new_slice.stop)
        self.border_size = new_slice.stop

    def solve(self, indices: Indices, right_hand_side: Floats) -> Floats:
        """Solve the system at `indices`, which must pass `can_solve`. Raise LinAlgError if it is singular."""
        full_solution = np.zeros((len(self._matrix), right_hand_side.shape[1]))
        full_solution[indices] = right_hand_side
        forward_solution = self._solve_triangular(full_solution[self._factored_indices])
        if len(changed_indices := self._find_changed(indices)):
            self._extend_border(changed_indices[self._border_indices[changed_indices] < 0])
            border_indices = self._border_indices[changed_indices]
            added_mask = ~self._factored_mask[changed_indices]
            corner = self._matrix[np.ix_(changed_indices, changed_indices)] + self._ridge * np.eye(
                len(changed_indices)
            )
            schur = (
                corner * np.outer(added_mask, added_mask)
                - self._border_products[np.ix_(border_indices, border_indices)]
            )
            columns = self._border_columns[border_indices]
            full_solution[changed_indices] = np.linalg.solve(
                schur, full_solution[changed_indices] - columns @ forward_solution
            )
            forward_solution -= columns.T @ full_solution[changed_indices]
        full_solution[self._factored_indices] = self._solve_triangular(forward_solution, transpose=True)
        return full_solution[indices]
