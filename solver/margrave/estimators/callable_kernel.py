"""Support for kernels given as Python callables."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from scipy.sparse import issparse

from margrave.arrays import Array
from margrave.errors import InputError
from margrave.model import Model, Outputs, ScoreResult
from margrave.model.scorer import PREDICT_ONLY

KernelFunction = Callable[[Any, Any], Any]


def count_rows(rows: Any) -> int:
    """Return the row count of an array or of any sequence that the kernel accepts, such as strings."""
    return rows.shape[0] if hasattr(rows, "shape") else len(rows)


def compute_kernel_matrix(
    function: KernelFunction, rows: Any, other_rows: Any, dtype: Any = np.float64
) -> Array:
    """Call `function(rows, other_rows)`, and check that the result has the right shape and is finite."""
    values = function(rows, other_rows)
    values = np.asarray(values.toarray() if issparse(values) else values, dtype, order="C")
    if values.shape != (expected_shape := (count_rows(rows), count_rows(other_rows))):
        raise InputError(
            f"The kernel function returned shape {values.shape}, but must return {expected_shape}: "
            "one value per pair of rows from its two arguments."
        )
    if not np.isfinite(values).all():
        raise InputError("The kernel function returned NaN or infinity. It must return finite numbers.")
    return values


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CallableKernelModel(Model):
    """A linear model over the kernel values between the input and `training_rows`. It cannot be saved."""

    function: KernelFunction
    training_rows: Any

    def score(
        self,
        rows: Any,
        outputs: Outputs = PREDICT_ONLY,
        threads: int | None = None,
        count_out_of_support: bool = True,
        *,
        encoding: str | None = None,
    ) -> ScoreResult:
        kernel_matrix = compute_kernel_matrix(self.function, rows, self.training_rows)
        return super().score(kernel_matrix, outputs, threads, count_out_of_support)

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        raise InputError(
            "A model with a callable kernel cannot be saved or served, because a model file contains no code. "
            "Use a built-in kernel or kernel='precomputed', or pickle the estimator."
        )
