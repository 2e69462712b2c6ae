"""Apply the EXIF or XMP orientation inside a graph."""

import tensorflow as tf

from keras_scaled.data.decode.graph.fields import get_slice, read_bytes, split_at, to_uint

_TAG, _SHORT, _LONG = 0x0112, 3, 4


def read_orientation(exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    """Return the orientation code from `exif` (a TIFF block), or else from `xmp`, like Pillow."""
    return tf.concat([_parse_exif(exif), _parse_xmp(xmp)], 0)[0]


def apply_orientation(image: tf.Tensor, exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    """Transpose and flip `image` according to its orientation metadata."""
    code = read_orientation(exif, xmp)

    def is_one_of(*orientations: int) -> tf.Tensor:
        return tf.reduce_any(code == tf.constant(orientations, tf.int64))

    # Both ops forward the input without a copy when they are the identity.
    image = tf.transpose(image, tf.where(is_one_of(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    flips = tf.stack([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])
    return tf.reverse(image, tf.where(flips)[:, 0])


def _parse_exif(exif: tf.Tensor) -> tf.Tensor:
    """Return the orientation values in the first IFD, or none if the block is malformed."""
    little = get_slice(exif, 0, 4) == b"II*\0"
    is_valid = little | (get_slice(exif, 0, 4) == b"MM\0*")
    directory = to_uint(read_bytes(exif, 4, 4), little)
    count = to_uint(read_bytes(exif, directory, 2), little) * tf.cast(is_valid, tf.int64)
    table = get_slice(exif, directory + 2, 12 * count)
    entries = tf.reshape(read_bytes(table, 0, 12 * count + 12), [-1, 12])
    tag, kind, short = (to_uint(entries[:, i : i + 2], little) for i in (0, 2, 8))
    value = tf.where(kind == _SHORT, short, to_uint(entries[:, 8:], little))
    return tf.gather(value, tf.where((tag == _TAG) & ((kind == _SHORT) | (kind == _LONG)))[:, 0])


def _parse_xmp(xmp: tf.Tensor) -> tf.Tensor:
    """Parse `tiff:Orientation="6"` or `<tiff:Orientation>6`. The result is negative if absent."""
    text = read_bytes(split_at(xmp, b"tiff:Orientation")[1], 0, 3)
    return tf.where(text[:1] == ord(">"), text[1:2], text[2:]) - ord("0")
