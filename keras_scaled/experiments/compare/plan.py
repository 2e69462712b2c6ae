"""`ks.compare`: train named variants of a recipe over seeds."""

from collections import defaultdict
from dataclasses import astuple, replace
from typing import Any

from keras_scaled.architecture.axes import find_equal_cost_scalings
from keras_scaled.architecture.grid import MIN_COST_BAND, name_coefficients
from keras_scaled.errors import InputError
from keras_scaled.experiments.compare.analysis import Variant
from keras_scaled.experiments.compare.report import create_compare_result
from keras_scaled.experiments.engine.datasets import DatasetInfo, get_resolution_notes, inspect_data
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import Trial
from keras_scaled.recipe.files import resolve_paths
from keras_scaled.recipe.overrides import apply_overrides
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import CompareSettings, read_experiment
from keras_scaled.storage import Location

_DATA_KEYS = {"data", "data_dir", "val_fraction", "split_seed", "skip_unreadable", "pixel_range"}


def compare(
    recipe: Location, data: Location | None = None, out: Location | None = None, **overrides: Any
) -> ExperimentResult:
    """Train the variants in a recipe's `[compare]` table, and tabulate and plot them.

    Repeating the call resumes the experiment.

    Args:
        recipe: a TOML file, or the name of a shipped recipe such as "compare-scaling".
        data: a source, as in `load_data`. By default the recipe's own.
        out: a new or empty directory. By default `runs/RECIPE-compare-HASH`.
        **overrides: keys of the recipe or of its `[compare]` table, such as `seeds=5`.

    Returns:
        The result, with its `.answer`, `.notes`, `.result` and `.path`.
    """
    return Experiment(plan_compare, recipe, data, out, overrides).run()


def plan_compare(origin: Location, source: Location | None, overrides: dict[str, Any]) -> Plan:
    """Return the plan that trains every variant with every seed, in a single stage."""
    recipe, settings = read_experiment(CompareSettings, origin, overrides)
    if not (settings.variants or settings.costs):
        raise InputError(f"'{origin}' has nothing to compare: give it [compare] variants or costs.")
    data = inspect_data(recipe, source)
    entries = _scale_baseline(recipe, settings, data) + _apply_variants(recipe, settings)
    if len({name for name, *_ in entries}) < len(entries):
        raise InputError("A variant has the name of one that costs gives: rename it.")
    if unknown := {name for pair in settings.pairs for name in pair} - {e[0] for e in entries}:
        raise InputError(f"pairs names '{min(unknown)}', which is not a variant.")
    if settings.measure == "shifted_accuracy" and not settings.shift:
        raise InputError("measure is shifted_accuracy, so set shift too.")
    # Activation maps are saved for all variants except the scaled ones below the highest cost.
    lower_costs = set(settings.costs) - {max(settings.costs, default=0)}
    variants = []
    for name, variant_recipe, axis, ratio in entries:
        repeats = _create_trials(name, variant_recipe, data, settings, ratio not in lower_costs)
        variants.append(
            Variant(name, variant_recipe.get_spec(data.class_count), repeats, axis, ratio)
        )
    # Order by seed, so that early progress output covers every variant.
    trials = [variant.trials[seed] for seed in range(settings.seeds) for variant in variants]
    distinct, sizes = {trial.key: trial for trial in trials}, {v.network.size for v in variants}
    notes = get_resolution_notes(data, min(sizes), max(sizes)) + _get_cost_notes(variants)

    def get_cost(trial: Trial) -> float:
        return trial.recipe.get_spec(data.class_count).cost.macs

    outline = f"Comparing {len(variants)} variants over {settings.seeds} seeds on {data.name}."
    return Plan(
        recipe,
        settings,
        [data],
        generate_stages=lambda store: iter([trials]),
        summarize=lambda store: create_compare_result(recipe, settings, variants, store, notes),
        outline=[outline, *notes],
        trial_count=len(distinct),
        total_cost=sum(map(get_cost, distinct.values())),
        get_cost=get_cost,
    )


_Entry = tuple[str, Recipe, str | None, float | None]


def _apply_variants(recipe: Recipe, settings: CompareSettings) -> list[_Entry]:
    """Return the variants in `settings.variants`, each with its overrides applied to `recipe`."""
    entries: list[_Entry] = []
    for name, overrides in settings.variants.items():
        try:
            if fixed_keys := {*_DATA_KEYS, "seed"} & overrides.keys():
                raise InputError(f"{min(fixed_keys)} must be the same for all variants.")
            entries.append((name, resolve_paths(apply_overrides(recipe, overrides)), None, None))
        except InputError as error:
            raise InputError(f"In the variant '{name}': {error}") from None
    return entries


def _scale_baseline(recipe: Recipe, settings: CompareSettings, data: DatasetInfo) -> list[_Entry]:
    """Return the baseline, and a variant for each scaling axis at each of `settings.costs`."""
    if not settings.costs:
        return []
    if recipe.compound_scaling:
        raise InputError("costs chooses alpha, beta, gamma and exponent: leave them out.")
    entries: list[_Entry] = [("baseline", recipe, None, 1)]
    for ratio in sorted(set(settings.costs)):
        scalings = find_equal_cost_scalings(recipe.get_spec(data.class_count), ratio)
        for axis, growth in scalings.items():
            coefficients = name_coefficients(astuple(growth))
            entries.append(
                (f"{axis} x{ratio:g}", apply_overrides(recipe, coefficients), axis, ratio)
            )
    return entries


def _get_cost_notes(variants: list[Variant]) -> list[str]:
    """Return a note for each cost ratio at which rounding leaves the variants' MACs unequal."""
    groups = defaultdict(list)
    for variant in variants:
        if variant.axis:
            groups[variant.cost_ratio].append(variant.network.cost.macs)
    return [
        f"Rounding leaves the x{ratio:g} variants' MACs {max(macs) / min(macs) - 1:.0%} apart."
        for ratio, macs in groups.items()
        if max(macs) > (1 + 2 * MIN_COST_BAND) * min(macs)
    ]


def _create_trials(
    name: str, recipe: Recipe, data: DatasetInfo, settings: CompareSettings, save_maps: bool
) -> list[Trial]:
    """Return one trial per seed. Only the first saves activation maps."""
    first, *others = (
        Trial(f"{name}, seed {seeded.seed}", seeded, data, use_test=True, shift=settings.shift)
        for seeded in map(recipe.offset_seed, range(settings.seeds))
    )
    return [replace(first, map_count=settings.maps * save_maps), *others]
