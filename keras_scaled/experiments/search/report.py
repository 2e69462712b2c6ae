"""Build a search's result: its ranking, the winner's model family, and plots."""

from collections import defaultdict, deque
from dataclasses import asdict
from itertools import takewhile
from typing import Any

from keras_scaled.architecture.grid import name_coefficients
from keras_scaled.errors import InputError, TrainingError
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.significance import PooledStd, compute_pooled_std
from keras_scaled.experiments.engine.trial_store import TrialStore
from keras_scaled.experiments.search.analysis import (
    check_underfit,
    compare_to_axes,
    compare_to_baseline,
    format_summary,
)
from keras_scaled.experiments.search.halving import HalvingSearch, RankedCandidate, apply_triple
from keras_scaled.messages import format_millions
from keras_scaled.recipe.files import to_toml
from keras_scaled.report.experiment_page import Section
from keras_scaled.report.tables import Table, to_csv

WINNER_FILE, TRIALS_FILE = "winner.toml", "trials.csv"
_MAX_TERMINAL_ROWS = 8
_TRAIN_COMMAND = f"keras-scaled train {WINNER_FILE} --set=exponent=N"


def create_search_result(
    halving: HalvingSearch, store: TrialStore, notes: list[str]
) -> ExperimentResult:
    """Return the result of a finished search. Raise `TrainingError` if every finalist failed."""
    unranked: list[RankedCandidate] = []
    deque(halving.generate_stages(store, unranked), 0)
    baseline, paper = unranked[:2]
    ranking = halving.rank_entries(unranked[1:])
    winner = ranking[0]
    if winner.failed or winner.fraction < 1:
        raise TrainingError(
            f"Every finalist failed. {next(r.failure for r in paper.results if r.failure)} Search "
            "again, in a new directory, with a lower learning_rate or batch_size."
        )
    val_count = winner.results[0].val_images
    std = compute_pooled_std([x.accuracies for x in unranked if x.fraction == 1], 1 / val_count)
    summary, beats_paper = format_summary(halving, paper, ranking, std)
    notes = notes.copy()
    if not baseline.failed:
        summary += f" {compare_to_baseline(winner, baseline, std)}"
    notes += compare_to_axes(halving, ranking, std)
    notes += check_underfit(halving, ranking)
    if failed := sum(entry.failed for entry in unranked):
        notes.append(f"{failed} of the {len(unranked)} networks failed: {TRIALS_FILE} says why.")

    family, entries = _scale_family(halving, winner), [*ranking, baseline]
    rows = [_summarize_entry(halving, entry, std) for entry in entries]
    ranking_table, family_table = _create_ranking_table(rows), _create_family_table(family)
    recipe = to_toml(apply_triple(halving.recipe, winner.candidate))
    *ranked_rows, baseline_row = ranking_table.rows
    top_table = Table(ranking_table.columns, [*ranked_rows[:_MAX_TERMINAL_ROWS], baseline_row])
    return ExperimentResult(
        answer=summary,
        notes=notes,
        details={
            "winner": name_coefficients(winner.candidate.triple),
            "beats_paper": beats_paper,
            "target_macs": halving.grid.paper.macs,
            "band": halving.grid.band,
            "ranking": rows,
            "family": family,
        },
        tables=[top_table, family_table],
        sections=lambda: _create_sections(halving, entries, ranking_table, family_table, val_count),
        files={WINNER_FILE: recipe, TRIALS_FILE: to_csv(_create_csv_rows(halving, entries))},
        recipe=recipe,
    )


def _summarize_entry(
    halving: HalvingSearch, entry: RankedCandidate, std: PooledStd | None
) -> dict[str, Any]:
    """Return the row of `entry` in the "ranking" list of `result.json`."""
    is_complete = std and entry.fraction == 1 and not entry.failed
    return {
        "name": halving.get_label(entry.candidate),
        **asdict(entry.candidate),
        "share": entry.fraction,
        "seeds": len(entry.results),
        "failed": entry.failed,
        "val_accuracy": None if entry.failed else entry.accuracy,
        "margin": std.compute_margin(len(entry.results)) if std and is_complete else None,
        "objective": None if entry.failed else halving.compute_objective(entry),
    }


def _create_ranking_table(rows: list[dict[str, Any]]) -> Table:
    def format_row(row: dict[str, Any]) -> list[object]:
        cells = [row["name"], format_millions(row["macs"]), row["size"], f"{row['share']:.0%}"]
        cells.append(row["seeds"])
        if row["failed"]:
            return [*cells, "failed", ""]
        margin = "" if row["margin"] is None else f" ± {100 * row['margin']:.1f}"
        return [*cells, f"{row['val_accuracy']:.1%}{margin}", f"{row['objective']:.1%}"]

    columns = ("alpha, beta, gamma", "MACs", "px", "trained", "seeds", "accuracy", "objective")
    return Table(columns, list(map(format_row, rows)))


