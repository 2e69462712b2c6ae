"""Convert a Keras model to a float32 inference graph by constant and batch-norm folding.

Linear operations are evaluated lazily, so that adjacent affine operations can be folded into their
weights. Unrecognized layers are called unchanged.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers

from keras_scaled.compat import can_replay, list_layers, replay_graph

# Written as the patterns that the runtimes fuse into the convolution before them.
_ACTIVATIONS: dict[Any, Callable[[tf.Tensor], tf.Tensor]] = {
    activations.relu: tf.nn.relu,
    activations.relu6: tf.nn.relu6,
    activations.sigmoid: tf.sigmoid,
    activations.silu: lambda x: x * tf.sigmoid(x),
    activations.hard_sigmoid: lambda x: tf.nn.relu6(x + 3) * (1 / 6),
    activations.hard_silu: lambda x: x * tf.nn.relu6(x + 3) * (1 / 6),
}
_DROPOUTS = (layers.Dropout, layers.SpatialDropout2D, layers.GaussianDropout, layers.GaussianNoise)


def fold_model(model: keras.Model, pixels: tf.Tensor) -> list[tf.Tensor]:
    """Add `model`'s inference on `pixels` to the graph being traced, and return its outputs."""
    with force_float32(model):
        if can_replay(model):
            return list(
                map(_materialize, tf.nest.flatten(replay_graph(model, pixels, _apply_operation)))
            )
        return keras.tree.flatten(_call_operation(model, (pixels,), {}))


@contextmanager
def force_float32(model: keras.Model) -> Iterator[None]:
    """Temporarily disable mixed precision, which serving CPUs would only emulate."""
    with ExitStack() as stack:
        for layer in (model, *list_layers(model)):
            if layer.compute_dtype in ("float16", "bfloat16"):
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
        yield


@dataclass(frozen=True)
class _Affine:
    """A deferred `source * scale + shift` along the last axis, followed by zero `padding`."""

    source: tf.Tensor
    scale: np.ndarray
    shift: np.ndarray
    padding: tuple[tuple[int, int], tuple[int, int]] | None = None

    @cached_property
    def tensor(self) -> tf.Tensor:
        x = self.source
        if (self.scale != 1).any():
            x = x * _to_constant(self.scale)
        if self.shift.any():
            x = x + _to_constant(self.shift)
        return tf.pad(x, [(0, 0), *self.padding, (0, 0)]) if self.padding else x


@dataclass(frozen=True)
class _Linear:
    """A deferred convolution or dense layer, before its activation."""

    layer: keras.Layer
    source: tf.Tensor
    kernel: np.ndarray
    bias: np.ndarray

    def fold_affine(self, scale: np.ndarray, shift: np.ndarray) -> "_Linear":
        """Fold a subsequent per-channel `scale` and `shift` into the kernel and bias."""
        depthwise = isinstance(self.layer, layers.DepthwiseConv2D)
        kernel = self.kernel * (scale.reshape(self.kernel.shape[-2:]) if depthwise else scale)
        return replace(self, kernel=kernel, bias=self.bias * scale + shift)

    @cached_property
    def tensor(self) -> tf.Tensor:
        layer, x = self.layer, self.source
        kernel, bias = _to_constant(self.kernel), _to_constant(self.bias)
        if isinstance(layer, layers.Dense):
            return tf.nn.bias_add(tf.matmul(x, kernel), bias)
        window = {"strides": [1, *layer.strides, 1], "padding": layer.padding.upper()}
        if isinstance(layer, layers.DepthwiseConv2D):
            return tf.nn.bias_add(tf.nn.depthwise_conv2d(x, kernel, **window), bias)
        x = tf.nn.conv2d(x, kernel, **window)
        # Without oneDNN, TensorFlow fuses BiasAdd into a kernel that refuses groups.
        return tf.nn.bias_add(x, bias) if layer.groups == 1 else x + bias


type _Value = tf.Tensor | _Affine | _Linear


