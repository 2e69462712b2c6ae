"""Build the model that a recipe trains: its initial weights, and which layers are frozen."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.architecture.spec import Spec
from keras_scaled.data.loading import Data
from keras_scaled.errors import InputError
from keras_scaled.models.applications import build_from_spec
from keras_scaled.models.feature_maps import get_final_feature_maps
from keras_scaled.models.weights.compatibility import get_block_prefix
from keras_scaled.recipe.schema import Recipe
from keras_scaled.tasks.base import Task
from keras_scaled.training.initial_weights import load_initial_weights


@dataclass(frozen=True)
class TrainingModel:
    """A network that outputs logits, split into a frozen prefix and a trainable remainder.

    Attributes:
        network: the whole model.
        frozen_part: its first layers, or None if the recipe freezes no stage.
        trainable_part: the layers after `frozen_part`.
        trainable_part_with_maps: the same, with the last feature maps as a second output. None if
            those maps are its input.
        head_weights: the classifier's variables.
        known_classes: a mask of the classes that the initial weights were trained on. If any is
            set, the run is a warm start.
    """

    network: keras.Model
    frozen_part: keras.Model | None
    trainable_part: keras.Model
    trainable_part_with_maps: keras.Model | None
    head_weights: list[keras.Variable]
    known_classes: np.ndarray

    def compute_logits(self, inputs: Any, training: bool) -> Any:
        """`inputs` are images, or the cached outputs of `frozen_part`."""
        return self.trainable_part(self._apply_frozen_part(inputs), training=training)

    def compute_logits_and_maps(self, inputs: Any, training: bool) -> Any:
        """Return the logits and the last feature maps."""
        inputs = self._apply_frozen_part(inputs)
        if self.trainable_part_with_maps is None:
            return self.trainable_part(inputs, training=training), inputs
        return self.trainable_part_with_maps(inputs, training=training)

    def _apply_frozen_part(self, inputs: Any) -> Any:
        if inputs.dtype == "uint8":
            inputs = keras.ops.cast(inputs, "float32")
        if self.frozen_part is None or inputs.shape[1:] != self.frozen_part.input_shape[1:]:
            return inputs
        return self.frozen_part(inputs, training=False)


def initialize_model(
    recipe: Recipe,
    task: Task,
    data: Data,
    strategy: tf.distribute.Strategy,
    cache_directory: Path | None,
) -> TrainingModel:
    """Build the recipe's network on `strategy`, load its initial weights and freeze layers."""
    spec = recipe.get_spec(task.class_count)
    if task.multi_label and spec.baseline.head == "maps":
        raise InputError('The data is multi-label, but head="maps" is not: set head="dense".')
    with use_policy_and_seed("float32", 0):
        weights, known_classes = load_initial_weights(recipe, task, data, cache_directory)
    with strategy.scope(), use_policy_and_seed(recipe.precision, recipe.seed):
        network = build_from_spec(replace(spec, classifier_activation=None), weights)
        head = [w for op in spec.head_ops for w in network.get_layer(op.name).trainable_weights]
        if weights and not known_classes.any():  # Their head may fit in shape, for other classes.
            head[-2].assign(keras.ops.zeros(head[-2].shape))
        grown_layers = _find_grown_layers(network) if recipe.weights else set()
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = recipe.norm_momentum
            layer.synchronized = recipe.sync_norm and strategy.num_replicas_in_sync > 1
            is_new = layer.name in grown_layers or _has_zero_gamma(layer)
            layer.trainable = not recipe.freeze_norm or is_new
    stage_count = recipe.get_trainable_stages(len(data.splits["train"]))
    if stage_count is None or stage_count >= len(spec.baseline.stages):
        frozen_part, trainable_part, boundary = None, network, network.input
    else:
        boundary = _freeze_stages(network, spec, stage_count, grown_layers)
        frozen_part = keras.Model(network.input, boundary)
        trainable_part = keras.Model(boundary, network.output)
    maps = get_final_feature_maps(network)
    with_maps = None if maps is boundary else keras.Model(boundary, [network.output, maps])
    return TrainingModel(network, frozen_part, trainable_part, with_maps, head, known_classes)


def build_inference_model(recipe: Recipe, task: Task, trained: TrainingModel) -> keras.Model:
    """Copy the trained weights to a float32 model on one device, with the task's activation."""
    with use_policy_and_seed("float32", recipe.seed):
        spec = replace(recipe.get_spec(task.class_count), classifier_activation=task.activation)
        model = build_from_spec(spec)
    for layer, trained_layer in zip(model.layers, trained.network.layers, strict=True):
        layer.set_weights(trained_layer.get_weights())
    return model


@contextmanager
def use_policy_and_seed(policy: str, seed: int) -> Iterator[None]:
    """Set the global dtype policy and random seed that new layers read, then restore them."""
    previous_policy, previous_state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(policy)
    random.seed(seed)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous_policy)
        random.setstate(previous_state)


def _freeze_stages(
    network: keras.Model, spec: Spec, trainable_stages: int, grown_layers: set[str]
) -> keras.KerasTensor:
    """Freeze all but the last `trainable_stages` stages, the head and the `grown_layers`.

    Return the input of the first block that has a trainable layer.
    """
    first_stage = len(spec.baseline.stages) - trainable_stages + 1
    prefix = f"stage{first_stage}_" if trainable_stages else spec.head_ops[0].name
    first_layer = next(layer for layer in network.layers if layer.name.startswith(prefix))
    early_layers = keras.Model(network.input, first_layer.input).layers
    for layer in early_layers:
        layer.trainable = layer.name in grown_layers
    if grown := next((layer for layer in early_layers if layer.trainable), None):
        first_layer = next(x for x in early_layers if _get_block(x) == _get_block(grown))
    return first_layer.input


def _find_grown_layers(network: keras.Model) -> set[str]:
    """Return the names of the layers that growth added or widened. Frozen, they have no effect."""
    new_blocks = {_get_block(layer) for layer in network.layers if _has_zero_gamma(layer)}

    def is_widened(layer: keras.Layer) -> bool:
        """Growth initializes the weights from a new input channel to the old outputs as zeros."""
        kernel = layer.kernel.numpy() if type(layer) is keras.layers.Conv2D else None
        return kernel is not None and kernel.shape[2] > 4 and not kernel[:, :, -1, :4].any()

    return {x.name for x in network.layers if _get_block(x) in new_blocks or is_widened(x)}


def _has_zero_gamma(layer: keras.Layer) -> bool:
    """Return whether `layer` is a zero-scale batch normalization, which ends an added block."""
    return isinstance(layer, keras.layers.BatchNormalization) and not layer.gamma.numpy().any()


def _get_block(layer: keras.Layer) -> str:
    return get_block_prefix(layer.name) or layer.name.partition("_")[0]
