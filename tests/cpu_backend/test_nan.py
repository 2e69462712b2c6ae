"""Non-finite values in the kernels and in the stock layers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_scaled as ks
from keras_scaled.cpu_backend import library


def compute_output_and_gradient(model, images):
    with tf.GradientTape() as tape:
        tape.watch(images)
        output = model(images)
    return output, tape.gradient(output, images)


def run_in_kernels(model, images):
    assert library.is_available()
    function = ks.fast_function(compute_output_and_gradient, autograph=False)
    return function(ks.tune(model), tf.constant(images))


def create_images(special_values):
    """Half of the values are special, so that some windows hold no others."""
    rng = np.random.default_rng(0)
    images = rng.normal(size=(2, 7, 8, 19))
    special = rng.choice(special_values, images.shape)
    return np.where(rng.random(images.shape) < 0.5, special, images).astype(np.float32)


@pytest.mark.parametrize(
    "stack",
    [
        lambda: [layers.MaxPooling2D(2)],
        lambda: [layers.MaxPooling2D(3, 2, "same")],
        lambda: [layers.MaxPooling2D(1, 2)],
        lambda: [layers.ZeroPadding2D(1), layers.MaxPooling2D(3, 2)],
        lambda: [layers.ZeroPadding2D(1)],
    ],
    ids=["valid", "same", "one_cell", "zero_padded", "padding_only"],
)
def test_non_finite_outputs_match_stock(stack):
    images = create_images([np.nan, np.nan, np.nan, -np.inf])
    model = keras.Sequential([keras.Input(images.shape[1:]), *stack()])
    expected = model(images)
    np.testing.assert_array_equal(run_in_kernels(model, images)[0], expected)


@pytest.mark.parametrize("arguments", [(2,), (3, 2, "same")])
def test_max_pool_gradient_skips_nan(arguments):
    """The reference replaces NaN with -1e9, since TensorFlow's gradient of a window that starts
    with NaN depends on whether oneDNN computes it."""
    images = create_images([np.nan])
    model = keras.Sequential([keras.Input(images.shape[1:]), layers.MaxPooling2D(*arguments)])
    _, expected = compute_output_and_gradient(model, tf.constant(np.nan_to_num(images, nan=-1e9)))
    np.testing.assert_array_equal(run_in_kernels(model, images)[1], expected)
