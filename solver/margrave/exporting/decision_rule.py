"""The decision rule as ONNX nodes: from margins to decision values, probabilities and labels."""

import numpy as np
from onnx import helper

from margrave.arrays import Floats
from margrave.exporting.graph import (
    BATCH_DIMENSION,
    DOUBLE,
    INT64,
    STRING,
    Tensor,
    check_constant_size,
    concatenate,
)
from margrave.model import Model, get_decision_rule
from margrave.model.class_pairs import make_class_pairs
from margrave.model.probabilities import MIN_PAIRWISE_PROBABILITY


def add_outputs(margins: Tensor, model: Model) -> None:
    """Add the graph outputs "predict", "decision" and, if `model` has them, "probabilities"."""
    graph, class_count = margins.graph, len(model.classes or ())
    is_pairwise = class_count > 2 and model.multiclass == "ovo"
    scores = _build_class_scores(margins, class_count) if is_pairwise else margins
    decisions = scores if class_count > 2 else scores.take(0, axis=1)
    probabilities = None
    if model.platt is not None:
        slopes, intercepts = model.platt.T
        logits = (scores if model.calibrated else margins) * slopes + intercepts
        probabilities = _build_probabilities(logits, class_count, is_pairwise and not model.calibrated)

    if model.task == "regress":
        graph.add_output("predict", decisions, DOUBLE, [BATCH_DIMENSION])
    else:
        labels = np.array(model.classes or (-1, 1))
        element_type = STRING if labels.dtype.kind == "U" else helper.np_dtype_to_tensor_dtype(labels.dtype)
        graph.add_output(
            "predict",
            _build_label_indices(decisions, probabilities, model).gather_from(labels),
            element_type,
            [BATCH_DIMENSION],
        )
    graph.add_output(
        "decision",
        decisions,
        DOUBLE,
        [BATCH_DIMENSION, class_count] if class_count > 2 else [BATCH_DIMENSION],
    )
    if probabilities is not None:
        graph.add_output("probabilities", probabilities, DOUBLE, [BATCH_DIMENSION, class_count])


def _build_label_indices(decisions: Tensor, probabilities: Tensor | None, model: Model) -> Tensor:
    if probabilities is not None and model.threshold is not None:
        positive_index = get_decision_rule(model).positive_index
        is_positive = probabilities.take(positive_index, axis=1) >= float(model.threshold)
        return is_positive.where(positive_index, 1 - positive_index)
    if probabilities is not None and model.calibrated:
        return probabilities.apply("ArgMax", axis=1, keepdims=False)
    if len(model.biases) > 1:
        return decisions.apply("ArgMax", axis=1, keepdims=False)
    return (decisions >= 0.0 if model.task == "novelty" else decisions > 0.0).astype(INT64)


def _build_class_scores(margins: Tensor, class_count: int) -> Tensor:
    """Return each class's votes plus its summed margins, mapped into (-1/3, 1/3) to break ties."""
    first_classes, second_classes = make_class_pairs(class_count)
    check_constant_size("votes of the class pairs", 2 * len(first_classes), class_count)
    signs = np.eye(class_count)[first_classes] - np.eye(class_count)[second_classes]
    wins = (margins >= 0.0).astype(DOUBLE) @ signs + np.arange(class_count, dtype=float)
    margin_sums = margins @ signs
    return wins + margin_sums / ((abs(margin_sums) + 1.0) * 3.0)


def _build_log_sigmoid(logits: Tensor) -> Tensor:
    return logits.apply("Min", 0.0) - ((-abs(logits)).apply("Exp") + 1.0).apply("Log")


def _build_probabilities(logits: Tensor, class_count: int, use_coupling: bool) -> Tensor:
    if class_count == 2:
        return _build_log_sigmoid(logits * [-1.0, 1.0]).apply("Exp")
    log_probabilities = _build_log_sigmoid(logits)
    if use_coupling:
        unnormalized = _build_pairwise_coupling(
            log_probabilities.apply("Exp").clip(MIN_PAIRWISE_PROBABILITY, 1 - MIN_PAIRWISE_PROBABILITY),
            class_count,
        )
    else:
        unnormalized = (log_probabilities - log_probabilities.apply("ReduceMax", [1])).apply("Exp")
    return unnormalized / unnormalized.sum(1, keepdims=True)


def _build_pairwise_coupling(pair_probabilities: Tensor, class_count: int) -> Tensor:
    """Solve the coupling system of `margrave.model.probabilities`.

    `pair_probabilities` has shape (row_count, pair_count): the probability that each pair's first class wins.
    """
    first_classes, second_classes = make_class_pairs(class_count)
    gather_indices = np.full((class_count, class_count), 2 * len(first_classes))
    pair_indices = np.arange(len(first_classes))
    gather_indices[first_classes, second_classes] = pair_indices
    gather_indices[second_classes, first_classes] = pair_indices + len(first_classes)
    zeros = pair_probabilities.take([0], axis=1) * 0.0
    gather_source = concatenate([pair_probabilities, -pair_probabilities + 1.0, zeros])
    win_probabilities = gather_source.take(gather_indices, axis=1)
    loss_probabilities = gather_source.take(gather_indices.T.copy(), axis=1)
    system = (
        (win_probabilities * win_probabilities).sum(1, keepdims=True) * np.eye(class_count)
        - win_probabilities * loss_probabilities
        + 1.0
    )
    right_hand_sides = (zeros + np.ones(class_count)).expand_dims(2)
    return _build_linear_solve(system, right_hand_sides, np.eye(class_count)).apply("Max", 0.0)


def _build_linear_solve(systems: Tensor, right_hand_sides: Tensor, identity: Floats) -> Tensor:
    """Solve by Gauss-Jordan elimination (ONNX has no solver). Positive definite systems need no pivoting."""
    augmented = concatenate([systems, right_hand_sides], axis=2)
    for pivot_index, unit_vector in enumerate(identity):
        pivot_row = augmented.take([pivot_index], axis=1)
        augmented = augmented - (augmented.take([pivot_index], axis=2) - unit_vector[:, None]) * (
            pivot_row / pivot_row.take([pivot_index], axis=2)
        )
    return augmented.take(len(identity), axis=2)