def _scale_family(halving: HalvingSearch, winner: RankedCandidate) -> list[dict[str, Any]]:
    """Return the sizes and costs of the winner's triple at up to 8 successive exponents."""

    def describe_member(exponent: int) -> dict[str, Any]:
        try:
            recipe = apply_triple(halving.recipe, winner.candidate, exponent)
            network = recipe.get_spec(halving.data.class_count)
        except InputError:  # outside the builders' limits
            return {}
        cost = network.cost
        size = {"size": network.size, "macs": cost.macs, "params": cost.params}
        return {"exponent": exponent, **asdict(network.multipliers), **size}

    sign = -1 if (halving.recipe.exponent or 1) < 0 else 1
    return list(takewhile(bool, map(describe_member, range(0, 8 * sign, sign))))


def _create_family_table(family: list[dict[str, Any]]) -> Table:
    def format_row(row: dict[str, Any]) -> list[object]:
        sizes = [row["exponent"], f"{row['depth']:.2f}", f"{row['width']:.2f}", row["size"]]
        return [*sizes, format_millions(row["params"]), format_millions(row["macs"])]

    columns = ("exponent", "depth", "width", "px", "params", "MACs")
    return Table(columns, list(map(format_row, family)))


def _create_csv_rows(
    halving: HalvingSearch, entries: list[RankedCandidate]
) -> list[dict[str, Any]]:
    """Return the rows of `trials.csv`: one for each candidate and seed."""
    grid, rows = halving.grid, []
    for entry in entries:
        candidate = entry.candidate
        for repeat, result in enumerate(entry.results):
            accuracy = None if result.failure else result.val_accuracy
            rows.append(
                name_coefficients(candidate.triple)
                | {
                    "reference": {grid.baseline: "baseline", grid.paper: "paper"}.get(candidate),
                    "macs": candidate.macs,
                    "params": candidate.params,
                    "resolution": candidate.size,
                    "seed": halving.recipe.offset_seed(repeat).seed,
                    "share": entry.fraction,
                    "val_accuracy": accuracy,
                    "objective": accuracy and grid.compute_objective(accuracy, candidate),
                    "seconds": round(result.seconds + entry.seconds * (not repeat), 2),
                    "failure": result.failure,
                }
            )
    return rows


def _create_sections(
    halving: HalvingSearch,
    entries: list[RankedCandidate],
    ranking: Table,
    family: Table,
    val_count: int,
) -> list[Section]:
    """Return the HTML report's sections: two plots, the ranking and the winner's family."""
    from keras_scaled.report.plots import Panel, Series, plot_panels

    groups = defaultdict(list)
    for entry in entries:
        references = {halving.grid.baseline: "baseline", halving.grid.paper: "the paper's triple"}
        stage = "trained in full" if entry.fraction == 1 else f"stopped at {entry.fraction:.0%}"
        label = "winner" if entry is entries[0] else references.get(entry.candidate, stage)
        groups["failed" if entry.failed else label].append(entry)

    def create_series(label: str, group: list[RankedCandidate]) -> Series:
        x = [entry.candidate.macs / 1e6 for entry in group]
        y = [100 * entry.accuracy for entry in group]
        spans = [(100 * min(entry.accuracies), 100 * max(entry.accuracies)) for entry in group]
        return Series(label, x, y, ranges=spans)

    costs = [create_series(label, group) for label, group in groups.items() if label != "failed"]
    triples = {k: [*zip(*(s.candidate.triple for s in g), strict=True)] for k, g in groups.items()}

    def create_panel(x_axis: int, y_axis: int) -> Panel:
        axes = ("alpha (depth)", "beta (width)", "gamma (resolution)")
        series = [Series(label, xyz[x_axis], xyz[y_axis]) for label, xyz in triples.items()]
        return Panel(axes[x_axis], axes[y_axis], series)

    return [
        Section(
            "Accuracy against cost",
            "Bars span the seeds. A network that was stopped early is shown as it was then.",
            {"accuracy": plot_panels([Panel("million MACs", "validation accuracy, %", costs)])},
        ),
        Section(
            "The grid",
            "The triples that were tried, from three sides.",
            {"grid": plot_panels([create_panel(0, 1), create_panel(0, 2), create_panel(1, 2)])},
        ),
        Section(
            "Ranking",
            f"The objective is accuracy times (MACs / target) ** -0.07, on {val_count:,} "
            "validation images. ± is the 95% interval over seeds, pooled over the finalists.",
            table=ranking,
        ),
        Section("The winner's family", f"To train one: {_TRAIN_COMMAND}", table=family),
    ]
