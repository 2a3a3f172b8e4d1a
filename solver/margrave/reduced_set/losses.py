"""Training examples and loss functions for reduced-set optimization."""

from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from margrave.arrays import Array, Matrix, stack_rows

# In units of the target's deviation. Beyond it the gradient is constant, as in support vector regression.
_HUBER_DELTA = 2.0
_MAX_LOGIT_RANGE = 30.0  # avoids float32 denormals, which are slow


class Examples(NamedTuple):
    matrix: Matrix  # transformed by CoordinateTransform
    targets: Array  # float32, shape (row_count, output_count)
    weights: Array

    @classmethod
    def concatenate(cls, parts: list[Examples]) -> Examples:
        matrices, targets, weights = zip(*parts, strict=True)
        return cls(stack_rows(matrices), np.vstack(targets), np.concatenate(weights))

    @property
    def row_count(self) -> int:
        return len(self.weights)

    def take(self, rows: Any) -> Examples:
        return Examples(self.matrix[rows], self.targets[rows], self.weights[rows])


class Loss(Enum):
    HUBER = auto()
    # targets are probabilities: of the second class if binary, else of each class
    LOGISTIC = auto()
    # squared error after arcsinh: precise near zero, order-preserving elsewhere
    RELATIVE = auto()

    def apply_activation(self, outputs: Array) -> Array:
        """Map raw `outputs` to the scale of the targets."""
        if self is Loss.HUBER:
            return outputs
        if self is Loss.RELATIVE:
            return np.arcsinh(outputs)
        if outputs.shape[1] == 1:
            return 0.5 + 0.5 * np.tanh(0.5 * outputs)
        exponentials = np.exp(np.maximum(outputs - outputs.max(axis=1, keepdims=True), -_MAX_LOGIT_RANGE))
        return exponentials / exponentials.sum(axis=1, keepdims=True)

    def compute_mean(self, outputs: Array, examples: Examples) -> float:
        outputs, targets = outputs.astype(np.float64), examples.targets
        if self is not Loss.LOGISTIC:
            errors = np.abs(self.apply_activation(outputs) - targets)[:, 0]
            clipped_errors = np.minimum(errors, _HUBER_DELTA if self is Loss.HUBER else np.inf)
            losses = clipped_errors * (errors - clipped_errors / 2)
        elif outputs.shape[1] == 1:
            losses = (np.logaddexp(0, outputs) - targets * outputs)[:, 0]
        else:
            losses = np.logaddexp.reduce(outputs, axis=1) - (targets * outputs).sum(axis=1)
        return float(np.average(losses, weights=examples.weights))

    def compute_gradient(self, outputs: Array, targets: Array) -> Array:
        """Return the derivative of each row's loss with respect to `outputs`."""
        errors = self.apply_activation(outputs) - targets
        if self is Loss.HUBER:
            return errors.clip(-_HUBER_DELTA, _HUBER_DELTA)
        return errors / np.sqrt(1 + outputs * outputs) if self is Loss.RELATIVE else errors
