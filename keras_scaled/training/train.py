"""A training run, as a sequence of stages. Only the trainer's variables are updated in place.

`run_recipe` locates the run, selects the hardware and loads the data. `create_trainer` builds the
task, the model and the input pipeline. `complete_run` trains, calibrates, evaluates and writes.

Invalid input and finished runs are detected before TensorFlow is imported, which takes seconds.
That is why the stages are imported inside functions.
"""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_scaled.errors import InputError
from keras_scaled.messages import print_status, suggest_unlabeled_images
from keras_scaled.recipe.files import read_recipe, resolve_paths
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.directory import lock_directory
from keras_scaled.runs.run import Run
from keras_scaled.runs.start import find_finished_run, locate_run, record_start
from keras_scaled.storage import Location
from keras_scaled.tasks.summary import describe_interval
from keras_scaled.training.cluster import read_cluster

if TYPE_CHECKING:
    import tensorflow as tf

    from keras_scaled.data.loading import Data
    from keras_scaled.runs.metadata import ModelMetadata
    from keras_scaled.tasks.metrics import Evaluation
    from keras_scaled.training.input_pipeline import InputPipeline
    from keras_scaled.training.loop import LoopOptions
    from keras_scaled.training.step import Trainer


def train(
    recipe: Location, data: Location | None = None, out: Location | None = None, **overrides: Any
) -> Run:
    """Train a recipe. An unfinished run in `out` is resumed, and a finished one is returned.

    Args:
        recipe: a TOML file, or the name of a shipped recipe such as "finetune" or "quickstart".
        data: a source, as in `load_data`. By default the recipe's own.
        out: the run's directory, new or empty. By default `runs/RECIPE-HASH`.
        **overrides: any keys of the recipe, such as `epochs=5`, `phi=2`, or
            `unlabeled=DIRECTORY` for more images, without labels, to distill a teacher on.

    Returns:
        The run, with its `.path`, `.class_names`, `.val_accuracy` and `.test_accuracy`.
    """
    return run_recipe(resolve_recipe(recipe, data, overrides), Path(recipe).stem, out)


def resolve_recipe(location: Location, data: Location | None, overrides: dict[str, Any]) -> Recipe:
    """Read the recipe at `location`, apply `data` and `overrides`, and make its paths absolute."""
    overrides = overrides | ({} if data is None else {"data": data})
    recipe = read_recipe(location, overrides, announce=True)  # warns of keys without effect
    if not recipe.data:
        raise InputError(f"The recipe '{location}' names no data: pass --data=SOURCE.")
    return resolve_paths(recipe)


def run_recipe(recipe: Recipe, name: str, out: Location | None) -> Run:
    """Train `recipe` in the directory `out`, or by default in `runs/NAME-HASH`."""
    start_time = time.monotonic()
    cluster = read_cluster(recipe)
    if cluster.worker_count > 1:
        from keras_scaled.training.strategy import join_cluster, translate_device_errors

        with translate_device_errors(cluster):
            join_cluster()  # before a tfds source initializes TensorFlow on this worker alone

    # `fingerprint` is a hash of the images and labels, and HASH combines it with the settings.
    # `source` lists the images, and keeps the stored split if the run is resumed.
    directory, source, fingerprint, run = locate_run(recipe, name, out)
    if run:  # It has finished already.
        return run
    if recipe.unlabeled and not recipe.teacher:
        raise InputError(
            "Unlabeled images are used for distillation, and this recipe has no teacher. Use them "
            'with pick, or to train a smaller network with teacher="imagenet21k".'
        )

    with lock_directory(directory) if cluster.is_chief else nullcontext():
        from keras_scaled.runs.splits import load_splits
        from keras_scaled.training.loop import LoopOptions
        from keras_scaled.training.results import create_metadata, describe_run
        from keras_scaled.training.strategy import create_strategy, translate_device_errors

        # Another process may have finished the run before this one acquired the lock.
        if run := find_finished_run(directory, recipe, fingerprint):
            return run
        with translate_device_errors(cluster):
            strategy = create_strategy(recipe, cluster)
            data = load_splits(recipe, source)
            trainer, pipeline = create_trainer(recipe, data, strategy)
            metadata = create_metadata(recipe, data, trainer.task)
            if cluster.is_chief:
                record_start(directory, recipe, fingerprint, metadata, data.manifest)
                description = describe_run(recipe, pipeline)
                print_status("Training {Network} with {Hardware}: {Images}.".format(**description))
                print_status(f"Classes: {description['Classes']}.")
                if recipe.teacher:
                    print_status(f"Teacher: {recipe.teacher_source}.")
            options = LoopOptions(directory, start_time, cluster.is_chief, verbose=cluster.is_chief)
            run, val = complete_run(recipe, trainer, pipeline, metadata, options)
            teacher_val = trainer.teacher and trainer.teacher.evaluate_probe()
            # `min_recall` gives up accuracy on purpose, so its student cannot be compared.
            is_compared = cluster.is_chief and not recipe.min_recall
            if is_compared and teacher_val and teacher_val.accuracy > val.accuracy:
                interval = describe_interval(teacher_val.accuracy, len(val.labels))
                print_status(
                    f"The teacher gets {teacher_val.accuracy:.1%} in validation ({interval}). "
                    + suggest_unlabeled_images(len(data.unlabeled or ()))
                )
            return run


