"""Predictions on a grid over a plane, drawn as decision regions with margins or as a regression surface."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from scipy import ndimage

from margrave.arrays import Array, Floats
from margrave.evaluation.predictions import Predictions, compute_predictions, concatenate_predictions
from margrave.model import Model, get_decision_rule, get_scorer
from margrave.parallel.thread_pool import split_range
from margrave.report.formatting import sanitize_text
from margrave.report.plotting import PALETTE, TEXT_COLOR, Style
from margrave.report.projection import Plane

_MIN_LABEL_CLEARANCE = 0.045  # as a fraction of the grid's width
_GRID_BUDGET_SECONDS, _MAX_CHUNK_ELEMENTS, _GRID_SIZE_RANGE = 0.6, 1 << 21, (32, 240)


def predict_on_grid(model: Model, plane: Plane, xs: Floats, ys: Floats) -> Predictions:
    """Return the predictions at every (x, y), with x varying fastest."""
    coordinates = np.column_stack([np.tile(xs, len(ys)), np.repeat(ys, len(xs))])[:, : len(plane.axes)]
    if model.platt is not None and model.threshold is None:
        # Pairwise coupling is slow for many classes, and its probabilities are not plotted.
        model = replace(model, platt=None)
    chunks = split_range(
        len(coordinates), max(16, _MAX_CHUNK_ELEMENTS // max(plane.reconstruct_rows(coordinates[:1]).size, 1))
    )
    return concatenate_predictions(
        [
            compute_predictions(model, plane.reconstruct_rows(coordinates[chunk]), None, model.classes or ())
            for chunk in chunks
        ]
    )


def choose_grid_size(model: Model, plane: Plane) -> int:
    """Return the number of points per axis that can be scored within `_GRID_BUDGET_SECONDS`."""
    stored_value_count = plane.reconstruct_rows(np.zeros((1, len(plane.axes)))).size
    seconds_per_point = get_scorer(model).row_seconds + 1e-8 * (stored_value_count + len(model.biases))
    if not isinstance(model.support_vectors, np.ndarray):
        # The plane's rows are denser than `row_seconds` assumes.
        seconds_per_point += 1e-9 * model.support_vectors.size
    return int(np.clip(np.sqrt(_GRID_BUDGET_SECONDS / seconds_per_point), *_GRID_SIZE_RANGE))


def _lighten_color(color: str) -> tuple[float, ...]:
    return tuple(1 - 0.16 * (1 - np.array(to_rgb(color))))


def draw_regions(
    axes: Axes, model: Model, xs: Floats, ys: Floats, grid_predictions: Predictions, colors: Array
) -> None:
    """Draw each class's region as the positive set of a signed distance that is continuous at its edge."""
    outcomes = grid_predictions.outcomes
    boundary_distance = np.abs(grid_predictions.predicted_margins)
    predicted_margins = grid_predictions.predicted_margins
    if model.task == "novelty":
        outcomes = (outcomes < 0).astype(np.int64)
    elif model.threshold is not None and grid_predictions.probabilities is not None:
        boundary_distance = np.abs(
            grid_predictions.probabilities[:, get_decision_rule(model).positive_index] - model.threshold
        )
    elif get_decision_rule(model).subproblem_classes[0][1] is None:
        runner_up_margins, predicted_margins = np.sort(grid_predictions.decisions, axis=1)[:, -2:].T
        boundary_distance = predicted_margins - runner_up_margins
    outcomes, boundary_distance, predicted_margins = (
        np.reshape(values, (len(ys), len(xs))) for values in (outcomes, boundary_distance, predicted_margins)
    )
    for class_index in np.unique(outcomes).tolist():
        region_mask = outcomes == class_index
        signed_distance = np.where(region_mask, 1, -1) * (boundary_distance + 1e-300)
        axes.contourf(
            xs,
            ys,
            signed_distance,
            [0, 2 * signed_distance.max()],
            colors=[_lighten_color(colors[class_index])],
            zorder=0,
        )
        _draw_contour(axes, xs, ys, signed_distance, 0, colors=TEXT_COLOR, linewidths=1.1, zorder=3)
        if not model.classes:
            continue
        class_margins = np.where(region_mask, predicted_margins, -np.abs(predicted_margins))
        if len(model.classes) == 2:
            class_margins = grid_predictions.decisions[:, class_index].reshape(region_mask.shape)
        _draw_contour(
            axes,
            xs,
            ys,
            class_margins,
            1,
            colors=colors[class_index],
            linewidths=0.9,
            linestyles="--",
            zorder=3,
        )
        if len(model.classes) > len(PALETTE) and region_mask.mean() > 0.004:
            edge_distances = ndimage.distance_transform_edt(np.pad(region_mask, 1))[1:-1, 1:-1]
            if edge_distances.max() < _MIN_LABEL_CLEARANCE * len(xs):
                continue
            row, column = divmod(int(edge_distances.argmax()), len(xs))
            box_style = {"facecolor": "white", "edgecolor": colors[class_index], "boxstyle": "round,pad=0.2"}
            name = sanitize_text(model.classes[class_index], 12)
            axes.text(xs[column], ys[row], name, ha="center", va="center", bbox=box_style, zorder=5)


def _draw_contour(axes: Axes, xs: Floats, ys: Floats, values: Floats, level: float, **style: Any) -> None:
    if values.min() < level < values.max():
        axes.contour(xs, ys, values, [level], **style)


def draw_surface(
    axes: Axes, xs: Floats, ys: Floats, grid_predictions: Predictions, colormap_style: Style, levels: Floats
) -> None:
    """Draw a regression surface, with unlabeled contours at the colorbar ticks `levels` to avoid overlap."""
    surface = grid_predictions.decisions.reshape(len(ys), len(xs))
    bounds = xs[0], xs[-1], ys[0], ys[-1]
    axes.imshow(surface, extent=bounds, origin="lower", aspect="auto", alpha=0.45, **colormap_style)
    if np.ptp(surface) > 1e-9 * np.abs(surface).max():
        axes.contour(xs, ys, surface, levels, colors=TEXT_COLOR, linewidths=0.5, linestyles="-")
