"""Compare a build of the kernels with the stock layers and optimizers.

`verification` runs this file as a program, which reads the object code from standard input and
prints a verdict. Faulty machine code can then crash only this process.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from keras_scaled import compilation
from keras_scaled.cpu_backend import library
from keras_scaled.cpu_backend.binding import allow_kernels, bind_kernels
from keras_scaled.cpu_backend.updates import fuse_updates
from keras_scaled.cpu_backend.verification import PASSED, VERDICT_PREFIX

TOLERANCE = 1e-3
"""Relative to a tensor's largest magnitude. It is ten times the kernels' documented accuracy."""
THREAD_COUNT = 2
_BATCH_SHAPE = (3, 16, 15, 3)

Results = dict[str, Any]


def build_network() -> keras.Model:
    """Return a small model, with seeded weights, that uses every opcode and activation.

    The piecewise activations and max pooling read the input directly. After a convolution, a
    rounding error could move a value across a discontinuity of the gradient, which would fail a
    correct build.
    """

    def add_norm_and_swish(x: keras.KerasTensor) -> keras.KerasTensor:
        return layers.Activation("swish")(layers.BatchNormalization(momentum=0.5)(x))

    convolution = partial(layers.Conv2D, padding="same", use_bias=False)
    inputs = keras.Input(_BATCH_SHAPE[1:])
    pooled = layers.MaxPooling2D(3, 2, "same")(layers.ReLU(6)(inputs))
    padded = layers.ZeroPadding2D(1)(layers.ReLU()(inputs))
    strided = convolution(3, 3, 2, padding="valid")(padded)
    x = layers.Add()([pooled, strided])
    for activation in ("hard_swish", "hard_sigmoid"):
        x = layers.Add()([x, convolution(3, 3, 2)(layers.Activation(activation)(inputs))])
    # With AVX-512, GEMMs of 1 to 4 vectors of 16 channels each have their own code.
    x = shortcut = add_norm_and_swish(convolution(40, 1)(x))
    x = add_norm_and_swish(convolution(64, 3)(x))  # These two use Winograd convolution.
    x = add_norm_and_swish(convolution(32, 5)(x))
    x = add_norm_and_swish(convolution(72, 1)(x))
    x = add_norm_and_swish(layers.DepthwiseConv2D(3, padding="same", use_bias=False)(x))
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    x = layers.Multiply()([x, layers.Conv2D(72, 1, activation="sigmoid")(gate)])
    x = layers.Add()([convolution(40, 1, groups=2)(x), shortcut])
    model = keras.Model(inputs, x)
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name == "kernel":
            weight.assign(rng.normal(0, np.prod(weight.shape[:3]) ** -0.5, weight.shape))
        else:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    return model


def _call_function(function: Callable[[], Results], use_kernels: bool) -> Results:
    """Call `function` in a graph that may hold the kernels, or eagerly, where they never run."""

    def call_with_kernels() -> Results:
        allow_kernels()
        return function()

    return tf.function(call_with_kernels, autograph=False)() if use_kernels else function()


def compute_network_results(use_kernels: bool) -> Results:
    """Return the outputs, gradients and moving statistics of one pass, by name."""
    model = build_network()
    if use_kernels:
        bind_kernels(model)
    images = tf.constant(np.random.default_rng(1).normal(0, 4, _BATCH_SHAPE), tf.float32)

    def run_pass() -> Results:
        inference_output = model(images, training=False)
        with tf.GradientTape() as tape:
            tape.watch(images)
            output = model(images, training=True)
            loss = tf.reduce_sum(tf.sin(output))
        return {
            "inference output": inference_output,
            "training output": output,
            "gradients": tape.gradient(loss, [images, *model.trainable_weights]),
        }

    return _call_function(run_pass, use_kernels) | {"moving statistics": model.get_weights()}


def compute_update_results(use_kernels: bool) -> Results:
    """Return a weight after two updates by each optimizer, by the optimizer's name."""
    gradients = np.random.default_rng(2).normal(0, 1, (2, 37, 3)).astype(np.float32)
    results: Results = {}
    for optimizer in (optimizers.Adam(0.1), optimizers.SGD(0.1, 0.9, nesterov=True)):
        weight = keras.Variable(np.zeros_like(gradients[0]))
        optimizer.build([weight])
        if use_kernels:
            fuse_updates(optimizer)

        def apply_updates(optimizer: Any = optimizer, weight: Any = weight) -> Results:
            for gradient in gradients:
                optimizer.apply([tf.constant(gradient)], [weight])
            return {f"{type(optimizer).__name__} update": tf.identity(weight)}

        results |= _call_function(apply_updates, use_kernels)
    return results


def compare_with_stock() -> str:
    """Return `PASSED`, or a description of the first result that differs from stock Keras's."""
    for compute_results in (compute_network_results, compute_update_results):
        expected_results = compute_results(use_kernels=False)
        try:
            actual_results = compute_results(use_kernels=True)
        except tf.errors.InvalidArgumentError:  # the one error that the kernels raise
            return "a tensor was rejected"
        for name in expected_results:
            tensors = (keras.tree.flatten(x[name]) for x in (actual_results, expected_results))
            for actual, expected in zip(*tensors, strict=True):
                error = np.abs(actual - expected).max() / np.abs(expected).max()
                if not error <= TOLERANCE:  # also true for NaN
                    return f"relative error of {error:.1e} in the {name}"
    return PASSED


def main() -> None:
    tf.config.set_visible_devices(tf.config.list_physical_devices("CPU"))
    tf.config.threading.set_intra_op_parallelism_threads(THREAD_COUNT)
    # keras.json may have other defaults, under which the kernels would not run.
    keras.config.set_image_data_format("channels_last")
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    compilation.get_host_processor()  # initializes LLVM's target, which linking needs
    library.register_kernels(sys.stdin.buffer.read())
    print(VERDICT_PREFIX + compare_with_stock())


if __name__ == "__main__":
    main()
