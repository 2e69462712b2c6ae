"""Patch the `call` methods of stock layer instances.

A layer keeps its class and its configuration, so it saves as a stock layer.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import MethodType
from typing import Any

import keras
from keras import layers, ops

from keras_scaled import batch_norm_warmup
from keras_scaled.architecture.baselines import FIRST_LAYER, SMALL_FIRST_LAYER
from keras_scaled.compat import list_layers
from keras_scaled.models.backend import check_tensorflow_backend
from keras_scaled.models.provenance import track_model


def tune(model: keras.Model) -> keras.Model:
    """Enable the fast kernels in the layers of `model`, and return it.

    Args:
        model: any Keras model. A builder's has them already, but its copies and clones do not.
    """
    all_layers = list_layers(model)
    is_from_builder = any(x.name.endswith((FIRST_LAYER, SMALL_FIRST_LAYER)) for x in all_layers)
    for layer in all_layers:
        if type(layer) is layers.Normalization and layer.input_mean is None and not layer.invert:
            layer.call = MethodType(_normalize_inputs, layer)
        if type(layer) is layers.BatchNormalization:
            layer.call = MethodType(batch_norm_warmup.call_with_warmup, layer)
            if is_from_builder:
                batch_norm_warmup.enable_warmup(layer)
    track_model(model)
    if keras.backend.backend() == "tensorflow":
        with suppress(ImportError):  # The stock kernels give the same results.
            from keras_scaled.cpu_backend.binding import bind_kernels
            from keras_scaled.cpu_backend.loops import patch_loops

            bind_kernels(model)
            patch_loops(model)
    return model


def patch_optimizer(optimizer: keras.Optimizer) -> None:
    """Enable fused weight updates in `optimizer`, if the CPU backend can be imported."""
    with suppress(ImportError):
        from keras_scaled.cpu_backend.updates import fuse_updates

        fuse_updates(optimizer)


def fast_function(function: Callable[..., Any], **options: Any) -> Any:
    """Return a `tf.function` for a custom training loop, in which models run the fast kernels.

    Inside another graph, which might be saved, it is a plain `tf.function`.

    Args:
        function: the function to trace.
        **options: the options of `tf.function`.
    """
    import tensorflow as tf

    check_tensorflow_backend()

    @wraps(function)
    def call_with_kernels(*args: Any, **kwargs: Any) -> Any:
        with suppress(ImportError):
            from keras_scaled.cpu_backend.binding import allow_kernels

            allow_kernels()
        return function(*args, **kwargs)

    # TensorFlow counts retraces per code object, which all of these wrappers would share.
    wrapper = wraps(function)(partial(call_with_kernels))
    fast, plain = tf.function(wrapper, **options), tf.function(function, **options)

    @tf.autograph.experimental.do_not_convert
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (fast if tf.executing_eagerly() else plain)(*args, **kwargs)

    return call


@wraps(layers.Normalization.call)
def _normalize_inputs(layer: layers.Normalization, inputs: keras.KerasTensor) -> keras.KerasTensor:
    """Normalize with the live weights. The stock layer's copy is stale after `set_weights`."""
    mean = ops.reshape(layer.adapt_mean, layer.mean.shape)
    variance = ops.reshape(layer.adapt_variance, layer.mean.shape)
    std = ops.maximum(ops.sqrt(variance), keras.config.epsilon())
    return (ops.cast(inputs, layer.compute_dtype) - mean) / std
