"""A study's plots. Each function returns SVG text by file name, or {} if it has no data."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from keras_scaled.architecture.families.anynet import AnyStage
from keras_scaled.data.sources.dispatch import split_options
from keras_scaled.experiments.study.analysis import TOP_K, Analysis, DatasetStats, sum_over_stages
from keras_scaled.experiments.study.correlation import Correlation
from keras_scaled.report.plots import Panel, Series, plot_correlation_matrix, plot_panels

Plots = dict[str, str]


def plot_correlations(analysis: Analysis) -> Plots:
    """Plot the APR matrix, and each data set's errors against the reference's."""
    data, (reference, *others) = analysis.data, analysis.data
    get_pair = analysis.get_correlation
    matrix = [[a.seeds if a is b else get_pair(a.name, b.name) for b in data] for a in data]
    values = np.array([[cell.pearson for cell in row] for row in matrix], float)
    plots = {}
    if not np.isnan(values).all():
        plots["apr"] = plot_correlation_matrix([summary.name for summary in data], values)
    if others:
        x = {network: 100 * error for network, error in reference.errors.items()}
        label = f"error on {reference.name}"
        plots["errors"] = plot_panels([_create_scatter(summary, x, label) for summary in others])
    return plots


def plot_ecdfs(analysis: Analysis) -> Plots:
    """Plot the empirical CDF of the errors on each data set."""

    def create_panel(summary: DatasetStats) -> Panel:
        errors = sorted(100 * error for error in summary.errors.values())
        fractions = np.linspace(0, 1, len(errors) + 1).tolist()
        steps = Series("", errors[:1] + errors, fractions, "steps")
        return Panel("error, %", "eCDF", [steps], summary.name)

    panels = [create_panel(summary) for summary in analysis.data if summary.errors]
    return {"ecdf": plot_panels(panels)} if panels else {}


def plot_size_effects(analysis: Analysis) -> Plots:
    """Plot the errors against cumulative depth and width."""

    def plot_field(field: str) -> str:
        x = sum_over_stages(analysis.stages, field)
        return plot_panels(
            [_create_scatter(data, x, f"cumulative {field}") for data in analysis.data]
        )

    return {field: plot_field(field) for field in ("depth", "width") if analysis.stages}


def plot_top_networks(analysis: Analysis) -> Plots:
    """Plot the per-stage means of the top networks, and of the whole sample."""
    # With so few networks, the top ones would be the whole sample.
    if len(analysis.stages) <= TOP_K:
        return {}
    numbers, sample = [1.0, 2.0, 3.0, 4.0], np.mean(list(analysis.stages.values()), axis=0)
    panels = []
    for index, field in enumerate(AnyStage._fields):
        means = {summary.name: summary.best[field] for summary in analysis.data if summary.best}
        means["all networks"] = sample[:, index].tolist()
        lines = [Series(name, numbers, values, "line") for name, values in means.items()]
        names = {number: f"{number:g}" for number in numbers}
        panels.append(Panel("stage", field.replace("_", " "), lines, x_names=names))
    return {"best": plot_panels(panels)}


def plot_by_class_count(analysis: Analysis) -> Plots:
    """Plot each correlation against the class count, with a line for each source."""
    reference, sources = analysis.data[0], defaultdict(list)
    for data in sorted(
        (data for data in analysis.data if data.classes), key=lambda data: data.classes or 0
    ):
        sources[str(split_options(data.name)[0])].append(data)

    def create_panel(title: str, get_value: Callable[[DatasetStats], Correlation | None]) -> Panel:
        lines = []
        for source, group in sources.items():
            values = [(data.classes, get_value(data)) for data in group]
            if points := [(x, c.pearson, c.interval) for x, c in values if c and not c.reason]:
                x, y, ranges = zip(*points, strict=True)
                lines.append(Series(source, x, y, "line", ranges))
        return Panel("classes", "correlation", lines, title, log_x=True)

    def get_apr(data: DatasetStats) -> Correlation | None:
        return None if data is reference else analysis.get_correlation(reference.name, data.name)

    panels = [
        create_panel(f"APR with {reference.name}", get_apr),
        create_panel("error with depth", lambda data: data.depth),
        create_panel("error with width", lambda data: data.width),
    ]
    panels = [x for x in panels if x.series]
    return {"classes": plot_panels(panels)} if panels else {}


def _create_scatter(data: DatasetStats, x: dict[str, float], x_label: str) -> Panel:
    """Return a scatter plot of each network's error on `data` against its value in `x`."""
    networks = [network for network in data.errors if network in x]
    xs, ys = [x[name] for name in networks], [100 * data.errors[name] for name in networks]
    return Panel(x_label, "error, %", [Series("", xs, ys)], data.name)
