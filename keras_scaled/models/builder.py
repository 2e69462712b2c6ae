"""Convert a network's primitives to stock Keras layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import initializers, layers

from keras_scaled.architecture import primitives as p
from keras_scaled.architecture.spec import BATCH_NORM_EPSILON, Spec
from keras_scaled.models.naming import find_unique_prefix
from keras_scaled.models.patching import tune

# At Keras's 0.99 the statistics need hundreds of steps, and a short run has chance accuracy.
BATCH_NORM_MOMENTUM = 0.9
_NHWC = {"data_format": "channels_last"}
_MERGES = {"add": layers.Add, "multiply": layers.Multiply, "maximum": layers.Maximum}
_GLOBAL_POOLS = {"avg": layers.GlobalAveragePooling2D, "max": layers.GlobalMaxPooling2D}


def get_layer_prefix(spec: Spec, input_tensor: Any, name: str | None) -> str:
    """Return the prefix that makes the layer names unique in the graph of `input_tensor`."""
    if input_tensor is None:
        return ""
    names = [spec.baseline.first_layer, *(op.name for op in p.walk_ops(spec.ops))]
    return find_unique_prefix(name or spec.baseline.name, names, input_tensor)


def build_network(
    spec: Spec, input_tensor: Any = None, name: str | None = None, prefix: str = ""
) -> keras.Model:
    """Return a randomly initialized Functional model that takes pixels in 0-255."""
    baseline = spec.baseline
    if input_tensor is None:
        inputs = input_tensor = keras.Input(spec.shape)
    else:
        inputs = keras.utils.get_source_inputs(input_tensor)
    # The baseline's statistics are constants, and the weights hold only a checkpoint's offset
    # from them, because a cloned Normalization ignores weights given to it by `set_weights`.
    mean, std = np.array(baseline.get_pixel_statistics(spec.shape[2]))[:, None, None]
    scale, offset = (1 / std).tolist(), (-mean / std).tolist()
    dtype = _get_full_dtype()
    rescale = layers.Rescaling(scale, offset, name=prefix + baseline.first_layer, dtype=dtype)
    x = rescale(input_tensor)
    # This layer name identifies the baseline of a saved model.
    x = layers.Normalization(name=f"{prefix}{baseline.name}_normalization", dtype=dtype)(x)
    segments = spec.ops_by_stride if spec.features_only else [spec.ops]
    maps = [x := _apply_ops(ops, x, baseline.convention, prefix) for ops in segments]
    return tune(keras.Model(inputs, maps if spec.features_only else x, name=name or baseline.name))


def _get_full_dtype() -> str:
    """Return the dtype for pixels and scores, which need more precision than 16 bits."""
    return keras.config.dtype_policy().variable_dtype


def _apply_ops(
    ops: Sequence[p.Op], x: keras.KerasTensor, convention: str, prefix: str
) -> keras.KerasTensor:
    """Create the layers of `ops`, and apply them to `x`."""
    for op in (replace(op, name=prefix + op.name) for op in ops):
        if isinstance(op, p.Merge):
            branches = [_apply_ops(branch, x, convention, prefix) for branch in op.branches]
            x = _MERGES[op.mode](name=op.name)(branches)
            continue
        padding = "same"
        # With a stride, "same" may pad one side more than the other. PyTorch never does.
        symmetric = convention == "torch"
        if symmetric and isinstance(op, p.Conv | p.MaxPool) and min(op.stride, op.kernel) > 1:
            x = layers.ZeroPadding2D(op.kernel // 2, name=f"{op.name}_pad", **_NHWC)(x)
            padding = "valid"
        x = _create_layer(op, padding, BATCH_NORM_EPSILON[convention])(x)
    return x


def _create_layer(op: p.Op, padding: str, epsilon: float) -> keras.Layer:
    """Return the stock Keras layer for `op`."""
    match op:
        case p.Conv():
            return _create_convolution(op, padding)
        case p.BatchNorm():
            return layers.BatchNormalization(
                momentum=BATCH_NORM_MOMENTUM, epsilon=epsilon, name=op.name
            )
        case p.Activation():
            dtype = _get_full_dtype() if op.name.endswith("predictions") else None
            return layers.Activation(op.function, name=op.name, dtype=dtype)
        case p.Dense():
            initializer = initializers.VarianceScaling(1 / 3, "fan_in", "uniform")
            options = {"kernel_initializer": initializer, "name": op.name}
            return layers.Dense(op.width, op.activation, dtype=_get_full_dtype(), **options)
        case p.MaxPool():
            return layers.MaxPooling2D(op.kernel, op.stride, padding, name=op.name, **_NHWC)
        case p.GlobalPool():
            return _GLOBAL_POOLS[op.kind](keepdims=op.keepdims, name=op.name, **_NHWC)
        case p.Flatten():
            return layers.Flatten(name=op.name, **_NHWC)
        case p.Dropout():
            noise_shape = (None, 1, 1, 1) if op.drops_whole_sample else None
            return layers.Dropout(op.rate, noise_shape, name=op.name)
        case p.PadChannels():
            # No stock layer pads channels. Read as channels-first, they are the "width".
            sides = ((0, 0), (op.channel_count // 2, op.channel_count - op.channel_count // 2))
            return layers.ZeroPadding2D(sides, data_format="channels_first", name=op.name)
    raise TypeError(f"{op!r} is not a single layer.")


def _create_convolution(op: p.Conv, padding: str) -> keras.Layer:
    """Return the `Conv2D` or `DepthwiseConv2D` layer for `op`."""
    initializer = (
        initializers.RandomNormal(stddev=0.01)
        if op.init == "small"
        else initializers.VarianceScaling(op.gain, op.init, "untruncated_normal")
    )
    common = {
        "kernel_size": op.kernel,
        "strides": op.stride,
        "padding": padding,
        "activation": op.activation,
        "use_bias": op.bias is not None,
        "bias_initializer": initializers.Constant(op.bias) if op.bias else "zeros",
        "name": op.name,
        **_NHWC,
    }
    if op.depthwise:
        return layers.DepthwiseConv2D(depthwise_initializer=initializer, **common)
    return layers.Conv2D(op.width, groups=op.groups, kernel_initializer=initializer, **common)
