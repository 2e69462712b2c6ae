"""The TensorFlow implementation of `decode.jpeg.summarize_scans`."""

import tensorflow as tf

from keras_scaled.data.decode import jpeg
from keras_scaled.data.decode.graph.fields import get_size, read_bytes


def summarize_scans(
    data: tf.Tensor, frame_offset: tf.Tensor, scan_offset: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return whether the scans cover every coefficient, and the offset of the last scan's data.

    Args:
        data: the content of a JPEG file.
        frame_offset: the offset of its frame header.
        scan_offset: the offset of its first scan header.
    """
    frame = read_bytes(data, frame_offset, 10)
    progressive = frame[1] == jpeg.PROGRESSIVE_FRAME
    first_scan = read_bytes(data, scan_offset, 5)

    def parse_all_scans() -> tuple[tf.Tensor, tf.Tensor]:
        content = tf.io.decode_raw(data, tf.uint8)
        candidates = tf.where(content[:-1] == 0xFF)[:, 0]
        codes = tf.cast(tf.gather(content, candidates + 1), tf.int32)
        is_marker = (codes >= 0xC0) & (codes <= 0xCF) | (codes >= 0xD9) & (codes <= 0xFE)
        marker_offsets = tf.concat([candidates[is_marker], [get_size(data)]], 0)

        def find_marker(offset: tf.Tensor) -> tf.Tensor:
            index = tf.searchsorted(marker_offsets, [tf.minimum(offset, get_size(data))])[0]
            return marker_offsets[index]

        def has_segment(offset: tf.Tensor, missing_count: tf.Tensor) -> tf.Tensor:
            marker = read_bytes(data, find_marker(offset), 2)[1]
            return (missing_count > 0) & (marker != 0) & (marker != jpeg.END_OF_IMAGE)

        def parse_segment(offset: tf.Tensor, missing_count: tf.Tensor) -> tuple[tf.Tensor, ...]:
            start = find_marker(offset)
            _, marker, high, low, component_count = tf.unstack(read_bytes(data, start, 5))
            end = start + 2 + 256 * high + low
            first, last, approximation = tf.unstack(read_bytes(data, end - 3, 3))
            final_count = tf.where(approximation % 16 == 0, last - first + 1, 0)
            scan_count = tf.where(progressive, final_count, jpeg.COEFFICIENTS_PER_BLOCK)
            is_scan = (marker == jpeg.START_OF_SCAN) & (end <= get_size(data))
            return end, missing_count - tf.where(is_scan, component_count * scan_count, 0)

        initial = (scan_offset, frame[9] * jpeg.COEFFICIENTS_PER_BLOCK)
        data_start, missing_count = tf.while_loop(has_segment, parse_segment, initial)
        return missing_count <= 0, data_start

    return tf.cond(
        progressive | (first_scan[4] < frame[9]),
        parse_all_scans,
        lambda: (tf.constant(True), scan_offset + 2 + 256 * first_scan[2] + first_scan[3]),
    )
