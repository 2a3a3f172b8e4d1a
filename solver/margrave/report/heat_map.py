"""Heat maps of a search's scores over two hyperparameters, usually C and gamma."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from margrave.kernels.registry import KERNELS
from margrave.report.formatting import format_number, sanitize_text
from margrave.report.plotting import (
    COLORMAP,
    DARK_GRAY,
    ORANGE,
    SMALL_SIZE,
    TEXT_COLOR,
    Panel,
    Style,
    create_figure,
    set_tick_labels,
)
from margrave.tuning.search import SearchResult

# Keys: the hyperparameters that its kernel uses, `score` (None on failure), `status` and, for a subsample,
# `rows`.
CandidateRecord = Mapping[str, Any]

HYPERPARAMETERS = ("C", "gamma", "nu", "epsilon", "degree", "coef0", "kernel", "skew", "relevance")
_NUMERIC_HYPERPARAMETERS = HYPERPARAMETERS[: HYPERPARAMETERS.index("kernel")]
_MAX_ANNOTATED_GRID_SIZE = 14


def find_varied_options(candidates: Sequence[CandidateRecord]) -> list[str]:
    return [
        option
        for option in HYPERPARAMETERS
        if len({candidate[option] for candidate in candidates if option in candidate}) > 1
    ]


def _get_distinct_values(candidates: Sequence[CandidateRecord], option: str) -> list[Any]:
    values = {candidate.get(option) for candidate in candidates}
    return sorted(values, key=lambda value: (0, value) if isinstance(value, Real) else (1, str(value)))


def plot_heat_maps(search: SearchResult) -> list[Panel]:
    """Plot one heat map per kernel, since options and gamma scales differ. All share one color scale."""
    candidates = search.cells
    # Fit the color scale to the better scores, since a few very low ones would compress the rest.
    scores = [candidate["score"] for candidate in candidates if candidate.get("score") is not None] or [0, 1]
    low, high = np.quantile(scores, [0.25 if len(scores) > 12 else 0, 1])
    norm = Normalize(low - 0.1 * (high - low or abs(high) or 1), high)
    return [
        _plot_heat_map(
            search, [candidate for candidate in candidates if candidate.get("kernel") == kernel], kernel, norm
        )
        for kernel in dict.fromkeys(candidate.get("kernel") for candidate in candidates)
    ]


def _plot_heat_map(
    search: SearchResult, candidates: list[CandidateRecord], kernel: str | None, norm: Normalize
) -> Panel:
    varied_options, metric = find_varied_options(candidates), search.metric
    numeric_options = [
        option
        for option in _NUMERIC_HYPERPARAMETERS
        if any(candidate.get(option) is not None for candidate in candidates)
    ]
    axis_options = list(
        dict.fromkeys(
            [
                *(option for option in varied_options if option in numeric_options),
                *numeric_options,
                *HYPERPARAMETERS,
            ]
        )
    )[:2]
    y_option, x_option = sorted(
        axis_options, key=lambda option: (option == "gamma", HYPERPARAMETERS.index(option))
    )
    is_single_row = len(numeric_options) < 2
    if x_option not in numeric_options:
        y_option, x_option = x_option, y_option
    y_values = _get_distinct_values(candidates, y_option)
    x_values = _get_distinct_values(candidates, x_option)
    best_by_position: dict[tuple[int, int], CandidateRecord] = {}
    for candidate in candidates:
        best_by_position.setdefault(
            (y_values.index(candidate.get(y_option)), x_values.index(candidate.get(x_option))), candidate
        )
    scores = np.full((len(y_values), len(x_values)), np.nan)
    for position, candidate in best_by_position.items():
        scores[position] = candidate.get("score")

    width, height = np.clip(
        [0.9 + 0.62 * len(x_values), 0.9 + 0.45 * len(y_values)], [SMALL_SIZE[0], 1.4], [9.4, 6.5]
    )
    figure, axes = create_figure(x_option, y_option, (float(width), float(height)))
    edges = [np.arange(len(levels) + 1) - 0.5 for levels in (x_values, y_values)]
    mesh = axes.pcolormesh(
        *edges, scores, cmap=COLORMAP.with_extremes(under="#eef3fa"), norm=norm, ec="white"
    )
    if max(scores.shape) > _MAX_ANNOTATED_GRID_SIZE:
        figure.colorbar(mesh, label=sanitize_text(metric, 30), pad=0.02, extend="min").outline.set_visible(
            False
        )
    for (row, column), candidate in best_by_position.items():
        score = candidate.get("score")
        text_style: Style = {"ha": "center", "va": "center", "fontsize": 9}
        if score is None:
            axes.text(column, row, "\N{MULTIPLICATION SIGN}", color=DARK_GRAY, **text_style)
        elif max(scores.shape) <= _MAX_ANNOTATED_GRID_SIZE:
            score_label = f"({format_number(score)})" if "rows" in candidate else format_number(score)
            axes.text(
                column, row, score_label, color="white" if norm(score) > 0.5 else TEXT_COLOR, **text_style
            )
        if candidate is search.cells[0]:
            axes.add_patch(
                Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, ec=ORANGE, lw=3, clip_on=False)
            )
    set_tick_labels(axes.xaxis, np.arange(len(x_values)), [format_number(value, 3) for value in x_values])
    set_tick_labels(axes.yaxis, np.arange(len(y_values)), [format_number(value, 3) for value in y_values])
    axes.spines[:].set_visible(False)
    axes.yaxis.set_visible(not is_single_row)

    caption = f"Cross-validated {sanitize_text(metric)}."
    if candidates[0] is search.cells[0]:
        caption += " The selected candidate is outlined."
    if other_options := [option for option in varied_options if option not in axis_options]:
        caption += f" Each score is the best over {' and '.join(other_options)}."
    if any(
        candidate.get("score") is not None and "rows" in candidate for candidate in best_by_position.values()
    ):
        caption += " Scores in parentheses are from a subsample, and tend to be lower."
    if failures := sorted(
        {sanitize_text(candidate["status"]) for candidate in best_by_position.values()} - {"ok"}
    ):
        caption += f" Crosses mark failed candidates: {', '.join(failures)}."
    if len(best_by_position) < scores.size:
        caption += " Blank combinations were not evaluated."
    title = f"Scores by {x_option}" if is_single_row else f"Scores, {y_option} by {x_option}"
    return Panel(
        title + (f", {KERNELS[kernel].title} kernel" if kernel else ""), caption, figure, is_grid=True
    )