def _apply_operation(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
    """Fold `operation` into its input if possible, and otherwise call it."""
    x = args[0] if args else None
    folded = _fold_layer(operation, x) if isinstance(x, _Value.__value__) else None
    return _call_operation(operation, args, kwargs) if folded is None else folded


def _fold_layer(layer: Any, x: _Value) -> _Value | None:
    """Return the folded output of `layer`, or None if it must be called.

    Types must match exactly, since a subclass may override `call`.
    """
    kind = type(layer)
    shape = (x if isinstance(x, tf.Tensor) else x.source).shape
    last_axis = (-1, len(shape) - 1)
    if kind in _DROPOUTS:
        return x
    if kind is layers.Activation:
        return _apply_activation(layer.activation, x)
    if getattr(layer, "data_format", "channels_last") != "channels_last":
        return None
    if kind is layers.BatchNormalization and layer.axis in last_axis:
        variance = _to_numpy(layer.moving_variance) + layer.epsilon
        scale = (_to_numpy(layer.gamma) if layer.scale else 1) / np.sqrt(variance)
        beta = _to_numpy(layer.beta) if layer.center else 0
        return _apply_affine(x, scale, beta - _to_numpy(layer.moving_mean) * scale)
    if (kind is layers.Normalization and set(layer.axis) <= set(last_axis)) or (
        kind is layers.Rescaling
        and all(set(np.shape(v)[:-1]) <= {1} for v in (layer.scale, layer.offset))
    ):
        return _apply_affine(x, *_probe_affine(layer, len(shape), _count_channels(x)))
    if kind is layers.ZeroPadding2D:
        return replace(_to_unpadded_affine(x), padding=layer.padding)
    is_conv = kind in (layers.Conv2D, layers.DepthwiseConv2D) and max(layer.dilation_rate) == 1
    is_dense = kind is layers.Dense and len(shape) == 2
    if (is_conv or is_dense) and not getattr(layer, "quantization_mode", None):
        return _apply_activation(layer.activation, _fold_into_linear(layer, x))
    return None


def _apply_activation(function: Callable[[tf.Tensor], tf.Tensor], x: _Value) -> _Value:
    function = _ACTIVATIONS.get(function, function)
    return x if function is activations.linear else function(_materialize(x))


def _apply_affine(x: _Value, scale: np.ndarray, shift: np.ndarray) -> _Value:
    """Compose `x` with a per-channel `scale` and `shift`, without adding graph operations."""
    if isinstance(x, _Linear):
        return x.fold_affine(scale, shift)
    x = _to_unpadded_affine(x)
    return _Affine(x.source, x.scale * scale, x.shift * scale + shift)


def _to_unpadded_affine(x: _Value) -> _Affine:
    """Return `x` as an `_Affine` without padding, materializing it if necessary."""
    if isinstance(x, _Affine) and not x.padding:
        return x
    channels = _count_channels(x)
    return _Affine(_materialize(x), np.ones(channels, "float32"), np.zeros(channels, "float32"))


def _fold_into_linear(layer: Any, x: _Value) -> _Linear:
    """Return `layer` applied to `x`, with a preceding affine transform folded into its weights."""
    kernel = _to_numpy(layer.kernel)
    depthwise = isinstance(layer, layers.DepthwiseConv2D)
    width = kernel.shape[-2] * kernel.shape[-1] if depthwise else kernel.shape[-1]
    bias = _to_numpy(layer.bias) if layer.use_bias else np.zeros(width, "float32")
    if not isinstance(x, _Affine) or depthwise or getattr(layer, "groups", 1) > 1:
        return _Linear(layer, _materialize(x), kernel, bias)
    scale, shift = x.scale, x.shift
    if not x.padding and (kernel.shape[:-2] in ((), (1, 1)) or layer.padding == "valid"):
        bias = bias + (shift @ kernel).reshape(-1, width).sum(0)
        return _Linear(layer, x.source, kernel * scale[:, None], bias)
    if np.abs(scale).min() < 1e-12:
        return _Linear(layer, x.tensor, kernel, bias)
    # Zero padding represents the mean, not black, so the shift must be applied before it.
    shifted = replace(x, scale=np.ones_like(scale), shift=shift / scale)
    return _Linear(layer, shifted.tensor, kernel * scale[:, None], bias)


def _probe_affine(layer: keras.Layer, rank: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Measure a layer's scale and shift by calling it, since their stored form varies."""
    large = 2.0**20
    with tf.init_scope():
        shift, output = (
            np.ravel(layer.call(tf.fill([1] * (rank - 1) + [width], value)))
            for value in (0.0, large)
        )
    return (output - shift) / large, shift


def _call_operation(operation: keras.Operation, args: Any, kwargs: Any) -> Any:
    """Call `operation` in inference mode, with its variables replaced by constants."""
    args, kwargs = tf.nest.map_structure(_materialize, (args, kwargs))
    if type(operation) is layers.Add:
        return sum(args[0][1:], args[0][0])
    if "training" in inspect.signature(operation.call).parameters:
        kwargs["training"] = False
    constants = [(v, tf.constant(_to_numpy(v, None))) for v in getattr(operation, "variables", ())]
    with keras.StatelessScope(constants):
        return operation(*args, **kwargs)


def _materialize(x: Any) -> Any:
    return x.tensor if isinstance(x, _Affine | _Linear) else x


def _count_channels(x: _Value) -> int:
    if isinstance(x, _Linear):
        return len(x.bias)
    return len(x.scale) if isinstance(x, _Affine) else x.shape[-1]


def _to_numpy(variable: keras.Variable, dtype: str | None = "float32") -> np.ndarray:
    with tf.init_scope():
        return np.asarray(keras.ops.convert_to_numpy(variable), dtype)


def _to_constant(values: np.ndarray) -> tf.Tensor:
    return tf.constant(np.asarray(values, "float32"))
