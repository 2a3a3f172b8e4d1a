"""Class probabilities from margins, by Platt scaling and pairwise coupling."""

import numpy as np

from margrave.arrays import Floats
from margrave.model.class_pairs import make_class_pairs

# Keeps the coupling system non-singular when a pairwise probability is 0 or 1.
MIN_PAIRWISE_PROBABILITY = 1e-7
_COUPLING_CHUNK_ELEMENTS = 1 << 18
COUPLING_BYTES = 40  # per row and per element of the class_count x class_count matrix


def _compute_log_sigmoid(logits: Floats) -> Floats:
    return -np.logaddexp(0.0, -logits)


def _couple_pairwise(logits: Floats, class_count: int) -> Floats:
    """Return unnormalized class probabilities by Wu, Lin and Weng's second method.

    It minimizes sum_ij (r_ji p_i - r_ij p_j)^2 subject to sum_i p_i = 1.
    """
    first_classes, second_classes = make_class_pairs(class_count)
    pairwise_probabilities = np.zeros((len(logits), class_count, class_count))
    pairwise_probabilities[:, first_classes, second_classes] = np.clip(
        np.exp(_compute_log_sigmoid(logits)), MIN_PAIRWISE_PROBABILITY, 1 - MIN_PAIRWISE_PROBABILITY
    )
    pairwise_probabilities[:, second_classes, first_classes] = (
        1 - pairwise_probabilities[:, first_classes, second_classes]
    )
    system = 1 - pairwise_probabilities * pairwise_probabilities.transpose(0, 2, 1)
    diagonal = np.arange(class_count)
    system[:, diagonal, diagonal] += np.square(pairwise_probabilities).sum(axis=1)
    return np.maximum(np.linalg.solve(system, np.ones((class_count, 1)))[:, :, 0], 0.0)


def compute_class_probabilities(
    margins: Floats, platt: Floats, class_count: int, use_coupling: bool
) -> Floats:
    """Return class probabilities of shape (row_count, class_count).

    `platt` has one (slope, intercept) row per column of `margins`: P(positive) = sigmoid(slope * margin +
    intercept). With `use_coupling`, the columns are one-vs-one pairs; otherwise they are classes.
    """
    logits = np.ascontiguousarray(margins) * platt[:, 0] + platt[:, 1]
    if class_count == 2:
        return np.exp(_compute_log_sigmoid(logits * [-1.0, 1.0]))
    if use_coupling:
        chunk_rows = max(1, _COUPLING_CHUNK_ELEMENTS // class_count**2)
        starts = range(0, max(len(logits), 1), chunk_rows)
        unnormalized = np.concatenate(
            [_couple_pairwise(logits[start : start + chunk_rows], class_count) for start in starts]
        )
    else:
        log_probabilities = _compute_log_sigmoid(logits)
        unnormalized = np.exp(log_probabilities - log_probabilities.max(axis=1, keepdims=True))
    return unnormalized / unnormalized.sum(axis=1, keepdims=True)
