"""The kernels against the same stock layers."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_scaled.cpu_backend import library
from keras_scaled.models.patching import fast_function, tune


def build_model(size=(13, 14), activation="swish"):
    """Return a model that uses every kernel. Its second output reads tensors that fusion skips."""
    inputs = keras.Input((*size, 3))
    x = layers.Normalization()(layers.Rescaling([[[1, 2, 0.5]]], [[[0, -3, 1]]])(inputs))

    def normalize(x, activation=None):
        x = layers.BatchNormalization(momentum=0.5)(x)
        return layers.Activation(activation)(x) if activation else x

    x = normalize(layers.Conv2D(4, 3, padding="same", use_bias=False)(x), activation)
    expanded = layers.Conv2D(16, 1, use_bias=False)(x)
    x = normalize(expanded, activation)
    x = normalize(layers.DepthwiseConv2D(5, 2, "same", use_bias=False)(x))
    x = tapped = normalize(layers.DepthwiseConv2D(5, use_bias=False)(layers.ZeroPadding2D(2)(x)))
    x = layers.Activation(activation)(x)
    gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
    gate = layers.Conv2D(16, 1, activation="sigmoid")(gate)
    gated = layers.Multiply()([x, gate])
    x = normalize(layers.Conv2D(8, 1, use_bias=False)(gated))
    x = normalize(layers.DepthwiseConv2D(3, padding="same")(x), activation)
    taps = [layers.GlobalAveragePooling2D()(t) for t in (expanded, tapped, gated, x)]
    model = keras.Model(inputs, [x, layers.Concatenate()(taps)])
    rng = np.random.default_rng(0)
    for weight in (w for w in model.weights if w.name != "count"):
        positive = weight.name in ("gamma", "moving_variance", "variance")
        low, high = (0.5, 2) if positive else (-0.5, 0.5)
        weight.assign(rng.uniform(low, high, weight.shape))
    model.layers[2].finalize_state()
    return model


def create_images(batch):
    return tf.constant(np.random.default_rng(1).normal(3, 1, (batch, 13, 14, 3)), tf.float32)


def run_step(model, x, training):
    with tf.GradientTape() as tape:
        tape.watch(x)
        outputs = [tf.cast(y, tf.float32) for y in model(x, training=training)]
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
    return [*outputs, *tape.gradient(loss, [x, *model.trainable_weights])]


def run_model(model, batch=4, training=True, unknown_batch=False, function=run_step):
    """Return the outputs of `function` in a fast function, followed by the model's weights."""
    shape = (None if unknown_batch else batch, *model.input_shape[1:])
    options = {"input_signature": [tf.TensorSpec(shape)], "autograph": False}
    graph = fast_function(lambda x: function(model, x, training), **options)
    return [*graph(create_images(batch)), *model.get_weights()]


def assert_close(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 1))


def get_op_types(model):
    op_types = set()

    def trace_step(x):
        run_step(model, x, True)
        op_types.update(op.type for op in x.graph.get_operations())

    fast_function(trace_step, autograph=False)(create_images(2))
    return op_types


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"training": False},
        {"batch": 1},
        {"batch": 1, "training": False},
        {"unknown_batch": True},
    ],
    ids=str,
)
def test_outputs_gradients_and_statistics_match_stock(case):
    tuned, stock = tune(build_model()), build_model()
    assert_close(run_model(tuned, **case), run_model(stock, **case))


@pytest.mark.parametrize("activation", ["relu", "relu6", "hard_swish", "hard_sigmoid", "gelu"])
def test_other_activations_match_stock(activation):
    tuned, stock = tune(build_model(activation=activation)), build_model(activation=activation)
    assert_close(run_model(tuned), run_model(stock))


@pytest.mark.parametrize("training", [True, False])
def test_dynamic_image_size_matches_stock(training):
    tuned, stock = tune(build_model((None, None))), build_model((None, None))
    options = {"training": training, "unknown_batch": True}
    assert_close(run_model(tuned, **options), run_model(stock, **options))


@pytest.mark.parametrize("frozen", [layers.BatchNormalization, keras.Layer])
def test_frozen_layers_match_stock(frozen):
    models = [tune(build_model()), build_model()]
    for layer in (layer for model in models for layer in model.layers):
        layer.trainable = not isinstance(layer, frozen)
    assert_close(*map(run_model, models))


