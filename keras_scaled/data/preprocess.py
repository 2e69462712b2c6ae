"""The one function that prepares an image for validation, `predict` and the served graph."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import tensorflow as tf

from keras_scaled.data.config import WHOLE_IMAGE, check_crop
from keras_scaled.data.decode.center_crop import compute_aspect_ratios, crop_center
from keras_scaled.validation import parse_image_size


def prepare(
    image: tf.Tensor,
    size: int | tuple[int, int],
    crop: float | None = WHOLE_IMAGE,
    interpolation: str = "bicubic",
) -> tf.Tensor:
    """Crop and resize 0-255 pixels, `[H, W, C]` or a batch of them, to `size`.

    `crop` is `WHOLE_IMAGE`, or a fraction of the sides of the largest center box with the aspect of
    `size`. "bicubic" is antialiased and rounds to uint8, which makes cached and served pixels
    identical. "bilinear" returns the unrounded float32 pixels of Keras's loaders.
    """
    check_crop(crop)
    image, size = tf.convert_to_tensor(image), parse_image_size(size)
    if crop is not None:
        image_size = tf.shape(image)[-3:-1]
        sides = tf.cast(image_size, tf.float32)
        box = crop * tf.minimum(sides, tf.reverse(sides, [0]) * compute_aspect_ratios(size))
        image = crop_center(image, image_size, tf.maximum(1, tf.cast(tf.round(box), tf.int32)))
    if interpolation == "bilinear":
        return tf.image.resize(image, size, "bilinear")
    # Only for speed: bicubic at scale 1 is the identity, so unknown sizes need no branch.
    if tuple(image.shape[-3:-1]) != size:
        image = _resize_and_transpose(_resize_and_transpose(image, size[0]), size[1])
    return to_uint8(image)


@lru_cache(maxsize=8)
def trace_prepare(
    size: tuple[int, int], crop: float | None, channels: int, interpolation: str = "bicubic"
) -> Callable[..., Any]:
    """Return `prepare` with these arguments, traced on the CPU for a uint8 image of any size."""

    def prepare_on_cpu(image: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):
            return prepare(image, size, crop, interpolation)

    input_spec = tf.TensorSpec([None, None, channels], tf.uint8)
    return tf.function(prepare_on_cpu, autograph=False).get_concrete_function(input_spec)


def _resize_and_transpose(image: tf.Tensor, rows: int) -> tf.Tensor:
    """Resize the height to `rows`, then swap the height and width axes.

    TensorFlow's resize is vectorized only along the height. Two such passes give the same pixels
    three times faster.
    """
    batch_rank, shape = image.shape.rank - 3, tf.shape(image)
    flat = tf.reshape(image, (-1, shape[-3], 1, shape[-2] * shape[-1]))
    flat = tf.image.resize(flat, (rows, 1), method="bicubic", antialias=True)
    resized = tf.reshape(flat, tf.concat([shape[:batch_rank], [rows], shape[-2:]], 0))
    resized.set_shape([*image.shape[:batch_rank], rows, *image.shape[-2:]])
    return tf.transpose(resized, [*range(batch_rank), batch_rank + 1, batch_rank, batch_rank + 2])


def to_uint8(pixels: tf.Tensor) -> tf.Tensor:
    """Return `pixels` rounded and clipped to uint8."""
    if pixels.dtype == tf.uint8:
        return pixels
    return tf.cast(tf.clip_by_value(tf.cast(pixels, tf.float32) + 0.5, 0, 255), tf.uint8)
