"""ROC, precision-recall and calibration curves."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn.metrics import precision_recall_curve, roc_curve

from margrave.arrays import Array, Floats
from margrave.evaluation.evaluator import Evaluation
from margrave.evaluation.scores import get_ranking_scores
from margrave.report.formatting import format_score, sanitize_text
from margrave.report.plotting import (
    BLUE,
    LIGHT_GRAY,
    PALETTE,
    Panel,
    Style,
    add_legend,
    compute_axis_limits,
    compute_bin_edges,
    create_figure,
    create_legend_handle,
    get_colors,
)

_MAX_ROWS_PER_LABEL, _CURVE_RESOLUTION = 20_000, 300
_MAX_HIGHLIGHTED_CLASSES = 4
_CALIBRATION_BIN_COUNT = 10
_REFERENCE_LINE_STYLE: Style = {"color": LIGHT_GRAY, "linestyle": "--", "linewidth": 1, "zorder": 1}


class _OneVsRest(NamedTuple):
    """The binary ranking problem of one class against the rest."""

    name: object
    positive_mask: Array
    ranking_scores: Floats
    color: str | None  # None for classes that are not highlighted


def _get_positive_index(evaluation: Evaluation) -> int:
    return evaluation.classes.index(evaluation.scores.get("positive", evaluation.classes[1]))


def _iterate_one_vs_rest(evaluation: Evaluation) -> Iterator[_OneVsRest]:
    targets, predictions = evaluation.targets, evaluation.answers
    assert targets is not None
    if not evaluation.classes:
        yield _OneVsRest("anomaly", targets, -predictions.decisions, BLUE)
        return
    ranking_scores, per_class = get_ranking_scores(predictions), evaluation.scores["per_class"]
    if ranking_scores.shape[1] == 2:
        class_index = _get_positive_index(evaluation)
        yield _OneVsRest(
            evaluation.classes[class_index], targets == class_index, ranking_scores[:, class_index], BLUE
        )
        return
    scored_classes = [class_index for class_index, row in enumerate(per_class) if row["roc_auc"] is not None]
    class_colors = dict(enumerate(get_colors(ranking_scores.shape[1])))
    if len(class_colors) > len(PALETTE):
        worst_classes = sorted(scored_classes, key=lambda class_index: per_class[class_index]["pr_auc"])[
            :_MAX_HIGHLIGHTED_CLASSES
        ]
        class_colors = dict(zip(worst_classes, PALETTE, strict=False))
    for class_index in scored_classes:
        yield _OneVsRest(
            evaluation.classes[class_index],
            targets == class_index,
            ranking_scores[:, class_index],
            class_colors.get(class_index),
        )


def _subsample_rows(problem: _OneVsRest, weights: Floats) -> tuple[Array, Floats, Floats]:
    """Return the positive mask, scores and weights of at most `_MAX_ROWS_PER_LABEL` rows per binary label.

    The weights are rescaled to preserve each label's total.
    """
    sampled_indices, sampled_weights = [], []
    for label_indices in np.flatnonzero(problem.positive_mask), np.flatnonzero(~problem.positive_mask):
        sampled_indices.append(
            np.random.default_rng(0).choice(
                label_indices, min(len(label_indices), _MAX_ROWS_PER_LABEL), replace=False
            )
        )
        sampled_weights.append(
            weights[sampled_indices[-1]] * weights[label_indices].sum() / weights[sampled_indices[-1]].sum()
        )
    row_indices = np.concatenate(sampled_indices)
    return (
        problem.positive_mask[row_indices],
        problem.ranking_scores[row_indices],
        np.concatenate(sampled_weights),
    )


def _simplify_curve(xs: Floats, ys: Floats) -> tuple[Floats, Floats]:
    """Drop the points that lie within about a pixel of the previous point."""
    changed_mask = (np.diff(np.round([xs * _CURVE_RESOLUTION, ys * _CURVE_RESOLUTION])) != 0).any(axis=0)
    keep_mask = np.r_[True, changed_mask[:-1], True]
    return xs[keep_mask], ys[keep_mask]


def plot_ranking_curves(evaluation: Evaluation) -> list[Panel]:
    """Plot the ROC and precision-recall curves, or return no panels if ROC AUC is undefined."""
    scores = evaluation.scores
    if scores.get("roc_auc") is None:
        return []
    roc_figure, roc_axes = create_figure("False positive rate", "True positive rate")
    pr_figure, pr_axes = create_figure("Recall", "Precision")
    legend_entries, curve_count = [], 0
    for problem in _iterate_one_vs_rest(evaluation):
        positive_mask, ranking_scores, weights = _subsample_rows(problem, evaluation.weights)
        false_positive_rate, true_positive_rate, _ = roc_curve(
            positive_mask, ranking_scores, sample_weight=weights
        )
        precision, recall, _ = precision_recall_curve(positive_mask, ranking_scores, sample_weight=weights)
        style: Style = {"color": LIGHT_GRAY, "linewidth": 0.7}
        if problem.color:
            style = {"color": problem.color, "linewidth": 1.8, "zorder": 3}
            legend_entries.append(
                (problem.name, create_legend_handle(problem.color, marker="", linestyle="-"))
            )
        roc_axes.plot(*_simplify_curve(false_positive_rate, true_positive_rate), **style)
        pr_axes.plot(*_simplify_curve(recall, precision), drawstyle="steps-post", **style)
        curve_count += 1
    roc_axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
    for axes in roc_axes, pr_axes:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if curve_count == 1:
        pr_axes.axhline(np.average(positive_mask, weights=weights), **_REFERENCE_LINE_STYLE)
        description = (
            f"for “{sanitize_text(problem.name)}” as the positive class. The dashed line is the baseline."
        )
    else:
        add_legend(roc_figure, legend_entries)
        add_legend(pr_figure, legend_entries)
        description = "macro-averaged over one-vs-rest curves."
        description += (
            " The lowest-scoring classes are in color." if len(legend_entries) < curve_count else ""
        )
    return [
        Panel("ROC curve", f"AUC {format_score(scores['roc_auc'])}, {description}", roc_figure),
        Panel(
            "Precision-recall curve",
            f"Average precision {format_score(scores['pr_auc'])}, {description}",
            pr_figure,
        ),
    ]


def compute_calibration_bins(
    predicted_values: Floats, events: Array, weights: Floats, bin_edges: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the mean predicted value, the event rate and its standard error for each non-empty bin."""
    _, bin_indices, counts = np.unique(
        np.searchsorted(bin_edges, predicted_values), return_inverse=True, return_counts=True
    )
    bin_weights = np.bincount(bin_indices, weights)
    event_rates = np.bincount(bin_indices, weights * events) / bin_weights
    # Laplace smoothing gives a small bin with a rate of 0 or 1 a nonzero standard error.
    smoothed_rates = (event_rates * counts + 1) / (counts + 2)
    return (
        np.bincount(bin_indices, weights * predicted_values) / bin_weights,
        event_rates,
        np.sqrt(smoothed_rates * (1 - smoothed_rates) / (counts + 2)),
    )


