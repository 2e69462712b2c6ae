"""RandAugment (Cubuk et al., 2019, arXiv:1909.13719): 14 operations, each on a batch.

An operation takes uint8 RGB images and a `level` from -1 to 1 for each, where 0 changes nothing.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_scaled.data.preprocess import to_uint8

FILL_VALUE = 128
"""The gray value that fills erased regions and the borders of warped images."""


def apply_randaugment(
    images: tf.Tensor, choice: tf.Tensor, sign: tf.Tensor, magnitude: float
) -> tf.Tensor:
    """Apply one operation to each image. Uniform `choice` and `sign` select it and its sign."""
    count = len(OPERATIONS)
    choices = tf.cast(choice * count, tf.int32)
    level = tf.where(sign < 0.5, -magnitude / 10, magnitude / 10)
    groups = tf.dynamic_partition(tf.range(tf.size(choices)), choices, count)
    results = [
        operation(tf.gather(images, group), tf.gather(level, group))
        for operation, group in zip(OPERATIONS.values(), groups, strict=True)
    ]
    return tf.ensure_shape(tf.dynamic_stitch(groups, results), images.shape)


def _autocontrast(images: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(images, tf.float32)
    low = tf.reduce_min(tf.reduce_min(pixels, 1, keepdims=True), 2, keepdims=True)
    span = tf.reduce_max(tf.reduce_max(pixels, 1, keepdims=True), 2, keepdims=True) - low
    flat = span <= 0
    return to_uint8((pixels - tf.where(flat, 0.0, low)) * (255 / tf.where(flat, 255.0, span)))


def _equalize(images: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
    """Equalize the histogram of each channel of each image, with Pillow's algorithm."""
    planes = 3 * tf.shape(images)[0]
    bins = tf.cast(images, tf.int32) + 256 * tf.reshape(tf.range(planes), [-1, 1, 1, 3])
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, 256 * planes)
    counts = tf.reshape(counts, [planes, 256])
    cumulative = tf.cumsum(counts, axis=1, exclusive=True)
    step = tf.reduce_max(tf.where(counts > 0, cumulative, 0), axis=1, keepdims=True) // 255
    table = tf.where(step > 0, (cumulative + step // 2) // tf.maximum(step, 1), tf.range(256))
    return tf.gather(tf.reshape(tf.cast(tf.minimum(table, 255), tf.uint8), [-1]), bins)


def _solarize(images: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    threshold = 256 * (1 - tf.abs(_expand_dims(level)))
    return tf.where(tf.cast(images, tf.float32) < threshold, images, 255 - images)


def _posterize(images: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    lost_bits = tf.round(4 * tf.abs(_expand_dims(level)))
    return tf.bitwise.bitwise_and(images, tf.cast(256 - 2**lost_bits, tf.uint8))


def _create_enhancer(degenerate: Callable[[tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Return an operation that blends the image with a `degenerate` one, as in ImageEnhance."""

    def operation(images: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
        pixels = tf.cast(images, tf.float32)
        return to_uint8(pixels + 0.9 * _expand_dims(level) * (pixels - degenerate(pixels)))

    return operation


def _compute_luma(pixels: tf.Tensor) -> tf.Tensor:
    red, green, blue = tf.split(pixels, 3, axis=3)
    return tf.round(0.299 * red + 0.587 * green + 0.114 * blue)


def _compute_mean_luma(pixels: tf.Tensor) -> tf.Tensor:
    # Summed as integers: a float sum would vary in its last bit with the size of the batch.
    total = tf.reduce_sum(tf.cast(_compute_luma(pixels), tf.int64), [1, 2], keepdims=True)
    return tf.cast(tf.round(total / math.prod(pixels.shape[1:3])), tf.float32)


def _smooth(pixels: tf.Tensor) -> tf.Tensor:
    padded = tf.pad(pixels, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:] + 4 * pixels) / 13


def _warp(
    images: tf.Tensor,
    *,
    diagonal: tf.Tensor | float = 1.0,
    x_per_y: tf.Tensor | float = 0.0,
    y_per_x: tf.Tensor | float = 0.0,
    x_shift: tf.Tensor | float = 0.0,
    y_shift: tf.Tensor | float = 0.0,
) -> tf.Tensor:
    """Apply an affine output-to-input transform about the center. Shifts are relative."""
    height, width = images.shape[1:3]
    x, y = (width - 1) / 2, (height - 1) / 2
    row_x = [diagonal, x_per_y, x - diagonal * x - x_per_y * y + x_shift * width]
    row_y = [y_per_x, diagonal, y - y_per_x * x - diagonal * y + y_shift * height]
    zero = tf.zeros(tf.shape(images)[:1])
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack([zero + entry for entry in (*row_x, *row_y, 0.0, 0.0)], axis=1),
        output_shape=[height, width],
        fill_value=FILL_VALUE,
        interpolation="NEAREST",
    )


def _rotate(images: tf.Tensor, level: tf.Tensor) -> tf.Tensor:
    angle = level * math.radians(30)
    return _warp(images, diagonal=tf.cos(angle), x_per_y=-tf.sin(angle), y_per_x=tf.sin(angle))


def _expand_dims(values: tf.Tensor) -> tf.Tensor:
    return values[:, None, None, None]


OPERATIONS: dict[str, Callable[[tf.Tensor, tf.Tensor], tf.Tensor]] = {
    "identity": lambda images, _: images,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "solarize": _solarize,
    "posterize": _posterize,
    "color": _create_enhancer(_compute_luma),
    "contrast": _create_enhancer(_compute_mean_luma),
    "brightness": _create_enhancer(tf.zeros_like),
    "sharpness": _create_enhancer(_smooth),
    "rotate": _rotate,
    "shear_x": lambda images, level: _warp(images, x_per_y=0.3 * level),
    "shear_y": lambda images, level: _warp(images, y_per_x=0.3 * level),
    "translate_x": lambda images, level: _warp(images, x_shift=0.45 * level),
    "translate_y": lambda images, level: _warp(images, y_shift=0.45 * level),
}
