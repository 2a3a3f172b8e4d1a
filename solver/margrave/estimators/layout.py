"""A `Model`'s coefficients in scikit-learn's layout and sign convention. Scoring does not use them."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.estimators.callable_kernel import CallableKernelModel
from margrave.kernels.expansion.evaluator import compute_primal_weights
from margrave.model import Model, get_decision_rule
from margrave.model.linear import convert_to_primal
from margrave.training.model_assembly import FitResult


def _apply_sparse_interface(matrix: Matrix) -> Any:
    """Convert a sparse array to `csr_matrix`, unless scikit-learn's `sparse_interface` is "sparray"."""
    if isinstance(matrix, np.ndarray) or get_config().get("sparse_interface") == "sparray":
        return matrix
    return csr_matrix(matrix)


class Layout:
    """Lazily computed fitted attributes. They are copies, so modifying them does not affect predictions."""

    # Pickles from the first release call the constructor with these two arguments.
    def __init__(self, fit: FitResult, own_kernel: bool) -> None:
        self._dual_model = fit.model
        self._support_classes = fit.support_classes
        self._is_precomputed = own_kernel

    def to_state(self) -> dict[str, Any]:
        """Return the state as bytes and arrays only, which skops serializes without a trusted type."""
        return {
            "dual": self._dual_model.__getstate__(),
            "classes": self._support_classes,
            "own_kernel": self._is_precomputed,
        }

    @classmethod
    def from_state(cls, dual: dict[str, Any], classes: Indices, own_kernel: bool) -> Self:
        layout = cls.__new__(cls)
        layout._support_classes, layout._is_precomputed = classes, own_kernel
        layout._dual_model = object.__new__(CallableKernelModel if "function" in dual else Model)
        layout._dual_model.__setstate__(dict(dual))
        return layout

    @cached_property
    def model(self) -> Model:
        """The model used for prediction. A linear one stores only a weight vector per subproblem."""
        return self._dual_model if self._is_precomputed else convert_to_primal(self._dual_model)

    def _expand_to_input_width(self, matrix: Matrix) -> Any:
        """Restore the input column indices; a very wide sparse model stores only the used columns."""
        encoder = self._dual_model.encoder
        if encoder.kept and not isinstance(matrix, np.ndarray):
            entries = matrix.data, np.array(encoder.kept, np.int32)[matrix.indices], matrix.indptr
            matrix = csr_array(entries, shape=(matrix.shape[0], encoder.input_width))
        return _apply_sparse_interface(matrix)

    @cached_property
    def n_support(self) -> Array:
        class_count = len(self._dual_model.classes or ()) or 1
        return np.bincount(self._support_classes, minlength=class_count).astype(np.int32)

    @cached_property
    def support_vectors(self) -> Any:
        return (
            np.empty((0, 0))
            if self._is_precomputed
            else self._expand_to_input_width(self._dual_model.support_vectors.copy())
        )

    @cached_property
    def dual_coef(self) -> Any:
        """The dual coefficients: for each support vector, one row per other class, in order."""
        model = self._dual_model
        coefficients = model.alphas.copy()
        class_pairs = get_decision_rule(model).subproblem_classes
        if len(class_pairs) > 1:
            entries = coefficients.tocoo()
            vector_classes = self._support_classes[entries.col]
            opposing_classes = np.array(class_pairs).sum(axis=1)[entries.row] - vector_classes
            shape = len(self.n_support) - 1, coefficients.shape[1]
            coefficients = csr_array(
                (entries.data, (opposing_classes - (opposing_classes > vector_classes), entries.col)),
                shape=shape,
            )
        return _apply_sparse_interface(coefficients if model.encoder.sparse else coefficients.toarray())

    @cached_property
    def _primal_weights(self) -> Matrix:
        # The alphas sum to zero whenever there is an offset, so the offset affects only rounding error.
        model = self._dual_model
        return compute_primal_weights(
            model.support_vectors, model.alphas, model.scaler.offset, model.scaler.scale
        )

    @cached_property
    def coef(self) -> Any:
        weights = self._primal_weights.copy()
        (weights if isinstance(weights, np.ndarray) else weights.data).flags.writeable = False
        return self._expand_to_input_width(weights)

    @cached_property
    def intercept(self) -> Floats:
        model = self._dual_model
        if not model.scaler.offset.any():
            return model.biases.copy()
        return model.biases - self._primal_weights @ model.scaler.offset

    @cached_property
    def platt(self) -> Floats:
        """LIBSVM's A and B in P = 1 / (1 + exp(A * f + B)); for two classes, P is the first class's."""
        platt = self._dual_model.platt
        if platt is None:
            return np.empty((2, 0))
        return (platt * [-1, 1 if len(platt) == 1 else -1]).T
