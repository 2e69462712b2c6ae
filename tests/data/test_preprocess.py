import platform
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_scaled.data.decode import resizing
from keras_scaled.data.decode.preparing import prepare_array
from keras_scaled.data.preprocess import prepare
from keras_scaled.errors import InputError

sides = st.integers(1, 70)


def create_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(sides, sides, sides, sides)
def test_resize_matches_pillow_antialiased_bicubic(height, width, new_height, new_width):
    image = create_noise(height, width, 3)
    planes = [Image.fromarray(plane.astype(np.float32)) for plane in image.transpose(2, 0, 1)]
    resized = [plane.resize((new_width, new_height), Image.BICUBIC) for plane in planes]
    expected = np.stack(resized, axis=-1).clip(0, 255)
    np.testing.assert_allclose(prepare(image, (new_height, new_width)), expected, atol=0.51)


def test_crop_fraction_selects_center_square():
    image = create_noise(40, 60, 3)
    np.testing.assert_array_equal(prepare(image, 20, 0.5), image[10:30, 20:40])


@pytest.mark.parametrize("crop", [None, 0.875, 0.01])
def test_dynamic_shape_graph_matches_eager(crop):
    input_spec = tf.TensorSpec([None, None, 3], tf.uint8)
    graph = tf.function(lambda x: prepare(x, 24, crop)).get_concrete_function(input_spec)
    assert graph.output_shapes == (24, 24, 3)
    for image in (create_noise(24, 24, 3), create_noise(51, 33, 3), create_noise(1, 1, 3)):
        np.testing.assert_array_equal(graph(tf.constant(image)), prepare(image, 24, crop))


@pytest.mark.parametrize("crop", [0, 1.5, 224, float("nan")])
def test_invalid_crop_is_rejected(crop):
    with pytest.raises(InputError, match="crop"):
        prepare(create_noise(4, 4, 3), 2, crop)


@settings(max_examples=60)
@given(sides, sides, sides, sides, st.sampled_from([1, 3]), st.none() | st.floats(0.01, 1))
@example(1500, 2000, 224, 224, 3, None)
@example(333, 500, 331, 331, 3, 0.875)
def test_prepare_array_matches_prepare(height, width, new_height, new_width, channels, crop):
    image, size = create_noise(height, width, channels), (new_height, new_width)
    for view in (image, image[::-1], image[..., ::-1], image.swapaxes(0, 1)):
        np.testing.assert_array_equal(prepare_array(view, size, crop), prepare(view, size, crop))


def test_prepare_array_falls_back_without_llvmlite(monkeypatch):
    assert resizing.is_available() == ((sys.platform, platform.machine()) == ("linux", "x86_64"))
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setattr(resizing, "_load_kernel", resizing._load_kernel.__wrapped__)
    assert not resizing.is_available()
    image = create_noise(51, 33, 3)
    np.testing.assert_array_equal(prepare_array(image, (8, 9), 0.8), prepare(image, (8, 9), 0.8))


def test_crop_has_aspect_ratio_of_target_size():
    image = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    for prepared in (prepare(image, (10, 20), 0.5), prepare_array(image, (10, 20), 0.5)):
        np.testing.assert_array_equal(prepared, image[15:25, 10:30])
