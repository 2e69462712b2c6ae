"""Decode image bytes to the same pixels as `read_image`, with standard TensorFlow ops.

A graph cannot catch a decoder's error to report which image caused it. Each header is therefore
validated first, which also rejects an oversized image before memory is allocated for it.
"""

from collections.abc import Callable
from functools import partial

import tensorflow as tf

from keras_scaled.data.decode import jpeg
from keras_scaled.data.decode.graph.fields import (
    contains,
    get_size,
    get_slice,
    read_bytes,
    split_at,
    to_uint,
)
from keras_scaled.data.decode.graph.jpeg import summarize_scans
from keras_scaled.data.decode.graph.orientation import apply_orientation
from keras_scaled.data.decode.graph.pixel_range import convert_8_bit, convert_16_bit
from keras_scaled.data.decode.opening import PIXEL_LIMIT
from keras_scaled.data.decode.parallel_decode import decode_jpeg_exact
from keras_scaled.data.decode.pixel_range import PixelRanges
from keras_scaled.data.decode.pixels import JPEG_ENDINGS

_FORMATS = "JPEG, PNG, WebP, BMP or GIF"
_JPEG_SAMPLES = 2**29  # TensorFlow's own limit on height * width * channels
_PNG = b"\x89PNG\r\n\x1a\n"
_DAMAGED = "is damaged or cut short"
_MAX_SEGMENTS = 4096  # No real header has this many segments.

# check(data, height, width, is_valid, *rules) validates a header and returns `data`.
_Check = Callable[..., tf.Tensor]
_Require = Callable[[tf.Tensor, tf.Tensor, str], tf.Tensor]  # asserts one condition
_Decoded = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # RGB or RGBA pixels, EXIF, text holding XMP


def assert_condition(data: tf.Tensor, condition: tf.Tensor, *message: tf.Tensor | str) -> tf.Tensor:
    """Return `data`, with a control dependency on an assertion of `condition`."""
    with tf.control_dependencies([tf.Assert(condition, [tf.strings.join(message)])]):
        return tf.identity(data)


def decode_image(
    data: tf.Tensor, index: tf.Tensor, pixel_ranges: PixelRanges, check_last_refinement: bool = True
) -> tf.Tensor:
    """Decode to upright uint8 RGB or RGBA. The string `index` identifies the image in errors.

    `check_last_refinement` decodes a progressive JPEG twice, to detect truncation within its last
    scan. libjpeg then logs "extraneous bytes" for a complete file.
    """

    def ensure(data: tf.Tensor, condition: tf.Tensor, message: str) -> tf.Tensor:
        return assert_condition(data, condition, "Image ", index, f" {message}.")

    def check(
        data: tf.Tensor,
        height: tf.Tensor,
        width: tf.Tensor,
        is_valid: tf.Tensor,
        *rules: tuple[tf.Tensor, str],
    ) -> tf.Tensor:
        pixels = tf.cast(height, tf.float64) * tf.cast(width, tf.float64)
        limit = f"is above the limit of {PIXEL_LIMIT // 10**6} megapixels; scale it down"
        damaged = (is_valid & (pixels > 0), _DAMAGED)
        for condition, message in ((pixels <= PIXEL_LIMIT, limit), *rules, damaged):
            data = ensure(data, condition, message)
        return data

    readers: dict[bytes, Callable[..., _Decoded]] = {
        b"\xff\xd8\xff": partial(
            _decode_jpeg,
            ensure=ensure,
            accept_truncated=pixel_ranges.literal,
            check_last_refinement=check_last_refinement,
        ),
        _PNG: partial(_decode_png, ensure=ensure, pixel_ranges=pixel_ranges),
        b"GIF8": _decode_gif,
        b"BM": _decode_bmp,
    }
    magics = [*readers, b"II*\0", b"MM\0*"]
    matches = tf.strings.substr(data, [0] * len(magics), list(map(len, magics))) == magics
    tiff_error = f"is a TIFF, which TensorFlow cannot decode; send it as {_FORMATS}"
    data = ensure(data, ~tf.reduce_any(matches[-2:]), tiff_error)
    is_webp = (get_slice(data, 0, 4) == b"RIFF") & (get_slice(data, 8, 4) == b"WEBP")
    matches = tf.concat([matches[:-2], [is_webp]], 0)
    data = ensure(data, tf.reduce_any(matches), f"is not a {_FORMATS} file")
    branches = [partial(reader, data, check) for reader in (*readers.values(), _decode_webp)]
    choice = tf.argmax(tf.cast(matches, tf.int32), output_type=tf.int32)
    image, exif, xmp = tf.switch_case(choice, branches)
    image = tf.ensure_shape(image, (None, None, None))
    image = tf.cond(_is_16_bit(data), lambda: image, lambda: convert_8_bit(image, pixel_ranges))
    return apply_orientation(image, exif, xmp)


