"""Evaluate a model on test rows, on its training rows, or out of fold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from margrave.arrays import Array, Floats, Indices, Matrix
from margrave.dataset import Dataset
from margrave.dataset.class_weights import resolve_positive_class
from margrave.dataset.evaluation_data import load_evaluation_data
from margrave.dataset.labels import MAX_INFERRED_CLASSES
from margrave.dataset.splits import select_independent_targets
from margrave.errors import InputError
from margrave.evaluation.overlap import detect_training_overlap
from margrave.evaluation.predictions import Predictions, compute_predictions, concatenate_predictions
from margrave.evaluation.scores import (
    Scores,
    compute_classification_scores,
    compute_novelty_scores,
    compute_regression_scores,
)
from margrave.formatting import format_count, format_list, format_value
from margrave.io.options import ReadOptions
from margrave.metrics.baseline import compute_forward_scores, format_baseline_warning, is_better_than_baseline
from margrave.metrics.scorers import get_default_metric
from margrave.model import InputWarnings, Model
from margrave.model.parts import DataSplit, Label, Score

# More unknown labels indicate the wrong target column, and the confusion matrix is quadratic in their count.
MAX_UNKNOWN_LABELS = 1000


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of evaluating a model. The fields not listed here are inputs of the HTML report.

    Attributes:
        scores: The JSON-compatible scores.
        notes: Remarks on interpreting the scores.
    """

    scores: Scores
    notes: tuple[str, ...]
    origin: DataSplit = field(repr=False)
    matrix: Matrix = field(repr=False)  # encoded rows, possibly with missing values
    # indices into `classes`, regression targets, or an anomaly mask
    targets: Array | None = field(repr=False)
    classes: tuple[Label, ...] = field(repr=False)  # the model's classes come first
    weights: Floats = field(repr=False)
    answers: Predictions = field(repr=False)
    # whether missing values in `matrix` have been imputed
    is_filled: bool = field(repr=False)

    @property
    def primary_metric(self) -> str:
        """The name of the score that best summarizes the model."""
        class_counts = np.array([row["rows"] for row in self.scores.get("per_class", ())], float)
        name = get_default_metric(self.scores["task"], class_counts)
        return name if name in self.scores else "flagged_share"

    @property
    def beats_guessing(self) -> bool:
        return self.scores["beats_guessing"]

    @property
    def warnings(self) -> tuple[str, ...]:
        """The leading elements of `notes` that are warnings."""
        return () if self.beats_guessing else self.notes[:1]


def _get_summary_scores(evaluation: Evaluation) -> dict[str, Score]:
    """Return the primary score, followed by all others that have a baseline."""
    scores, baselines = evaluation.scores, evaluation.scores["baseline"]
    return {
        name: Score(scores[name], baselines.get(name)) for name in (evaluation.primary_metric, *baselines)
    }


def attach_scores(model: Model, evaluation: Evaluation) -> Model:
    """Return `model` with the scores of `evaluation` in its summary."""
    summary = msgspec.structs.replace(
        model.summary,
        scores=_get_summary_scores(evaluation),
        scored_on=evaluation.origin,
        beats_guessing=evaluation.beats_guessing,
        warnings=(*evaluation.warnings, *model.summary.warnings),
    )
    return replace(model, summary=summary)


def evaluate_training_data(model: Model, dataset: Dataset) -> Evaluation:
    """Evaluate `model` on the dataset that it was trained on."""
    return _evaluate_pooled(dataset, [(model, np.arange(dataset.matrix.shape[0]))], "training")


def evaluate_folds(
    dataset: Dataset, folds: Iterable[tuple[Model, Indices]], forward_baselines: Sequence[float] | None = None
) -> Evaluation:
    """Evaluate the pooled predictions of (model, validation row indices) pairs.

    Folds may repeat or omit rows, and a fold's model may lack a class. `forward_baselines` are the mean
    training targets of a regression's forward folds, whose rows must all have nonzero weight.
    """
    return _evaluate_pooled(dataset, list(folds), "out-of-fold", forward_baselines)