def test_frozen_weights_have_gradients_when_watched():
    def evaluate(model):
        weights = model.trainable_weights
        for layer in model.layers[:9]:
            layer.trainable = False

        def compute_gradients(model, x, training):
            with tf.GradientTape() as tape:
                tape.watch([weight.value for weight in weights])
                score = tf.reduce_sum(tf.sin(model(x, training=training)[1]))
            return tape.gradient(score, weights) + tf.gradients(score, x)

        return run_model(model, function=compute_gradients)

    assert_close(evaluate(tune(build_model())), evaluate(build_model()))


@pytest.mark.parametrize("size", [13, None])
def test_partial_simd_vectors_match_stock(size):
    def build():
        keras.utils.set_random_seed(0)
        norm = layers.BatchNormalization(momentum=0.5, gamma_initializer="glorot_uniform")
        inputs = keras.Input((size, 14, 3))
        y = layers.Conv2D(4, 3)(norm(layers.Conv2D(13, 3, use_bias=False)(inputs)))
        return keras.Model(inputs, [y, norm.output])

    assert_close(*(run_model(x, unknown_batch=True) for x in (tune(build()), build())))


def test_batch_norm_of_single_value_matches_stock():
    def evaluate(prepare):
        stack = [keras.Input((1, 1, 3)), layers.BatchNormalization(momentum=0.5)]
        model = prepare(keras.Sequential(stack))
        y = fast_function(lambda x: model(x, training=True))(create_images(1)[:, :1, :1])
        return [y, *model.get_weights()]

    assert_close(evaluate(tune), evaluate(lambda model: model))


@pytest.mark.parametrize("training", [True, False])
def test_intermediate_output_gradients_match_stock(training):
    def evaluate(model):
        tapped = keras.Model(model.input, [layer.output for layer in model.layers[3:]])

        def compute_gradients(tapped, x, training):
            with tf.GradientTape() as tape:
                *taps, last = tapped(x, training=training)
                score = tf.reduce_sum(tf.sin(last))
            return tape.gradient(score, taps)

        return run_model(tapped, training=training, function=compute_gradients)

    assert_close(evaluate(tune(build_model())), evaluate(build_model()))


@pytest.mark.needs("keras", "3.16", "The stock batch normalization computes them wrongly.")
def test_second_derivatives_match_stock():
    def differentiate(model, x, training):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(run_step(model, x, training)[2] ** 2)
        return tape.gradient(penalty, model.trainable_weights)

    tuned = run_model(tune(build_model()), function=differentiate)
    stock = run_model(build_model(), function=differentiate)
    assert_close(tuned, stock, tolerance=1e-3)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_matches_stock(policy):
    keras.config.set_dtype_policy(policy)
    try:
        tuned, stock = tune(build_model()), build_model()
    finally:
        keras.config.set_dtype_policy("float32")
    assert_close(run_model(tuned), run_model(stock))


def test_kernels_run_only_on_cpu(monkeypatch):
    tuned, stock = tune(build_model()), get_op_types(build_model())
    assert library.RUN_OP in get_op_types(tuned) - stock
    assert not {"Conv2D", "Mean", "Sigmoid"} & get_op_types(tuned)
    devices = [tf.config.LogicalDevice("/device:GPU:0", "GPU"), *tf.config.list_logical_devices()]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda *_: devices)
    assert get_op_types(tuned) == stock


def test_other_backends_use_stock_layers(python):
    code = """
import sys
import keras_scaled as ks
model = ks.ResNet(20, scaling=ks.Scaling(0.3))
print(*sorted({x.call.__func__.__code__.co_name for x in model.layers if "call" in vars(x)}))
print("keras_scaled.cpu_backend.binding" in sys.modules)
"""
    assert python(code, KERAS_BACKEND="jax").split() == [
        "_normalize_inputs",
        "call_with_warmup",
        "False",
    ]


def test_mirrored_strategy_matches_stock(python):
    code = """
import runpy, sys
import tensorflow as tf
cpu, = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
globals().update(runpy.run_path(sys.argv[1]))
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
halves = strategy.experimental_distribute_values_from_function(
    lambda context: create_images(8)[context.replica_id_in_sync_group :: 2]
)

def run_replicas(prepare, synchronized):
    with strategy.scope():
        model = prepare(build_model())
    for layer in model.layers:
        layer.synchronized = synchronized
    run = fast_function(lambda x: strategy.run(lambda x: run_step(model, x, True), (x,)))
    values = [*run(halves), *(weight.value for weight in model.weights)]
    return [part.numpy() for value in values for part in strategy.experimental_local_results(value)]

for synchronized in (False, True):
    assert_close(run_replicas(tune, synchronized), run_replicas(lambda model: model, synchronized))
print(strategy.num_replicas_in_sync)
"""
    assert python(code, Path(__file__)).strip() == "2"
