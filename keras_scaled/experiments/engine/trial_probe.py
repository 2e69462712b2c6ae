"""Trials without training: a linear probe of the initial features, and latency measurement."""

import math
import tempfile
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.architecture.spec import Spec
from keras_scaled.data.loading import Data
from keras_scaled.data.records import CachedSplit
from keras_scaled.exporters.export import export_model
from keras_scaled.models.applications import build_from_spec
from keras_scaled.models.feature_maps import get_final_feature_maps
from keras_scaled.models.patching import fast_function
from keras_scaled.models.weights.compatibility import Weights, find_pruning_reason
from keras_scaled.models.weights.reconstruction import reconstruct_pruned_weights
from keras_scaled.tasks.base import Task
from keras_scaled.training.linear_probe import fit_linear_probe
from keras_scaled.training.model import use_policy_and_seed

PROBE_SIZE = 256
"""Every probe resizes one copy of the images, which has this size."""
_MAX_IMAGES, _BATCH_SIZE = 1000, 32
_CALIBRATION_COUNT = 128
_TIMING_SECONDS = 1.0


def run_linear_probe(spec: Spec, weights: Weights, task: Task, data: Data) -> dict[str, Any]:
    """Return the leave-one-out metrics of a linear probe on the training split.

    Near-duplicates and groups are left out together.

    The images that reconstruct a pruned network would bias its score, so they are not scored.
    `val_losses` has all other images. The other metrics omit them for every network alike.
    """
    split = data.splits["train"]
    count = len(split) if isinstance(split, CachedSplit) else min(len(split), _MAX_IMAGES)
    indices = np.random.default_rng(0).permutation(count)[:_MAX_IMAGES]
    calibration_count = min(_CALIBRATION_COUNT, math.ceil(len(indices) / 4))
    is_pruned = bool(find_pruning_reason(weights.widths, spec))
    with use_policy_and_seed("float32", 0):
        if is_pruned:
            batches = _create_batches(split.images(indices[:calibration_count]))
            weights = reconstruct_pruned_weights(weights, spec, batches)
        model = build_from_spec(spec, weights)
    backbone = keras.Model(model.input, get_final_feature_maps(model))
    forward = fast_function(lambda x: tf.reduce_mean(backbone(x), (1, 2)), autograph=False)
    features, seconds, labels = [], [], split.labels[indices]
    for batch in _create_batches(split.images(indices)):
        start = time.perf_counter()
        features.append(forward(batch).numpy())
        seconds.append(time.perf_counter() - start)
    keys = data.manifest.get_training_holdout_keys()
    groups = keys[indices] if len(keys) else None  # A streamed source has no manifest.
    pooled = np.concatenate(features)[: len(labels)]
    logits = fit_linear_probe(task, pooled, labels, groups=groups)[2]
    evaluation = task.evaluate_logits(labels[calibration_count:], logits[calibration_count:])
    losses = (evaluation if is_pruned else task.evaluate_logits(labels, logits)).losses
    return {
        "val_accuracy": evaluation.accuracy,
        "val_images": len(evaluation.labels),
        "val_losses": losses.astype(float).round(5).tolist(),
        "loss": evaluation.loss,
        "pass_seconds": min(seconds) * len(split) / _BATCH_SIZE,
    }


def _create_batches(images: np.ndarray) -> list[tf.Tensor]:
    """Split `images` into batches of equal size, padding the last by wrapping around."""
    batches = (range(start, start + _BATCH_SIZE) for start in range(0, len(images), _BATCH_SIZE))
    return [tf.cast(np.take(images, rows, 0, mode="wrap"), tf.float32) for rows in batches]


def measure_latency(spec: Spec, format: str) -> float:
    """Export an untrained `spec` as `format`, and return its latency in milliseconds."""
    with tempfile.TemporaryDirectory() as directory:
        return export_model(
            build_from_spec(spec), directory, format, timing=_TIMING_SECONDS
        ).latency_ms
