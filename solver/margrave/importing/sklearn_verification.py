"""Comparison of an imported model with its scikit-learn source on sample rows."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from margrave.arrays import Array, Floats, to_dense
from margrave.errors import InputError
from margrave.importing.sklearn_columns import TracedColumn
from margrave.model import Model

_MAX_ROWS, _MAX_VALUES = 64, 2**22
# Relative to the largest output. It allows for the source's own rounding error on unscaled data.
_RELATIVE_TOLERANCE = 1e-4
# With probability=True, LIBSVM stops its pairwise coupling before convergence.
_COUPLING_TOLERANCE = 0.05
_ROUNDING_TOLERANCE = 1e-9
_REMEDY = "Simplify the estimator, or train on its data with margrave.train."


def verify_import(source: Any, steps: Sequence[Any], inputs: list[TracedColumn], model: Model) -> None:
    """Raise InputError unless `model` has the decisions, probabilities and labels of `source`.

    `steps` are the steps of `source`, with the SVM last. `inputs` are its traced input columns, or empty if
    it has no transformers.
    """
    source_rows, model_rows = _build_sample_rows(steps[0], inputs, model)
    is_pairwise = getattr(steps[-1], "decision_function_shape", None) == "ovo"
    methods = {
        "predict": "predict",
        "decision_function": "pairwise" if is_pairwise else "decision",
        "predict_proba": "probabilities",
    }
    methods = {method: output for method, output in methods.items() if hasattr(source, method)}
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = {method: getattr(source, method)(source_rows) for method in methods}
        arrays = model.score(model_rows, ("margins", "decision", *methods.values())).arrays  # type: ignore[arg-type]
    except Exception as error:
        raise InputError(
            f"The import of the {type(source).__name__} cannot be verified, because scoring sample rows raised "
            f"{type(error).__name__}: {error}. Fit it again with the installed scikit-learn."
        ) from error
    margins, decisions, *outputs = arrays
    actual = dict(zip(methods, outputs, strict=True))
    is_stable = np.ones(len(margins), bool)
    scores = actual["predict_proba"] if model.calibrated else decisions
    if model.multiclass == "ovo" and margins.shape[1] > 1:
        # Rounding error decides a vote whose margin is zero, and the source breaks tied votes by class order.
        is_stable = (np.abs(margins) > _ROUNDING_TOLERANCE).all(axis=1)
        scores = scores if model.calibrated else scores.round()
    for method in methods:
        if method == "predict" and model.task != "regress":
            is_equal = (actual[method] == expected[method]) | _find_ties(scores)
        else:
            is_coupled = method == "predict_proba" and not model.calibrated
            tolerance = _COUPLING_TOLERANCE if is_coupled else _compute_tolerance(expected[method])
            errors = np.abs(actual[method] - expected[method]).reshape(len(margins), -1)
            is_equal = (errors <= tolerance).all(axis=1)
        if mismatch_count := np.count_nonzero(is_stable & ~is_equal):
            raise InputError(
                f"The {type(source).__name__} cannot be imported: the converted model differs from its {method} "
                f"on {mismatch_count} of {len(margins)} sample rows. {_REMEDY}"
            )


def _compute_tolerance(values: Floats) -> float:
    return _RELATIVE_TOLERANCE * np.abs(values).max() + _ROUNDING_TOLERANCE


def _find_ties(scores: Floats) -> Array:
    """Return a mask of the rows whose two best classes have equal scores, within the tolerance."""
    differences = np.abs(scores) if scores.ndim == 1 else np.diff(np.sort(scores)[:, -2:]).ravel()
    return differences <= _compute_tolerance(scores)


def _sample_encoded_rows(model: Model, row_count: int, rng: np.random.Generator) -> Floats:
    """Return support vectors, at which no kernel vanishes, or else random rows on the scaler's scale."""
    vector_count, width = model.support_vectors.shape
    if vector_count and not model.summary.weight_vectors:
        return to_dense(model.support_vectors[rng.integers(vector_count, size=row_count)])
    _, offset, scale = model.scaler
    return offset + rng.random((row_count, width)) / np.where(scale == 0, np.inf, scale)


def _build_sample_rows(first_step: Any, inputs: list[TracedColumn], model: Model) -> tuple[Any, Any]:
    """Return the same sample rows in the source's input format and in the model's."""
    encoder, rng = model.encoder, np.random.default_rng(0)
    input_width = len(inputs) or encoder.input_width
    row_count = int(np.clip(_MAX_VALUES // max(input_width, encoder.width), 2, _MAX_ROWS))
    encoded = _sample_encoded_rows(model, row_count, rng)
    names = [column.feature.name for column in inputs] or [feature.name for feature in encoder.named]
    matrix = np.zeros((row_count, input_width))
    if encoder.named:
        indices = {name: index for index, name in enumerate(names)}
        first_columns = encoder.layout.column_offsets[:-1]
        matrix[:, [indices[name] for name in encoder.layout.names]] = encoded[:, first_columns]
    else:
        matrix[:, list(encoder.kept) or slice(None)] = encoded
    if any(column.samples.values for column in inputs):
        matrix = matrix.astype(object)
    for index, column in enumerate(inputs):
        if values := column.samples.values:
            matrix[:, index] = [values[choice] for choice in rng.integers(len(values), size=row_count)]
        elif column.samples.is_nan_imputed:
            matrix[rng.random(row_count) < 0.2, index] = np.nan

    model_rows = [dict(zip(names, row, strict=True)) for row in matrix.tolist()] if encoder.named else matrix
    if hasattr(first_step, "feature_names_in_"):
        return _build_frame(dict(zip(names, matrix.T.tolist(), strict=True))), model_rows
    # A vectorizer has no n_features_in_, and takes a list of documents.
    return (matrix.copy() if hasattr(first_step, "n_features_in_") else matrix[:, 0].tolist()), model_rows


def _build_frame(columns: dict[str, list[Any]]) -> Any:
    """Return a pandas DataFrame, or a polars one if pandas, which is not a dependency, is not installed."""
    if find_spec("pandas"):
        import pandas

        return pandas.DataFrame(columns)
    import polars

    return polars.DataFrame(columns)
