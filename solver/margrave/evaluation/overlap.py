"""Detect whether evaluation rows are training rows, by matching them against the support vectors."""

from typing import Literal

import numpy as np

from margrave.arrays import Matrix
from margrave.model import Model
from margrave.training.row_hashes import hash_quantized_rows

_MIN_MATCHES = 5


def detect_training_overlap(model: Model, matrix: Matrix) -> Literal["most", "some"] | None:
    """Estimate how much of `matrix` is training data. "most" requires every support vector to be present."""
    support_count, training_row_count = model.support_vectors.shape[0], model.summary.rows
    # the model stores no training rows
    if not support_count or model.summary.weight_vectors or model.summary.approximation:
        return None
    support_hashes = hash_quantized_rows(model, model.support_vectors)
    row_hashes = np.sort(hash_quantized_rows(model, matrix))
    match_mask = row_hashes.take(row_hashes.searchsorted(support_hashes), mode="clip") == support_hashes
    distinct_count = 1 + np.count_nonzero(np.diff(row_hashes))
    # With few distinct rows, new data matches the support vectors by chance.
    is_mostly_distinct = 2 * distinct_count > len(row_hashes)
    if (
        match_mask.all()
        and len(row_hashes) >= support_count
        and (is_mostly_distinct or len(row_hashes) == training_row_count)
    ):
        return "some" if training_row_count and len(row_hashes) > 2 * training_row_count else "most"
    expected_matches = distinct_count * support_count / training_row_count if training_row_count else np.inf
    return (
        "some"
        if is_mostly_distinct
        and len(np.unique(support_hashes[match_mask])) >= max(_MIN_MATCHES, expected_matches / 2)
        else None
    )
