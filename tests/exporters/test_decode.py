import struct
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.data.preprocess import prepare
from keras_scaled.exporters.decode import decode_request

SIZE = (21, 30)
RGBA = np.random.default_rng(0).integers(0, 256, (*SIZE, 4), np.uint8)
RGB = RGBA[..., :3].copy()
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF"]


def build_decoder(shape, crop=None, ranges=UNSET_RANGES):
    config = DataConfig(shape[:2], crop, ranges)
    function = tf.function(lambda files: decode_request(files, shape[2], config), autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec([None], tf.string))
    return lambda *files: concrete(tf.constant(files, tf.string)).numpy()


@pytest.fixture(scope="module")
def decode():
    return build_decoder((*SIZE, 3))


def expect_support(format):
    """Return a context that expects an error for WebP before TensorFlow 2.20."""
    if format != "WEBP" or hasattr(tf.io, "decode_webp"):
        return nullcontext()
    return pytest.raises(tf.errors.InvalidArgumentError, match="WebP, which needs TensorFlow")


def exif(orientation, order="<"):
    start = b"II*\0" if order == "<" else b"MM\0*"
    entries = (0x0100, 3, 1, 8, 0, 0x0112, 3, 1, orientation, 0)
    return b"Exif\0\0" + start + struct.pack(f"{order}IH{2 * 'HHIHH'}I", 8, 2, *entries, 0)


