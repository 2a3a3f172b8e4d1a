"""Validation of rows, targets and sample weights, compatible with scikit-learn's.

scikit-learn's validation costs more than scoring a row or fitting a small problem, so well-formed numeric
arrays skip it. All other input goes through it, and gets its conversions, warnings and error messages.
"""

from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix, issparse
from sklearn.utils.validation import validate_data

from margrave.arrays import Array, Floats, Matrix
from margrave.encoding import EncodedRows
from margrave.encoding.sparse_rows import check_sparse_structure, to_canonical_csr
from margrave.errors import InputError
from margrave.model import Encoder

_FAST_PATH_TYPES = np.ndarray, csr_array, csr_matrix
_VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64, "order": "C"}


def _is_numeric_matrix(rows: Any) -> bool:
    return type(rows) in _FAST_PATH_TYPES and rows.ndim == 2 and rows.dtype.kind in "fiub" and all(rows.shape)


def _is_valid_target_array(targets: Any, row_count: int) -> bool:
    if type(targets) is not np.ndarray or targets.shape != (row_count,):
        return False
    return targets.dtype.kind in "iubU" or (targets.dtype.kind == "f" and bool(np.isfinite(targets).all()))


def _encode_training_rows(rows: Any, feature_names: Array | None = None) -> tuple[Matrix, Encoder]:
    if issparse(rows) and feature_names is None:
        encoder, matrix = Encoder.create_sparse(to_canonical_csr(rows))
        return encoder.transform(matrix), encoder
    encoder = Encoder.create_numeric(rows.shape[1], feature_names, sparse=not isinstance(rows, np.ndarray))
    return encoder.encode(rows).matrix, encoder


def validate_training_data(
    estimator: Any, rows: Any, targets: Any, supervised: bool
) -> tuple[Matrix, Encoder, Any]:
    """Return the encoded matrix, its encoder and the targets.

    Sets `n_features_in_` and `feature_names_in_` on `estimator`.
    """
    if issparse(rows):
        check_sparse_structure(rows)  # scikit-learn's conversion would trust the indices
    if _is_numeric_matrix(rows) and (not supervised or _is_valid_target_array(targets, rows.shape[0])):
        try:
            matrix, encoder = _encode_training_rows(rows)
        except InputError:
            pass
        else:
            estimator.n_features_in_ = rows.shape[1]
            vars(estimator).pop("feature_names_in_", None)
            return matrix, encoder, targets
    if supervised:
        rows, targets = validate_data(estimator, rows, targets, **_VALIDATION_OPTIONS)
    else:
        rows = validate_data(estimator, rows, **_VALIDATION_OPTIONS)
    return *_encode_training_rows(rows, getattr(estimator, "feature_names_in_", None)), targets


def try_fast_encode(rows: Any, encoder: Encoder) -> EncodedRows | None:
    """Encode `rows`, or return None if they need scikit-learn's validation.

    Non-finite values are rejected later, during scoring.
    """
    if not _is_numeric_matrix(rows) or rows.shape[1] != encoder.input_width or encoder.named:
        return None
    if type(rows) is np.ndarray and encoder.is_identity:
        return EncodedRows(np.require(rows, np.float64, ["C", "A"]), {}, {})
    return encoder.encode(rows)


def validate_prediction_rows(estimator: Any, rows: Any) -> Matrix:
    if issparse(rows):
        check_sparse_structure(rows)
    return validate_data(estimator, rows, reset=False, **_VALIDATION_OPTIONS)


def validate_sample_weight(sample_weight: Any, shape: tuple[int, ...]) -> Floats | None:
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, np.float64)
    if weights.shape == (0,):
        return None
    if weights.shape != shape[:1]:
        raise InputError(
            f"sample_weight and X have incompatible shapes: {weights.shape} vs {shape}. "
            "Pass one weight per row."
        )
    if (weights <= 0).all():
        raise InputError(
            "Invalid input - all samples have zero or negative weights. "
            "sample_weight must have a non-zero, positive value."
        )
    if not (valid_mask := (weights >= 0) & (weights < np.inf)).all():
        row_index = valid_mask.argmin()
        raise InputError(
            f"sample_weight must be finite and not negative, but row {row_index} has {weights[row_index]:g}. "
            "Use a weight of 0 to exclude a row."
        )
    return weights
