"""Build a comparison's result: its table, plots and activation maps."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from keras_scaled.errors import InputError
from keras_scaled.experiments.compare.analysis import (
    MACRO_TITLES,
    METRICS,
    Row,
    Variant,
    format_summary,
    get_titles,
    rank_variants,
)
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import TrialStore
from keras_scaled.messages import format_millions
from keras_scaled.recipe.files import to_toml
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import CompareSettings
from keras_scaled.report.experiment_page import Section
from keras_scaled.report.overlay import overlay, side_by_side
from keras_scaled.report.tables import Table, to_csv

_PANELS_PER_ROW = 6


def create_compare_result(
    recipe: Recipe,
    settings: CompareSettings,
    variants: Sequence[Variant],
    store: TrialStore,
    notes: list[str],
) -> ExperimentResult:
    """Return the result of a finished comparison."""
    rows = [_summarize_variant(variant, store) for variant in variants]
    split = "test" if variants[0].trials[0].data.has_test else "validation"
    notes = notes + [
        f"{row['name']} failed with {row['failed']} of its seeds, which are left out."
        for row in rows
        if row["failed"]
    ]
    if split == "validation":
        notes.append("There is no test split. The validation images also chose each run's epoch.")
    val_count = max(store[trial].val_images for variant in variants for trial in variant.trials)
    results = [store[trial] for variant in variants for trial in variant.trials]
    is_missing = (not x.failure and x.get_metric(settings.measure) is None for x in results)
    if settings.measure in MACRO_TITLES and any(is_missing):
        raise InputError(
            f"Some trials have no {settings.measure}, as they are from before 0.11 or have too "
            "many classes. Choose another measure, or pass another --out."
        )
    metrics = _select_metrics(rows, split, settings.measure)
    table = _create_table(rows, metrics)
    ranking = rank_variants(settings, variants, store)
    winner = ranking[0] if ranking and not settings.pairs else None
    return ExperimentResult(
        answer=format_summary(settings, ranking, rows, split, 1 / max(val_count, 1)),
        notes=notes,
        details={"split": split, "winner": winner, "variants": rows},
        tables=[table],
        sections=lambda: _create_sections(variants, rows, metrics, split, store),
        files={"trials.csv": to_csv([r for x in variants for r in _create_csv_rows(x, store)])},
        recipe=to_toml(recipe),
    )


def _summarize_variant(variant: Variant, store: TrialStore) -> Row:
    """Return the cost of `variant`, and each metric's mean and standard deviation over seeds."""
    cost = variant.network.cost
    succeeded = [store[trial] for trial in variant.trials if not store[trial].failure]
    row: Row = {"name": variant.name, "macs": cost.macs, "params": cost.params}
    row |= {"size": variant.network.size, "failed": len(variant.trials) - len(succeeded)}
    for metric in (*METRICS, *MACRO_TITLES, "val_accuracy", "train_loss"):
        values = [value for result in succeeded if (value := result.get_metric(metric)) is not None]
        std = statistics.stdev(values) if len(values) > 1 else None
        summary = {"mean": statistics.fmean(values or [0]), "sd": std, "seeds": values}
        row[metric] = summary if values else None
    return row


def _select_metrics(rows: list[Row], split: str, measure: str) -> dict[str, str]:
    """Return the title of each metric that the table and the plot show."""
    titles = get_titles(split)
    names = [x for x in METRICS if x == "accuracy" or any(row[x] for row in rows)]
    metrics = {name: titles[name] for name in (*names, measure)}
    return metrics | ({"val_accuracy": "validation accuracy"} if split == "test" else {})


def _create_table(rows: list[Row], metrics: dict[str, str]) -> Table:
    """Return the table of variants, with a column for each of `metrics`."""

    def format_cell(summary: Row | None) -> str:
        if summary is None:
            return "failed"
        spread = "" if summary["sd"] is None else f" ± {100 * summary['sd']:.1f}"
        return f"{summary['mean']:.1%}{spread}"

    return Table(
        ("variant", "MACs", "params", "px", *metrics.values(), "training loss"),
        [
            [row["name"], format_millions(row["macs"]), f"{row['params']:,}", row["size"]]
            + [format_cell(row[metric]) for metric in metrics]
            + [f"{row['train_loss']['mean']:.3f}" if row["train_loss"] else ""]
            for row in rows
        ],
    )


