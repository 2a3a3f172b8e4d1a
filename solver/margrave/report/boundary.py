"""Plots of the decision boundary, margins and support vectors, or of a regression curve or surface."""

from typing import Any

import numpy as np
from matplotlib.colors import Normalize

from margrave.arrays import Array, Floats, Matrix
from margrave.dataset.class_weights import is_imbalanced
from margrave.encoding import Feature
from margrave.errors import InputError
from margrave.evaluation.evaluator import Evaluation
from margrave.kernels.row_hashes import hash_rows
from margrave.model import Model, get_scorer
from margrave.report import plotting
from margrave.report.features import configure_axis, get_levels, set_original_unit_ticks
from margrave.report.formatting import format_percent, format_target_name, sanitize_text
from margrave.report.model_summary import format_truncated_list
from margrave.report.plotting import (
    BLUE,
    DARK_GRAY,
    ORANGE,
    PALETTE,
    TEXT_COLOR,
    Panel,
    Style,
    create_legend_handle,
    draw_scatter,
)
from margrave.report.projection import Fidelity, Plane, choose_plane
from margrave.report.regions import choose_grid_size, draw_regions, draw_surface, predict_on_grid
from margrave.report.sampling import (
    RowSample,
    format_out_of_range_note,
    format_sample_note,
    get_row_groups,
    get_support_vector_classes,
    sample_evaluation_rows,
    sample_support_vectors,
)

_MAX_PLOTTED_ROWS, _MAX_PLOTTED_VECTORS, _MAX_PROJECTED_VECTORS = 1200, 600, 150
_CURVE_POINT_COUNT, _MAX_LISTED_OUTCOMES = 1000, 3
_RING_STYLE: Style = {"facecolors": "none", "edgecolors": TEXT_COLOR, "linewidths": 0.7, "zorder": 4}
_SOLID_STYLE: Style = {"marker": "", "linestyle": "-", "linewidth": 1.3}
_DASHED_STYLE: Style = {"marker": "", "linestyle": "--", "linewidth": 0.9}
_SUPPORT_VECTOR_LEGEND_ENTRY = (
    "support vector",
    create_legend_handle(TEXT_COLOR, markerfacecolor="none", markersize=8, markeredgewidth=0.7),
)


def _configure_grid_axis(
    axis: Any, model: Model, plane: Plane, feature: Feature, coordinates: Floats, grid_size: int
) -> Floats:
    """Set the limits and ticks of `axis` for `coordinates`, and return `grid_size` evenly spaced points."""
    limits = configure_axis(axis, feature, coordinates)
    for feature_index in plane.feature_indices:
        if model.encoder.features[feature_index] == feature:
            set_original_unit_ticks(axis, model.encoder, feature_index, limits)
    return np.linspace(*limits, grid_size)


def _add_jitter(coordinates: Floats, features: tuple[Feature, ...], hashes: Array) -> Floats:
    """Jitter `coordinates`, of shape (row_count, 2), along categorical axes.

    The jitter derives from the row `hashes`, so a support vector's ring stays on its row's marker.
    """
    noise = np.column_stack([hashes >> 48, (hashes >> 32) & 0xFFFF]) / 0xFFFF - 0.5
    return coordinates + 0.7 * noise * [bool(get_levels(feature)) for feature in features]


