"""Predictions of the live and the new model for rows derived from the live model's file."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.sparse import csr_array, lil_array

from margrave.arrays import Matrix, stack_rows, to_dense
from margrave.errors import RowError
from margrave.evaluation.predictions import Predictions, compute_predictions
from margrave.model import Encoder, Model

_MAX_SUPPORT_VECTORS, _MIN_ROWS = 1000, 10
_DOCUMENTS_PER_CLASS, _MAX_DOCUMENTS, _TERMS_PER_DOCUMENT = 60, 5000, 8


class PairedPredictions(NamedTuple):
    """Both models' predictions for the same rows. Class indices refer to the new model's classes."""

    live: Predictions
    new: Predictions
    has_generated_text: bool = False


def _generate_documents(model: Model) -> csr_array:
    """Return encoded rows whose texts sample the most influential terms for one side of a subproblem."""
    rng, layout = np.random.default_rng(0), model.encoder.layout
    text_columns = np.r_[*layout.get_column_slices("text")]
    weights = csr_array(model.alphas @ csr_array(model.support_vectors)[:, text_columns])
    row_count = min(_DOCUMENTS_PER_CLASS * max(len(model.classes or ()), 4), _MAX_DOCUMENTS)
    rows = lil_array((row_count, layout.width))
    for row_index, subproblem_index in enumerate(rng.integers(weights.shape[0], size=row_count)):
        entries = slice(*weights.indptr[subproblem_index : subproblem_index + 2])
        importances = (weights.data[entries] * (-1) ** row_index).clip(0) ** 2
        if importances.any():
            terms = rng.choice(
                weights.indices[entries], _TERMS_PER_DOCUMENT, p=importances / importances.sum()
            )
            columns = np.unique(text_columns[terms])
            rows.rows[row_index], rows.data[row_index] = (
                columns.tolist(),
                [len(columns) ** -0.5] * len(columns),
            )
    if model.background is None:
        return csr_array(rows)
    background_rows = csr_array(model.background.rows)  # zero in the text columns
    return csr_array(rows) + background_rows[np.arange(row_count) % background_rows.shape[0]]


def _reencode_rows(matrix: Matrix, live: Encoder, new: Encoder) -> Matrix:
    """Convert `matrix` from the `live` encoding to the `new` one, matching columns by name.

    A word keeps its TF-IDF weight, and a date its relative position in the training period.
    """
    rows = lil_array(matrix)
    for column in live.skewed:
        rows[:, [column]] = live.inverse_transform_column(column, to_dense(matrix[:, [column]]))
    index_by_name = {name.casefold(): column_index for column_index, name in enumerate(new.column_names)}
    new_indices = np.array([index_by_name.get(name.casefold(), -1) for name in live.column_names])
    matched_indices = np.flatnonzero(new_indices >= 0)
    matrix = csr_array(rows) @ csr_array(
        (np.ones(len(matched_indices)), (matched_indices, new_indices[matched_indices])),
        (live.width, new.width),
    )
    matrix = matrix.sorted_indices() if new.sparse or new.layout.is_sparse else to_dense(matrix)
    return replace(new, ranges={}, idf={}).transform(matrix)


def predict_stored_rows(live: Model, new: Model) -> PairedPredictions | None:
    """Score the background rows and a sample of the support vectors of `live`; None if there are too few.

    Weight vectors and reduced-set vectors are not rows, and the background has no text, so documents are
    generated for such a text model. `new` must accept the live model's inputs and have all its classes.
    """
    matrices = [live.background.rows] if live.background else []
    has_support_vectors = not (live.summary.weight_vectors or live.summary.approximation)
    has_generated_text = not has_support_vectors and bool(live.encoder.layout.get_column_slices("text"))
    if has_support_vectors:
        matrices.append(live.support_vectors[:: live.alphas.shape[1] // _MAX_SUPPORT_VECTORS + 1])
    elif has_generated_text:
        matrices = [_generate_documents(live)]
    if sum(matrix.shape[0] for matrix in matrices) < _MIN_ROWS:
        return None
    rows, classes = stack_rows(matrices), new.classes or ()
    try:
        return PairedPredictions(
            compute_predictions(live, rows, None, classes),
            compute_predictions(new, _reencode_rows(rows, live.encoder, new.encoder), None, classes),
            has_generated_text,
        )
    except RowError:  # a polynomial kernel may overflow
        return None