def _decode_jpeg(
    data: tf.Tensor,
    check: _Check,
    ensure: _Require,
    accept_truncated: bool,
    check_last_refinement: bool,
) -> _Decoded:
    """Decode a JPEG, and reject truncated data unless `accept_truncated`."""

    # Parse segment by segment: a search would match the markers of an embedded thumbnail.
    def advance(offset: tf.Tensor, frame: tf.Tensor, exif: tf.Tensor) -> tuple[tf.Tensor, ...]:
        lead, marker, high, low = tf.unstack(read_bytes(data, offset, 4))
        segment = (lead == 0xFF) & (marker >= 0xC0) & (marker < 0xFF)
        is_frame = segment & (marker < 0xC3) | segment & (marker >= 0xC9) & (marker < 0xCB)
        is_exif = (marker == 0xE1) & (get_slice(data, offset + 4, 6) == b"Exif\0\0") & (exif == b"")
        length = 256 * high + low
        return (
            offset + tf.where(segment, length + 2, 1),
            tf.where(is_frame, offset, frame),
            tf.where(is_exif, get_slice(data, offset + 10, length - 8), exif),
        )

    scan, frame, exif = tf.while_loop(
        lambda offset, *_: (offset < get_size(data)) & (get_slice(data, offset, 2) != b"\xff\xda"),
        advance,
        (tf.constant(2, tf.int64), get_size(data), tf.constant(b"")),
        maximum_iterations=_MAX_SEGMENTS,
    )
    fields = read_bytes(data, frame + 5, 5)
    height, width = to_uint(fields[:2], False), to_uint(fields[2:4], False)
    is_valid = get_slice(data, scan, 2) == b"\xff\xda"
    complete, data_start = (True, scan) if accept_truncated else summarize_scans(data, frame, scan)
    fits = height * width * fields[4] < _JPEG_SAMPLES
    megapixels = _JPEG_SAMPLES // 3 // 10**6
    message = f"is above the limit of {megapixels} megapixels for JPEG; scale it down"
    data = check(data, height, width, is_valid & complete, (fits, message))

    def decode_unterminated() -> tf.Tensor:
        body = get_slice(
            data,
            0,
            get_size(data) - tf.cast(get_slice(data, get_size(data) - 1) == b"\xff", tf.int64),
        )
        first, second = (
            decode_jpeg_exact(tf.strings.join([body, ending])) for ending in JPEG_ENDINGS
        )
        return ensure(first, tf.reduce_all(first == second), _DAMAGED)

    scan_data = split_at(get_slice(data, data_start), JPEG_ENDINGS[0])[0]
    data_end = data_start + get_size(scan_data)

    def decode_terminated() -> tf.Tensor:
        """Decode a file that has an end marker, and apply `check_jpeg_complete`."""
        pixels = decode_jpeg_exact(data)
        if accept_truncated:
            return pixels

        def compare_with_noise() -> tf.Tensor:
            # The zero keeps a preceding 0xFF fill byte from forming a marker with the noise.
            padded = tf.strings.join([get_slice(data, 0, data_end), b"\0", JPEG_ENDINGS[1]])
            return ensure(pixels, tf.reduce_all(pixels == decode_jpeg_exact(padded)), _DAMAGED)

        frame_marker = read_bytes(data, frame + 1, 1)[0]
        filled = tf.reduce_all(pixels[-1, -1] == jpeg.FILL_VALUE) | (fields[4] == 4)
        sequential = tf.reduce_any(frame_marker == jpeg.SEQUENTIAL_FRAMES)
        progressive = frame_marker == jpeg.PROGRESSIVE_FRAME
        suspect = (progressive & check_last_refinement) | (sequential & filled)
        return tf.cond(suspect, compare_with_noise, lambda: pixels)

    image = tf.cond(data_end < get_size(data), decode_terminated, decode_unterminated)
    return image, exif, get_slice(data, 0, scan)


