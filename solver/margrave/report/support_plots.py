"""Plots of the support vector counts, a reduced set's score by size, and the kernel matrix."""

import numpy as np
from matplotlib.ticker import MaxNLocator, NullFormatter

from margrave.errors import InputError
from margrave.evaluation.evaluator import Evaluation
from margrave.formatting import format_count
from margrave.kernels.gram.matrix import GramMatrix
from margrave.model import Model
from margrave.model.parts import Approximation
from margrave.report.formatting import format_percent, format_score, format_target_name, sanitize_text
from margrave.report.model_summary import count_support_vectors
from margrave.report.plotting import (
    BLUE,
    COLORMAP,
    DARK_GRAY,
    ORANGE,
    TEXT_COLOR,
    Panel,
    add_legend,
    create_figure,
    create_legend_handle,
    set_tick_labels,
)
from margrave.report.sampling import get_row_groups, get_support_vector_classes, sample_evaluation_rows

_MAX_KERNEL_ROWS = 260
_MAX_LABELED_GROUPS = 12


def plot_support_vector_counts(model: Model) -> Panel:
    summary, vector_count = model.summary, count_support_vectors(model)
    title = "Support vectors per class" if model.classes else "Support vectors"
    if not vector_count:
        return Panel(title, "There are none: the prediction is constant.", None)
    class_names = model.classes or ("all",)
    caption = format_count(vector_count, "support vector")
    caption += (
        f", {format_percent(vector_count / summary.rows)} of the training rows." if summary.rows else "."
    )
    if len(summary.free_vectors) == len(class_names):
        series = [("free", summary.free_vectors, BLUE), ("at the bound", summary.bound_vectors, ORANGE)]
        if boundary_name := {"classify": "margin", "regress": "tube boundary"}.get(model.task):
            caption += (
                f" Free vectors lie on the {boundary_name}; those at the bound lie on it or violate it."
            )
    else:
        class_counts = tuple(
            np.bincount(get_support_vector_classes(model), minlength=len(class_names)).tolist()
        )
        series = [("support vectors", class_counts, BLUE)]
        caption += " This model does not record which are free and which at the bound."
    figure, axes = create_figure(y_label="Support vectors")
    positions = np.arange(len(class_names))
    is_grouped = len(class_names) <= _MAX_LABELED_GROUPS // 2
    bar_width = 0.8 / len(series) if is_grouped else 0.8
    bar_bottoms = np.zeros(len(class_names))
    for index, (_, heights, color) in enumerate(series):
        if is_grouped:
            bars = axes.bar(
                positions + bar_width * (index + 0.5) - 0.4, heights, 0.94 * bar_width, color=color
            )
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
        else:
            axes.bar(positions, heights, bar_width, bottom=bar_bottoms, color=color)
            bar_bottoms += heights
    set_tick_labels(axes.xaxis, positions, class_names)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlim(-0.8, len(class_names) - 0.2)
    if len(series) > 1:
        add_legend(figure, [(name, create_legend_handle(color, marker="s")) for name, _, color in series])
    return Panel(title, caption, figure)


def plot_score_by_vector_count(model: Model, approximation: Approximation) -> Panel:
    vector_count, metric = model.alphas.shape[1], sanitize_text(approximation.metric)
    vector_counts, scores = np.array(
        sorted(approximation.curve or [(vector_count, approximation.score or 0.0)])
    ).T
    figure, axes = create_figure("Vectors", metric)
    axes.plot(vector_counts, scores, marker="o", ms=4, color=BLUE)
    axes.plot(vector_count, approximation.score or 0.0, "o", ms=9, color=ORANGE)
    legend_entries = [("evaluated", create_legend_handle(BLUE)), ("this model", create_legend_handle(ORANGE))]
    row_count_text = format_count(approximation.held_out_rows, "held-out row")
    caption = f"On {row_count_text}, this model's {metric} is {format_score(approximation.score)}."
    if approximation.score is not None and approximation.loss is not None and approximation.exact_vectors:
        exact_score = approximation.score + approximation.loss
        axes.axhline(exact_score, color=DARK_GRAY, linestyle="--", linewidth=0.8)
        axes.plot(approximation.exact_vectors, exact_score, "s", color=TEXT_COLOR)
        legend_entries.append(("exact", create_legend_handle(TEXT_COLOR, marker="s")))
        exact_count_text = format_count(approximation.exact_vectors, "vector")
        caption += f" The exact model's, with {exact_count_text}, is {format_score(exact_score)}."
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    add_legend(figure, legend_entries)
    return Panel("Score by vector count", caption + " Prediction time grows with the vector count.", figure)


