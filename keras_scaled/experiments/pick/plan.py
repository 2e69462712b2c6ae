"""`ks.pick`: the best trained model within limits on cost."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from keras_scaled.architecture.budget import check_within_limits
from keras_scaled.architecture.families import FAMILIES
from keras_scaled.errors import InputError
from keras_scaled.experiments.engine.datasets import inspect_data
from keras_scaled.experiments.engine.experiment import Experiment
from keras_scaled.experiments.engine.plan import Plan
from keras_scaled.experiments.engine.result import ExperimentResult
from keras_scaled.experiments.engine.trial_store import TrialStore
from keras_scaled.experiments.pick.analysis import select_best
from keras_scaled.experiments.pick.best import copy_best_run
from keras_scaled.experiments.pick.candidates import (
    LEARNING_RATE_SCALES,
    Candidate,
    list_published_candidates,
    prune_to_smallest,
)
from keras_scaled.experiments.pick.latency import Stages
from keras_scaled.experiments.pick.migration import is_earlier_pick, upgrade_pick
from keras_scaled.experiments.pick.report import create_pick_result
from keras_scaled.experiments.pick.scheduler import CandidateScheduler
from keras_scaled.exporters.registry import check_format
from keras_scaled.models.weights.catalog import is_published, resolve_checkpoint
from keras_scaled.models.weights.compatibility import (
    RESIZABLE_NAMES,
    get_widths,
    is_resizable,
)
from keras_scaled.models.weights.loading import read_weights
from keras_scaled.models.weights.timm import fetch_checkpoint
from keras_scaled.recipe.files import read_network, read_recipe, resolve_paths
from keras_scaled.recipe.schema import SIZE_KEYS, Recipe
from keras_scaled.recipe.tables import PickSettings, prepare_trial_recipe, validate_table
from keras_scaled.storage import Location
from keras_scaled.validation import parse_quantity

RECIPE = "finetune"
_FULL_SCHEDULE_MACS = 150e6


def pick(
    data: Location,
    macs: float | str | None = None,
    params: float | str | None = None,
    latency_ms: float | None = None,
    out: Location | None = None,
    *,
    format: str = "savedmodel",
    minutes: float | None = None,
    **overrides: Any,
) -> ExperimentResult:
    """Train the most accurate model within every limit given, and save it in `best/` as a run.

    With no limit, that is the model of `finetune`. Repeating the call resumes the experiment.

    Args:
        data: a source, as in `load_data`.
        macs: the maximum multiply-adds per image, as a number or as text such as "130M".
        params: the maximum number of trainable parameters.
        latency_ms: the maximum latency per image, measured on this machine.
        out: a new or empty directory. By default `runs/finetune-pick-HASH`.
        format: the export that is timed and written: "savedmodel", "litert" or "onnx".
        minutes: the time limit.
        **overrides: keys of the `finetune` recipe, such as `seed=1`, or `unlabeled=DIRECTORY` for
            more images, without labels, to distill the teacher on.

    Returns:
        The result, with its `.answer`, `.notes`, `.result` and `.path`.
    """
    check_format(format)
    sizes = {"macs": parse_quantity("macs", macs), "params": parse_quantity("params", params)}
    settings = validate_table(
        PickSettings, sizes | {"latency_ms": latency_ms, "minutes": minutes, "format": format}
    )
    planner = partial(_plan_pick, settings)
    if out is not None and is_earlier_pick(directory := Path(out).expanduser()):
        stored_result = upgrade_pick(planner(RECIPE, data, overrides), overrides, directory)
        if stored_result:
            return stored_result
    return Experiment(planner, RECIPE, data, out, overrides).run()


def _plan_pick(
    settings: PickSettings, origin: Location, source: Location, overrides: dict[str, Any]
) -> Plan:
    """Return the plan that ranks and trains candidates within the limits in `settings`."""
    if not source:
        raise InputError("pick needs images: pass --data=SOURCE.")
    recipe = prepare_trial_recipe(read_recipe(origin, overrides, announce=True))
    height, width = recipe.get_spec().sides
    # A non-square image_size is allowed, since it sets the aspect ratio.
    allowed = {"image_size"} if height != width else set()
    if fixed := {key for key in overrides if key.startswith(SIZE_KEYS)} - allowed:
        raise InputError(f"pick chooses the size: leave out {min(fixed)}, or use train finetune.")
    data = inspect_data(recipe, source)
    bases = _list_bases(recipe, data.class_count, overrides)
    bases = [replace(base, aspect=width / height) for base in bases]
    min_cost = prune_to_smallest(bases[0]).spec.cost
    check_within_limits(min_cost, settings.macs or math.inf, settings.params or math.inf)
    settings = settings.model_copy(update={"unlabeled_rows": data.unlabeled_rows or None})
    # The user's own weights may know the domain better than any checkpoint does.
    defaults = {} if is_published(bases[0].weights) else {"teacher": "start"}

    @cache
    def create_recipe(candidate: Candidate) -> Recipe:
        """Return the recipe of a student, or without a teacher that of the teacher itself."""
        keys = candidate.overrides | {"data": data.source}
        if "drop_path" in FAMILIES[candidate.spec.family].option_defaults:
            keys["drop_path"] = recipe.network.drop_path or 0.0
        merged = read_recipe(origin, overrides | keys)
        if candidate.is_teacher or (defaults and not merged.is_smaller):
            return resolve_paths(merged)
        merged = read_recipe(origin, defaults | overrides | keys, as_smaller=True)
        if not {"epochs", "steps"} & {*overrides}:
            merged = merged.model_copy(update={"epochs": _scale_epochs(merged, candidate)})
        if "learning_rate" not in overrides:
            learning_rate = merged.learning_rate * LEARNING_RATE_SCALES.get(candidate.weights, 1)
            merged = merged.model_copy(update={"learning_rate": learning_rate})
        return resolve_paths(merged)

    def create_scheduler(store: TrialStore) -> CandidateScheduler:
        return CandidateScheduler(settings, data, bases, create_recipe, store, overrides)

    def generate_stages(store: TrialStore) -> Stages[None]:
        if store.is_empty:
            # Download outside a trial: a trial's failure is stored, so it would not be retried.
            smallest = create_recipe(prune_to_smallest(bases[0]))
            for name in filter(is_published, (smallest.weights, smallest.resolve_teacher())):
                fetch_checkpoint(str(name))
        yield from create_scheduler(store).generate_stages()

    def replay(store: TrialStore) -> CandidateScheduler:
        """Return a scheduler advanced through all stages that have stored results."""
        scheduler = create_scheduler(store)
        next((x for x in scheduler.generate_stages() if not all(map(store.get, x))), None)
        return scheduler

    def publish_best(store: TrialStore, directory: Path) -> None:
        entries = replay(store).entries
        if best := select_best(entries):
            copy_best_run(best.directory, (x.directory for x in entries if x.trained), directory)

    limits = " and ".join(f"{key} = {value:,.12g}" for key, value in settings.limits.items())
    goal = f"the best network with {limits} or less" if limits else "the best network"
    return Plan(
        recipe,
        settings,
        [data],
        generate_stages=generate_stages,
        summarize=lambda store: create_pick_result(replay(store)),
        outline=[f"Picking {goal} for {data.name}."],
        publish=publish_best,
    )


def _scale_epochs(recipe: Recipe, candidate: Candidate) -> int:
    """Return fewer epochs for a costly student, which starts nearer to its teacher."""
    ratio = min(1, _FULL_SCHEDULE_MACS / candidate.spec.cost.macs)
    return math.ceil((recipe.epochs or 1) * math.sqrt(ratio))


def _list_bases(recipe: Recipe, classes: int, overrides: Collection[str]) -> list[Candidate]:
    """Return the unpruned candidates: the published checkpoints that `overrides` allow."""
    published = list_published_candidates(classes)
    same_family = [x for x in published if x.base_spec.family == recipe.network.family]
    if not {"weights", "depth", "version", "variant"} & {*overrides}:
        if not same_family:
            raise InputError(f"There are no pretrained weights for {recipe.network.family}.")
        return same_family if "family" in overrides else published
    if (name := recipe.weights) is None:
        raise InputError("pick starts from trained weights. To train without any, use search.")
    if is_published(name):
        checkpoint = resolve_checkpoint(name, recipe.network)
        name, spec = checkpoint.name, checkpoint.spec
    else:
        read_weights(name, recipe.network, announce=False)  # It reports a file that does not fit.
        spec = replace(read_network(name), input_shape=None)
    if not is_resizable(spec.baseline.name, get_widths(spec)):
        raise InputError(f"pick cannot resize {spec.baseline.name}: use {RESIZABLE_NAMES}.")
    return [Candidate(name, replace(spec, classes=classes))]
