"""`ks.search`: the EfficientNet paper's grid search for alpha, beta and gamma."""

from dataclasses import replace
from typing import Any

from keras_scaled.architecture.grid import (
    MIN_COST_BAND,
    MIN_NETWORKS,
    find_single_axes,
    search_grid,
)
from keras_scaled.architecture.scaling import compound
from keras_scaled.errors import InputError
from keras_scaled.experiments.engine.datasets import get_resolution_notes, inspect_data
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.search.halving import HalvingSearch
from keras_scaled.experiments.search.report import create_search_result
from keras_scaled.messages import format_millions
from keras_scaled.recipe.tables import SearchSettings, read_experiment
from keras_scaled.storage import Location

_MIN_PHOTO_SIZE = 64


def search(
    recipe: Location = "search-photos",
    data: Location | None = None,
    out: Location | None = None,
    **overrides: Any,
) -> ExperimentResult:
    """Find the best way to scale a recipe's network on `data`, and write it as `winner.toml`.

    Repeating the call resumes the experiment.

    Args:
        recipe: a TOML file, or the name of a shipped recipe such as "search-quick". The default
            starts from pretrained weights, and looks for a smaller network.
        data: a source, as in `load_data`. By default the recipe's own.
        out: a new or empty directory. By default `runs/RECIPE-search-HASH`.
        **overrides: keys of the recipe or of its `[search]` table, such as `seeds=5`.

    Returns:
        The result, with its `.answer`, `.notes`, `.result` and `.path`.
    """
    return Experiment(plan_search, recipe, data, out, overrides).run()


def plan_search(origin: Location, source: Location | None, overrides: dict[str, Any]) -> Plan:
    """Return the plan that runs successive halving over the grid of equal-cost triples."""
    recipe, settings = read_experiment(SearchSettings, origin, overrides)
    if any(value is not None for value in (recipe.alpha, recipe.beta, recipe.gamma)):
        raise InputError("The search chooses alpha, beta and gamma: leave them out of its recipe.")
    if recipe.exponent == 0:
        raise InputError(
            "At exponent = 0 every triple is the baseline. Try 1, or -1 to go smaller."
        )
    data = inspect_data(recipe, source)
    recipe = recipe.model_copy(update={"data": data.source})
    baseline = recipe.model_copy(update={"exponent": None}).get_spec(data.class_count)
    grid = search_grid(baseline, settings.step, recipe.exponent or 1)
    count = len(grid.candidates)
    axes = (
        find_single_axes(baseline, recipe.exponent or 1, grid.paper.macs) if settings.axes else []
    )
    if axes:  # They replace the grid's own single-axis triples, which are further from the target.
        grid = replace(grid, candidates=[x for x in grid.candidates if x.triple.count(1) < 2])
    halving = HalvingSearch(recipe, settings, data, grid, axes)
    notes = get_resolution_notes(data, grid.baseline.size, max(x.size for x in grid.candidates))
    if recipe.weights is None and (data.image_size or 0) >= _MIN_PHOTO_SIZE:
        notes.append(
            "These networks start from random weights, which needs very many photos. Search with "
            "the recipe search-photos for pretrained ones."
        )
    if baseline.is_clamped_by(compound(recipe.exponent or 1)):
        notes.append(
            f"The paper's triple is held at {grid.paper.size} px, since the network takes no "
            "smaller images. Raise image_size to scale its resolution in full."
        )
    if count < MIN_NETWORKS and not settings.exhaustive:
        notes.append(f"Only {count} different networks exist on this grid. Try a finer step.")
    if grid.band > MIN_COST_BAND:
        notes.append(
            f"The cost band was widened from {MIN_COST_BAND:.0%} to {grid.band:.0%}, "
            f"to hold {count}."
        )

    rungs = halving.rungs
    reference_count = 2 + len(axes)
    repeats = (halving.finalist_count + reference_count) * (settings.seeds - 1)
    starts = [0.0, *(fraction for fraction, _ in rungs)]
    run_count = sum(n * (end - start) for (end, n), start in zip(rungs, starts, strict=False))
    schedule = ", then ".join(f"{n} for {fraction:.0%} of the steps" for fraction, n in rungs)
    outline = [
        f"Searching {recipe.network.baseline.name} on {data.name}. {grid.triple_count} triples "
        f"give {grid.network_count} networks, and {count} are within {grid.band:.0%} of the "
        f"paper's triple: {format_millions(grid.paper.macs)} MACs, "
        f"{grid.paper.macs / grid.baseline.macs:.2f} times the baseline's.",
        f"Plan: train {schedule}; and {'each axis alone, ' * bool(axes)}the baseline and the "
        f"paper's triple in full{f'; then {repeats} repeats with other seeds' * bool(repeats)}.",
        *notes,
    ]
    return Plan(
        recipe,
        settings,
        [data],
        generate_stages=lambda store: halving.generate_stages(store, []),
        summarize=lambda store: create_search_result(halving, store, notes),
        outline=outline,
        trial_count=sum(n for _, n in rungs) + reference_count + repeats,
        total_cost=run_count + reference_count + repeats,
    )
