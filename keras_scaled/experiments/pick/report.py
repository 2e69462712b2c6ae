"""Build `pick`'s result: its summary, table and plot."""

import math
from collections.abc import Mapping
from typing import Any

from keras_scaled.errors import TrainingError
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import TrialResult
from keras_scaled.experiments.pick.analysis import CandidateResult, select_best
from keras_scaled.experiments.pick.best import BEST_DIRECTORY
from keras_scaled.experiments.pick.scheduler import CandidateScheduler
from keras_scaled.messages import format_millions, format_percent, suggest_unlabeled_images
from keras_scaled.recipe.files import to_toml
from keras_scaled.report.experiment_page import Section
from keras_scaled.report.tables import Table
from keras_scaled.tasks.significance import MIN_IMAGES, PairedDifference, compute_interval
from keras_scaled.tasks.summary import describe_interval

_COLUMNS = (
    "network",
    "MACs",
    "params",
    "ms",
    "untrained",
    "teacher weight",
    "trained",
    "95% interval",
    "loss",
)
_COST_AXES = {
    "macs": ("million MACs", 1e6),
    "params": ("million parameters", 1e6),
    "latency_ms": ("latency, ms", 1),
}
_EXTRA_METRICS = ("test_accuracy", "val_map", "test_map")


def create_pick_result(scheduler: CandidateScheduler) -> ExperimentResult:
    """Return the result of a finished `pick`. Raise `TrainingError` if no network was trained."""
    entries, settings = scheduler.entries, scheduler.settings
    if (best := select_best(entries)) is None or best.trained is None:
        failures = (entry.result.failure for entry in entries if entry.result)
        cause = next(failures, "None was fast enough when timed: use a quiet machine.")
        raise TrainingError(f"No network could be trained. {cause}")
    rows = sorted(map(_summarize_entry, entries), key=_rank_row)
    runner_up = select_best([entry for entry in entries if entry is not best])
    is_tie = bool(
        runner_up and not PairedDifference.estimate(best.losses, runner_up.losses).is_significant
    )
    notes = scheduler.notes.copy()
    notes[:0] = _describe_accuracies(best.trained)
    if (mean_ap := best.trained.test_map or best.trained.val_map) is not None:
        split = "test" if best.trained.test_map else "validation"
        notes.append(
            "An image counts as right only with all of its labels. The mean average precision on "
            f"the {split} images is {mean_ap:.3f}."
        )
    if crop := best.candidate.crop:
        notes.append(
            f"It sees a center crop of {crop:.0%} of the short side, which suited these images. "
            "If the subject can be near an edge, pass --set=crop=none."
        )
    if unlabeled_count := best.trained.unlabeled_images:
        notes.append(f"It was also trained on {unlabeled_count:,} unlabeled images.")
    if best.trails_teacher:
        notes.append(f"It trails its teacher. {suggest_unlabeled_images(unlabeled_count)}")
    if best.trained.shortened:
        notes.append("Its training was shortened to fit the time. More minutes would improve it.")
    if best.trained.val_images < MIN_IMAGES:
        notes.append("That is too few validation images to trust these figures: add photos.")
    lower_bound = compute_interval(best.trained.val_accuracy, best.trained.val_images)[0]
    if mean_ap is None and lower_bound <= 1 / scheduler.data.class_count:
        notes.append("The validation images do not show that it is better than guessing.")
    if scheduler.seconds_left < 0:
        notes.append("It went over the time limit, since even the shortest run takes longer.")
    notes += [f"{row['name']} was left out. {row['failure']}" for row in rows if row["failure"]]
    lines = [_COLUMNS, *map(_format_row, rows)]
    nonempty = [column for column in zip(*lines, strict=True) if any(column[1:])]
    columns, *cells = zip(*nonempty, strict=True)
    table = Table(columns, cells)
    metrics = {key: getattr(best.trained, key) for key in _EXTRA_METRICS}
    return ExperimentResult(
        answer=_format_summary(best, runner_up, is_tie),
        notes=notes,
        details={
            "best": rows[0] | {"path": BEST_DIRECTORY} | metrics,
            "tie": is_tie,
            "limits": settings.limits,
            "frontier": rows,
        },
        tables=[table],
        sections=lambda: _create_sections(rows, table, settings.limits),
        files={},
        recipe=to_toml(best.recipe or scheduler.create_recipe(best.candidate)),
        directories=[BEST_DIRECTORY],
    )


def _describe_accuracies(result: TrialResult) -> list[str]:
    """Return the test and cross-validation accuracy, and the balanced one for uneven classes."""
    summaries, notes = result.summaries, []
    for name, images in (("test", "the test images"), ("cv", "all images, in cross-validation")):
        if summary := summaries.get(name):
            interval = describe_interval(summary["accuracy"], summary["images"])
            notes.append(f"It scores {summary['accuracy']:.1%} on {images} ({interval}).")
            notes += filter(None, [summary["balance"]])
    if summaries and not notes:
        notes += filter(None, [summaries["val"]["balance"]])
    if not summaries and result.test_accuracy is not None:  # The trial is from before 0.11.
        notes.append(f"It scores {result.test_accuracy:.1%} on the test images.")
    return notes


def _rank_row(row: dict[str, Any]) -> tuple[float, float]:
    """Order trained networks by their loss, and then the others by their probe's accuracy."""
    loss = math.inf if row["val_loss"] is None else row["val_loss"]
    return loss, -(row["untrained_accuracy"] or 0)


