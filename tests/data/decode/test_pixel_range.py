"""Inference of a dataset's pixel range and alpha background."""

import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, compute_statistics

X = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
X[1] //= 20  # On its own, this image would be inferred to have a lower bit depth.
Y = np.arange(12) % 2
GRAY = X[..., :1]
SHAPES = (GRAY > 128).astype(np.uint8) | np.eye(8, dtype=np.uint8)[..., None]


def write_files(root, images, suffix):
    for index, image in enumerate(images):
        path = root / "ab"[index % 2] / f"{index:02}.{suffix}"
        path.parent.mkdir(exist_ok=True)
        if image.dtype == np.uint16 and image.shape[2] > 1:  # which Pillow cannot write
            path.write_bytes(tf.io.encode_png(image).numpy())
        else:
            Image.fromarray(image.squeeze()).save(path)
    return root


def load_all(source, **options):
    """Return all images of `source`, in the order in which they were written."""
    data, images = ks.load_data(source, 8, **options), {}
    for split in data.splits.values():
        images |= zip(split.names, split.images(range(len(split))), strict=True)
    ids = {name: int("".join(filter(str.isdigit, name))) for name in images}
    return np.stack([images[name] for name in sorted(images, key=lambda n: ("test" in n, ids[n]))])


def assert_reads_as(source, expected, **options):
    np.testing.assert_array_equal(load_all(source, **options), np.broadcast_to(expected, X.shape))


@pytest.mark.parametrize(
    ("images", "suffix", "dtype", "white"),
    [
        *[(GRAY, "png", np.uint16, white) for white in (255, 1023, 4095, 16383, 65535)],
        *[(X, "png", np.uint16, white) for white in (255, 4095, 65535)],
        (GRAY, "tif", np.int32, 255),
        (GRAY, "tif", np.uint16, 4095),
        *[(GRAY, "tif", np.float32, white) for white in (1, 255, 4095)],
    ],
    ids=lambda value: str(getattr(value, "shape", "")) if isinstance(value, np.ndarray) else None,
)
def test_files_and_arrays_share_one_inferred_range(tmp_path, npz, images, suffix, dtype, white):
    stored = images * (white / 255)
    stored = (stored if dtype == np.float32 else stored.round()).astype(dtype)
    assert_reads_as(npz(x_train=stored, y_train=Y), images)
    assert_reads_as(write_files(tmp_path, stored, suffix), images)
    dark = ks.read_image(tmp_path / f"b/01.{suffix}", ks.load_data(tmp_path, 8).levels)
    np.testing.assert_array_equal(dark, np.broadcast_to(images[1], dark.shape))


def test_float_files_use_dataset_range(tmp_path):
    images = GRAY.astype(np.float32)
    images[1] = 0.5 * SHAPES[1]
    images[:, 0, 0] = 0.5
    assert not load_all(write_files(tmp_path, images, "tif"))[:, 0, 0].any()


def test_outlier_pixels_do_not_change_range(tmp_path, npz):
    floats, uint16, expected = X / 255, np.uint16(np.round(GRAY * (4095 / 255))), X.copy()
    floats[3, 2, 2], uint16[:, 2, 2], expected[3, 2, 2] = 1.6, 65535, 255
    assert_reads_as(npz(x_train=floats, y_train=Y), expected)
    expected = GRAY.copy()
    expected[:, 2, 2] = 255
    assert_reads_as(write_files(tmp_path, uint16, "png"), expected)


def test_binary_masks_map_to_black_and_white(tmp_path, npz):
    assert_reads_as(npz(x_train=SHAPES, y_train=Y), 255 * SHAPES)
    assert_reads_as(write_files(tmp_path, SHAPES, "png"), 255 * SHAPES)
    Image.fromarray(X[0]).save(tmp_path / "photo.png")
    assert (ks.read_image(tmp_path / "photo.png", ks.load_data(tmp_path, 8).levels) == X[0]).all()