@pytest.mark.parametrize(
    ("format", "mode", "options", "tolerance"),
    [
        ("JPEG", "RGB", {}, 0),
        ("JPEG", "RGB", {"progressive": True, "icc_profile": bytes(200_000)}, 0),
        ("JPEG", "L", {}, 0),
        ("JPEG", "CMYK", {}, 1),
        *[("PNG", mode, {}, 0) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
        ("PNG", "P", {"transparency": 3, "bits": 4}, 0),
        ("PNG", "L", {"transparency": 128}, 0),
        ("PNG", "RGB", {"transparency": tuple(RGB[0, 0].tolist())}, 0),
        ("PNG", "I;16", {}, 1),
        *[("WEBP", m, {"lossless": on}, 0) for m in ("RGB", "RGBA") for on in (False, True)],
        ("WEBP", "RGB", {"save_all": True, "append_images": [Image.fromarray(~RGB)]}, 0),
        *[("BMP", mode, {}, 0) for mode in ("RGB", "RGBA", "L", "P")],
        ("GIF", "P", {}, 0),
        ("GIF", "P", {"transparency": 3, "comment": "!" * 600, "interlace": True}, 0),
        ("GIF", "RGB", {"save_all": True, "append_images": [Image.fromarray(~RGB)], "loop": 0}, 0),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_pixels_match_training_decoder(decode, encode, format, mode, options, tolerance):
    image = Image.fromarray(RGBA if "A" in mode else RGB)
    if mode == "I;16":
        image = Image.fromarray(RGBA.view(np.uint16)[..., 0])
    file = encode(image.quantize(16) if mode == "P" else image.convert(mode), format, **options)
    with expect_support(format):
        np.testing.assert_allclose(decode(file)[0], read_image(file), atol=tolerance)


def make_unusual_files(encode):
    mask = np.uint8(RGBA[..., 3:] > 128)
    white = np.concatenate([np.full_like(RGB, 250), 255 * mask], 2)
    hot = RGB * np.uint16(4)
    hot[0, 0] = 65535
    deep = [RGB * np.uint16(16), hot, RGB[..., :1].astype(np.uint16), RGB // 30 * np.uint16(257)]
    deep.append(np.concatenate([deep[0], mask * np.uint16(65535)], 2))
    deep.append(np.concatenate([deep[0], np.full_like(mask, 30_000, np.uint16)], 2))
    return [
        encode(np.concatenate([RGB, np.full_like(mask, 128)], 2), "PNG"),
        *(encode(RGB // divisor, "PNG") for divisor in (8, 13, 17)),
        *(tf.io.encode_png(samples).numpy() for samples in deep),
        *(encode(white, format) for format in ("PNG", "GIF")),
        *(encode(np.concatenate([RGB, alpha], 2), "PNG") for alpha in (mask, 0 * mask)),
        encode(mask[..., 0], "PNG"),
        *(encode(RGB, "JPEG")[:-byte_count] for byte_count in (1, 2)),
    ]


@pytest.mark.parametrize(
    "ranges",
    [
        UNSET_RANGES,
        PixelRanges((0, 15), background=255),
        PixelRanges(background=255, literal=True),
        PixelRanges((0, 1), (0, 4095), background=128),
        PixelRanges((10, 200), (100, 900), background=0, stated=True),
    ],
)
def test_pixel_ranges_match_training_decoder(encode, ranges):
    files, decode = make_unusual_files(encode), build_decoder((*SIZE, 3), ranges=ranges)
    np.testing.assert_array_equal(decode(*files), [read_image(file, ranges) for file in files])
    if ranges.whole and not ranges.stated:
        too_bright = tf.io.encode_png(RGB * np.uint16(200)).numpy()
        with pytest.raises(tf.errors.InvalidArgumentError, match="Image 0 has brighter"):
            decode(too_bright)
        with pytest.raises(ValueError, match="outside the range of 0 to 4095"):
            read_image(too_bright, ranges)


@pytest.mark.parametrize("ranges", [UNSET_RANGES, PixelRanges(whole=(30_000, 30_255))])
def test_narrow_pixel_ranges_match_training_decoder(ranges):
    samples = RGB + np.uint16(30_000)
    with_missing_data = samples * (RGBA[..., 3:] > 50)
    with_hot_pixels = np.where(RGBA[..., 3:] > 250, 65535, samples)
    variants = (samples, samples - 100, samples + 100, 0 * samples)
    variants += (with_missing_data, with_hot_pixels)
    files = [tf.io.encode_png(variant).numpy() for variant in variants]
    decode = build_decoder((*SIZE, 3), ranges=ranges)
    np.testing.assert_array_equal(decode(*files), [read_image(file, ranges) for file in files])
    np.testing.assert_allclose(decode(files[0])[0], RGB, atol=1)
    if ranges.whole:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Image 0 has brighter or darker"):
            decode(tf.io.encode_png(samples - 1000).numpy())


def test_mixed_sizes_match_validation_preprocessing(encode):
    files = [encode(RGB, "JPEG", exif=exif(6)), encode(RGBA[:9, :5], "PNG"), encode(RGB[:1], "BMP")]
    expected = [prepare(read_image(file), (8, 12), 0.8) for file in files]
    np.testing.assert_array_equal(build_decoder((8, 12, 3), 0.8)(*files), expected)


def test_grayscale_and_rgba_inputs(encode):
    gray = build_decoder((*SIZE, 1))(encode(RGB[..., 0], "PNG"), encode(RGB, "PNG"))[..., 0]
    np.testing.assert_array_equal(gray[0], RGB[..., 0])
    np.testing.assert_allclose(gray[1], Image.fromarray(RGB).convert("L"), atol=1)
    rgba = build_decoder((*SIZE, 4))(encode(RGBA, "PNG"), encode(RGB, "PNG"))
    np.testing.assert_array_equal(rgba, [RGBA, Image.fromarray(RGB).convert("RGBA")])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("order", "<>")
def test_all_exif_orientations_are_applied(decode, encode, format, order):
    files = [encode(RGB, format, exif=exif(value, order)) for value in range(1, 9)]
    with expect_support(format):
        actual = decode(*files)
        np.testing.assert_array_equal(actual, [prepare(read_image(x), SIZE) for x in files])
        assert len(np.unique(actual, axis=0)) == 8


@pytest.mark.parametrize("xmp", [b'tiff:Orientation="3"', b"<tiff:Orientation>3<"])
def test_exif_orientation_overrides_xmp(decode, encode, xmp):
    plain, rotated, overridden = decode(
        encode(RGB, "JPEG"),
        encode(RGB, "JPEG", xmp=xmp),
        encode(RGB, "JPEG", xmp=xmp, exif=exif(1)),
    )
    np.testing.assert_array_equal(rotated, plain[::-1, ::-1])
    np.testing.assert_array_equal(overridden, plain)


@pytest.mark.parametrize(
    "block",
    [exif(0), exif(9), exif(6)[:9], exif(6)[:30], exif(6).replace(b"II", b"XX"), b"Exif\0\0"]
    + [exif(6).replace(b"*\0\x08\0\0\0", b"*\0" + offset) for offset in (b"\xff" * 4, b"d\0\0\0")],
)
def test_malformed_exif_is_ignored(decode, encode, block):
    np.testing.assert_array_equal(*decode(encode(RGB, "JPEG", exif=block), encode(RGB, "JPEG")))


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(6, 43), st.binary(max_size=6))
def test_fuzzed_exif_does_not_fail(decode, encode, offset, garbage):
    block = exif(6)[:offset] + garbage + exif(6)[offset + len(garbage) :]
    assert decode(encode(RGB, "JPEG", exif=block)).shape == (1, *SIZE, 3)


def get_error(decode, encode, file):
    valid = encode(RGB, "PNG")
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        decode(valid, valid, file, valid)
    np.testing.assert_array_equal(decode(valid)[0], RGB)
    return caught.value.message


@pytest.mark.parametrize(
    "file",
    [b"", b"<html>", b"BMW", b"GIF89a", b"\xff\xd8\xff" * 9000, b"RIFF0000WEBPVP8 "],
    ids=lambda file: repr(file[:8]),
)
def test_non_image_error_has_index(decode, encode, file):
    assert "Image 2 is " in get_error(decode, encode, file)


@pytest.mark.parametrize("format", FORMATS)
def test_truncated_file_error_has_index(decode, encode, format):
    is_supported = format != "WEBP" or hasattr(tf.io, "decode_webp")
    cause = "damaged or cut short" if is_supported else "a WebP, which needs TensorFlow"
    assert f"Image 2 is {cause}" in get_error(decode, encode, encode(RGB, format)[:-20])


def test_unsupported_format_error_names_format(decode, encode):
    assert "Image 2 is a TIFF" in get_error(decode, encode, encode(RGB, "TIFF"))
    assert "kind of BMP" in get_error(decode, encode, encode(RGB[..., 0] > 128, "BMP"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no images"):
        decode()


@pytest.mark.parametrize("format", FORMATS)
def test_oversized_image_error_has_index(decode, encode, format):
    file, side = bytearray(encode(RGB, format)), 16_000
    offset, layout = {
        "JPEG": (file.find(b"\xff\xc0") + 5, ">HH"),
        "PNG": (16, ">II"),
        "WEBP": (26, "<HH"),
        "BMP": (18, "<II"),
        "GIF": (6, "<HH"),
    }[format]
    struct.pack_into(layout, file, offset, side, side)
    if format == "PNG":
        struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    assert "Image 2 is above the limit of 250 megapixels" in get_error(decode, encode, bytes(file))