def _format_summary(best: CandidateResult, runner_up: CandidateResult | None, is_tie: bool) -> str:
    """Return the sentence that recommends `best` and compares it with `runner_up`."""
    result, cost = best.trained, best.candidate.spec.cost
    assert result
    costs = [f"{format_millions(cost.macs)} MACs", f"{format_millions(cost.params)} parameters"]
    costs += [f"{best.latency_ms:.3g} ms"] if best.latency_ms else []
    low, high = compute_interval(result.val_accuracy, result.val_images)
    text = (
        f"Use {best.candidate.name} ({', '.join(costs)}), which gets {result.val_accuracy:.1%} of "
        f"{result.val_images:,} validation images right (95% interval {low:.0%} to {high:.0%})."
    )
    if result.teacher_lead:
        low, high = (100 * bound for bound in result.teacher_lead)
        text += (
            f" Its teacher gets {result.teacher_accuracy:.1%}, and the 95% interval of that lead "
            f"is {low:+.0f} to {high:+.0f} points."
        )
    if runner_up is None or runner_up.trained is None or runner_up.recipe is None:
        return text
    other = f"{runner_up.candidate.name} ({format_millions(runner_up.macs)} MACs, "
    if runner_up.candidate == best.candidate:
        other = f"the same network at a teacher weight of {runner_up.recipe.teacher_weight:g} ("
    other += f"{runner_up.trained.val_accuracy:.1%})"
    if is_tie:
        return f"{text} On so few images the choice is a tie with {other}."
    return f"{text} Its loss is clearly lower than that of {other}."


def _summarize_entry(entry: CandidateResult) -> dict[str, Any]:
    """Return the row of `entry` in the "frontier" list of `result.json`."""
    spec, result, recipe = entry.candidate.spec, entry.trained, entry.recipe
    failure = next((x.failure for x in (entry.probe, entry.result) if x and x.failure), None)
    probe = entry.probe if entry.probe and not entry.probe.failure else None
    return {
        "name": entry.candidate.name,
        "family": spec.family,
        "weights": entry.candidate.weights,
        "depth": spec.multipliers.depth,
        "width": spec.multipliers.width,
        "resolution": spec.image_size if spec.image_size == spec.size else list(spec.sides),
        "crop": entry.candidate.crop,
        "macs": spec.cost.macs,
        "params": spec.cost.params,
        "latency_ms": entry.latency_ms,
        "untrained_accuracy": probe and probe.val_accuracy,
        "untrained_interval": probe and compute_interval(probe.val_accuracy, probe.val_images),
        "teacher_weight": recipe.teacher_weight if recipe and recipe.teacher else None,
        "val_accuracy": result and result.val_accuracy,
        "val_interval": result and compute_interval(result.val_accuracy, result.val_images),
        "val_loss": result and float(entry.losses.mean()),
        "failure": failure,
    }


def _format_row(row: dict[str, Any]) -> list[str]:
    def format_cell(key: str, format_spec: str) -> str:
        return "" if row[key] is None else format(row[key], format_spec)

    span = " to ".join(map(format_percent, row["val_interval"] or ()))
    costs = [
        format_millions(row["macs"]),
        format_millions(row["params"]),
        format_cell("latency_ms", ".3g"),
    ]
    scores = [
        format_cell("untrained_accuracy", ".1%"),
        format_cell("teacher_weight", "g"),
        format_cell("val_accuracy", ".1%"),
    ]
    return [row["name"], *costs, *scores, span, format_cell("val_loss", ".3f")]


def _create_sections(
    rows: list[dict[str, Any]], table: Table, limits: Mapping[str, float]
) -> list[Section]:
    """Return the HTML report's sections: accuracy against each limited cost, and the table."""
    from keras_scaled.report.plots import Panel, Series, plot_panels

    groups = [
        ("best", rows[:1], "val"),
        ("trained", rows[1:], "val"),
        ("untrained", rows, "untrained"),
    ]

    def create_panel(cost: str) -> Panel:
        axis_label, unit = _COST_AXES[cost]
        series = []
        for label, group, kind in groups:
            if scored := [row for row in group if row[f"{kind}_interval"] and row[cost]]:
                x = [row[cost] / unit for row in scored]
                y = [100 * row[f"{kind}_accuracy"] for row in scored]
                spans = [[100 * end for end in row[f"{kind}_interval"]] for row in scored]
                numbers = [str(rows.index(row) + 1) for row in scored]
                series.append(Series(label, x, y, ranges=spans, names=numbers))
        limit = limits[cost] / unit if cost in limits else None
        return Panel(axis_label, "accuracy, %", series, x_limit=limit)

    numbered = [(f"{n}. {name}", *rest) for n, (name, *rest) in enumerate(table.rows, 1)]
    return [
        Section(
            "Accuracy against cost",
            "The numbers are those of the table, and bars are 95% intervals. A trained network is "
            "scored on the validation images. An untrained one is scored by a linear classifier on "
            "its pretrained features, on training images that are each left out of its fit.",
            {"accuracy": plot_panels([*map(create_panel, limits or ("macs", "params"))])},
        ),
        Section(
            "What was tried",
            "The choice goes by the loss on validation images. Test images take no part in it.",
            table=Table(table.columns, numbered),
        ),
    ]
