"""Which graphs use the kernels, and which must not."""

import gc
import weakref
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_scaled as ks
from keras_scaled import compat
from keras_scaled.cpu_backend import library, segment
from keras_scaled.cpu_backend.coverage import partition_calls

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 8, 8, 3)).astype("float32")
LOSS = "sparse_categorical_crossentropy"


def build_model(**options):
    shape = {"scaling": ks.Scaling(0.3, 0.1), "input_shape": (8, 8, 3)}
    return ks.NiN(batch_norm=True, unit="linear", dropout=0.0, **shape, **options)


@pytest.fixture
def fused_models(monkeypatch):
    """Record the models that run in the kernels."""
    models, run = [], segment.run_graph
    monkeypatch.setattr(
        segment, "run_graph", lambda model, *x: models.append(model) or run(model, *x)
    )
    return models


def test_saved_graphs_exclude_custom_ops(tmp_path, fused_models):
    model = build_model()
    model.compile("adam", LOSS)
    model.fit(IMAGES, np.arange(4), verbose=0)
    scores = model.predict(IMAGES, verbose=0)
    module = tf.Module()
    module.variables_ = [weight.value for weight in model.variables]
    fast = ks.fast_function(lambda x: model(x), autograph=False)
    fast(IMAGES)
    module.call = tf.function(fast, autograph=False)
    tf.saved_model.save(module, tmp_path / "module", module.call.get_concrete_function(IMAGES))
    np.testing.assert_allclose(tf.function(fast, jit_compile=True)(IMAGES), scores, atol=1e-5)
    assert len(fused_models) == 3
    tf.saved_model.save(model, tmp_path / "model")
    model.export(tmp_path / "keras", verbose=False)
    ks.export(model, tmp_path / "ours")
    model.save(tmp_path / "model.keras")
    files = [*tmp_path.rglob("saved_model.pb"), tmp_path / "model.keras"]
    assert len(files) == 5
    assert not any(b"KerasScaled" in file.read_bytes() for file in files)
    loaded = tf.saved_model.load(tmp_path / "module")
    np.testing.assert_allclose(loaded.call(IMAGES), scores, atol=1e-5)