def _create_csv_rows(variant: Variant, store: TrialStore) -> list[Row]:
    """Return a row of `trials.csv` for each seed of `variant`."""
    cost, rows = variant.network.cost, []
    for trial in variant.trials:
        result = store[trial]
        row: Row = {"variant": variant.name, "seed": trial.recipe.seed, "macs": cost.macs}
        row |= {"params": cost.params, "resolution": variant.network.size}
        for key in (*(f"{x}_accuracy" for x in ("val", "test", "train", "shifted")), "train_loss"):
            row[key] = None if result.failure else getattr(result, key)
        rows.append(row | {"seconds": result.seconds, "failure": result.failure})
    return rows


def _create_sections(
    variants: Sequence[Variant],
    rows: list[Row],
    metrics: dict[str, str],
    split: str,
    store: TrialStore,
) -> list[Section]:
    """Return the HTML report's sections: accuracy plots and table, then activation maps."""
    from keras_scaled.report.plots import Panel, Series, plot_panels

    def to_series(label: str, points: list[tuple[float, Row | None]], style: Any) -> Series:
        valid = [(x, [100 * value for value in stats["seeds"]]) for x, stats in points if stats]
        means, spans = [statistics.fmean(v) for _, v in valid], [(min(v), max(v)) for _, v in valid]
        return Series(label, [x for x, _ in valid], means, style, spans)

    pairs, plots = list(zip(variants, rows, strict=True)), {}
    if axes := dict.fromkeys(variant.axis for variant in variants if variant.axis):
        costs = [(v, (row["macs"] / 1e6, row["accuracy"])) for v, row in pairs]
        lines = [
            to_series(a, [p for v, p in costs if v.axis == a or v.cost_ratio == 1], "line")
            for a in axes
        ]
        plots["scaling"] = plot_panels(
            [Panel("million MACs", f"{split} accuracy, %", lines, log_x=True)]
        )
    if named := [row for variant, row in pairs if variant.cost_ratio is None]:
        points = [
            to_series(label, [(i + 0.12 * step, row[m]) for i, row in enumerate(named)], "points")
            for step, (m, label) in enumerate(metrics.items())
        ]
        names = {float(index): row["name"] for index, row in enumerate(named)}
        plots["variants"] = plot_panels([Panel("", "accuracy, %", points, x_names=names)])
    text = (
        "Means over the seeds. Bars span the seeds, and ± is their standard deviation. Training "
        "accuracy is the last epoch's, with its augmentation and dropout."
    )
    sections = [Section("Accuracy", text, plots, _create_table(rows, metrics))]
    if images := _render_activation_maps(variants, store):
        text = "The evidence for the true class of some validation images, from the first seed."
        sections.append(Section("Activation maps", text, pictures=images))
    return sections


def _render_activation_maps(variants: Sequence[Variant], store: TrialStore) -> list[Image.Image]:
    """Return a strip of overlays per image, for the variants that saved activation maps."""
    saved = {}
    for variant in variants:
        trial = variant.trials[0]
        if trial.map_count and (path := store.get_maps_path(trial)).exists():
            with np.load(path) as file:
                saved[variant.name] = file["images"], file["maps"].astype(np.float32)
    if not saved:
        return []
    largest_images = max((images for images, _ in saved.values()), key=lambda x: x.shape[1])
    strips = []
    for index, image in enumerate(largest_images):
        panels = [(name, overlay(image, maps[index])) for name, (_, maps) in saved.items()]
        for start in range(0, len(panels), _PANELS_PER_ROW):
            strips.append(side_by_side(image, panels[start : start + _PANELS_PER_ROW]))
    return strips
