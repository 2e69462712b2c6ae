"""Decide which stock layers the kernels support, and partition a graph into fused groups."""

import inspect
from collections import defaultdict
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers

from keras_scaled import compat
from keras_scaled.cpu_backend.instructions import Activation

_ACTIVATIONS = {
    activations.linear: Activation.LINEAR,
    activations.relu: Activation.RELU,
    activations.relu6: Activation.RELU6,
    activations.hard_silu: Activation.HARD_SWISH,
    activations.hard_sigmoid: Activation.HARD_SIGMOID,
    activations.silu: Activation.SWISH,
    activations.sigmoid: Activation.SIGMOID,
}


def get_activation(layer: Any) -> Activation | None:
    """Return the activation that `layer` applies, or None if the kernels do not support it."""
    if type(layer) is not layers.ReLU:
        return _ACTIVATIONS.get(layer.activation)
    is_plain = not layer.negative_slope and not layer.threshold
    return {None: Activation.RELU, 6: Activation.RELU6}.get(layer.max_value) if is_plain else None


def is_supported_tensor(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.float32 and tensor.shape.rank == 4 and not compat.has_mask(tensor)


class Group(NamedTuple):
    calls: list[compat.Call]
    is_fused: bool


def partition_calls(calls: list[compat.Call], outputs: list[Any], training: bool) -> list[Group]:
    """Return `calls` in groups, in topological order. A fused group runs as one operation.

    Only its last output is consumed outside it. So every externally visible tensor really lies on
    the path to the loss, as Grad-CAM requires, and a head without a loss gets no gradient.
    """
    supported: set[compat.Call] = set()
    batch_sources: dict[int, int] = {}
    for call in calls:
        # Only tensors derived from the same tensor are guaranteed to have the same batch size.
        batch, *others = {batch_sources.get(id(x), id(x)) for x in call.inputs}
        if not others and _is_supported(call, training):
            supported.add(call)
            batch_sources[id(call.outputs[0])] = batch
    consumers_of: dict[int, list[Any]] = defaultdict(list, {id(x): [None] for x in outputs})
    last: dict[Any, compat.Call] = {}  # the last call of each supported call's group
    for call in reversed(calls):
        consumers = consumers_of[id(call.outputs[0])] if call in supported else []
        consumer_groups = {last.get(consumer) for consumer in consumers}
        is_internal = len(consumer_groups) == 1 and None not in consumer_groups
        if call in supported and not _exposes_logits(call, is_internal, consumers):
            last[call] = last[consumers[0]] if is_internal else call
        for x in call.inputs:
            consumers_of[id(x)].append(call)
    members = defaultdict(list)
    for call in calls:
        members[last.get(call, call)].append(call)
    ends = (call for call in calls if call in members)
    return [Group(members[x], x in last and not all(map(_is_trivial, members[x]))) for x in ends]


def _is_trivial(call: compat.Call) -> bool:
    """Return whether `call` gains nothing from a kernel by itself, and may be an identity."""
    return type(call.operation) in (layers.Activation, layers.Dropout)


def _exposes_logits(call: compat.Call, is_internal: bool, consumers: list[Any]) -> bool:
    """Return whether `call` is a sigmoid that must remain a stock layer.

    Keras's losses recover the logits from a stock sigmoid, even through an identity layer.
    """
    if getattr(call.operation, "activation", None) is not activations.sigmoid:
        return False
    return not is_internal or any(map(_is_trivial, consumers))


def _is_supported(call: compat.Call, training: bool) -> bool:
    """Return whether the kernels implement `call`."""
    layer, shapes = call.operation, [x.shape for x in call.inputs]
    if not (call.is_plain and _is_stock(layer) and all(len(x) == 4 and x[3] for x in shapes)):
        return False
    channels = shapes[0][3]
    match type(layer):
        case layers.Conv2D | layers.DepthwiseConv2D:
            is_plain = layer.dilation_rate == (1, 1) and getattr(layer, "depth_multiplier", 1) == 1
            return (
                is_plain
                and isinstance(layer.kernel, keras.Variable)
                and get_activation(layer) is not None
            )
        case layers.Activation | layers.ReLU:
            return get_activation(layer) is not None
        case layers.BatchNormalization:
            is_synced = training and layer.trainable and layer.synchronized
            return layer.axis in (-1, 3) and not is_synced and not getattr(layer, "renorm", False)
        case layers.Rescaling:
            valid_shapes = {(), (1, 1, channels)}
            is_valid = {np.shape(layer.scale), np.shape(layer.offset)} <= valid_shapes
            return is_valid and keras.config.image_data_format() == "channels_last"
        case layers.Normalization:
            return tuple(layer.axis) == (-1,) and layer.input_mean is None and not layer.invert
        case layers.Dropout:
            is_drop_path = tuple(layer.noise_shape or ()) == (None, 1, 1, 1)
            return is_drop_path or not (training and layer.rate)
        case layers.Add:
            return len(shapes) == 2 and shapes[0] == shapes[1]
        case layers.Multiply:
            return len(shapes) == 2 and shapes[1][1:] == (1, 1, channels)
    return type(layer) in (layers.MaxPooling2D, layers.GlobalAveragePooling2D, layers.ZeroPadding2D)


def _is_stock(layer: Any) -> bool:
    """Return whether `layer` is an unmodified float32, channels-last Keras layer."""
    return (
        isinstance(layer, keras.Layer)
        and layer.dtype_policy.name == "float32"
        and layer.activity_regularizer is None
        and getattr(layer, "data_format", "channels_last") == "channels_last"
        and inspect.unwrap(getattr(layer.call, "__func__", layer.call)) is type(layer).call
    )
