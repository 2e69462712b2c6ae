"""Render plots as SVG text, without modifying Matplotlib's global state."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

_STYLE = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "keras_scaled",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_MARKERS = "os^Dv*PX"
_LABEL_LENGTH = 32


@dataclass(frozen=True)
class Series:
    """One labeled set of points or a line in a `Panel`."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    style: Literal["points", "line", "curve", "steps"] = "points"
    ranges: Sequence[Sequence[float]] = ()  # (low, high) around each y
    names: Sequence[str] = ()  # short annotations for the points


@dataclass(frozen=True)
class Panel:
    """One subplot. `integer_x` restricts ticks to integers, and `x_names` labels them.

    `x_limit` is drawn as a dashed vertical line.
    """

    x_label: str
    y_label: str
    series: Sequence[Series]
    title: str = ""
    log_x: bool = False
    integer_x: bool = False
    x_names: Mapping[float, str] | None = None
    x_limit: float | None = None


def plot_panels(panels: Sequence[Panel], columns: int = 4) -> str:
    """Return an SVG grid of `panels` with a shared legend. Each label has one color throughout."""
    columns = min(columns, len(panels))
    rows = math.ceil(len(panels) / columns)
    labels = dict.fromkeys(series.label for panel in panels for series in panel.series)
    styles = dict(zip(labels, zip(cycle(_COLORS), cycle(_MARKERS)), strict=False))
    width, height = {1: (7, 4), 2: (4.8, 3.4), 3: (3.6, 2.8)}.get(columns, (2.8, 2.6))
    with _create_figure(width * columns, height * rows + 0.4) as figure:
        handles: dict[str, Any] = {}
        for index, panel in enumerate(panels, 1):
            axes = figure.add_subplot(rows, columns, index)
            handles |= {x.label: _draw_series(axes, x, *styles[x.label]) for x in panel.series}
            _format_axes(axes, panel)
        if len(handles) > 1:
            names = list(map(_shorten_label, handles))
            options: Any = {"loc": "outside lower center", "ncols": 4, "frameon": False}
            figure.legend(list(handles.values()), names, **options)
        return _render_svg(figure)


def plot_correlation_matrix(names: Sequence[str], values: np.ndarray) -> str:
    """Return an SVG heatmap of correlations from -1 to 1. NaN is shown as "n/a"."""
    side = 0.6 * len(names)
    with _create_figure(side + 3.5, side + 1.6) as figure:
        axes = figure.add_subplot()
        mesh = axes.pcolormesh(values, cmap="RdBu", vmin=-1, vmax=1)
        figure.colorbar(mesh, label="Pearson correlation")
        for (row, column), value in np.ndenumerate(values):
            text = "n/a" if np.isnan(value) else f"{value:.2f}"
            color = "white" if abs(value) > 0.6 else "black"
            axes.text(column + 0.5, row + 0.5, text, color=color, ha="center", va="center")
        centers, labels = np.arange(len(names)) + 0.5, list(map(_shorten_label, names))
        axes.set_xticks(centers, labels, rotation=30, ha="right")
        axes.set_yticks(centers, labels)
        axes.invert_yaxis()
        return _render_svg(figure)


def _draw_series(axes: Axes, series: Series, color: str, marker: str) -> Any:
    """Draw `series` on `axes`, and return its legend handle."""
    if series.style in ("curve", "steps"):
        drawstyle = "steps-post" if series.style == "steps" else "default"
        return axes.plot(series.x, series.y, drawstyle=drawstyle, color=color)[0]
    errors = np.abs(np.transpose(series.ranges) - series.y) if series.ranges else None
    line = "-" if series.style == "line" else "none"
    style: Any = {"color": color, "marker": marker, "markersize": 4.5, "linestyle": line}
    style["zorder"] = 3 - len(axes.containers) / 100  # The first series matters most.
    for name, x, y in zip(series.names, series.x, series.y, strict=False):
        axes.annotate(name, (x, y), (4, 3), textcoords="offset points", color=color)
    return axes.errorbar(series.x, series.y, errors, capsize=2, elinewidth=0.8, **style)


def _format_axes(axes: Axes, panel: Panel) -> None:
    """Set the title, axis labels, grid and ticks of `panel`."""
    title, x_label, y_label = map(_shorten_label, (panel.title, panel.x_label, panel.y_label))
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid(color="#e3e7ed")
    axes.margins(0.08)
    if panel.x_limit is not None:
        axes.axvline(panel.x_limit, color=_COLORS[-1], linestyle="--", linewidth=1)
        axes.annotate(
            "limit", (panel.x_limit, 0), (3, 3), ("data", "axes fraction"), "offset points"
        )
    if panel.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    if panel.integer_x:
        axes.locator_params("x", integer=True, min_n_ticks=1)
    if panel.x_names:
        names = list(map(_shorten_label, panel.x_names.values()))
        rotation: Any = {"rotation": 25, "ha": "right"} if max(map(len, names)) > 4 else {}
        axes.set_xticks(list(panel.x_names), names, **rotation)


def _shorten_label(text: str) -> str:
    """Replace unprintable characters, and elide the middle of a long label."""
    text = "".join(char if char.isprintable() else " " for char in text)
    half = _LABEL_LENGTH // 2
    return text if len(text) <= _LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


@contextmanager
def _create_figure(width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield Figure((width, height), layout="constrained")


def _render_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()