def plot_calibration(evaluation: Evaluation) -> Panel:
    """Plot the observed event rate against the probability, or the decision value if there is none."""
    targets, predictions = evaluation.targets, evaluation.answers
    assert targets is not None
    probabilities = predictions.probabilities
    if not evaluation.classes:
        predicted_values = predictions.decisions
        events = targets
        axis_labels = ("Decision value", "Fraction of anomalies")
    elif predictions.decisions.shape[1] == 2:
        class_index = _get_positive_index(evaluation)
        class_name, events = sanitize_text(evaluation.classes[class_index], 20), targets == class_index
        predicted_values = (
            predictions.decisions[:, 1] if probabilities is None else probabilities[:, class_index]
        )
        axis_labels = (
            "Decision value" if probabilities is None else f"Probability of {class_name}",
            f"Fraction of {class_name}",
        )
    elif probabilities is None:
        predicted_values, events = predictions.predicted_margins, targets == predictions.outcomes
        axis_labels = "Margin of the predicted class", "Accuracy"
    else:
        predicted_values = probabilities[np.arange(len(targets)), predictions.outcomes]
        events = targets == predictions.outcomes
        axis_labels = "Probability of the predicted class", "Accuracy"
    figure, axes = create_figure(*axis_labels)
    low, high = compute_axis_limits(predicted_values) if probabilities is None else (0, 1)
    bin_edges = compute_bin_edges(low, high, _CALIBRATION_BIN_COUNT)[1:-1]
    points = compute_calibration_bins(predicted_values, events, evaluation.weights, bin_edges)
    axes.errorbar(*points, marker="o", ms=4, color=BLUE, elinewidth=0.8)
    axes.set_ylim(-0.02, 1.02)
    caption = "Each point is a bin of rows, with its standard error."
    if probabilities is not None:
        axes.plot([0, 1], [0, 1], **_REFERENCE_LINE_STYLE)
        caption += " Calibrated probabilities lie on the diagonal."
    else:
        axes.axvline(0, **_REFERENCE_LINE_STYLE)
        caption += " This model has no probabilities; train with --probability." if evaluation.classes else ""
    return Panel("Calibration", caption, figure)
