"""Binary parsing with TensorFlow string ops. Bytes past the end of a file read as zeros."""

import tensorflow as tf


def get_size(data: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.strings.length(data), tf.int64)


def get_slice(data: tf.Tensor, start: tf.Tensor | int, count: tf.Tensor | int = -1) -> tf.Tensor:
    """Return `count` bytes from offset `start`, or all remaining bytes by default."""
    return tf.strings.substr(data, tf.minimum(get_size(data), start), tf.cast(count, tf.int64))


def read_bytes(data: tf.Tensor, start: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
    """Return `count` bytes from offset `start` as int64 values."""
    length = count if isinstance(count, int) else tf.cast(count, tf.int32)
    return tf.cast(
        tf.io.decode_raw(get_slice(data, start, count), tf.uint8, True, length), tf.int64
    )


def to_uint(digits: tf.Tensor, little_endian: tf.Tensor | bool) -> tf.Tensor:
    """Return the unsigned integers whose bytes lie along the last axis."""
    weights = tf.constant([256**index for index in range(digits.shape[-1])], tf.int64)
    if little_endian is not True:
        weights = tf.where(little_endian, weights, tf.reverse(weights, [0]))
    return tf.reduce_sum(digits * weights, -1)


def split_at(data: tf.Tensor, marker: bytes) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the bytes before and after the first `marker`, or (`data`, "") without one."""
    pieces = tf.raw_ops.StringSplitV2(input=[data], sep=marker, maxsplit=1).values
    return pieces[0], tf.strings.reduce_join(pieces[1:])


def contains(data: tf.Tensor, marker: bytes) -> tf.Tensor:
    return get_size(split_at(data, marker)[0]) < get_size(data)
