"""The Newton system in two forms: over the free variables, or over features Z where K = Z Z'.

Both represent the trial function as its difference from the anchor's function. `compute_step` takes
`beta_changes`, the clipped beta minus the anchor, and solves for the trial function and biases that match it.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.kernels.gram.matrix import GramMatrix
from margrave.smo.cholesky import BorderedCholesky
from margrave.smo.problem import DualProblem


class NewtonStep(NamedTuple):
    direction: Floats  # of the trial function
    bias_step: Array
    outputs: Floats  # the direction's value at each variable
    slope: float  # of the merit function, at step length 0
    curvature: float  # the direction's squared norm


def _combine_rows(weights: Floats, matrix: Matrix) -> Floats:
    if 6 * np.count_nonzero(weights) > len(weights):
        return weights @ matrix
    nonzero_indices = np.flatnonzero(weights != 0)
    return weights[nonzero_indices] @ matrix[nonzero_indices]


class MatrixSystem:
    """Represents the trial function as a linear combination of the variables' kernel rows."""

    def __init__(self, matrix: Floats) -> None:
        self._matrix = np.ascontiguousarray(matrix)
        self.diagonal, self.size = np.abs(matrix.diagonal()), len(matrix)
        self._factor: BorderedCholesky | None = None
        self.has_bordered_factor = False  # whether any step bordered a factor instead of factoring again

    def multiply(self, vector: Floats) -> Floats:
        return _combine_rows(vector, self._matrix)

    def compute_step(
        self,
        trial: Floats,
        beta_changes: Floats,
        free_indices: Indices,
        group_indicators: Floats,
        constraint_errors: Floats,
        bias_damping: Floats,
        sigma: float,
    ) -> NewtonStep:
        mismatch = beta_changes - trial
        direction = mismatch.copy()
        direction[free_indices] = 0.0
        solutions = np.column_stack(
            [mismatch[free_indices] / sigma - self.multiply(direction)[free_indices], group_indicators.T]
        )
        if len(free_indices):
            if not (self._factor and self._factor.can_solve(free_indices, 1 / sigma)):
                self._factor = None  # free its memory before the next factorization
                self._factor = BorderedCholesky(self._matrix, free_indices, 1 / sigma)
            solutions = self._factor.solve(free_indices, solutions)
            self.has_bordered_factor |= self._factor.border_size > 0
        schur = group_indicators @ solutions[:, 1:] + np.diag(bias_damping)
        bias_step = np.linalg.solve(
            schur, constraint_errors + group_indicators @ (solutions[:, 0] - mismatch[free_indices])
        )
        direction[free_indices] = solutions[:, 0] - solutions[:, 1:] @ bias_step
        outputs = self.multiply(direction)
        return NewtonStep(
            direction,
            bias_step,
            outputs,
            float(-mismatch @ outputs - constraint_errors @ bias_step),
            float(direction @ outputs),
        )


class FeatureSystem:
    """Represents the trial function as a primal weight vector, so time and memory are linear in the rows."""

    def __init__(self, features: Matrix, problem: DualProblem, gram: GramMatrix) -> None:
        self._features, self._problem = features, problem
        self.diagonal, self.size = gram.diagonal[problem.variable_rows], features.shape[1]

    def _to_primal(self, vector: Floats) -> Floats:
        return _combine_rows(self._problem.sum_by_row(vector), self._features)

    def multiply(self, vector: Floats) -> Floats:
        return self._problem.expand_to_variables(self._features @ self._to_primal(vector))

    def compute_step(
        self,
        trial: Floats,
        beta_changes: Floats,
        free_indices: Indices,
        group_indicators: Floats,
        constraint_errors: Floats,
        bias_damping: Floats,
        sigma: float,
    ) -> NewtonStep:
        row_count, column_count = self._features.shape
        features = (
            self._features
            if len(free_indices) == row_count == len(beta_changes)
            else self._features[free_indices % row_count]
        )
        products = features.T @ features
        hessian = np.empty((column_count + len(constraint_errors),) * 2)
        hessian[:column_count, :column_count] = (
            products if isinstance(products, np.ndarray) else products.toarray()
        )
        hessian[column_count:, :column_count] = group_indicators @ features
        hessian[:column_count, column_count:] = hessian[column_count:, :column_count].T
        hessian[column_count:, column_count:] = group_indicators @ group_indicators.T
        hessian.flat[:: len(hessian) + 1] += np.append(np.ones(column_count), bias_damping) / sigma
        mismatch = np.append(self._to_primal(beta_changes) - trial, constraint_errors)
        factor = cho_factor(hessian.T, lower=True, overwrite_a=True, check_finite=False)
        solution = cho_solve(factor, mismatch / sigma, check_finite=False)
        direction = solution[:column_count]
        outputs = self._problem.expand_to_variables(self._features @ direction)
        return NewtonStep(
            direction,
            solution[column_count:],
            outputs,
            float(-mismatch @ solution),
            float(direction @ direction),
        )
