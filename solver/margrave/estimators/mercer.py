"""Mercer's condition: a kernel's matrix on any rows is symmetric and has no negative eigenvalue."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array, resample

from margrave.arrays import Array
from margrave.choices import GammaChoice
from margrave.dataset import Dataset
from margrave.encoding.sparse_rows import check_sparse_structure
from margrave.errors import InputError
from margrave.estimators.callable_kernel import compute_kernel_matrix, count_rows
from margrave.model import Encoder
from margrave.training.fit_options import FitOptions
from margrave.training.preprocessing import prepare_training_data

# Formulas with cancellation, such as an expanded squared distance, have errors far above machine epsilon.
_MIN_RELATIVE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class MercerCheck:
    """The result of `check_mercer`: truthy if the sample shows no violation. Only a failure is conclusive."""

    symmetric: bool
    positive_semidefinite: bool
    asymmetry: float  # the largest |K(x, z) - K(z, x)|
    smallest_eigenvalue: float  # of the matrix's symmetric part
    rows: int

    def __bool__(self) -> bool:
        return self.symmetric and self.positive_semidefinite


def _sample_rows(rows: Any, max_rows: int, seed: int) -> Any:
    if count_rows(rows) == 0 or max_rows < 1:
        raise InputError(
            f"check_mercer needs at least 1 row and sample >= 1; got {count_rows(rows)} rows and sample={max_rows}."
        )
    return resample(rows, replace=False, n_samples=min(count_rows(rows), max_rows), random_state=seed)


def _compute_sampled_kernel_matrix(
    kernel: Any, X: Any, max_rows: int, seed: int, kernel_options: dict[str, Any]
) -> Array:
    if X is None and (callable(kernel) or isinstance(kernel, str)):
        raise InputError("X is required if kernel is a function or a name. Pass the rows to evaluate it on.")
    if issparse(X):
        check_sparse_structure(X)
    if callable(kernel):
        rows = _sample_rows(X, max_rows, seed)
        return compute_kernel_matrix(kernel, rows, rows, dtype=None)
    if isinstance(kernel, str) and kernel != "precomputed":
        rows = check_array(X, accept_sparse="csr")
        encoder = Encoder.create_numeric(rows.shape[1])
        dataset = Dataset(encoder.encode(rows).matrix, encoder, "novelty", None)
        fit_options = FitOptions(**kernel_options, kernel=kernel, scale="none")
        gram = prepare_training_data(dataset, fit_options, impute=False).gram
        return gram.compute_submatrix(_sample_rows(np.arange(rows.shape[0]), max_rows, seed))
    kernel_matrix = check_array(X if isinstance(kernel, str) else kernel)
    if kernel_matrix.shape[0] != kernel_matrix.shape[1]:
        raise InputError(f"The kernel matrix must be square, but has shape {kernel_matrix.shape}.")
    row_indices = _sample_rows(np.arange(len(kernel_matrix)), max_rows, seed)
    return kernel_matrix[np.ix_(row_indices, row_indices)]


def check_mercer(
    kernel: Any,
    X: Any = None,
    *,
    sample: int = 1000,
    seed: int = 0,
    gamma: float | GammaChoice = FitOptions.gamma,
    degree: int = FitOptions.degree,
    coef0: float = FitOptions.coef0,
) -> MercerCheck:
    """Check that a kernel matrix is symmetric and positive semidefinite, within rounding error.

    Args:
        kernel: A square kernel matrix, a function of two sets of rows, or a built-in kernel's name.
        X: The rows on which to evaluate a function or a built-in kernel.
        sample: The maximum number of randomly sampled rows.
        seed: The random seed of the sample.
        gamma: The built-in kernel's coefficient: a number, "scale" or "auto".
        degree: The degree of the polynomial kernel.
        coef0: The constant term of the polynomial and sigmoid kernels.
    """
    kernel_matrix = _compute_sampled_kernel_matrix(
        kernel, X, sample, seed, {"gamma": gamma, "degree": degree, "coef0": coef0}
    )
    machine_epsilon = float(np.finfo(kernel_matrix.dtype).eps) if kernel_matrix.dtype.kind == "f" else 0.0
    tolerance = max(4 * machine_epsilon, _MIN_RELATIVE_TOLERANCE)
    kernel_matrix = kernel_matrix.astype(np.float64)
    asymmetry = float(np.abs(kernel_matrix - kernel_matrix.T).max())
    eigenvalues = np.linalg.eigvalsh((kernel_matrix + kernel_matrix.T) / 2)
    return MercerCheck(
        symmetric=bool(asymmetry <= tolerance * np.abs(kernel_matrix).max()),
        positive_semidefinite=bool(eigenvalues[0] >= -tolerance * np.hypot.reduce(eigenvalues, initial=0.0)),
        asymmetry=asymmetry,
        smallest_eigenvalue=float(eigenvalues[0]),
        rows=len(kernel_matrix),
    )
