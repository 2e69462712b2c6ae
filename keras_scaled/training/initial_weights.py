"""A run's initial weights: pruned to its network, or with a head that is mapped to its classes."""

from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from keras_scaled.architecture.spec import Spec
from keras_scaled.data.batches import training_batches
from keras_scaled.data.config import Augmentation
from keras_scaled.data.loading import Data
from keras_scaled.data.records import Split
from keras_scaled.data.sources.names import match_class_name
from keras_scaled.messages import format_name_list, warn
from keras_scaled.models.weights.compatibility import Weights, find_pruning_reason
from keras_scaled.models.weights.loading import read_weights
from keras_scaled.models.weights.reconstruction import reconstruct_pruned_weights
from keras_scaled.models.weights.transfer import HEAD_LAYERS
from keras_scaled.recipe.schema import Recipe
from keras_scaled.runs.holdout import find_holdout_head
from keras_scaled.runs.metadata import find_metadata
from keras_scaled.storage import get_or_compute, hash_content
from keras_scaled.tasks.base import Task

_RECONSTRUCTION_IMAGES, _RECONSTRUCTION_BATCH_SIZE = 640, 32
_RECONSTRUCTION_PIXELS = 20_000_000  # in total, since a layer's outputs are all in memory at once
# A costly network gets only as many images as take this many MACs, but no fewer than the minimum.
_RECONSTRUCTION_MACS, _MIN_RECONSTRUCTION_IMAGES = 100 * 10**9, 128


def load_initial_weights(
    recipe: Recipe, task: Task, data: Data, cache_directory: Path | None
) -> tuple[Weights | None, np.ndarray]:
    """Return the recipe's `weights`, pruned if needed, and a mask of the classes that they know.

    With an experiment's private `cache_directory`, weights are pruned once and nothing is printed.
    """
    spec, verbose = recipe.get_spec(task.class_count), cache_directory is None
    no_classes = np.zeros(task.class_count, bool)
    if not recipe.weights:
        return None, no_classes
    metadata = find_metadata(recipe.weights_file)
    weights = read_weights(recipe.weights, spec, verbose)
    if find_pruning_reason(weights.widths, spec):  # It removes features that the head depends on.
        split, flip = data.splits["train"], recipe.augment.flip
        images = str(data.source.location), hash_content(split.keys.tobytes())
        key = recipe.weights, repr(spec), images, recipe.data_config.crop, flip
        prune = partial(_prune_weights, weights, spec, split, flip)
        return get_or_compute(cache_directory, key, prune), no_classes
    if metadata is None or bool(metadata.thresholds) != task.multi_label:  # Its activation differs.
        return weights, no_classes
    if holdout := find_holdout_head(recipe.weights_file):  # Its validation images stay held out.
        weights = replace(weights, arrays=weights.arrays | {"predictions": [*holdout[:2]]})
    return _remap_head(weights, metadata.class_names, data.class_names, verbose)


def _prune_weights(weights: Weights, spec: Spec, split: Split, flip: bool) -> Weights:
    """Prune `weights` to `spec`, with layer-wise reconstruction on at most two epochs of images."""
    count = min(
        _RECONSTRUCTION_IMAGES,
        2 * len(split),
        _RECONSTRUCTION_PIXELS // spec.size**2,
        max(_MIN_RECONSTRUCTION_IMAGES, _RECONSTRUCTION_MACS // spec.cost.macs),
    )
    size = max(1, min(_RECONSTRUCTION_BATCH_SIZE, count))
    order: dict[str, Any] = {"batch_size": size, "seed": 0, "start": 0}
    order["stop"] = max(1, count // size)
    batches = training_batches(
        split, size=spec.sides, augmentation=Augmentation(flip=flip), **order
    )
    return reconstruct_pruned_weights(weights, spec, [images for images, _ in batches])


def _remap_head(
    weights: Weights, old_classes: list[str], new_classes: list[str], verbose: bool
) -> tuple[Weights, np.ndarray]:
    """Return `weights` with a head for `new_classes`, and a mask of those in `old_classes`."""
    indices = {name: index for index, name in enumerate(old_classes)}
    columns = np.array([indices.get(match_class_name(x, indices) or "", -1) for x in new_classes])
    known = columns >= 0
    if not known.any():
        return weights, known
    if verbose and len(old_classes) + len(new_classes) > 2 * known.sum():
        added = format_name_list(compress(new_classes, ~known)) or "none"
        warn(
            f"Kept {known.sum()} of the start's {len(old_classes)} classes. The new ones: {added}."
        )
    layer = next(name for name in reversed(HEAD_LAYERS) if weights.arrays.get(name))
    # A new class is initialized to the mean of the old ones, which favors no class.
    arrays = [
        np.where(known, x[..., columns], x.mean(-1, keepdims=True)) for x in weights.arrays[layer]
    ]
    return replace(weights, arrays=weights.arrays | {layer: arrays}), known
