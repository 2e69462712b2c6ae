"""Random networks with irregular shapes, in the kernels against the stock layers in float64."""

import os
from functools import partial
from unittest.mock import Mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_scaled as ks
from keras_scaled.cpu_backend import library
from keras_scaled.cpu_backend.instructions import Opcode
from keras_scaled.cpu_backend.plan import tiling

SEEDS = range(*map(int, os.environ.get("SEEDS", "0,24").split(",")))
TILING_CONSTANTS = "_GEMM_TILE", "_PLANE_TILE", "_MIN_PIXELS", "_TILE_CELLS", "_TRANSFORM_CYCLES"


def convolve_each_group(layer, x, kernel):
    """Convolve each group separately, since stock grouped convolutions recompile for each shape."""
    pairs = zip(tf.split(x, layer.groups, 3), tf.split(kernel, layer.groups, 3), strict=True)
    return tf.concat([tf.nn.conv2d(*x, layer.strides, layer.padding.upper()) for x in pairs], 3)


def build_random_network(seed, dtype):
    """Return three random blocks, without ReLU, whose derivative is discontinuous at 0."""
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]  # noqa: E731

    def make(layer_type, *args, **options):
        layer = layer_type(*args, dtype=dtype, **options)
        if dtype == "float64" and layer_type is layers.Conv2D:
            layer.convolution_op = partial(convolve_each_group, layer)
        return layer

    def add_block(x):
        channels, padding = x.shape[3], pick("same", "same", "valid")
        size, stride = pick(1, 1, 2, 3, 3, 5, (1, 4)), pick(1, 1, 2, 3)
        if padding == "valid":
            x = make(layers.ZeroPadding2D, ((pick(2, 3), pick(2, 4)), (pick(1, 2), 3)))(x)
        groups = pick(*(n for n in range(1, channels + 1) if channels % n == 0))
        bias, width = pick(False, False, True), pick(1, 7, 16, 24, 40, 67, 96)
        conv = partial(make, layers.Conv2D)
        return pick(
            lambda: conv(width, size, stride, padding, use_bias=bias)(x),
            lambda: conv(width, size, (stride, 1), padding, use_bias=bias)(x),
            lambda: conv(width, pick(3, 5), padding="same", use_bias=False)(x),
            lambda: conv(groups * pick(1, 3), size, stride, padding, groups=groups)(x),
            lambda: make(layers.DepthwiseConv2D, size, stride, padding, use_bias=bias)(x),
            lambda: make(layers.DepthwiseConv2D, pick(3, 5), pick(1, 2), "same", use_bias=False)(x),
            lambda: make(layers.MaxPooling2D, size, stride, padding)(x),
        )()

    shape = pick(1, 5, 12, 23), pick(2, 7, 16, 21), pick(1, 3, 16, 20, 48)
    x = inputs = keras.Input(shape, dtype=dtype)
    for _ in range(3):
        y = add_block(x)
        if pick(True, True, False):
            y = make(layers.BatchNormalization, momentum=0.5, scale=pick(True, True, False))(y)
        y = make(layers.Activation, pick("swish", "swish", "sigmoid", "linear"))(y)
        if pick(True, False, False):
            gate = make(layers.GlobalAveragePooling2D, keepdims=True)(y)
            gate = make(layers.Conv2D, y.shape[3], 1, activation="sigmoid")(gate)
            y = make(layers.Multiply)([y, gate])
        x = make(layers.Add)([x, y]) if x.shape == y.shape else y
    model = keras.Model(inputs, x)
    for weight in model.weights:
        stddev = np.prod(weight.shape[:-1]) ** -0.5
        values = rng.normal(0, stddev, weight.shape)
        if weight.name in ("gamma", "moving_variance"):
            values = rng.uniform(0.5, 2, weight.shape)
        if weight.name == "gamma":
            values[::3] = 0
        weight.assign(values.astype("float32"))
    return model


