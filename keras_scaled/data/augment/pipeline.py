"""Batched image augmentation.

All functions are deterministic. Each image has its own row of uniform `noise`, so its augmentation
is independent of the rest of the batch and of sharding.
"""

import math

import numpy as np
import tensorflow as tf

from keras_scaled.data.augment.randaugment import FILL_VALUE, apply_randaugment
from keras_scaled.data.config import Augmentation
from keras_scaled.data.preprocess import prepare
from keras_scaled.data.records import CachedSplit, Split, to_rgb

_CROP_ATTEMPTS = 10
_MAX_RATIO = 4 / 3
# Columns of noise for the crop, the flip and the erased square; then two per RandAugment operation.
_COLUMNS = (2 + 2 * _CROP_ATTEMPTS, 1, 3)


def get_noise_width(augmentation: Augmentation) -> int:
    """Return the number of uniform random values that one image needs."""
    return sum(_COLUMNS) + 2 * augmentation.randaugment


def load_augmented(
    split: Split,
    records: tf.Tensor,
    noise: tf.Tensor,
    augmentation: Augmentation,
    size: tuple[int, int],
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the augmented images of `records`, as uint8 RGB at `size`, and their labels."""
    crop, flip, erase, operations = tf.split(noise, [*_COLUMNS, 2 * augmentation.randaugment], 1)

    def sample_boxes(indices: tf.Tensor, aspects: tf.Tensor) -> tf.Tensor:
        aspects *= size[0] / size[1]
        return sample_crop_boxes(tf.gather(crop, indices), aspects, augmentation.min_area)

    images, labels = split.load(records, sample_boxes if augmentation.crop == "resized" else None)
    if augmentation.crop == "pad":
        images = shift_images(images, crop, augmentation.pad)
    images = prepare(images, size)
    if augmentation.flip:
        images = _flip_images(images, flip[:, 0] < 0.5)
    images = to_rgb(images)
    for index in range(augmentation.randaugment):
        choice, sign = operations[:, 2 * index], operations[:, 2 * index + 1]
        images = apply_randaugment(images, choice, sign, augmentation.magnitude)
    if augmentation.erase:
        images = _apply_cutout(images, erase, augmentation.erase)
    return images, labels


def augment_teacher_features(
    maps: tf.Tensor, split: CachedSplit, records: tf.Tensor, noise: tf.Tensor, config: Augmentation
) -> tf.Tensor:
    """Apply the crop and flip of `load_augmented` to the teacher's feature `maps` of `records`."""
    crop, flip = noise[:, : _COLUMNS[0]], noise[:, _COLUMNS[0]]
    maps, grid = tf.gather(maps, records), np.array(maps.shape[1:3], np.float32)
    if config.crop != "none":
        if config.crop == "resized":
            aspects = tf.gather(split.aspects, records) * (split.size[0] / split.size[1])
            boxes = sample_crop_boxes(crop, aspects, config.min_area)
            start, end = boxes[:, :2], boxes[:, 2:]
        else:
            start = (tf.floor(crop[:, :2] * (2 * config.pad + 1)) - config.pad) / split.size
            end = start + 1
        # `crop_and_resize` samples at the centers of the outer cells, whereas boxes give their
        # edges. Near the image border, those centers fall on the replicated padding.
        padded = tf.pad(maps, [[0, 0], [1, 1], [1, 1], [0, 0]], "SYMMETRIC")
        half = (end - start) / grid / 2
        centers = [(edge * grid + 0.5) / (grid + 1) for edge in (start + half, end - half)]
        boxes, indices = tf.concat(centers, 1), tf.range(tf.size(records))
        maps = tf.image.crop_and_resize(padded, boxes, indices, maps.shape[1:3])
    return _flip_images(maps, flip < 0.5) if config.flip else maps


def sample_crop_boxes(noise: tf.Tensor, aspects: tf.Tensor, min_area: float) -> tf.Tensor:
    """Sample Inception-style random resized crops, as normalized (top, left, bottom, right).

    The first of ten random boxes that fits is used, or else the whole image. `aspects` holds each
    image's aspect ratio (width / height) divided by that of the network's input.
    """
    offset, area, ratio = tf.split(noise, [2, _CROP_ATTEMPTS, _CROP_ATTEMPTS], axis=1)
    area = min_area + (1 - min_area) * area
    ratio = tf.exp((2 * ratio - 1) * math.log(_MAX_RATIO)) / aspects[:, None]
    sides = tf.sqrt(tf.stack([area / ratio, area * ratio], axis=-1))
    sides = tf.pad(sides, [[0, 0], [0, 1], [0, 0]], constant_values=1)
    is_valid = tf.reduce_all(sides <= 1, axis=-1)
    first = tf.reduce_min(tf.where(is_valid, tf.range(_CROP_ATTEMPTS + 1), _CROP_ATTEMPTS), axis=1)
    sides = tf.gather(sides, first, batch_dims=1)
    corner = offset * (1 - sides)
    return tf.concat([corner, tf.minimum(corner + sides, 1)], axis=1)


def shift_images(images: tf.Tensor, noise: tf.Tensor, pad: int) -> tf.Tensor:
    """Translate each image by up to `pad` pixels per axis, using two `noise` values in [0, 1)."""
    shifted = tf.pad(images, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
    offsets = tf.cast(noise[:, :2] * (2 * pad + 1), tf.int32)
    for axis in (1, 2):
        indices = offsets[:, axis - 1, None] + tf.range(images.shape[axis])
        shifted = tf.gather(shifted, indices, axis=axis, batch_dims=1)
    return tf.ensure_shape(shifted, images.shape)


def _flip_images(images: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Flip horizontally the images that `mask` selects."""
    # Reversal copies pixel by pixel, so only the selected images are reversed.
    indices = tf.where(mask)
    flipped = tf.reverse(tf.gather_nd(images, indices), [2])
    return tf.tensor_scatter_nd_update(images, indices, flipped)


def _apply_cutout(images: tf.Tensor, noise: tf.Tensor, probability: float) -> tf.Tensor:
    """Erase a random square of half the short side, which may extend past the border (Cutout)."""
    side = min(images.shape[1:3]) // 2

    def create_mask(axis: int) -> tf.Tensor:
        start = tf.cast(noise[:, axis, None] * images.shape[axis], tf.int32) - side // 2
        indices = tf.range(images.shape[axis])
        return (start <= indices) & (indices < start + side)

    rows = create_mask(1) & (noise[:, :1] < probability)
    square = rows[:, :, None, None] & create_mask(2)[:, None, :, None]
    return tf.where(square, tf.constant(FILL_VALUE, tf.uint8), images)