def _plot_curve(model: Model, evaluation: Evaluation, sample: RowSample, plane: Plane) -> Panel:
    """Plot a single-feature model's regression prediction or novelty score as a curve."""
    is_regression = model.task == "regress"
    figure, axes = plotting.create_figure(
        y_label=format_target_name(model) if is_regression else "Decision value", size=plotting.WIDE_SIZE
    )
    coordinates, hashes = plane.project_rows(sample.matrix), hash_rows(sample.matrix)
    xs = _configure_grid_axis(axes.xaxis, model, plane, plane.axes[0], coordinates[:, 0], _CURVE_POINT_COUNT)
    coordinates = _add_jitter(np.hstack([coordinates, coordinates]), plane.axes * 2, hashes)[:, 0]
    curve_values = predict_on_grid(model, plane, xs, np.zeros(1)).decisions
    y_true = evaluation.targets if is_regression else None
    y_values = (
        get_scorer(model).compute_margins(sample.matrix)[:, 0]
        if y_true is None
        else y_true[sample.row_indices]
    )
    draw_scatter(axes, coordinates, y_values, c=np.array([BLUE, ORANGE])[sample.groups], alpha=0.7)
    axes.plot(xs, curve_values, color=TEXT_COLOR, **_SOLID_STYLE)
    legend_entries = [
        (name, create_legend_handle(color))
        for name, color in zip(get_row_groups(evaluation)[1], PALETTE, strict=False)
    ]
    legend_entries.append(("model", create_legend_handle(TEXT_COLOR, **_SOLID_STYLE)))
    if tube := model.summary.tube:
        axes.plot(xs, np.add.outer(curve_values, [-tube, tube]), color=DARK_GRAY, **_DASHED_STYLE)
        legend_entries.append(("tube", create_legend_handle(DARK_GRAY, **_DASHED_STYLE)))
    if not is_regression:
        axes.axhline(0, color=DARK_GRAY, **_DASHED_STYLE)
        legend_entries.append(("boundary", create_legend_handle(DARK_GRAY, **_DASHED_STYLE)))
    support_vectors = model.support_vectors[sample_support_vectors(model, _MAX_PLOTTED_VECTORS)]
    if support_vectors.shape[0]:
        vector_xs = _add_jitter(
            np.tile(plane.project_rows(support_vectors), 2), plane.axes * 2, hash_rows(support_vectors)
        )[:, 0]
        # The model stores no targets, so support vectors have an x coordinate only.
        if is_regression:
            axes.plot(
                vector_xs,
                0 * vector_xs + 0.02,
                "|",
                color=TEXT_COLOR,
                alpha=0.6,
                transform=axes.get_xaxis_transform(),
            )
            legend_entries.append(("support vector", create_legend_handle(TEXT_COLOR, marker="|")))
        else:
            draw_scatter(
                axes, vector_xs, get_scorer(model).compute_margins(support_vectors)[:, 0], s=70, **_RING_STYLE
            )
            legend_entries.append(_SUPPORT_VECTOR_LEGEND_ENTRY)
    plotting.add_legend(figure, legend_entries)
    caption = plane.description + format_sample_note(len(sample.row_indices), len(evaluation.weights))
    if support_vectors.shape[0]:
        caption += format_sample_note(support_vectors.shape[0], model.alphas.shape[1], "support vectors")
    return Panel("Fitted curve" if is_regression else "Decision boundary", caption, figure)


def _format_projection_note(model: Model, fidelity: Fidelity | None, plotted_outcomes: Array) -> str:
    """Describe the projection's `fidelity`, and list the predicted outcomes not in `plotted_outcomes`."""
    if fidelity is None:
        return ""
    prefix = " Rows are projected onto the slice, which"
    if model.task == "regress":
        return (
            f"{prefix} accounts for {format_percent(fidelity.overall)} of the variance of their predictions."
        )
    outcome_names = {1: "normal", -1: "novel"} if model.classes is None else dict(enumerate(model.classes))
    agreement_by_outcome = fidelity.by_outcome
    note = f"{prefix} has a mean per-class agreement of {format_percent(fidelity.overall)} with the model."
    if len(agreement_by_outcome) <= _MAX_LISTED_OUTCOMES:
        parts = [
            f"{format_percent(agreement)} of those predicted as “{sanitize_text(outcome_names[outcome], 24)}”"
            for outcome, agreement in agreement_by_outcome.items()
        ]
        note = f"{prefix} agrees with the model on {', '.join(parts)}."
    if absent_outcomes := [
        sanitize_text(outcome_names[outcome], 24)
        for outcome in agreement_by_outcome
        if outcome not in plotted_outcomes
    ]:
        absent_text = format_truncated_list(absent_outcomes, 5)
        note += f" The model also predicts {absent_text}, but not on this slice."
    return note


