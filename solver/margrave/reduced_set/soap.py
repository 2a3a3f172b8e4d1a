"""SOAP (Vyas et al., 2024): Adam in the eigenbases of a matrix gradient's row and column covariances.

Neighboring vectors are nearly collinear, so the loss is ill-conditioned and plain Adam converges slowly.
"""

import numpy as np

from margrave.arrays import Array

MAX_PRECONDITIONER_SIZE = 160  # larger dimensions are not rotated, because eigendecomposition is O(n^3)
_BETA1, _BETA2 = 0.9, 0.97  # Adam's moment decay rates, per step
_COVARIANCE_DECAY = 0.6  # per eigenbasis update
_EARLY_UPDATE_STEPS, _UPDATE_INTERVAL_STEPS = (5, 20), 50
_DAMPING = 0.01


class _Preconditioner:
    """The gradient covariance along one dimension, and its eigenvectors."""

    def __init__(self, size: int) -> None:
        self.covariance = np.zeros((size, size), np.float32)
        self.eigenvectors = np.eye(size, dtype=np.float32)

    def update_eigenvectors(self) -> Array:
        """Recompute the eigenvectors, and return the squared change-of-basis matrix (new x old)."""
        old_eigenvectors, max_variance = self.eigenvectors, self.covariance.diagonal().max()
        if max_variance > 0:
            self.eigenvectors = np.linalg.eigh(self.covariance / max_variance)[1]
        self.covariance *= _COVARIANCE_DECAY
        return np.square(self.eigenvectors.T @ old_eigenvectors)


class SoapOptimizer:
    def __init__(self, shape: tuple[int, int], precondition: bool = True) -> None:
        self._left, self._right = (
            _Preconditioner(size) if precondition and 1 < size <= MAX_PRECONDITIONER_SIZE else None
            for size in shape
        )
        self._first_moment, self._second_moment = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self._step_count = 0

    def _rotate(self, matrix: Array) -> Array:
        matrix = self._left.eigenvectors.T @ matrix if self._left else matrix
        return matrix @ self._right.eigenvectors if self._right else matrix

    def _rotate_back(self, matrix: Array) -> Array:
        matrix = self._left.eigenvectors @ matrix if self._left else matrix
        return matrix @ self._right.eigenvectors.T if self._right else matrix

    def _update_eigenbases(self) -> None:
        first_moment = self._rotate_back(self._first_moment)
        if self._left:
            self._second_moment = self._left.update_eigenvectors() @ self._second_moment
        if self._right:
            self._second_moment = self._second_moment @ self._right.update_eigenvectors().T
        self._first_moment = self._rotate(first_moment)

    def compute_direction(self, gradient: Array) -> Array:
        """Update the moments and return the ascent direction, whose entries have magnitude up to about 1."""
        self._step_count += 1
        if self._left:
            self._left.covariance += gradient @ gradient.T
        if self._right:
            self._right.covariance += gradient.T @ gradient
        if self._step_count in _EARLY_UPDATE_STEPS or self._step_count % _UPDATE_INTERVAL_STEPS == 0:
            self._update_eigenbases()
        gradient = self._rotate(gradient)
        self._first_moment += (1 - _BETA1) * (gradient - self._first_moment)
        self._second_moment += (1 - _BETA2) * (gradient * gradient - self._second_moment)
        denominator = np.sqrt(self._second_moment / (1 - _BETA2**self._step_count))
        denominator += _DAMPING * denominator.mean() + 1e-9
        return self._rotate_back(self._first_moment / denominator)
