"""The TensorFlow implementation of `PixelRanges.convert`, for one RGB or RGBA image."""

import tensorflow as tf

from keras_scaled.data.decode import narrow_range, pixel_range
from keras_scaled.data.decode.pixel_range import PixelRanges
from keras_scaled.data.preprocess import to_uint8


def convert_16_bit(image: tf.Tensor, ranges: PixelRanges) -> tuple[tf.Tensor, tf.Tensor]:
    """Convert uint16 samples to uint8, and also return whether they are in the accepted range."""
    samples = tf.cast(image, tf.float32)
    color, alpha = samples[..., :3], samples[..., 3:]
    count = tf.size(color)
    outliers = tf.minimum(3 * (1 + count // 3 // pixel_range.PIXELS_PER_OUTLIER), (count - 1) // 2)
    peak, top = (tf.math.top_k(tf.reshape(color, [-1]), outliers + 1).values[i] for i in (0, -1))
    nonzero_low = _find_low(tf.where(color == 0, top, color), outliers)
    unsaturated = tf.where(color == narrow_range.SATURATED_VALUE, 0.0, color)
    unsaturated_top = -_find_low(-unsaturated, outliers)
    in_range = tf.constant(True)
    if ranges.whole:
        black, white = ranges.whole
        minimum, maximum = pixel_range.get_accepted_range(ranges.whole)
        if pixel_range.is_fitted(ranges.whole):
            nonzero_low = top = _compute_percentile(color, 50, narrow_range.SATURATED_VALUE)
        in_range = ((nonzero_low == 0) | (nonzero_low >= minimum)) & (top <= maximum)
    else:
        stretched = tf.reduce_all(color % 257 == 0)
        top_white = _get_white(top)
        black, white = 0, tf.where(4 * top > top_white, top_white, _get_white(peak))
        white = tf.where(stretched, 65535.0, white)
        if ranges == pixel_range.UNSET_RANGES:
            saturated = top == narrow_range.SATURATED_VALUE
            top = tf.where(saturated, unsaturated_top, tf.where(white > top_white, peak, top))
            is_deep = ~stretched & ~saturated & (white > 255)
            width = tf.where(nonzero_low > 0, top - nonzero_low, 0.0)
            narrow = narrow_range.is_narrow(nonzero_low, width, white, is_deep)
            margin = tf.where(_find_low(color, outliers) == 0, narrow_range.NO_DATA_MARGIN, 0.0)
            black = tf.where(narrow, tf.maximum(nonzero_low - margin * width, 0.0), 0.0)
            white = tf.where(narrow, top, white)
    scaled = [_rescale(color, black, white), _rescale(alpha, 0, _get_white(tf.reduce_max(alpha)))]
    return tf.concat(scaled, -1), ranges.stated | in_range


def convert_8_bit(image: tf.Tensor, ranges: PixelRanges) -> tf.Tensor:
    """Rescale uint8 samples to 0-255 if the dataset has a narrower 8-bit range."""
    if ranges.byte is None or ranges.byte == (0, 255):
        return image
    color, alpha = image[..., :3], image[..., 3:]
    scaled = tf.concat([_rescale(tf.cast(color, tf.float32), *ranges.byte), alpha], -1)
    samples = tf.cast(color, tf.float32)
    if pixel_range.is_fitted(ranges.byte):
        top = _compute_percentile(samples, 95, pixel_range.WHITE)
    else:
        top = tf.reduce_max(samples)
    full_range = top >= 2 * ranges.byte[1]
    return scaled if ranges.stated else tf.where(full_range, image, scaled)


def composite_alpha(image: tf.Tensor, ranges: PixelRanges) -> tf.Tensor:
    """Return RGB, with any alpha channel composited over the background."""

    def blend() -> tf.Tensor:
        color, alpha = tf.split(tf.cast(image, tf.float32), [3, 1], -1)
        max_alpha = tf.reduce_max(alpha)
        is_mask = max_alpha > (0 if ranges.literal else tf.reduce_min(alpha))
        alpha = tf.where(is_mask, alpha * (255 / _get_white(max_alpha)), 255.0)
        background = ranges.background
        if background is None:
            mean = tf.reduce_sum(color * alpha) / (3 * tf.reduce_sum(alpha))
            is_light = mean >= pixel_range.WHITE - pixel_range.MIN_CONTRAST
            background = tf.where(is_light, float(pixel_range.BLACK), float(pixel_range.WHITE))
        integers = (tf.cast(x, tf.int32) for x in (color, alpha, background))
        return tf.cast(pixel_range.alpha_blend(*integers), tf.uint8)

    rgb = tf.cond(tf.shape(image)[2] == 4, blend, lambda: image)
    return tf.ensure_shape(rgb, (None, None, 3))


def _compute_percentile(image: tf.Tensor, percent: int, saturated_value: int) -> tf.Tensor:
    """Return one of `narrow_range.compute_percentiles` for a float image."""
    steps = tf.maximum(tf.shape(image)[:2] // narrow_range.GRID_SIZE, 1)
    samples = tf.reshape(tf.reduce_max(image[:: steps[0], :: steps[1]], -1), [-1])
    valid = tf.sort(samples[(samples != 0) & (samples != saturated_value)])
    return tf.concat([valid, [0.0]], 0)[tf.size(valid) * percent // 100]


def _find_low(samples: tf.Tensor, outlier_count: tf.Tensor) -> tf.Tensor:
    """Return the lowest sample after `outlier_count` lower ones."""
    return -tf.math.top_k(-tf.reshape(samples, [-1]), outlier_count + 1).values[-1]


def _rescale(samples: tf.Tensor, black: tf.Tensor | float, white: tf.Tensor | float) -> tf.Tensor:
    return to_uint8(tf.round((samples - black) * (255 / (white - black))))


def _get_white(top: tf.Tensor) -> tf.Tensor:
    whites = tf.constant(pixel_range.NOMINAL_WHITES, tf.float32)
    return tf.reduce_min(tf.where(top <= whites, whites, whites[-1]))
