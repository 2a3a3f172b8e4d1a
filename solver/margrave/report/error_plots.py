"""Plots of prediction errors: a confusion matrix for many classes, margins and residuals."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import PercentFormatter

from margrave.arrays import Floats, Indices
from margrave.evaluation.evaluator import Evaluation
from margrave.model import Model
from margrave.report.formatting import format_number, format_percent, format_target_name
from margrave.report.plotting import (
    BLUE,
    COLORMAP,
    DARK_GRAY,
    PALETTE,
    SHORT_WIDE_SIZE,
    SMALL_SIZE,
    TEXT_COLOR,
    Panel,
    add_legend,
    compute_axis_limits,
    compute_bin_edges,
    create_figure,
    create_legend_handle,
    draw_scatter,
    get_colors,
    set_tick_labels,
)
from margrave.report.sampling import (
    format_out_of_range_note,
    format_sample_note,
    get_row_groups,
    sample_stratified_indices,
)

_HISTOGRAM_BIN_COUNT, _MAX_SCATTER_POINTS = 48, 3000


def normalize_confusion_matrix(evaluation: Evaluation) -> Floats:
    """Return the confusion matrix with each true class's row divided by its total."""
    counts = np.array(evaluation.scores["confusion_matrix"], dtype=np.float64)
    row_totals = counts.sum(axis=1, keepdims=True)
    return counts / np.where(row_totals > 0, row_totals, 1)


def plot_confusion_matrix(evaluation: Evaluation) -> Panel:
    figure, axes = create_figure("Predicted class", "True class", (9.4, 7.6))
    image = axes.imshow(
        normalize_confusion_matrix(evaluation), cmap=COLORMAP, norm=PowerNorm(0.5, 0, 1), interpolation="none"
    )
    figure.colorbar(image, shrink=0.6, format=PercentFormatter(1)).outline.set_visible(False)
    for axis in axes.xaxis, axes.yaxis:
        set_tick_labels(axis, np.arange(len(evaluation.classes)), evaluation.classes, 50)
    return Panel("Confusion matrix", "Counts are normalized by true class.", figure, is_grid=True)


def _draw_histogram(
    axes: Axes,
    values: Floats,
    groups: Indices,
    group_names: Sequence[object],
    weights: Floats,
    reference_lines: list[float],
) -> str:
    """Draw a normalized histogram per group, and return a caption sentence on out-of-range `values`."""
    low, high = compute_axis_limits(values)
    low, high = compute_axis_limits(np.array([low, high, *reference_lines]))
    bin_edges = compute_bin_edges(low, high, _HISTOGRAM_BIN_COUNT)
    if len(group_names) > len(PALETTE):
        groups, group_names = np.zeros_like(groups), ["rows"]
    legend_entries = []
    for group_index, (name, color) in enumerate(zip(group_names, get_colors(len(group_names)), strict=True)):
        if (row_mask := groups == group_index).any():
            heights = (
                np.histogram(values[row_mask], bin_edges, weights=weights[row_mask])[0]
                / weights[row_mask].sum()
            )
            axes.stairs(heights, bin_edges, color=color, fill=True, alpha=0.6 / max(len(group_names), 2))
            axes.stairs(heights, bin_edges, color=color, linewidth=1.2)
            legend_entries.append((name, create_legend_handle(color, marker="s")))
    if len(group_names) > 1 and legend_entries:
        add_legend(axes.get_figure(root=True), legend_entries)  # type: ignore[arg-type]
    for position in reference_lines:
        axes.axvline(position, color=TEXT_COLOR, linewidth=1, linestyle="--" if position else "-")
    axes.set_ylabel("Fraction of the group's rows" if len(group_names) > 1 else "Fraction of rows")
    axes.yaxis.set_major_formatter(lambda height, _: f"{100 * height:g}%")
    return format_out_of_range_note((values < bin_edges[0]) | (values > bin_edges[-1]))


def plot_margins(evaluation: Evaluation) -> Panel:
    groups, group_names = get_row_groups(evaluation)
    values, weights = evaluation.answers.margins, evaluation.weights
    if not evaluation.classes:
        figure, axes = create_figure(
            "Decision value", size=SHORT_WIDE_SIZE if evaluation.targets is None else SMALL_SIZE
        )
        if evaluation.targets is None:
            groups, group_names = np.zeros_like(groups), ("rows",)
        caption = "Rows to the left of the line are flagged as novel."
        return Panel(
            "Margins", caption + _draw_histogram(axes, values, groups, group_names, weights, [0]), figure
        )
    figure, axes = create_figure("Margin of the true class")
    finite_mask = np.isfinite(values)
    values, weights = values[finite_mask], weights[finite_mask]
    out_of_range_note = _draw_histogram(axes, values, groups[finite_mask], group_names, weights, [0, 1])
    error_fraction, in_margin_fraction = (
        weights[row_mask].sum() / (weights.sum() or 1)
        for row_mask in (values < 0, (values >= 0) & (values <= 1))
    )
    caption = (
        f"{format_percent(error_fraction)} of rows are on the wrong side of a boundary (solid), and "
        f"{format_percent(in_margin_fraction)} are within the margin (dashed)."
    )
    if evaluation.answers.decisions.shape[1] > 2:
        caption += " A row's margin is its minimum against the other classes."
    return Panel("Margins", caption + out_of_range_note, figure)


def plot_residuals(model: Model, evaluation: Evaluation) -> list[Panel]:
    assert evaluation.targets is not None
    y_true, y_pred = evaluation.targets, evaluation.answers.outcomes
    residuals = y_true - y_pred
    groups, group_names = get_row_groups(evaluation)
    row_indices = sample_stratified_indices(groups, _MAX_SCATTER_POINTS)
    sample_note = format_sample_note(len(row_indices), len(y_true))
    target_name = format_target_name(model)
    tube = model.summary.tube
    tube_bounds = [-tube, tube] if tube else []
    tube_note = f" Errors within ±{format_number(tube)} (dashed) have no penalty in training." if tube else ""

    prediction_figure, axes = create_figure(f"Predicted {target_name}", f"True {target_name}")
    draw_scatter(axes, y_pred[row_indices], y_true[row_indices], color=BLUE, alpha=0.45)
    plotted_values = np.concatenate([y_pred[row_indices], y_true[row_indices]])
    limits = compute_axis_limits(np.array([plotted_values.min(), plotted_values.max()]))
    axes.plot(limits, limits, color=DARK_GRAY, linewidth=1)
    axes.set(xlim=limits, ylim=limits)

    residual_figure, axes = create_figure(f"Predicted {target_name}", "Residual (true minus predicted)")
    draw_scatter(axes, y_pred[row_indices], residuals[row_indices], color=BLUE, alpha=0.45)
    for level in 0, *tube_bounds:
        axes.axhline(level, color=TEXT_COLOR, linewidth=0.8, linestyle="--" if level else "-")

    histogram_figure, axes = create_figure("Residual (true minus predicted)", size=SHORT_WIDE_SIZE)
    out_of_range_note = _draw_histogram(
        axes, residuals, groups, group_names, evaluation.weights, [0, *tube_bounds]
    )
    bias_note = f"The mean residual is {format_number(np.average(residuals, weights=evaluation.weights))}."
    return [
        Panel(
            "True vs. predicted",
            "A perfect model's rows lie on the line." + sample_note,
            prediction_figure,
        ),
        Panel(
            "Residuals",
            "A curve indicates bias, and a funnel shape non-constant variance." + sample_note,
            residual_figure,
        ),
        Panel("Residual distribution", bias_note + tube_note + out_of_range_note, histogram_figure),
    ]