def run_step(model, x, training):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, training=training)
        loss = tf.reduce_sum(tf.sin(y))
    return [y, *tape.gradient(loss, [x, *model.trainable_weights])]


def assert_matches(tuned, reference, x, training=True):
    fast = ks.fast_function(partial(run_step, tuned, training=training), autograph=False)
    actual = [*fast(tf.constant(x)), *tuned.get_weights()]
    expected = run_step(reference, tf.constant(x, tf.float64), training) + reference.get_weights()
    magnitudes = [np.abs(b).max() for b in expected]
    for a, b, magnitude in zip(actual, expected, magnitudes, strict=True):
        # Before batch normalization, a bias's gradient cancels to zero, so use the scale of its
        # terms.
        scale = max(magnitude if magnitude > 1e-9 else max(magnitudes), 1)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * scale)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_shapes_tilings_and_threads_match_float64(seed, monkeypatch):
    cpu = library.get_cpu_config()._replace(threads=(1, 2, 3, 7)[seed % 4])
    monkeypatch.setattr(library, "get_cpu_config", lambda: cpu)
    monkeypatch.setattr(tiling, "_MIN_TASK_CYCLES", 1)
    if seed % 3:  # Small images are then tiled as large ones are.
        for name in TILING_CONSTANTS:
            monkeypatch.setattr(tiling, name, 1 + seed % 5)
    tuned = ks.tune(build_random_network(seed, "float32"))
    reference = build_random_network(seed, "float64")
    shape = (2, 3, 5, 8, 1)[seed % 5], *tuned.input_shape[1:]
    x = np.random.default_rng(seed).normal(size=shape).astype("float32")
    assert_matches(tuned, reference, x, training=seed % 7 > 0 and shape[0] > 1)


def build_model(dtype, make_layer, shape):
    keras.utils.set_random_seed(0)
    stack = [make_layer(dtype=dtype), layers.BatchNormalization(dtype=dtype)]
    stack.append(layers.Activation("swish", dtype=dtype))
    return keras.Sequential([keras.Input(shape, dtype=dtype), *stack])


@pytest.mark.parametrize("size", [3, 5])
def test_winograd_is_within_tolerance(size, monkeypatch):
    spy = Mock(wraps=tiling._set_tile_size)
    monkeypatch.setattr(tiling, "_set_tile_size", spy)
    make_layer = partial(layers.Conv2D, 72, size, padding="same", use_bias=False)
    tuned, reference = (build_model(x, make_layer, (15, 18, 88)) for x in ("float32", "float64"))
    reference.set_weights(tuned.get_weights())
    images = np.random.default_rng(0).normal(2, 1, (6, 15, 18, 88)).astype("f4")
    assert_matches(ks.tune(tuned), reference, images)
    opcodes = {call.args[0].opcode for call in spy.call_args_list}
    assert {Opcode.WINOGRAD, Opcode.WINOGRAD_BACKWARD} <= opcodes


def test_variance_is_accurate_with_large_mean():
    """E[x**2] - E[x]**2 would lose the variance to cancellation in float32."""
    make_layer = partial(layers.MaxPooling2D, 1)
    tuned, reference = (build_model(x, make_layer, (40, 50, 5)) for x in ("float32", "float64"))
    images = np.random.default_rng(0).normal(500, 1, (8, 40, 50, 5)).astype("f4")
    assert_matches(ks.tune(tuned), reference, images)


def test_buffer_pool_does_not_overwrite_live_outputs():
    model = ks.tune(keras.Sequential([keras.Input((1024, 1024, 3)), layers.ReLU()]))
    run = ks.fast_function(lambda x: model(x), reduce_retracing=True, autograph=False)
    live_outputs = {}
    for value, batch in enumerate([3, 3, 4, 3, 3, 7, 3, 4]):
        live_outputs[value] = run(tf.fill((batch, 1024, 1024, 3), float(value)))
        live_outputs.pop(value - 2, None)
        assert all(np.all(y.numpy() == expected) for expected, y in live_outputs.items())