def _plot_boundary_on_plane(model: Model, evaluation: Evaluation) -> Panel:
    # Sample imbalanced classes equally, or a rare class would barely affect the choice of plane.
    is_balanced = bool(model.classes) and is_imbalanced(np.bincount(get_row_groups(evaluation)[0]))
    sample = sample_evaluation_rows(model, evaluation, _MAX_PLOTTED_ROWS, is_balanced)
    plane, fidelity = choose_plane(model, sample.matrix)
    if len(plane.axes) == 1 and not model.classes:
        return _plot_curve(model, evaluation, sample, plane)
    group_names = get_row_groups(evaluation)[1]
    # For out-of-fold predictions, the final model's classes may differ from those of the fold models.
    all_labels = [*group_names, *(label for label in model.classes or () if label not in group_names)]
    colors = plotting.get_colors(len(all_labels))
    class_groups = np.array([all_labels.index(label) for label in model.classes] if model.classes else [0, 1])
    vector_indices = sample_support_vectors(
        model, _MAX_PLOTTED_VECTORS if fidelity is None else _MAX_PROJECTED_VECTORS
    )
    support_vectors = model.support_vectors[vector_indices]
    vector_groups = class_groups[get_support_vector_classes(model)[vector_indices]]

    features = plane.axes
    if len(features) == 1:  # The second axis only separates the true classes.
        features += (Feature("True class", "category", tuple(map(str, all_labels))),)

    def compute_points(matrix: Matrix, row_groups: Array) -> Floats:
        coordinates = np.column_stack([plane.project_rows(matrix), row_groups])[:, :2]
        return _add_jitter(coordinates, features, hash_rows(matrix)) if len(coordinates) else coordinates

    row_points = compute_points(sample.matrix, sample.groups)
    vector_points = compute_points(support_vectors, vector_groups)
    figure, axes = plotting.create_figure(size=plotting.WIDE_SIZE)
    grid_size = choose_grid_size(model, plane)
    all_points = np.vstack([row_points, vector_points])
    xs = _configure_grid_axis(axes.xaxis, model, plane, features[0], all_points[:, 0], grid_size)
    ys = _configure_grid_axis(axes.yaxis, model, plane, features[1], all_points[:, 1], grid_size)
    grid_predictions = predict_on_grid(model, plane, xs, ys)

    legend_entries: list[tuple[object, Any]] = []
    if model.task == "regress" and evaluation.targets is not None:
        y_true = evaluation.targets[sample.row_indices]
        colormap_style: Style = {"cmap": "viridis", "norm": Normalize(*plotting.compute_axis_limits(y_true))}
        colorbar = figure.colorbar(
            draw_scatter(axes, *row_points.T, c=y_true, **colormap_style),
            label=format_target_name(model),
            pad=0.02,
        )
        colorbar.outline.set_visible(False)
        colorbar.ax.tick_params(color=TEXT_COLOR, direction="in", length=12, width=0.5)
        draw_surface(axes, xs, ys, grid_predictions, colormap_style, np.asarray(colorbar.get_ticks()))
        legend_entries += [
            ("true value", create_legend_handle(DARK_GRAY)),
            ("prediction contour", create_legend_handle(TEXT_COLOR, **_SOLID_STYLE)),
        ]
    else:
        draw_regions(axes, model, xs, ys, grid_predictions, colors[class_groups])
        draw_scatter(axes, *row_points.T, c=colors[sample.groups], alpha=0.85, zorder=2)
        if len(all_labels) <= len(PALETTE):
            legend_entries += [
                (name, create_legend_handle(color)) for name, color in zip(all_labels, colors, strict=True)
            ]
        legend_entries.append(("boundary", create_legend_handle(TEXT_COLOR, **_SOLID_STYLE)))
        legend_entries += (
            [("margin", create_legend_handle(DARK_GRAY, **_DASHED_STYLE))] if model.classes else []
        )
    if len(vector_indices):
        if model.classes:
            draw_scatter(axes, *vector_points.T, c=colors[vector_groups], s=9, zorder=2)
        draw_scatter(
            axes, *vector_points.T, s=70 if len(vector_indices) < 200 else 46, alpha=0.75, **_RING_STYLE
        )
        legend_entries.append(_SUPPORT_VECTOR_LEGEND_ENTRY)
    plotting.add_legend(figure, legend_entries)

    caption = plane.description + _format_projection_note(
        model, fidelity, np.unique(grid_predictions.outcomes)
    )
    if model.task == "regress":
        caption += " The contours are at the color bar's ticks."
    if evaluation.origin == "out-of-fold":
        caption += " This is the final model, fitted on all rows."
    caption += format_sample_note(len(sample.row_indices), len(evaluation.weights))
    if is_balanced and len(sample.row_indices) < len(evaluation.weights):
        caption += " Minority classes are oversampled."
    if len(vector_indices):
        caption += format_sample_note(len(vector_indices), model.alphas.shape[1], "support vectors")
    caption += format_out_of_range_note(
        np.any((row_points < [xs[0], ys[0]]) | (row_points > [xs[-1], ys[-1]]), axis=1)
    )
    title = "Fitted surface" if model.task == "regress" else "Decision boundary"
    return Panel(title + ("" if fidelity is None else ", on a slice"), caption, figure)


def plot_boundary(model: Model, evaluation: Evaluation) -> Panel:
    """Plot the decision boundary or regression surface. If the kernel overflows, the panel has no figure."""
    try:
        return _plot_boundary_on_plane(model, evaluation)
    except InputError:
        return Panel("Decision boundary", "Not plotted: the kernel overflows on this slice.", None)