def create_trainer(
    recipe: Recipe,
    data: "Data",
    strategy: "tf.distribute.Strategy",
    cache_directory: Path | None = None,
) -> tuple["Trainer", "InputPipeline"]:
    """Build the training step and the input pipeline that supplies its batches.

    An experiment's trials print no notices, and share pruned weights and the teacher's features in
    `cache_directory`.
    """
    from keras_scaled.runs.objective import create_recipe_task
    from keras_scaled.training.distillation import Teacher
    from keras_scaled.training.input_pipeline import create_input_pipeline
    from keras_scaled.training.model import initialize_model
    from keras_scaled.training.step import Trainer

    # Single-label or multi-label: the loss, the activation, the decision rule and the metrics.
    task = create_recipe_task(recipe, data)
    # Random or pretrained weights, pruned or grown to the recipe's size, with frozen stages.
    model = initialize_model(recipe, task, data, strategy, cache_directory)
    # Knowledge distillation adds a loss between the model's feature maps and the teacher's.
    teacher = Teacher(recipe, task, data, strategy, cache_directory) if recipe.teacher else None
    # The optimizer, and the compiled training and evaluation steps.
    trainer = Trainer(recipe, task, model, strategy, teacher)
    return trainer, create_input_pipeline(recipe, data, strategy, model, teacher)


def complete_run(
    recipe: Recipe,
    trainer: "Trainer",
    pipeline: "InputPipeline",
    metadata: "ModelMetadata",
    options: "LoopOptions",
) -> tuple[Run, "Evaluation"]:
    """Train, calibrate and evaluate the model, and write the run to `options.directory`.

    Return the run, and its results on the validation images while they were held out.
    """
    from keras_scaled.runs.holdout import HoldoutHead
    from keras_scaled.runs.manifest import write_manifest
    from keras_scaled.training import calibration, cross_validation, results
    from keras_scaled.training.head_fitting import refit_head, should_refit_head
    from keras_scaled.training.loop import train_model
    from keras_scaled.training.step import assign_variables, read_variables

    data = pipeline.data
    # A linear probe if `fit_head` is set, then the epochs, from the checkpoint if there is one.
    result = train_model(recipe, trainer, pipeline, options)
    val = calibration.predict_validation(trainer, pipeline)
    detector = calibration.fit_ood_detector(trainer, pipeline, result, val.features)

    # Cross-validation is nearly free for a linear probe. Otherwise each fold trains a model.
    cv, folds = None, None
    if cross_validation.has_cached_folds(trainer, pipeline, result):
        cv = cross_validation.cross_validate_probe(trainer, pipeline, result.train_sample, val)
    elif recipe.fold_count:
        factory = partial(create_trainer, strategy=trainer.strategy)
        fold_options = options._replace(is_probe_final=not result.progress.best_epoch)
        folds = cross_validation.FoldTrainer(recipe, data, fold_options, factory)
        cv = cross_validation.cross_validate_training(folds, val)

    # A second classifier, for the training and validation images together. It is not used yet.
    head = None
    if should_refit_head(pipeline) and not folds:
        head = refit_head(trainer, pipeline, result.train_sample, result.progress.best_epoch > 0)

    # The temperature, and the offsets or thresholds that set the operating point.
    out_of_fold = cv.predictions if cv else None
    rule, evaluations = calibration.calibrate_model(trainer, pipeline, val, out_of_fold, detector)

    # Every choice has been made, so the validation images may join the training images.
    holdout_head = None
    if head:
        kernel, bias = read_variables(trainer.model.head_weights)
        holdout_head = HoldoutHead(kernel, bias, data.splits["val"].keys)
        assign_variables(trainer.model.head_weights, rule.adjust_head(*head))
    elif folds:
        trainer, pipeline, final_result = folds.train_on_all()
        calibration.apply_rule(trainer, rule)
        # No image is held out any more, so the detector keeps the first fold's threshold.
        refitted = calibration.fit_ood_detector(trainer, pipeline, final_result, val.features)
        detector = replace(detector, centroids=refitted.centroids)
    if "test" in data.splits:
        evaluations["test"] = trainer.evaluate(pipeline.iterate_split("test"), rule.task, detector)

    metadata = replace(metadata, thresholds=rule.task.thresholds, ood_detector=detector)
    if head or folds:
        trained_keys = np.union1d(metadata.trained_keys, data.splits["val"].keys)
        metadata = replace(metadata, trained_keys=trained_keys)
    run = results.create_run(options.directory, metadata, trainer, result, rule, evaluations)
    if options.is_chief:
        if folds:
            write_manifest(run.path, data.manifest.inherit_val())
        if cv:
            results.write_fold_predictions(run, cv, evaluations["cv"])
        # model.keras, report.html, the LiteRT and SavedModel exports, and result.json.
        outputs = trainer.model, pipeline, result, evaluations, holdout_head
        results.write_run(run, recipe, metadata, *outputs)
    trainer.all_reduce_max([0])  # A barrier: the chief fails if another worker exits first.
    return run, evaluations["val"]
