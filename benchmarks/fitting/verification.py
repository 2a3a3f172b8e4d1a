"""Verify any library's solution from its dual coefficients, in float64 numpy and without Margrave's code."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse
from threadpoolctl import threadpool_limits

from benchmarks.cases import Case, TrainTestSplit, to_dense
from margrave.arrays import Array, Floats, Matrix

_DEFAULT_OPTIONS: dict[str, Any] = {
    "kernel": "rbf",
    "C": 1.0,
    "nu": 0.5,
    "epsilon": 0.1,
    "degree": 3,
    "coef0": 0,
}
_CHUNK_ROWS = 128
_MIN_DENSITY_FOR_BLAS = 0.02


@dataclass(frozen=True)
class Solution:
    """The fitted attributes of scikit-learn's SVMs, which every implementation provides."""

    support: Array
    n_support: Array
    dual_coef: Floats
    intercept: Floats
    gamma: float
    precision: str

    @classmethod
    def from_estimator(cls, estimator: Any, gamma: float, precision: str) -> Solution:
        return cls(
            np.asarray(estimator.support_, np.int32).ravel(),
            np.asarray(estimator.n_support_, np.int32),
            np.array(to_dense(estimator.dual_coef_), np.float64, order="C", ndmin=2),
            np.array(to_dense(estimator.intercept_), np.float64).ravel(),
            gamma,
            precision,
        )