def _is_16_bit(data: tf.Tensor) -> tf.Tensor:
    """Return whether `data` is a 16-bit PNG. No other supported format has 16-bit samples."""
    return (get_slice(data, 0, len(_PNG)) == _PNG) & (get_slice(data, 24, 1) == b"\x10")


def _decode_png(
    data: tf.Tensor, check: _Check, ensure: _Require, pixel_ranges: PixelRanges
) -> _Decoded:
    """Decode a PNG. 16-bit samples are converted to 8 bits with `pixel_ranges`."""
    head = read_bytes(data, 16, 10)
    is_valid = (get_slice(data, 12, 4) == b"IHDR") & contains(data, b"\0\0\0\0IEND")
    data = check(data, to_uint(head[4:8], False), to_uint(head[:4], False), is_valid)
    # Asked for an alpha channel that the file lacks, TensorFlow fills it wrongly below 8 bits.
    alpha = (head[9] >= 4) | contains(split_at(data, b"IDAT")[0], b"tRNS")

    def decode_samples(dtype: tf.DType = tf.uint8) -> tf.Tensor:
        return tf.cond(alpha, *(partial(tf.io.decode_png, data, count, dtype) for count in (4, 3)))

    def decode_16_bit() -> tf.Tensor:
        message = "has brighter or darker samples than the range that the model was trained on"
        return ensure(*convert_16_bit(decode_samples(tf.uint16), pixel_ranges), message)

    image = tf.cond(_is_16_bit(data) & pixel_ranges.deep_color, decode_16_bit, decode_samples)
    return image, split_at(data, b"eXIf")[1], data