def test_float_and_uint8_splits_have_separate_ranges(npz):
    assert_reads_as(npz(x_train=X[:8] / 255, y_train=Y[:8], x_test=X[8:], y_test=Y[8:]), X)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ((X / 255 - 0.45) / 0.23, None, "not normalised"),
        (X - 120.0, None, "not normalised"),
        (X / 60, None, "neither 0-1 nor 0-255"),
        (X / 255, X[:, ::-1].astype(float), "different scales"),
        (SHAPES, GRAY, "different scales"),
        (X.astype(np.uint16), X[:, ::-1] * np.uint16(16), "different scales"),
        (X * np.uint16(4), X[:, ::-1].astype(np.uint16), "different scales"),
        (
            np.concatenate([X[:11] * np.uint16(16), X[11:] * np.uint16(257)]),
            None,
            "different scales",
        ),
        (np.concatenate([X[:6], X[6:] * np.uint16(256)]), None, "different scales"),
        (X / 255 / 255, None, "neither 0-1 nor 0-255"),
        (np.concatenate([X[:9], X[9:] / 255]), None, "different scales"),
        (np.concatenate([X, X[..., ::-1][..., :1]], 3), None, "infrared"),
        (X * 1000.0, None, "outside the range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_range_is_rejected(npz, train, test, message):
    test_arrays = {} if test is None else {"x_test": test, "y_test": Y}
    with pytest.raises(ks.InputError, match=message):
        ks.load_data(npz(x_train=train, y_train=Y, **test_arrays), 8)


def test_ambiguous_files_are_rejected_like_arrays(tmp_path):
    with pytest.raises(ks.InputError, match="infrared"):
        ks.load_data(write_files(tmp_path, np.concatenate([X, X[::-1, ..., :1]], 3), "png"), 8)
    Image.fromarray(np.float32(X[0, ..., 0] / 128 - 1)).save(tmp_path / "centred.tif")
    with pytest.raises(ks.InputError, match=r"centred\.tif.*not normalised"):
        ks.read_image(tmp_path / "centred.tif")


def test_explicit_pixel_range_overrides_inference(tmp_path, npz):
    assert_reads_as(npz(x_train=X / 127.5 - 1, y_train=Y), X, pixel_range=(-1, 1))
    scans = write_files(tmp_path, GRAY.astype(np.int32) * 8 - 1000, "tif")
    assert_reads_as(scans, GRAY, pixel_range=(-1000, 1040))
    with pytest.raises(ks.InputError, match="pixel_range"):
        ks.load_data(scans, pixel_range=(5, 5))


@pytest.mark.parametrize(
    ("foregrounds", "background"),
    [((255, 255), 0), ((0, 90), 255), ((0, 255), 128), ((90, 250), 0)],
)
def test_background_contrasts_with_foreground(tmp_path, npz, foregrounds, background):
    foreground = np.broadcast_to(np.uint8(foregrounds)[Y, None, None, None], X.shape)
    images = np.concatenate([foreground, 255 * SHAPES], 3)
    expected = np.where(SHAPES, foreground, background)
    assert_reads_as(npz(x_train=images, y_train=Y), expected)
    assert_reads_as(write_files(tmp_path, images, "png"), expected)


def test_all_zero_alpha_is_ignored(npz):
    assert_reads_as(npz(x_train=np.concatenate([X, 0 * GRAY], 3), y_train=Y), X)


def test_16_bit_gray_with_alpha_keeps_low_bits():
    samples = np.concatenate([GRAY[0] * np.uint16(16), SHAPES[0] * np.uint16(65535)], 2)
    expected = np.where(SHAPES[0], np.rint(samples[..., :1] * (255 / 4095)), 255)
    assert (ks.read_image(tf.io.encode_png(samples).numpy()) == expected).all()


@given(st.sampled_from([255, 1023, 4095, 16383, 65535]), st.integers(0, 2**32 - 1))
def test_conversion_is_linear_and_independent_of_image_order(white, seed):
    rng = np.random.default_rng(seed)
    images = (rng.random((6, 5, 5, 1)) * rng.random((6, 1, 1, 1)) * white).astype(np.uint16)
    images[0] = np.linspace(0, white, 25).reshape(5, 5, 1)
    pixel_ranges = UNSET_RANGES.fill_missing(stats := compute_statistics(images))
    assert pixel_ranges == UNSET_RANGES.fill_missing(stats[::-1])
    pixels = np.stack([pixel_ranges.convert(*pair) for pair in zip(images, stats, strict=True)])
    assert np.abs(pixels - images * (255 / white)).max() <= 0.501


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
def test_jpeg_may_lack_end_marker_but_not_pixel_data(picture, options):
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", **options)
    content = file.getvalue()
    for removed in (1, 2):
        np.testing.assert_array_equal(ks.read_image(content[:-removed]), ks.read_image(content))
    for removed in range(12, 45):
        with pytest.raises(ks.InputError, match="damaged"):
            ks.read_image(content[:-removed])