def evaluate_data(
    model: Model, data: Any, target: Any, read_options: ReadOptions, positive: Any = None
) -> Evaluation:
    """Read `data` and evaluate `model` on it. `positive` overrides the model's positive class."""
    is_novelty = model.task == "novelty"
    rows = load_evaluation_data(
        model.encoder, data, target, model.classes, novelty=is_novelty, reading=read_options
    )
    matrix, targets, classes = rows.encoded.matrix, rows.targets, rows.classes or ()
    notes = [*rows.notes, *InputWarnings(rows.encoded, encoder=model.encoder).format_totals()]
    if model.classes and len(classes) - len(model.classes) > MAX_UNKNOWN_LABELS:
        raise InputError(
            f"The target has {len(classes):,} distinct labels, but the model has {len(model.classes)} classes. "
            "Choose another --target."
        )
    anomaly_indices = None
    if model.task == "novelty" and targets is not None:
        anomaly_indices, note = select_anomaly_labels(classes, np.bincount(targets), positive)
        notes.append(note)
        targets = np.isin(targets, anomaly_indices) if anomaly_indices else None
    origin: DataSplit = "held-out"
    if (training_overlap := detect_training_overlap(model, matrix)) == "most":
        origin = "training"
        notes.append("These rows include every support vector, so they count as training rows.")
    elif training_overlap:
        notes.append(
            "Some of these rows are support vectors: if they were trained on, the scores are optimistic."
        )
    predictions = compute_predictions(model, matrix, targets, model.classes or ())
    weights = np.ones(matrix.shape[0])
    unscored = Evaluation(
        {}, tuple(notes), origin, matrix, targets, classes, weights, predictions, is_filled=True
    )
    evaluation = _add_scores(model, unscored, positive)
    if anomaly_indices:
        evaluation.scores["anomaly_labels"] = [classes[index] for index in anomaly_indices]
    return evaluation


def select_anomaly_labels(
    labels: Sequence[Label], counts: Array, positive: Any = None
) -> tuple[list[int], str]:
    """Return the indices of the `labels` that denote anomalies, and a note that names them."""
    if not 2 <= len(labels) <= MAX_INFERRED_CLASSES:
        return (
            [],
            f"The target has {format_count(len(labels), 'label')}, so it cannot identify anomalies.",
        )
    if positive is not None:
        positive_index = labels.index(resolve_positive_class(positive, tuple(labels), counts))
        return [
            positive_index
        ], f"The label {format_value(labels[positive_index])} is treated as the anomaly."
    is_tie = np.count_nonzero(counts == counts.max()) > 1
    # In a tie, the normal label is 1 for (-1, 1), as in predictions, and otherwise the first (0, false).
    normal_index = 1 if is_tie and tuple(labels) == (-1, 1) else int(counts.argmax())
    anomaly_indices = [index for index in range(len(labels)) if index != normal_index]
    if len(anomaly_indices) > 1:
        return (
            anomaly_indices,
            f"Every label but the most frequent, {format_value(labels[normal_index])}, is treated as an anomaly.",
        )
    anomaly_label = format_value(labels[anomaly_indices[0]])
    subject = f"Neither label is rarer: {anomaly_label}" if is_tie else f"The rarer label, {anomaly_label},"
    return anomaly_indices, f"{subject} is treated as the anomaly."


def _reorder_classes(
    dataset: Dataset, models: Iterable[Model]
) -> tuple[Array | None, tuple[Label, ...], list[Label]]:
    """Return (remapped targets, all classes, model classes), with the classes of `models` ordered first."""
    if dataset.targets is None or not dataset.classes:
        return dataset.targets, (), []
    model_labels = {label for model in models for label in model.classes or ()}
    totals = np.bincount(dataset.targets, dataset.weights, len(dataset.classes))
    model_classes = [label for label in dataset.classes if label in model_labels]
    other_classes = [
        label
        for label, total in zip(dataset.classes, totals, strict=True)
        if total and label not in model_labels
    ]
    index_by_label = {label: index for index, label in enumerate(model_classes + other_classes)}
    new_indices = np.array([index_by_label.get(label, -1) for label in dataset.classes])
    return new_indices[dataset.targets], tuple(index_by_label), model_classes


