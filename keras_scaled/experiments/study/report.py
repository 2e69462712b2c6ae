"""Build a study's result: its tables and report sections."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict

from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.study.analysis import TOP_K, Analysis, DatasetStats, analyze_errors
from keras_scaled.experiments.study.correlation import Correlation
from keras_scaled.experiments.study.error_table import ErrorRecord
from keras_scaled.experiments.study.summary import format_summary, generate_notes
from keras_scaled.report.experiment_page import Section
from keras_scaled.report.tables import Table


def create_study_result(
    records: Sequence[ErrorRecord], reference: str | None, notes: list[str]
) -> ExperimentResult:
    """Return the result of analyzing `records`, with `reference` as the reference data set."""
    analysis = analyze_errors(records, reference)
    notes = notes + [f"On {x.name}, {note}" for x in analysis.data for note in generate_notes(x)]
    if not analysis.stages:
        notes.append("The networks' stages are not given, so depth and width are not analysed.")
    pair_table, data_table = _create_pair_table(analysis), _create_dataset_table(analysis)
    return ExperimentResult(
        answer=format_summary(analysis),
        notes=notes,
        details={
            "reference": analysis.data[0].name,
            "apr": [{"a": a, "b": b, **asdict(x)} for (a, b), x in analysis.pairs.items()],
            "datasets": list(map(asdict, analysis.data)),
        },
        tables=[table for table in (pair_table, data_table) if table.rows],
        sections=lambda: _create_sections(analysis, pair_table, data_table),
        files={},
    )


def _format_estimate(correlation: Correlation, ranks: bool = False) -> str:
    """Format Pearson's r, or Spearman's if `ranks`, with its interval, or why it is undefined."""
    value = correlation.spearman if ranks else correlation.pearson
    interval = correlation.spearman_interval if ranks else correlation.interval
    if value is None or interval is None:
        return str(correlation.reason)
    return f"{value:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"


def _create_pair_table(analysis: Analysis) -> Table:
    rows = [
        (f"{a}, {b}", x.networks, _format_estimate(x), _format_estimate(x, ranks=True))
        for (a, b), x in analysis.pairs.items()
    ]
    return Table(("data sets", "networks", "APR (Pearson)", "Spearman"), rows)


def _create_dataset_table(analysis: Analysis) -> Table:
    """Return the table of each data set's error range and correlations."""

    def format_row(summary: DatasetStats) -> list[object]:
        errors = sorted(summary.errors.values())
        quantiles = (errors[0], statistics.median(errors), errors[-1]) if errors else ()
        structure = (summary.depth, summary.width) if analysis.stages else ()
        spread = ", ".join(f"{100 * error:.1f}" for error in quantiles)
        repeated = summary.seeds.networks or summary.failed_again
        seeds = _format_estimate(summary.seeds) if repeated else "not run"
        return [summary.name, spread or "no errors", seeds, *map(_format_estimate, structure)]

    columns = ("data set", "error, %: best, median, worst", "seed with seed")
    structure = ("error with depth", "error with width") if analysis.stages else ()
    return Table((*columns, *structure), list(map(format_row, analysis.data)))


def _create_sections(analysis: Analysis, pair_table: Table, data_table: Table) -> list[Section]:
    """Return the HTML report's sections, omitting those without data."""
    from keras_scaled.experiments.study import plots

    sections = [
        Section(
            "Does the ranking carry over?",
            "APR is the correlation of the networks' errors on two data sets. Brackets hold 95% "
            "bootstrap intervals. The diagonal is the correlation between two seeds on one data "
            "set: about as high as the noise lets any APR be.",
            plots.plot_correlations(analysis),
            pair_table if pair_table.rows else None,
        ),
        Section(
            "Errors",
            "Each curve is the share of networks whose error is lower. The table's other figures "
            "are Pearson correlations over the networks, with 95% intervals. Seed with seed is "
            "between two runs of the same networks."
            + " A negative one with depth or width means that more helps."
            * bool(analysis.stages),
            plots.plot_ecdfs(analysis),
            data_table,
        ),
        Section(
            "Depth and width",
            "Each is summed over the four stages. A falling cloud means that more is better.",
            plots.plot_size_effects(analysis),
        ),
        Section(
            f"The best {TOP_K} networks",
            "Their mean in each stage, beside that of the whole sample.",
            plots.plot_top_networks(analysis),
        ),
        Section(
            "The number of classes",
            "Bars are 95% intervals. A line joins a source and its class subsets.",
            plots.plot_by_class_count(analysis),
        ),
    ]
    return [section for section in sections if section.plots or section.table]
