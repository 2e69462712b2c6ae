"""Execute a trial in this process, with the same training code as `train`."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from keras_scaled.data.config import NO_AUGMENTATION, DataConfig
from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.loading import Data
from keras_scaled.data.snapshot import get_or_create_snapshot
from keras_scaled.data.source import Source
from keras_scaled.data.sources.unlabeled import compute_directory_fingerprint
from keras_scaled.errors import Diverged, InputError
from keras_scaled.experiments.engine import trial_probe
from keras_scaled.experiments.engine.deadline import shorten_recipe
from keras_scaled.experiments.engine.trial_store import Trial, TrialResult, TrialStore
from keras_scaled.models.activation_maps import activation_maps
from keras_scaled.models.weights.loading import read_weights
from keras_scaled.recipe.identity import compute_identity
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.export import export_and_measure
from keras_scaled.runs.manifest import read_manifest, write_manifest
from keras_scaled.runs.objective import create_recipe_task
from keras_scaled.runs.splits import load_splits
from keras_scaled.runs.start import record_start
from keras_scaled.storage import hash_json, write_atomically
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.tasks.significance import compute_difference_interval
from keras_scaled.tasks.summary import compute_macro_metrics, describe_balance
from keras_scaled.training import calibration
from keras_scaled.training.cluster import SINGLE_WORKER
from keras_scaled.training.input_pipeline import InputPipeline, ShiftedInputPipeline
from keras_scaled.training.loop import LoopOptions, train_model
from keras_scaled.training.monitor import estimate_run
from keras_scaled.training.results import create_metadata
from keras_scaled.training.step import Trainer
from keras_scaled.training.strategy import OutOfMemory, create_strategy, translate_device_errors
from keras_scaled.training.train import complete_run, create_trainer


class TrialRunner:
    """Runs trials and stores their results. A trial loads its data exactly as `train` would."""

    def __init__(self, store: TrialStore, cache_dir: Path) -> None:
        self._store, self._cache_dir = store, cache_dir
        # Freeing a traced step takes seconds, and the process is about to end anyway.
        self._keep_alive: tuple[Trainer, InputPipeline] | None = None

    def run(self, trial: Trial) -> None:
        self._store.run_once(trial, self._execute)

    def _execute(self, trial: Trial) -> TrialResult:
        """Run `trial` by its kind. Divergence and running out of memory become failed results."""
        start_time, metrics = time.monotonic(), dict[str, Any]()
        try:
            with translate_device_errors(SINGLE_WORKER):
                self._validate_unlabeled(trial)
                match trial.kind:
                    case "scores":
                        metrics = self._train_for_metrics(trial, start_time)
                    case "run":
                        metrics = self._train_and_save(trial, start_time)
                    case "probe":
                        metrics = self._run_probe(trial)
                    case "timing":
                        spec = trial.recipe.get_spec(trial.data.class_count)
                        metrics = {"latency_ms": trial_probe.measure_latency(spec, trial.format)}
        except Diverged as error:
            metrics = {"failure": error.cause}
        except OutOfMemory:
            metrics = {"failure": "It ran out of memory."}
        return TrialResult(round(time.monotonic() - start_time, 2), **metrics)

    def _validate_unlabeled(self, trial: Trial) -> None:
        """Load any unlabeled images in the first trial, even if only later trials use them.

        Removing an unreadable file makes another experiment, which could not reuse stored results.
        """
        if self._store.is_empty and _identify_unlabeled(training := replace(trial, kind="run")):
            self._get_data(training)

    def _create_trainer(self, trial: Trial, data: Data) -> tuple[Trainer, InputPipeline]:
        strategy = create_strategy(trial.recipe, SINGLE_WORKER)
        self._keep_alive = create_trainer(
            _resolve_objective(trial), data, strategy, self._cache_dir
        )
        return self._keep_alive

    def _train_for_metrics(self, trial: Trial, start_time: float) -> dict[str, Any]:
        """Train up to `trial.fraction` of the steps, and return the metrics, saving no model."""
        data, directory = self._get_data(trial), self._store.get_checkpoint_dir(trial)
        directory.mkdir(exist_ok=True)
        trainer, pipeline = self._create_trainer(trial, data)
        options = LoopOptions(directory, start_time)
        result = train_model(trial.recipe, trainer, pipeline, options, trial.fraction)
        val_count = len(data.splits["val"])
        metrics = dict[str, Any](val_accuracy=result.val_accuracy, val_images=val_count)
        if trial.fraction == 1:
            task, evaluations = _evaluate_with_rule(trainer, pipeline)
            for name, evaluation in evaluations.items():
                metrics[f"{name}_accuracy"] = evaluation.accuracy
                metrics[f"{name}_metrics"] = compute_macro_metrics(task, evaluation)
            metrics |= _evaluate_shifted(trainer, task, data, trial.shift)
            metrics |= {f"train_{x}": result.progress.rows[-1][x] for x in ("accuracy", "loss")}
            _save_activation_maps(trainer, data, trial.map_count, self._store.get_maps_path(trial))
        return metrics

    def _train_and_save(self, trial: Trial, start_time: float) -> dict[str, Any]:
        """Train within `trial.time_limit`, write a run directory, and return the metrics."""
        data, directory = self._get_data(trial), self._store.get_run_dir(trial)
        trainer, pipeline = self._create_trainer(trial, data)
        recipe = shorten_recipe(trainer, pipeline, directory, start_time + trial.time_limit)
        metadata = create_metadata(recipe, data, trainer.task)
        directory.mkdir(parents=True, exist_ok=True)
        record_start(directory, recipe, trial.data.fingerprint, metadata, data.manifest)
        run, val = complete_run(
            recipe, trainer, pipeline, metadata, LoopOptions(directory, start_time)
        )
        if trial.format != "savedmodel":
            export_and_measure(run, directory, trial.format)
        metrics = {
            "val_accuracy": run.val_accuracy,
            "val_images": len(val.labels),
            "val_losses": val.losses.astype(float).round(5).tolist(),
            "test_accuracy": run.test_accuracy,
            "test_map": run.test_map,
            "val_map": run.val_map,
            "summaries": {
                name: summary | {"classes": {}, "balance": describe_balance(summary)}
                for name, summary in (run.metrics or {}).items()
            },
            "shortened": recipe is not trainer.recipe,
            "unlabeled_images": len(data.unlabeled or ()),
        }
        # `min_recall` gives up accuracy on purpose, so its student cannot be compared.
        if not recipe.min_recall and (
            teacher := trainer.teacher and trainer.teacher.evaluate_probe()
        ):
            metrics["teacher_accuracy"] = teacher.accuracy
            metrics["teacher_losses"] = teacher.losses.astype(float).round(5).tolist()
            metrics["teacher_lead"] = compute_difference_interval(
                teacher.is_correct, val.is_correct
            )
        return metrics

    def _run_probe(self, trial: Trial) -> dict[str, Any]:
        """Return the metrics of a linear probe on the features of the initial weights."""
        spec = trial.recipe.get_spec(trial.data.class_count)
        try:
            weights = read_weights(trial.recipe.weights, spec, announce=False)
        except InputError as error:  # An unavailable checkpoint fails only its own trial.
            return {"failure": str(error)}
        side = min(trial_probe.PROBE_SIZE, trial.data.image_size or trial_probe.PROBE_SIZE)
        height, width = (max(1, round(side * x / spec.size)) for x in spec.sides)
        config = replace(
            trial.recipe.data_config, image_size=(height, width), augmentation=NO_AUGMENTATION
        )
        data = self._get_data(trial, config)
        return trial_probe.run_linear_probe(
            spec, weights, create_recipe_task(trial.recipe, data), data
        )

    def estimate(self, trial: Trial) -> tuple[float, float] | None:
        """Return the seconds to start `trial` and to train it in full, or None if out of memory."""
        data, start_time = self._get_data(trial), time.monotonic()
        try:
            with translate_device_errors(SINGLE_WORKER):
                trainer, pipeline = self._create_trainer(trial, data)
                build_seconds, plan = time.monotonic() - start_time, estimate_run(trainer, pipeline)
        except OutOfMemory:
            return None
        training = plan["seconds_per_step"] * plan["steps"]
        return build_seconds + plan["estimated_seconds"] - training, training

    def _get_data(self, trial: Trial, config: DataConfig | None = None) -> Data:
        """Return the trial's data, decoded once for each distinct size, crop and split."""
        recipe = _resolve_objective(trial).model_copy(update={"data": trial.data.source})
        compute_directory_fingerprint.cache_clear()
        if replace(trial).run_name != trial.run_name:
            files = " or ".join(map(str, filter(None, [*recipe.trained_files, recipe.unlabeled])))
            raise InputError(f"{files} has changed since this experiment started.")
        config = config or recipe.data_config
        options = (
            config.size,
            config.crop,
            config.crop_source_size,
            config.seed,
            config.near_duplicates,
            *_identify_unlabeled(trial),
        )
        path = self._cache_dir / hash_json(recipe.data, *options, [*map(str, recipe.trained_files)])
        data = get_or_create_snapshot(path, lambda: self._load_data(trial, recipe, config))
        splits = {name: x for name, x in data.splits.items() if trial.use_test or name != "test"}
        for split in splits.values():
            split.size = recipe.data_config.size
        return replace(data, splits=splits)

    def _load_data(self, trial: Trial, recipe: Recipe, config: DataConfig) -> Data:
        """Load a trial's data. Its split is stored once, for all trials and later releases."""
        fingerprint, migration = trial.data.fingerprint, self._store.migration
        settings = compute_identity(recipe)
        models = [settings.get(key) for key in ("weights", "teacher") if recipe.trained_files]
        unlabeled = _identify_unlabeled(trial)
        name = hash_json(
            fingerprint,
            config.seed,
            config.val_fraction,
            config.near_duplicates,
            models,
            *unlabeled,
        )
        directory = self._store.directory.with_name(".splits") / name[:20]
        source = migration.get_source(fingerprint, Source(recipe.data, read_manifest(directory)))
        expected = migration.get_fingerprint(fingerprint)
        if source.open(source.configure(config)).fingerprint != expected:
            raise InputError(f"{recipe.data} has changed since this experiment started.")
        data = load_splits(recipe, source, config, with_unlabeled=bool(unlabeled))
        if self._store.directory.exists() and not source.manifest:  # A dry run writes nothing.
            directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(directory / ".lock"):
                write_manifest(directory, data.manifest)
        return data


