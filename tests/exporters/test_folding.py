import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_scaled.data.config import DataConfig
from keras_scaled.exporters.tracing import trace_model
from keras_scaled.models.applications import EfficientNet


def check_folding(model, images):
    """Check the folded graph against Keras, and return the types of its ops."""
    scores = trace_model(model, None, DataConfig()).outputs
    expected = model(images, training=False).numpy()
    tolerance = 1e-4 * max(1, np.abs(expected).max())
    np.testing.assert_allclose(scores(tf.constant(images))["scores"], expected, atol=tolerance)
    assert not scores.captured_inputs
    return [op.type for op in scores.graph.get_operations()]


def test_nested_backbone_folds_to_inference_ops(randomize_weights, make_images):
    backbone = EfficientNet(-4, include_top=False, input_shape=(32, 32, 3), convention="torch")
    inputs = keras.Input((32, 32, 3))
    x = layers.GlobalAveragePooling2D()(backbone(inputs))
    head = [layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(4, "softmax")]
    model = randomize_weights(keras.Model(inputs, keras.Sequential(head)(x)))
    ops = check_folding(model, make_images(3, (32, 32, 3), seed=5))
    assert set(ops) <= {
        *("Placeholder", "Const", "Identity", "Shape", "Pad", "AddV2", "Mul", "Mean", "Sigmoid"),
        *("Conv2D", "DepthwiseConv2dNative", "MatMul", "BiasAdd", "Softmax"),
    }
    # Each swish and each gate has one Mul and one Sigmoid, so no Mul comes from a batch norm.
    assert ops.count("Mul") == ops.count("Sigmoid")


class Doubled(layers.Conv2D):
    def call(self, x):
        return 2 * super().call(x)


LAYER_FACTORIES = [
    lambda: layers.Conv2D(4, 3, padding="same"),
    lambda: layers.Conv2D(4, 2, use_bias=False),
    lambda: layers.Conv2D(4, 1, activation="relu"),
    lambda: layers.Conv2D(4, 3, padding="same", dilation_rate=2),
    lambda: layers.DepthwiseConv2D(3, 1, "same", depth_multiplier=2),
    lambda: layers.BatchNormalization(),
    lambda: layers.BatchNormalization(center=False, scale=False),
    lambda: layers.BatchNormalization(axis=1),
    lambda: layers.Normalization(mean=3.0, variance=4.0),
    lambda: layers.Rescaling(0.0, 2.0),
    lambda: layers.Rescaling(-0.5, 1.0),
    lambda: layers.ZeroPadding2D(((0, 1), (2, 0))),
    lambda: layers.Activation("gelu"),
    lambda: layers.LayerNormalization(),
    lambda: layers.Dense(4),
    lambda: layers.RandomFlip(),
    lambda: Doubled(4, 1),
]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(LAYER_FACTORIES), min_size=2, max_size=6))
def test_folding_preserves_output_for_any_layer_order(randomize_weights, make_images, factories):
    keras.utils.set_random_seed(0)
    stack = [keras.Input((8, 8, 3)), layers.Rescaling(1 / 64, -2), *(make() for make in factories)]
    check_folding(randomize_weights(keras.Sequential(stack)), make_images(2, (8, 8, 3), seed=7))


def test_folding_preserves_shared_layers_and_branches(randomize_weights, make_images):
    inputs = keras.Input((8, 8, 4))
    shared = layers.Conv2D(4, 3, padding="same")
    branch = shared(inputs / 255)
    normalized = shared(layers.BatchNormalization()(branch))
    outputs = layers.Concatenate()([branch, layers.Add()([normalized, branch, normalized])])
    check_folding(randomize_weights(keras.Model(inputs, outputs)), make_images(2, (8, 8, 4)))


def test_dropout_with_training_true_is_removed(make_images):
    inputs = keras.Input((4, 4, 3))
    model = keras.Model(inputs, layers.Dropout(0.5)(inputs, training=True))
    images = make_images(1, (4, 4, 3))
    scores = trace_model(model, None, DataConfig()).outputs(tf.constant(images))["scores"]
    np.testing.assert_array_equal(scores, images)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_folds_to_float32(policy, randomize_weights, make_images):
    def build():
        backbone = EfficientNet(-6, include_top=False, pooling="avg", input_shape=(32, 32, 3))
        return keras.Sequential([backbone.input, backbone, layers.LayerNormalization()])

    reference, previous_policy = randomize_weights(build()), keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        mixed = build()
    finally:
        keras.config.set_dtype_policy(previous_policy)
    mixed.set_weights(reference.get_weights())
    images = make_images(2, (32, 32, 3))
    scores = trace_model(mixed, None, DataConfig()).outputs(tf.constant(images))["scores"]
    np.testing.assert_allclose(scores, reference(images), atol=1e-3)
    assert mixed.layers[-1].dtype_policy.name == policy