class SolutionVerifier:
    """Recomputes the predictions, test score and KKT gap of a `Solution`."""

    def __init__(self, case: Case, split: TrainTestSplit, solution: Solution) -> None:
        self._case, self._split, self._solution = case, split, solution
        self._options = _DEFAULT_OPTIONS | case.options
        support_vectors: Any = split.X_train[solution.support]
        min_nonzeros = _MIN_DENSITY_FOR_BLAS * np.prod(support_vectors.shape)
        self._use_blas = not issparse(support_vectors) or support_vectors.nnz > min_nonzeros
        self._support_vectors: Any = to_dense(support_vectors) if self._use_blas else support_vectors
        self._squared_norms = (support_vectors * support_vectors).sum(axis=1)
        self._class_count = len(solution.dual_coef) + 1
        self._class_pairs = np.array(list(combinations(range(self._class_count), 2)))
        self._alphas = self._build_pairwise_alphas()

    def _build_pairwise_alphas(self) -> csr_array:
        """Return the coefficients with shape (subproblem_count, support_vector_count).

        The rows of `dual_coef` index the classes other than each support vector's own.
        """
        dual_coef = self._solution.dual_coef
        if self._class_count == 2:
            return csr_array(dual_coef)
        pair_indices = np.zeros((self._class_count,) * 2, int)
        pair_indices[*self._class_pairs.T] = pair_indices[*self._class_pairs.T[::-1]] = np.arange(
            len(self._class_pairs)
        )
        coef_rows, vector_indices = dual_coef.nonzero()
        vector_classes = self._split.y_train[self._solution.support[vector_indices]]
        subproblem_indices = pair_indices[vector_classes, coef_rows + (coef_rows >= vector_classes)]
        return csr_array(
            (dual_coef[coef_rows, vector_indices], (subproblem_indices, vector_indices)),
            (len(self._class_pairs), dual_coef.shape[1]),
        )

    def _compute_kernel(self, rows: Any) -> Floats:
        """Return the kernel matrix with shape (support_vector_count, row_count)."""
        name, gamma = self._options["kernel"], self._solution.gamma
        values = (
            self._support_vectors @ to_dense(rows).T
            if self._use_blas
            else (self._support_vectors @ rows.T).toarray()
        )
        if name == "rbf":
            values *= 2 * gamma
            values -= gamma * self._squared_norms[:, None]
            values -= gamma * (rows * rows).sum(axis=1)
            return np.exp(values, out=values)
        if name == "linear":
            return values
        argument = gamma * values + self._options["coef0"]
        return np.tanh(argument) if name == "sigmoid" else argument ** self._options["degree"]

    def _map_kernel_chunks(self, function: Callable[[Floats], Array], rows: Matrix) -> Array:
        """Apply `function` to the kernel matrix of each chunk of `rows`, and concatenate the results."""
        chunks = (rows[start : start + _CHUNK_ROWS] for start in range(0, rows.shape[0], _CHUNK_ROWS))
        with threadpool_limits(1), ThreadPoolExecutor(4) as pool:
            return np.concatenate(list(pool.map(lambda chunk: function(self._compute_kernel(chunk)), chunks)))

    def predict(self, rows: Matrix, break_ties: bool) -> Array:
        """Predict `rows`. Tied votes go to the larger margin sum if `break_ties`, else to the first class."""
        first_class_indicators, second_class_indicators = np.eye(self._class_count)[self._class_pairs.T]

        def predict_chunk(kernel_values: Floats) -> Array:
            margins = (self._alphas @ kernel_values).T + self._solution.intercept
            if self._case.is_regression:
                return margins[:, 0]
            if self._case.estimator == "OneClassSVM":
                return np.where(margins[:, 0] >= 0, 1, -1)
            if self._class_count == 2:
                return (margins[:, 0] > 0).astype(int)
            votes = (margins >= 0) @ first_class_indicators + (margins < 0) @ second_class_indicators
            margin_sums = margins @ (first_class_indicators - second_class_indicators)
            top_vote_mask = votes == votes.max(axis=1, keepdims=True)
            return np.where(top_vote_mask, margin_sums if break_ties else 0, -np.inf).argmax(axis=1)

        return self._map_kernel_chunks(predict_chunk, rows)

    def compute_score(self, y_pred: Array) -> float:
        """Return R², accuracy, or for novelty detection the fraction of rows predicted normal."""
        y_true = self._split.y_test
        if self._case.is_regression:
            return float(1 - np.mean((y_true - y_pred) ** 2) / y_true.var())
        return float(np.mean(y_pred == (1 if self._case.estimator == "OneClassSVM" else y_true)))

    def _compute_kernel_sums(self, rows: Matrix, alphas: csr_array) -> Floats:
        weights = alphas.toarray() if alphas.shape[0] == 1 else alphas
        return self._map_kernel_chunks(lambda kernel_values: (weights @ kernel_values).T, rows)

    def compute_kkt_gap(self) -> float:
        """Return the maximum KKT violation, m(alpha) - M(alpha), over all training rows and class pairs."""
        X_train, y_train = self._split.X_train, self._split.y_train
        beta = np.zeros(len(y_train))
        if self._class_count == 2:
            beta[self._solution.support] = self._solution.dual_coef[0]
            return self._compute_subproblem_gap(
                beta, self._compute_kernel_sums(X_train, self._alphas)[:, 0], y_train
            )
        class_row_indices = [np.flatnonzero(y_train == label) for label in range(self._class_count)]
        kernel_sums = [
            self._compute_kernel_sums(
                X_train[row_indices], self._alphas[(self._class_pairs == label).any(axis=1)]
            )
            for label, row_indices in enumerate(class_row_indices)
        ]
        gaps = []
        for subproblem_index, (first_class, second_class) in enumerate(self._class_pairs):
            beta[self._solution.support] = self._alphas[[subproblem_index]].toarray()[0]
            row_indices = np.concatenate([class_row_indices[first_class], class_row_indices[second_class]])
            outputs = np.concatenate(
                [kernel_sums[first_class][:, second_class - 1], kernel_sums[second_class][:, first_class]]
            )
            gaps.append(
                self._compute_subproblem_gap(beta[row_indices], outputs, y_train[row_indices] == first_class)
            )
        return max(gaps)

    def _compute_subproblem_gap(self, beta: Floats, kernel_sums: Floats, targets: Array) -> float:
        """Return one subproblem's KKT gap, from the signed dual coefficients `beta`.

        A multiplier at 0 or C bounds the bias on one side. A free multiplier bounds it on both.
        """
        estimator_name, C, epsilon = self._case.estimator, self._options["C"], self._options["epsilon"]
        if estimator_name == "NuSVC":
            C = np.abs(beta).sum() / (self._options["nu"] * len(beta))
        elif estimator_name == "OneClassSVM":
            C = 1.0
        # Allow for rounding in multipliers that a float32 solver set to C.
        upper_bound = C * (1 - (1e-5 if self._solution.precision == "float32" else 1e-10))

        def compute_bias_bounds(sign: int, selection: Any, residuals: Floats) -> tuple[float, float]:
            alphas, residuals = sign * beta[selection], residuals[selection]
            below_bound_mask, positive_mask = alphas < upper_bound, alphas > 0
            lower, upper = (below_bound_mask, positive_mask)[::sign]
            return residuals[lower].max(initial=-np.inf), residuals[upper].min(initial=np.inf)

        all_rows = slice(None)
        if estimator_name == "OneClassSVM":
            bias_bounds = [compute_bias_bounds(1, all_rows, -kernel_sums)]
        elif self._case.is_regression:
            bias_bounds = [
                compute_bias_bounds(sign, all_rows, targets - kernel_sums - sign * epsilon)
                for sign in (1, -1)
            ]
        else:
            bias_bounds = [
                compute_bias_bounds(sign, (targets > 0) == (sign > 0), sign - kernel_sums) for sign in (1, -1)
            ]
        lower, upper = np.array(bias_bounds).T
        # The nu formulations have a separate threshold for each sign.
        gap = (lower - upper).max() if estimator_name.startswith("Nu") else lower.max() - upper.min()
        return max(0.0, float(gap))