def _resolve_objective(trial: Trial) -> Recipe:
    """Return the trial's recipe. Trials that are ranked by accuracy optimize that by default."""
    is_plain = trial.kind == "scores" and trial.recipe.objective == "auto"
    return trial.recipe.model_copy(update={"objective": "accuracy"} if is_plain else {})


def _identify_unlabeled(trial: Trial) -> list[str]:
    """Return a cache key for the unlabeled images that `trial` trains on, or [] if it has none."""
    if not trial.recipe.teacher or trial.kind == "probe":
        return []
    identity = compute_identity(trial.recipe).get("unlabeled", "")
    return [identity] * bool(identity) + ["unlabeled rows"] * bool(trial.data.unlabeled_rows)


def _evaluate_with_rule(
    trainer: Trainer, pipeline: InputPipeline
) -> tuple[Task, dict[str, Evaluation]]:
    """Fit any rule that changes decisions. Return its task, and the "val" and "test" results."""
    task, fitter = trainer.task, calibration.create_rule_fitter(trainer, pipeline)
    if fitter.changes_decisions:
        held_out = calibration.divide_validation(calibration.predict_validation(trainer, pipeline))
        calibration.apply_rule(trainer, rule := fitter.fit_rule(held_out))
        task, val = rule.task, calibration.evaluate_held_out(fitter, rule, held_out)
    else:
        val = trainer.evaluate(pipeline.iterate_split("val"))
    if "test" not in pipeline.data.splits:
        return task, {"val": val}
    return task, {"val": val, "test": trainer.evaluate(pipeline.iterate_split("test"), task)}


def _evaluate_shifted(trainer: Trainer, task: Task, data: Data, pixels: int) -> dict[str, Any]:
    """Return the accuracies with the images translated by `pixels`, or {} if that is 0."""
    if not pixels:
        return {}
    pipeline = ShiftedInputPipeline(trainer.recipe, data, trainer.strategy, pixels=pixels)
    names = [name for name in ("val", "test") if name in data.splits]
    accuracies = [trainer.evaluate(pipeline.iterate_split(name), task).accuracy for name in names]
    return {"val_shifted_accuracy": accuracies[0], "shifted_accuracy": accuracies[-1]}


def _save_activation_maps(trainer: Trainer, data: Data, count: int, path: Path) -> None:
    """Save `count` evenly spaced validation images and their activation maps to `path`."""
    if not count:
        return
    split = data.splits["val"]
    indices = np.unique(np.linspace(0, len(split) - 1, count, dtype=int))
    images, labels = split.images(indices), get_rarest_labels(split.labels[indices])
    classes = labels % len(data.class_names)  # An image may have no label.
    maps = activation_maps(trainer.model.network, images, classes)
    with write_atomically(path) as temp_path:
        np.savez_compressed(temp_path, images=images, maps=maps.astype(np.float16))
