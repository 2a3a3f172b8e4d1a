"""Bar chart of a run's speedups."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.fitting.results import BenchmarkRun
from benchmarks.fitting.tables import METRIC_TITLES, compute_speedups
from margrave.errors import InputError

_FASTER_COLOR, _SLOWER_COLOR = "#2b6cb0", "#c05621"


def save_chart(run: BenchmarkRun, path: Path) -> None:
    """Write the chart to `path`, whose extension selects the format, such as PNG or SVG."""
    cases = {case: results for suite in run.suites.values() for case, results in suite.items()}
    panels = {
        METRIC_TITLES[metric]: ratios
        for metric in METRIC_TITLES
        if (ratios := compute_speedups(cases, metric))
    }
    if not panels:
        raise InputError("there is nothing to chart; run a case with Margrave and a peer")
    case_names = [case for case in cases if any(case in ratios for ratios in panels.values())]
    figure = Figure(figsize=(2 + 2.4 * len(panels), 1.3 + 0.27 * len(case_names)), layout="constrained")
    all_factors = [ratio.factor for ratios in panels.values() for ratio in ratios.values()]
    axes_row = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, ratios) in zip(axes_row, panels.items(), strict=True):
        factors = [ratio.factor for ratio in ratios.values()]
        bar_indices = [case_names.index(case) for case in ratios]
        colors = [_FASTER_COLOR if value >= 1 else _SLOWER_COLOR for value in factors]
        axes.barh(bar_indices, [value - 1 for value in factors], left=1, color=colors, height=0.68)
        for bar_index, ratio in zip(bar_indices, ratios.values(), strict=True):
            axes.text(max(ratio.factor, 1) * 1.08, bar_index, str(ratio), va="center", fontsize=8)
        axes.axvline(1, color="#444444", linewidth=0.8)
        axes.set(
            xscale="log",
            xlim=(min(1, *all_factors) * 0.9, max(1, *all_factors) * 4),
            ylim=(len(case_names) - 0.4, -0.6),
        )
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_yticks(range(len(case_names)), case_names, fontsize=9)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.tick_params(which="both", left=False, labelsize=9)
        axes.tick_params(which="minor", labelbottom=False)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("Margrave's speedup over the fastest peer of each case", fontweight="bold", fontsize=11)
    figure.savefig(path, dpi=150)
