"""Evaluate a finished run on labeled images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keras_scaled.data.batches import evaluation_batches
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.records import Split
from keras_scaled.data.splits.manifest import EMPTY_MANIFEST
from keras_scaled.formats import RECIPE, RUN_START
from keras_scaled.messages import warn
from keras_scaled.models.feature_maps import add_feature_output
from keras_scaled.models.patching import fast_function, tune
from keras_scaled.recipe.files import read_recipe
from keras_scaled.recipe.identity import DEFAULTS, compute_identity
from keras_scaled.runs.holdout import find_holdout_head, remove_holdout_keys
from keras_scaled.runs.manifest import find_manifest, read_manifest
from keras_scaled.runs.metadata import ModelMetadata, load, read_run_metadata
from keras_scaled.runs.migrations.source import restore_source
from keras_scaled.runs.run import Run, cache_per_run, read_run
from keras_scaled.storage import Location
from keras_scaled.tasks.factory import restore_task
from keras_scaled.tasks.metrics import Evaluation, concatenate_evaluations
from keras_scaled.tasks.summary import summarize_evaluation

_BATCH_PIXELS, _MAX_BATCH_SIZE = 8 * 224 * 224, 256


def load_run_split(
    run: Run, source: Location | None, split: str | None, skip_unreadable: bool = False
) -> Split:
    """Load a split of `source`, or of the run's data, with the run's preprocessing and holdout."""
    recipe = read_recipe(run.path / RECIPE.file)
    metadata = read_run_metadata(run)
    record = RUN_START.read(run.path)
    # recipe.toml has the data's current location, but its split settings may have been edited.
    settings = DEFAULTS | (record.get("settings") or compute_identity(recipe))
    config = replace(
        metadata.data_config,
        val_fraction=settings["val_fraction"],
        skip_unreadable=skip_unreadable or settings["skip_unreadable"],
        data_dir=recipe.data_dir,
    )
    location = source or recipe.data
    restored, manifest = None, read_manifest(run.path)
    if manifest is None:  # Recover the run's original split from the keys of its training images.
        restored = restore_source(location, config, record["format"], record["fingerprint"])
        manifest = EMPTY_MANIFEST if restored else find_manifest(run)
    if holdout_head := find_holdout_head(run):  # The final classifier saw the validation images.
        manifest = manifest.inherit_val()
    training_info = (
        remove_holdout_keys(metadata.trained_keys, holdout_head),
        metadata.excluded_keys,
        bool(metadata.thresholds),
        manifest,
    )
    return load_split(restored or location, run.class_names, config, split, *training_info)


def evaluate(
    run: Location | Sequence[Location],
    data: Location | None = None,
    split: str | None = None,
    skip_unreadable: bool = False,
) -> dict[str, Any]:
    """Evaluate a run on labeled images. The model is cached for the next call.

    Args:
        run: a run or its directory, or a list of them to compare on the same images.
        data: a source, as in `load_data`. By default the run's own.
        split: "train", "val", "test" or "all". By default "test" if there is one, and else every
            image that the run was not trained on. Both leave out the near-duplicates and the groups
            of the training images.
        skip_unreadable: list unreadable files and go on without them, instead of stopping.

    Returns:
        The `accuracy`, its 95% `interval`, the number of `images`, the macro averages, and under
        `classes` each one's metrics. For a list, `runs` has that for each, with a paired test
        against the first, and `disagreements` has the images on which they differ.
    """
    if isinstance(run, Sequence) and not isinstance(run, str):
        from keras_scaled.runs.comparison import compare_runs  # which imports this module

        return compare_runs(run, data, split, skip_unreadable)
    run = read_run(run)
    return evaluate_split(run, load_run_split(run, data, split, skip_unreadable))


@cache_per_run
def _load_evaluator(run: Run) -> tuple[ModelMetadata, Callable[..., Any]]:
    """Return the run's metadata and a compiled function from images to scores and features."""
    model = tune(add_feature_output(load(run)))
    return read_run_metadata(run), fast_function(
        lambda x: model(x, training=False), autograph=False
    )


def evaluate_split(run: Run, split: Split) -> dict[str, Any]:
    """Return the overall, calibration and per-class metrics of `run` on `split`."""
    task = restore_task(len(run.class_names), run.thresholds)
    return summarize_evaluation(task, predict_split(run, split), run.class_names)


def predict_split(run: Run, split: Split) -> Evaluation:
    """Return the results of `run` on each image of `split`."""
    metadata, network = _load_evaluator(run)
    task = restore_task(len(run.class_names), run.thresholds)
    batch_size = int(np.clip(_BATCH_PIXELS // math.prod(split.size), 1, _MAX_BATCH_SIZE))
    head = find_holdout_head(run)
    head = head if head and np.isin(split.keys, head.keys).any() else None
    if head:
        warn("Scoring the classifier from before it was refitted on these validation images.")
    batch_results = []
    for images, labels, index in evaluation_batches(split, batch_size=batch_size):
        arrays = labels, *network(images)
        labels, scores, features = (x.numpy()[index.numpy() >= 0] for x in arrays)
        if head:
            scores = task.compute_scores(features @ head.kernel + head.bias).numpy()
        sure = (
            metadata.ood_detector.is_sure(task, scores, features) if metadata.ood_detector else None
        )
        batch_results.append(task.evaluate_scores(labels, scores, sure=sure))
    return concatenate_evaluations(batch_results)