def _decode_webp(data: tf.Tensor, check: _Check) -> _Decoded:
    """Decode the first frame of a lossy, lossless or extended WebP."""
    head, kind = read_bytes(data, 0, 30), get_slice(data, 12, 4)
    packed = to_uint(head[21:25], True)
    sides = tf.stack(
        [
            to_uint(tf.reshape(head[26:], [2, 2]), True) % 2**14,
            tf.stack([packed, packed // 2**14]) % 2**14 + 1,
            to_uint(tf.reshape(head[24:], [2, 3]), True) + 1,
        ]
    )
    one_hot = tf.cast(kind == [[b"VP8 "], [b"VP8L"], [b"VP8X"]], tf.int64)
    width, height = tf.unstack(tf.reduce_sum(sides * one_hot, 0))
    unsupported = "is a WebP, which needs TensorFlow 2.20; send it as PNG"
    supported = hasattr(tf.io, "decode_webp"), unsupported
    data = check(data, height, width, to_uint(head[4:8], True) + 8 <= get_size(data), supported)
    exif = get_slice(split_at(data, b"EXIF")[1], 4)
    exif = tf.where(get_slice(exif, 0, 6) == b"Exif\0\0", get_slice(exif, 6), exif)
    return _decode_frame(data), exif, data


def _decode_bmp(data: tf.Tensor, check: _Check) -> _Decoded:
    """Decode an uncompressed BMP with 8, 24 or 32 bits per pixel."""
    words = to_uint(tf.reshape(read_bytes(data, 10, 60), [15, 4]), True)
    start, header, width, height, planes_and_bits, method = tf.unstack(words[:6])
    height = tf.minimum(height, 2**32 - height)  # Negative when the top row comes first.
    bits = planes_and_bits // 2**16
    masked = (method == 3) & (bits == 32) & tf.reduce_all(words[11:14] == [0xFF0000, 0xFF00, 0xFF])
    plain = (method == 0) & ((bits == 8) | (bits == 24) | (bits == 32))
    end = start + height * ((width * bits + 31) // 32 * 4)
    supported = (header >= 40) & (plain | masked)
    message = "is damaged, or a kind of BMP that TensorFlow cannot decode; send it as PNG"
    data = check(data, height, width, end <= get_size(data), (supported, message))
    image = _decode_frame(get_slice(data, 0, end))
    # TensorFlow returns the palette's indices, and takes an unused fourth byte for alpha.
    palette = tf.cast(tf.reshape(read_bytes(data, 14 + header, 1024), [256, 4])[:, 2::-1], tf.uint8)
    channels = tf.where(masked & (header >= 56) & (words[14] > 0), 4, 3)
    image = tf.cond(
        bits == 8,
        lambda: tf.gather(palette, tf.cast(image[..., 0], tf.int32)),
        lambda: image[..., :channels],
    )
    return image, tf.constant(b""), tf.constant(b"")


def _decode_gif(data: tf.Tensor, check: _Check) -> _Decoded:
    """Decode the first frame of a GIF, with alpha if it has a transparent color."""

    # An extension is two bytes, then blocks that start with their length, then a zero.
    def advance(offset: tf.Tensor, inside: tf.Tensor, control: tf.Tensor) -> tuple[tf.Tensor, ...]:
        length = read_bytes(data, offset, 1)[0]
        control = tf.where(~inside & (get_slice(data, offset, 2) == b"!\xf9"), offset + 3, control)
        return offset + tf.where(inside, length + 1, 2), ~inside | (length > 0), control

    head = read_bytes(data, 6, 5)
    color_count = head[4] // 128 * 2 ** (head[4] % 8 + 1)
    frame, _, control = tf.while_loop(
        lambda offset, inside, _: inside | (get_slice(data, offset, 1) == b"!"),
        advance,
        (13 + 3 * color_count, False, get_size(data)),
        maximum_iterations=_MAX_SEGMENTS,
    )
    fields = read_bytes(data, frame + 5, 5)
    sides = to_uint(tf.reshape(tf.stack([head[:4], fields[:4]]), [2, 2, 2]), True)
    width, height = tf.unstack(tf.reduce_max(sides, 0))
    tail = get_slice(data, tf.maximum(frame, get_size(data) - 256))
    is_valid = (get_slice(data, frame, 1) == b",") & contains(tail, b"\0;")
    data = check(data, height, width, is_valid)

    def decode_with_color(color: bytes) -> tf.Tensor:
        entry = tf.where(fields[4] >= 128, frame + 10, 13) + 3 * transparent
        opaque = tf.strings.join([get_slice(data, 0, control), b"\0", get_slice(data, control + 1)])
        patched = tf.strings.join(
            [get_slice(opaque, 0, entry), color, get_slice(opaque, entry + 3)]
        )
        return _decode_frame(patched)

    def decode_rgba() -> tf.Tensor:
        """Recover the alpha that TensorFlow drops, by decoding with two palette colors."""
        black, white = decode_with_color(b"\0\0\0"), decode_with_color(b"\xff\xff\xff")
        return tf.concat([black, tf.cast(black == white, tf.uint8)[..., :1] * 255], -1)

    flags, _, _, transparent = tf.unstack(read_bytes(data, control, 4))
    color_count = tf.where(fields[4] >= 128, 2 ** (fields[4] % 8 + 1), color_count)
    has_alpha = (flags % 2 == 1) & (transparent < color_count)
    image = tf.cond(has_alpha, decode_rgba, lambda: _decode_frame(data))
    return image, tf.constant(b""), tf.constant(b"")


def _decode_frame(data: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_image(data, channels=0, expand_animations=False)