def _evaluate_pooled(
    dataset: Dataset,
    parts: Sequence[tuple[Model, Indices]],
    origin: DataSplit,
    forward_baselines: Sequence[float] | None = None,
) -> Evaluation:
    row_count = dataset.matrix.shape[0]
    weights = dataset.get_sample_weights()
    parts = [(model, weighted_rows) for model, rows in parts if len(weighted_rows := rows[weights[rows] > 0])]
    if not parts:
        raise InputError("No fold has a validation row of nonzero weight. Change folds.")
    targets, classes, model_classes = _reorder_classes(dataset, [model for model, _ in parts])

    def select_matrix_rows(rows: Indices) -> Matrix:
        return dataset.matrix if np.array_equal(rows, np.arange(row_count)) else dataset.matrix[rows]

    def predict_part(model: Model, rows: Indices) -> Predictions:
        y_true = None if targets is None else targets[rows]
        return compute_predictions(
            model, model.encoder.transform(select_matrix_rows(rows)), y_true, model_classes
        )

    predictions = concatenate_predictions([predict_part(model, rows) for model, rows in parts])
    rows = np.concatenate([rows for _, rows in parts])
    notes = () if dataset.weights is None else ("The scores use the row weights.",)
    targets = None if targets is None else targets[rows]
    unscored = Evaluation(
        {}, notes, origin, select_matrix_rows(rows), targets, classes, weights[rows], predictions, False
    )
    forward_scores = independent_targets = None
    if origin == "out-of-fold" and dataset.classes:
        independent_targets = select_independent_targets(dataset, rows)
    if forward_baselines and targets is not None:
        fold_sizes = [len(fold_rows) for _, fold_rows in parts]
        forward_scores = compute_forward_scores(
            targets, predictions.outcomes, weights[rows], fold_sizes, forward_baselines
        )
    return _add_scores(
        parts[0][0], unscored, forward_scores=forward_scores, independent_targets=independent_targets
    )


def _resolve_positive_index(
    model: Model, positive: Any, classes: tuple[Label, ...], class_totals: Array
) -> int | None:
    """Return the positive class's index, or None for multiclass.

    The default is the model's, or else the minority class of these rows if the model has no threshold.
    """
    if positive is None and len(classes) != 2:
        return None
    positive = model.positive if positive is None else positive
    if positive is not None or model.threshold is not None or not class_totals.all():
        class_totals = np.ones(len(classes))
    return classes.index(resolve_positive_class(positive, classes, class_totals))


def _add_scores(
    model: Model,
    unscored: Evaluation,
    positive: Any = None,
    forward_scores: dict[str, Score] | None = None,
    independent_targets: Array | None = None,
) -> Evaluation:
    """Return `unscored` with its scores and the related notes."""
    task, origin, classes, notes = model.task, unscored.origin, unscored.classes, list(unscored.notes)
    targets, weights, predictions = unscored.targets, unscored.weights, unscored.answers
    if task == "regress" and positive is not None:
        raise InputError("positive does not apply to a regression model. Omit it.")
    scores: Scores = {"task": task, "rows": len(weights), "scored_on": origin}
    if task == "novelty" or targets is None:
        scores |= compute_novelty_scores(targets, predictions, weights)
        classes = ()
    elif task == "regress":
        scores |= compute_regression_scores(targets, predictions.outcomes, weights)
        for name, score in (forward_scores or {}).items():
            if scores[name] is not None:
                scores[name], scores["baseline"][name] = score.value, score.baseline
        if scores["r2"] is None:
            notes.append("The target is (nearly) constant, so R2 is undefined.")
    else:
        model_class_count = predictions.decisions.shape[1]
        positive_index = _resolve_positive_index(
            model,
            positive,
            classes[:model_class_count],
            np.bincount(targets, weights, model_class_count)[:model_class_count],
        )
        scores |= compute_classification_scores(targets, predictions, weights, classes, positive_index)
        if absent_classes := [row["class"] for row in scores["per_class"] if not row["rows"]]:
            notes.append(
                f"No row has the class {format_list(absent_classes, 5)}, so balanced accuracy and the AUCs omit it."
            )
    evaluation = replace(unscored, scores=scores, classes=classes)
    scores["beats_guessing"] = is_better_than_baseline(
        evaluation.primary_metric,
        _get_summary_scores(evaluation),
        targets if independent_targets is None else independent_targets,
    )
    if not evaluation.beats_guessing:
        notes.insert(0, format_baseline_warning(task, origin))
    if predictions.out_of_support_count:
        notes.append(
            f"{format_count(predictions.out_of_support_count, 'row')} far from every support vector "
            "had only the bias as decision value. Check the columns' units, or lower gamma."
        )
    return replace(evaluation, notes=tuple(notes))