def build_vector_panels(model: Model) -> list[Panel]:
    """Plot a reduced set's score by size, or the per-class support vector counts of an exact fit.

    Reduced-set vectors and weight vectors belong to no class, so they have no per-class counts.
    """
    summary = model.summary
    if summary.approximation:
        return (
            []
            if summary.approximation.score is None
            else [plot_score_by_vector_count(model, summary.approximation)]
        )
    return [] if summary.weight_vectors and not summary.free_vectors else [plot_support_vector_counts(model)]


def plot_kernel_matrix(model: Model, evaluation: Evaluation) -> Panel:
    sample = sample_evaluation_rows(model, evaluation, _MAX_KERNEL_ROWS, balanced=True)
    if model.task == "regress" and evaluation.targets is not None:
        order = evaluation.targets[sample.row_indices].argsort(kind="stable")
        sort_description = format_target_name(model)
    elif model.task == "novelty":
        order = np.lexsort((-evaluation.answers.decisions[sample.row_indices], sample.groups))
        sort_description = "group, then by descending decision value"
    else:
        order, sort_description = sample.groups.argsort(kind="stable"), "class"
    _, offset, scale = model.scaler.pad_to(sample.matrix.shape[1])
    try:
        gram = GramMatrix.from_matrix(model.kernel, sample.matrix, offset, scale, 1)
        kernel_values = gram.compute_submatrix(order)
    except InputError:
        return Panel("Kernel matrix", "Not plotted: the kernel overflows for some pairs of rows.", None)

    figure, axes = create_figure()
    # Use off-diagonal quantiles, or the diagonal and a few large-norm rows would dominate the color scale.
    off_diagonal = kernel_values[np.triu_indices(len(order), 1)] if len(order) > 1 else kernel_values
    low, high = np.quantile(off_diagonal, [0.005, 0.995])
    if model.kernel.is_local and high - low < 0.02:
        low, high = 0, 1  # Do not exaggerate the contrast of a nearly constant kernel.
    image = axes.imshow(kernel_values, cmap=COLORMAP, vmin=low, vmax=high, interpolation="none")
    figure.colorbar(image, shrink=0.8, extend="max").outline.set_visible(False)
    axes.spines[:].set_visible(True)
    axes.tick_params(length=0)
    group_indices, counts = np.unique(sample.groups, return_counts=True)
    group_names = [get_row_groups(evaluation)[1][index] for index in group_indices]
    for axis in axes.xaxis, axes.yaxis:
        if model.task == "regress":
            axis.set_ticks([0.06 * len(order), 0.94 * len(order) - 1], ["low", "high"])
        else:
            set_tick_labels(axis, counts.cumsum() - counts / 2 - 0.5, group_names, _MAX_LABELED_GROUPS)
    if len(group_indices) <= _MAX_LABELED_GROUPS:
        for edge in counts.cumsum()[:-1] - 0.5:
            axes.axhline(edge, color=ORANGE, linewidth=0.6)
            axes.axvline(edge, color=ORANGE, linewidth=0.6)
    caption = (
        f"The kernel value of each pair of {format_count(len(order), 'row')}, sorted by {sort_description}."
    )
    if model.kernel.is_local:
        caption += " If only the diagonal is dark, gamma is too large; if the matrix is uniform, too small."
    return Panel("Kernel matrix", caption, figure)
