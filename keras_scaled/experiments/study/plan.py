"""`ks.study`: train the same AnyNetX samples on several data sets (Tuggener et al.)."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from keras_scaled.architecture.anynet import sample_anynet
from keras_scaled.errors import InputError
from keras_scaled.experiments.engine.datasets import DatasetInfo, inspect_data
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import Trial, TrialStore
from keras_scaled.experiments.study.error_table import (
    MAX_DATA_SETS,
    ErrorRecord,
    format_error_csv,
    read_error_csv,
)
from keras_scaled.experiments.study.report import create_study_result
from keras_scaled.formats import ANALYSIS
from keras_scaled.messages import format_millions, format_name_list
from keras_scaled.recipe.files import to_toml
from keras_scaled.recipe.schema import Recipe
from keras_scaled.recipe.tables import StudySettings, read_experiment
from keras_scaled.runs.directory import lock_directory, read_marker
from keras_scaled.storage import Location, hash_json

RESULTS_FILE = "results.csv"
_MAX_FAILURE_NOTES = 3
_PLACEHOLDER_STAGES = [[1, 8, 1, 1]] * 4  # to validate the recipe before sampling


def study(
    recipe: Location, data: Sequence[Location], out: Location | None = None, **overrides: Any
) -> ExperimentResult:
    """Test whether the ranking of networks on the first of `data` transfers to the others.

    Repeating the call resumes the experiment, and may add more `networks` or more data sets.

    Args:
        recipe: a TOML file, or the name of a shipped recipe such as "study-small".
        data: a list of sources, as in `load_data`. The first is the reference.
        out: a new or empty directory. By default `runs/RECIPE-study-HASH`.
        **overrides: keys of the recipe or of its `[study]` table, such as `networks=50`.

    Returns:
        The result, with its `.answer`, `.notes`, `.result` and `.path`.
    """
    return Experiment(plan_study, recipe, data, out, overrides).run()


def analyse(
    results: Location, out: Location | None = None, reference: str | None = None
) -> ExperimentResult:
    """Write a study's report from a CSV file of errors, without training.

    Args:
        results: a CSV file with the columns network, dataset and error, or with network and a
            column of errors for each data set.
        out: a new or empty directory. By default one under `runs/`.
        reference: the data set that the others are compared with. By default the first.
    """
    path = Path(results).expanduser()
    records = read_error_csv(path)
    names = format_name_list(dict.fromkeys(record.dataset for record in records), MAX_DATA_SETS)
    result = create_study_result(records, reference, [f"Read from {path.name}: errors on {names}."])
    if out is None:
        out = Path("runs", f"{path.stem}-analysis-{hash_json(result.result)[:8]}")
    directory = Path(out).expanduser()
    read_marker(directory, ANALYSIS)
    result = replace(result, path=directory)
    with lock_directory(directory):
        ANALYSIS.write(directory, {"results": path.name})
        result.write()
    return result


def plan_study(origin: Location, sources: Sequence[Location], overrides: dict[str, Any]) -> Plan:
    """Return the plan that trains one sample of AnyNetX networks on each of `sources`."""
    if overrides.get("family", "anynet") != "anynet" or "stages" in overrides:
        raise InputError("A study samples AnyNetX networks: leave family and stages out.")
    recipe, settings = read_experiment(
        StudySettings, origin, overrides, family="anynet", stages=_PLACEHOLDER_STAGES
    )
    if recipe.compound_scaling or recipe.network.phi or recipe.network.scaling or recipe.weights:
        raise InputError(
            "A study samples its networks and trains them from scratch: leave phi, scaling, "
            "exponent and weights out of its recipe, or start from study-small."
        )
    datasets = _inspect_datasets(recipe, sources)
    recipe = recipe.model_copy(update={"data": ""})
    sample = sample_anynet(
        settings.networks,
        settings.macs,
        recipe.seed,
        max_depth=settings.max_depth,
        max_width=settings.max_width,
        image_size=recipe.image_size,
        classes=settings.head_classes,
        small_images=recipe.network.small_images,
    )
    networks = (replace(recipe.network, stages=tuple(map(tuple, stages))) for stages in sample)
    recipes, entries = [recipe.model_copy(update={"network": x}) for x in networks], []
    for data in datasets:
        for repeat in range(settings.seeds):
            selected = recipes[: settings.repeats] if repeat else recipes
            for number, (net_recipe, stages) in enumerate(zip(selected, sample, strict=False), 1):
                suffix = f", seed {recipe.seed + repeat}" if repeat else ""
                name = f"net{number} on {data.name}{suffix}"
                trial = Trial(name, net_recipe.offset_seed(repeat), data, use_test=True)
                entries.append((f"net{number}", stages, trial))

    trials, (low, high) = [trial for *_, trial in entries], map(format_millions, settings.macs)
    scope = f"{len(sample)} network{'s' * (len(sample) > 1)} of {low} to {high} MACs on "
    scope += "each of " * (len(datasets) > 1) + ", ".join(data.name for data in datasets)
    if repeats := len(sample[: settings.repeats]):
        seed_text = "a second seed" if settings.seeds == 2 else f"{settings.seeds - 1} more seeds"
        scope += f", and {repeats} of them again with {seed_text}"

    def summarize(store: TrialStore) -> ExperimentResult:
        records = [
            ErrorRecord(
                network=name,
                dataset=trial.data.name,
                error=None if store[trial].failure else round(1 - store[trial].accuracy, 9),
                seed=trial.recipe.seed,
                classes=trial.data.class_count,
                stages=stages,
            )
            for name, stages, trial in entries
        ]
        notes = [f"Trained {scope}."] + [
            f"{data.name} has no test split, so its errors are on its validation images."
            for data in datasets
            if not data.has_test
        ]
        result = create_study_result(records, None, notes + _get_failure_notes(trials, store))
        recipe_text = to_toml(recipe, stages=None, study=settings.model_dump(mode="json"))
        return replace(result, files={RESULTS_FILE: format_error_csv(records)}, recipe=recipe_text)

    outline, count = [f"Training {scope}."], len(trials)
    return Plan(
        recipe, settings, datasets, lambda _: iter([trials]), summarize, outline, count, count
    )


def _get_failure_notes(trials: list[Trial], store: TrialStore) -> list[str]:
    """Return the causes of the first few failed runs, which the table of errors does not hold."""
    failed = [trial for trial in trials if store[trial].failure]
    return [
        f"{trial.name}: {store[trial].failure} To repeat it, delete "
        f"{store.get_result_path(trial).relative_to(store.directory.parent)}."
        for trial in failed[:_MAX_FAILURE_NOTES]
    ]


def _inspect_datasets(recipe: Recipe, sources: Sequence[Location]) -> list[DatasetInfo]:
    """Return the metadata of `sources`, with unique names. Raise if two hold the same images."""
    sources = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not sources:
        raise InputError(
            "A study needs data sets: pass --data=SOURCE for each, the reference first."
        )
    datasets = [inspect_data(recipe, source) for source in sources]
    seen: dict[str, DatasetInfo] = {}
    for data in datasets:
        if (first := seen.setdefault(data.fingerprint, data)) is not data:
            raise InputError(f"{first.source} and {data.source} hold the same images: give one.")
    names = Counter(data.name.casefold() for data in datasets)
    return [
        replace(data, name=os.fspath(source)) if names[data.name.casefold()] > 1 else data
        for data, source in zip(datasets, sources, strict=True)
    ]
