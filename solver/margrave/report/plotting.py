"""Shared plotting code: the matplotlib style, colors, axis helpers and SVG serialization."""

import base64
import colorsys
import io
import math
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from margrave.arrays import Array
from margrave.report.formatting import sanitize_text

Style = dict[str, Any]

TEXT_COLOR, DARK_GRAY, LIGHT_GRAY = "#1c2430", "#667085", "#c9ced8"
BLUE, ORANGE = "#2563b0", "#e07020"
PALETTE = (
    BLUE,
    ORANGE,
    "#1f9a78",
    "#c2457e",
    "#7b5bc7",
    "#b8960c",
    "#3aa9d1",
    "#8c5a3c",
    "#7fa832",
    "#c93434",
)
COLORMAP = LinearSegmentedColormap.from_list("shades", ["#ffffff", "#9cc0e8", BLUE, "#10294d"])
SMALL_SIZE, SHORT_WIDE_SIZE, WIDE_SIZE = (4.2, 3.4), (9.4, 3.0), (9.4, 5.4)

_MAX_VERTICES, _MIN_PIXELS_PER_INCH = 10_000, 76
_RC_PARAMS = {
    "text.parse_math": False,  # Do not parse a name such as $x$ as mathtext.
    "svg.fonttype": "none",  # The browser renders the text, so any script is supported.
    "svg.hashsalt": "margrave",
    "font.sans-serif": ["Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": LIGHT_GRAY,
    "axes.labelcolor": TEXT_COLOR,
    "axes.formatter.limits": (-4, 7),
    "text.color": TEXT_COLOR,
    "xtick.color": LIGHT_GRAY,
    "ytick.color": LIGHT_GRAY,
    "xtick.labelcolor": DARK_GRAY,
    "ytick.labelcolor": DARK_GRAY,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "savefig.dpi": 170,
}
# matplotlib's rcParams are process-wide, so only one thread may plot at a time.
_PLOT_LOCK = threading.RLock()


class RenderedImage(NamedTuple):
    """A figure serialized as SVG data URIs."""

    data_uri: str
    narrow_data_uri: str | None  # the layout for narrow screens
    min_width: int | None  # in pixels; a narrower viewport scrolls


class Panel(NamedTuple):
    """A titled figure. If `figure` is None, `caption` gives the reason."""

    title: str
    caption: str
    figure: Figure | None
    is_grid: bool = False  # a grid of labeled cells, which needs a minimum width

    @property
    def is_wide(self) -> bool:
        return self.figure is not None and self.figure.get_figwidth() > 1.5 * SMALL_SIZE[0]

    def render_image(self) -> RenderedImage:
        """Serialize the figure. This modifies it, so call this method only once."""
        assert self.figure is not None
        for axes in self.figure.axes:
            _rasterize_if_complex(axes)
        data_uri = _encode_data_uri(self.figure)
        if self.is_grid:
            return RenderedImage(data_uri, None, round(_MIN_PIXELS_PER_INCH * self.figure.get_figwidth()))
        return RenderedImage(
            data_uri, _encode_data_uri(_apply_narrow_layout(self.figure)) if self.is_wide else None, None
        )


def _encode_data_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _apply_narrow_layout(figure: Figure) -> Figure:
    """Resize `figure` in place for narrow screens, and return it."""
    figure.set_size_inches(SMALL_SIZE[0], min(figure.get_figheight(), 1.1 * SMALL_SIZE[0]))
    for old_legend in figure.legends[:]:
        old_legend.remove()
        names = [text.get_text() for text in old_legend.texts]
        add_legend(figure, [*zip(names, old_legend.legend_handles, strict=True)])
    for axes in figure.axes:
        if _would_labels_overlap(axes.xaxis, [label.get_text() for label in axes.get_xticklabels()], 10):
            axes.tick_params("x", labelrotation=90)
    return figure


def _rasterize_if_complex(axes: Axes) -> None:
    """Rasterize `axes` if it has more than `_MAX_VERTICES` vertices, to bound the SVG size."""
    paths = [path for collection in axes.collections for path in collection.get_paths()]
    if sum(map(len, [*paths, *(line.get_path() for line in axes.lines)])) > _MAX_VERTICES:
        for artist in *axes.collections, *axes.lines:
            artist.set_rasterized(True)


@contextmanager
def use_report_style() -> Iterator[None]:
    """Apply the report's rcParams instead of the user's. Create and save figures inside this context."""
    with _PLOT_LOCK, matplotlib.style.context(_RC_PARAMS, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        yield


def create_figure(
    x_label: str = "", y_label: str = "", size: tuple[float, float] = SMALL_SIZE
) -> tuple[Figure, Axes]:
    figure = Figure(size)
    axes = figure.add_subplot()
    axes.set(xlabel=sanitize_text(x_label, 48), ylabel=sanitize_text(y_label, 44))
    return figure, axes


def get_colors(count: int) -> Array:
    """Return `count` colors: `PALETTE`, then hues a golden angle apart, so adjacent classes stay distinct."""
    extra_colors = (
        colorsys.hsv_to_rgb(index * 0.382 % 1, 0.65, 0.62 + index % 3 * 0.12) for index in range(count)
    )
    return np.array([*PALETTE, *map(to_hex, extra_colors)][:count])


def create_legend_handle(color: str, **style: Any) -> Line2D:
    """Create a legend handle; the default marker is a dot."""
    default_style: Style = {"color": color, "marker": "o", "linestyle": ""}
    return Line2D([], [], **(default_style | style))


def add_legend(figure: Figure, entries: Sequence[tuple[object, Any]]) -> None:
    """Add a legend of (label, handle) `entries` above the axes."""
    names = [sanitize_text(name, 22) for name, _ in entries]
    max_columns = int(figure.get_figwidth() * 12.5 / (max(map(len, names)) + 5))
    figure.legend(
        [handle for _, handle in entries],
        names,
        loc="outside upper center",
        ncols=math.ceil(len(names) / math.ceil(len(names) / max(max_columns, 1))),
        handlelength=1.4,
        handletextpad=0.4,
        columnspacing=1.2,
    )


def _would_labels_overlap(axis: Any, labels: Sequence[str], font_size: float) -> bool:
    required_points = 0.6 * font_size * len(labels) * (max(map(len, labels), default=0) + 1)
    return axis.axis_name == "x" and required_points > 54 * axis.figure.get_figwidth()


def set_tick_labels(axis: Any, positions: Array, names: Sequence[object], max_labels: int = 30) -> None:
    """Label at most `max_labels` of `positions` with `names`, rotating the labels if they would overlap."""
    step = -(-len(names) // max_labels)
    labels = [sanitize_text(name, 16) for name in names[::step]]
    font_size = 10 if len(labels) <= 12 else 8
    axis.set_ticks(
        positions[::step],
        labels,
        rotation=90 if _would_labels_overlap(axis, labels, font_size) else 0,
        fontsize=font_size,
    )


def compute_axis_limits(values: Array) -> tuple[float, float]:
    """Return distinct, padded limits that contain all finite `values` except extreme outliers."""
    values = values[np.isfinite(values)]
    if not len(values):
        return -1.0, 1.0
    low, high = np.quantile(values, [0.02, 0.98])
    if quantile_range := high - low:
        values = values[(values >= low - quantile_range) & (values <= high + quantile_range)]
    low, high = float(values.min()), float(values.max())
    magnitude = max(abs(low), abs(high))
    padding = 0.05 * (high - low if high - low > 1e-12 * magnitude else magnitude or 20)
    return low - padding, high + padding


def compute_bin_edges(low: float, high: float, bin_count: int) -> Array:
    """Return edges aligned to zero, so that no bin mixes rows from both sides of the decision boundary."""
    bin_width = (high - low) / bin_count
    return bin_width * np.arange(np.floor(low / bin_width), np.ceil(high / bin_width) + 1)


def draw_scatter(axes: Axes, xs: Array, ys: Array, **style: Any) -> Any:
    """Draw a scatter plot whose marker size falls with the point count, rasterized above 500 points."""
    marker_size = float(np.clip(500 / np.sqrt(len(xs) + 1), 11, 30))
    default_style: Style = {"s": marker_size, "linewidths": 0, "rasterized": len(xs) > 500}
    return axes.scatter(xs, ys, **(default_style | style))