def test_fast_function_supports_outer_gradient_tape():
    model, images = build_model(classifier_activation=None), tf.constant(IMAGES)

    def compute_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = tf.reduce_sum(tf.sin(function(images)))
        return tape.gradient(loss, [images, *model.trainable_weights])

    fast = ks.fast_function(lambda x: model(x), autograph=False)
    for actual, expected in zip(compute_gradients(fast), compute_gradients(model), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.needs("tensorflow", "2.22", "It never releases a numpy_function.")
def test_trained_model_layers_are_garbage_collected():
    model = build_model()
    model.compile("adam", LOSS)
    model.fit(IMAGES, np.arange(4), verbose=0)
    layer = weakref.ref(model.get_layer("stage1_layer1_conv"))
    del model
    gc.collect(), gc.collect()
    assert layer() is None


def test_xla_and_missing_library_use_stock_layers(fused_models, monkeypatch):
    model = build_model()
    model.compile("adam", LOSS, jit_compile=True)
    scores = model.predict(IMAGES, verbose=0)
    monkeypatch.setattr(library, "is_available", lambda: False)
    model.compile("adam", LOSS)
    np.testing.assert_allclose(model.predict(IMAGES, verbose=0), scores, atol=1e-5)
    assert np.isfinite(model.train_on_batch(IMAGES, np.arange(4)))
    assert not fused_models


def test_models_built_from_tuned_layers_use_kernels(fused_models):
    base = build_model(include_top=False, pooling="avg")
    extended = keras.Model(base.input, layers.Dense(3)(base.output))
    np.testing.assert_allclose(extended.predict(IMAGES, verbose=0), extended(IMAGES), atol=1e-5)
    assert fused_models == [extended]
    wrapper = keras.Sequential([base, layers.Dense(3)])
    np.testing.assert_allclose(wrapper.predict(IMAGES, verbose=0), wrapper(IMAGES), atol=1e-5)
    assert base in fused_models


@pytest.mark.parametrize("builder", [ks.EfficientNetV2, partial(ks.MobileNet, 3)])
def test_network_is_one_fused_operation_with_stock_gradients(builder):
    model = builder(scaling=ks.Scaling(0.1, 0.2), small_images=True, include_top=False)
    (group,) = partition_calls(compat.list_calls(model), model.outputs, training=True)
    assert group.is_fused
    images = tf.constant(np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)), tf.float32)
    model(images, training=True)  # Without real statistics, the signal vanishes.

    def compute_gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(images)))
        return tape.gradient(loss, model.trainable_weights)

    fused = ks.fast_function(compute_gradients, autograph=False)()
    for actual, expected in zip(fused, compute_gradients(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def build_unsupported_layers(inputs):
    x = layers.Conv2D(4, 3, activity_regularizer="l2", kernel_regularizer="l1")(inputs / 255)
    x = layers.BatchNormalization()(x, training=False)
    x = layers.Conv2D(4, 3, dilation_rate=2)(layers.ReLU(negative_slope=0.1)(x))
    halving_layer = layers.Activation("relu")
    halving_layer.call = lambda x: x / 2
    shared_conv = layers.Conv2D(4, 1)
    return [shared_conv(shared_conv(halving_layer(x)) + 1)], ["mse"]


def build_saturated_sigmoids(inputs):
    heads = [layers.Conv2D(1, 1, activation="sigmoid")(inputs) for _ in range(2)]
    return [heads[0], layers.Activation("linear")(heads[1])], ["binary_crossentropy"] * 2


def build_head_without_loss(inputs):
    x = layers.Conv2D(4, 3, activation="swish")(layers.Rescaling(1 / 255)(inputs))
    return [layers.Conv2D(2, 1)(x) for _ in range(2)], ["mse", None]


def build_constant_channel(inputs):
    norm = layers.Normalization()
    norm.adapt(np.full((2, 8, 8, 3), 255, "float32"))
    return [layers.Conv2D(2, 1)(norm(inputs * 0 + 255))], ["mse"]


def build_mixed_batch_sizes(inputs):
    x = layers.Conv2D(3, 1)(layers.Rescaling(1 / 255)(inputs))
    patches = layers.Conv2D(3, 1)(keras.ops.reshape(inputs / 255, (-1, 4, 4, 3)))
    first = layers.Lambda(lambda x: x[:1], output_shape=(8, 8, 3))(x)
    return [layers.Add()([x, first]) + keras.ops.reshape(patches, (-1, 8, 8, 3))], ["mse"]


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "heads",
    [
        build_unsupported_layers,
        build_saturated_sigmoids,
        build_head_without_loss,
        build_constant_channel,
        build_mixed_batch_sizes,
    ],
)
def test_train_step_matches_stock_keras(heads):
    def train(prepare):
        keras.utils.set_random_seed(0)
        inputs = keras.Input((8, 8, 3))
        outputs, losses = heads(inputs)
        model = prepare(keras.Model(inputs, outputs))
        model.compile(keras.optimizers.SGD(0.01, weight_decay=1.0), losses)
        loss = model.train_on_batch(IMAGES, [np.ones((4, *y.shape[1:])) for y in outputs])
        return [loss, *model.get_weights()]

    for actual, expected in zip(train(ks.tune), train(lambda model: model), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_forward_mode_gives_correct_jvp():
    model = ks.tune(keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(2, 3, use_bias=False)]))

    def compute_jvp(x):
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            y = model(x)
        return accumulator.jvp(y)

    fast = ks.fast_function(compute_jvp, autograph=False)
    np.testing.assert_allclose(fast(tf.constant(IMAGES)), model(IMAGES), atol=1e-3)


def test_activation_maps_use_kernels(fused_models):
    ks.activation_maps(build_model(), IMAGES)
    assert len(fused_models) == 1
