"""Decode and preprocess a request's encoded images inside the SavedModel graph."""

import tensorflow as tf

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.graph.cropping import get_plain_jpeg_sizes
from keras_scaled.data.decode.graph.files import assert_condition, decode_image
from keras_scaled.data.decode.graph.pixel_range import composite_alpha
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges
from keras_scaled.data.preprocess import prepare, to_uint8

SUPPORTED_CHANNELS = (1, 3, 4)
"""The channel counts that can be decoded from an image file: grayscale, RGB and RGBA."""

_FULL_RANGE = PixelRanges(whole=(0, 65535), stated=True)


def decode_request(
    files: tf.Tensor, channels: int, config: DataConfig, first_index: tf.Tensor | int = 0
) -> tf.Tensor:
    """Decode a string vector of images into a float32 batch. Errors count from `first_index`."""
    shape, pixel_ranges = (*config.size, channels), config.levels

    def decode_one(file_and_index: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        if config.interpolation == "bilinear" and pixel_ranges == UNSET_RANGES:
            image = _decode_like_keras(*file_and_index, channels)
        else:
            image = decode_image(*file_and_index, pixel_ranges)
            image = _add_alpha(image) if channels == 4 else composite_alpha(image, pixel_ranges)
        image = prepare(image, config.size, config.crop, config.interpolation)
        if image.shape[-1] != channels:
            image = _convert_to_gray(image)
        return tf.cast(image, tf.float32)

    indices = tf.strings.as_string(first_index + tf.range(tf.size(files)))
    files = assert_condition(files, tf.size(files) > 0, "The request holds no images.")
    batch = tf.map_fn(decode_one, (files, indices), fn_output_signature=tf.TensorSpec(shape))
    return tf.ensure_shape(batch, (None, *shape))


def _decode_like_keras(data: tf.Tensor, index: tf.Tensor, channels: int) -> tf.Tensor:
    """Decode as `image_dataset_from_directory` does, but validate and apply EXIF orientation.

    That loader uses JPEG's fast DCT, discards alpha, and maps 16-bit samples from their full range.
    """
    validated = decode_image(data, index, _FULL_RANGE)

    def convert_channels() -> tf.Tensor:
        rgba = _add_alpha(validated)
        return _convert_to_gray(rgba[..., :3]) if channels == 1 else rgba[..., :channels]

    def decode_with_fast_dct() -> tf.Tensor:
        image = tf.io.decode_jpeg(data, min(channels, 3))
        return _add_alpha(image) if channels == 4 else image

    with tf.control_dependencies([validated]):  # Its errors name the image, so they come first.
        is_upright_jpeg = get_plain_jpeg_sizes(tf.identity(data)[None])[0, 0] > 0
    image = tf.cond(is_upright_jpeg, decode_with_fast_dct, convert_channels)
    return tf.ensure_shape(image, (None, None, channels))


def _convert_to_gray(rgb: tf.Tensor) -> tf.Tensor:
    luma = tf.cast(rgb, tf.float32) * [0.299, 0.587, 0.114]
    return to_uint8(tf.reduce_sum(luma, -1, keepdims=True))


def _add_alpha(image: tf.Tensor) -> tf.Tensor:
    """Return `image` as RGBA, adding an opaque alpha channel if it has none."""
    opaque = tf.fill(tf.shape(image[..., :1]), tf.constant(255, tf.uint8))
    return tf.ensure_shape(tf.concat([image, opaque], -1)[..., :4], (None, None, 4))
