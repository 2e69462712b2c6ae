"""Fused JPEG decode and crop, with DCT downscaling to the lowest sufficient resolution."""

from functools import partial

import tensorflow as tf

from keras_scaled.data.decode.graph.fields import get_slice, split_at
from keras_scaled.data.decode.graph.orientation import read_orientation
from keras_scaled.data.decode.opening import PIXEL_LIMIT
from keras_scaled.data.decode.pixels import JPEG_ENDINGS

_HEADER_BYTES = 1 << 17  # EXIF and XMP take at most 64 KiB each, and come first.
_RATIOS = (1, 2, 4, 8)


def get_plain_jpeg_sizes(files: tf.Tensor) -> tf.Tensor:
    """Return (height, width) of each complete, unrotated JPEG, and zeros for other files."""
    padded = tf.strings.join([tf.strings.substr(files, 0, 22), b"\0" * 22])
    starts, marker, after = (tf.strings.substr(padded, *x) for x in ((0, 3), (3, 3), (20, 2)))
    tail_starts = tf.maximum(tf.strings.length(files) - 2, 0)
    tails = tf.strings.substr(files, tail_starts, tf.fill(tf.shape(files), 2))
    is_complete = (starts == b"\xff\xd8\xff") & (tails == JPEG_ENDINGS[0])
    # In most files the tables follow the JFIF header directly, so there is no metadata to search.
    is_bare = (marker == b"\xe0\0\x10") & (after == b"\xff\xdb")

    def get_upright_shape(data: tf.Tensor) -> tf.Tensor:
        head = get_slice(data, 0, _HEADER_BYTES)
        is_upright = read_orientation(split_at(head, b"Exif\0\0")[1], head) < 2
        return tf.image.extract_jpeg_shape(data) * tf.cast(is_upright, tf.int32)

    def get_shape(args: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        data, kind = args
        branches = (partial(get_upright_shape, data), partial(tf.image.extract_jpeg_shape, data))
        return tf.switch_case(kind, [lambda: tf.zeros(3, tf.int32), *branches])

    kinds = tf.cast(is_complete, tf.int32) * (1 + tf.cast(is_bare, tf.int32))
    sides = tf.map_fn(get_shape, (files, kinds), fn_output_signature=tf.TensorSpec([3], tf.int32))
    sides = sides[:, :2]
    fits = tf.reduce_prod(tf.cast(sides, tf.int64), 1, keepdims=True) <= PIXEL_LIMIT
    return sides * tf.cast(fits, tf.int32)


def to_crop_windows(sides: tf.Tensor, boxes: tf.Tensor) -> tf.Tensor:
    """Convert normalized boxes to (top, left, height, width) in pixels, at least 1x1."""
    sides = tf.cast(sides, tf.float32)
    first = tf.cast(tf.minimum(boxes[..., :2] * sides, sides - 1), tf.int32)
    last = tf.maximum(tf.cast(tf.round(boxes[..., 2:] * sides), tf.int32), first + 1)
    return tf.concat([first, last - first], -1)


def choose_downscaling(crops: tf.Tensor, min_size: tuple[int, int]) -> tuple[tf.Tensor, tf.Tensor]:
    """Return how many times each image can be halved during decoding, and the scaled windows."""
    factors = tf.reduce_min(crops[:, 2:] // min_size, 1, keepdims=True)
    halvings = tf.reduce_sum(tf.cast(factors >= _RATIOS[1:], tf.int32), 1)
    return halvings, crops // tf.gather(_RATIOS, halvings)[:, None]


def decode_jpeg_window(data: tf.Tensor, halvings: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Decode `window` of a JPEG that is downscaled by `2**halvings`."""
    # Smooth chroma upsampling takes a tenth of the time, and the image is resized anyway.
    options = {"channels": 3, "dct_method": "INTEGER_FAST", "fancy_upscaling": False}
    decode = partial(tf.image.decode_and_crop_jpeg, data, window, **options)
    return tf.switch_case(halvings, [partial(decode, ratio=ratio) for ratio in _RATIOS])