def test_activations_handle_extreme_values_and_nan():
    x = np.array([-1e30, -200, -87, -20, -1, 0, 1e-3, 7, 20, 200, 1e30, np.nan], "f4")
    x = x.reshape(1, 1, 1, -1)
    names = ["relu", "relu6", "sigmoid", "swish", "hard_sigmoid", "hard_swish"]
    inputs = keras.Input(x.shape[1:])
    # A lone activation would run as a stock layer. Pooling a single pixel changes no value.
    pool = partial(layers.GlobalAveragePooling2D, keepdims=True)
    outputs = [pool()(layers.Activation(name)(inputs)) for name in names]
    model = ks.tune(keras.Model(inputs, outputs))
    sigmoid = 0.5 + 0.5 * np.tanh(x.astype("f8") / 2)
    hard = np.clip(x.astype("f8") / 6 + 0.5, 0, 1)
    expected = [np.maximum(x, 0), np.clip(x, 0, 6), sigmoid, x * sigmoid, hard, x * hard]
    np.testing.assert_allclose(model.predict(x, verbose=0), expected, rtol=1e-6, atol=1e-9)


def test_drop_path_matches_stock_masks():
    def build_drop_path():
        keras.utils.set_random_seed(0)
        inputs = keras.Input((4, 5, 3))
        y = layers.Conv2D(3, 1, activation="relu")(inputs)
        y = layers.Dropout(0.5, (None, 1, 1, 1), seed=1)(y)
        return keras.Model(inputs, layers.Add()([y, inputs]))

    x, tuned = tf.random.stateless_normal((16, 4, 5, 3), (0, 0)), ks.tune(build_drop_path())
    actual = ks.fast_function(lambda: run_step(tuned, x, True), autograph=False)()
    for a, b in zip(actual, run_step(build_drop_path(), x, True), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


def test_incompatible_shapes_are_rejected_before_kernels_run():
    inputs = keras.Input((None, None, 4))
    strided = layers.Conv2D(4, 3, strides=2, padding="same")(layers.Conv2D(4, 3)(inputs))
    model = ks.tune(keras.Model(inputs, layers.Add()([layers.MaxPooling2D(3, 2)(inputs), strided])))
    mismatched = ks.tune(keras.Model(inputs, layers.Add()([inputs, strided])))
    options = {"input_signature": [tf.TensorSpec((None, None, None, 4))], "autograph": False}
    run = ks.fast_function(lambda x: model(x), **options)
    # With oneDNN, stock max pooling gives an empty batch the wrong shape, so it is no reference.
    assert run(tf.zeros((0, 3, 5, 4))).shape == (0, 1, 2, 4)
    for batch, height, width in ((2, 9, 6), (1, 4, 4)):
        x = tf.random.stateless_normal((batch, height, width, 4), (0, 0))
        np.testing.assert_allclose(run(x), model(x), atol=1e-5)
    with pytest.raises(tf.errors.OpError, match="too small"):
        run(tf.ones((2, 2, 5, 4)))
    with pytest.raises(tf.errors.OpError, match=r"\(2, 2, 2, 4\), expected \(2, 5, 5, 4\)"):
        ks.fast_function(lambda x: mismatched(x), **options)(tf.ones((2, 5, 5, 4)))


def test_incorrect_static_shape_is_rejected():
    model = ks.tune(keras.Sequential([keras.Input((8, 8, 4)), layers.Conv2D(2, 3)]))

    @partial(ks.fast_function, autograph=False)
    def run():
        x = tf.numpy_function(lambda: np.ones((1, 2, 2, 4), "f4"), [], tf.float32)
        x.set_shape((1, 8, 8, 4))
        return model(x)

    with pytest.raises(tf.errors.InvalidArgumentError, match="does not match its static shape"):
        run()
