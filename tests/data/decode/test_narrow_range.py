"""Sets that occupy a small part of their data type's range, and constant alpha channels."""

import json
import re
from dataclasses import asdict

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.graph.files import decode_image
from keras_scaled.data.decode.inputs import iterate_inputs
from keras_scaled.data.decode.pixel_range import LITERAL_RANGES, PixelRanges
from keras_scaled.data.evaluation_split import load_split
from keras_scaled.data.loading import read_data
from keras_scaled.data.sources.examples import hash_pixels
from keras_scaled.data.sources.streams import RecordRanges, StreamedSource
from keras_scaled.runs.metadata import parse_data_config

FRACTIONS = np.random.default_rng(0).random((12, 8, 8))
FRACTIONS[0, 0] = 0, 0, 0, 0, 1, 1, 1, 1
FRACTIONS[1] = 0.4 + FRACTIONS[1] / 10  # A range fitted to each image would stretch this one.
LABELS = np.arange(12) % 2
TEMPERATURES = np.float32(285 + 25 * FRACTIONS)
PHOTOS = np.random.default_rng(1).integers(0, 256, (12, 8, 8, 3), np.uint8)


@pytest.fixture(params=["files", "arrays"])
def write_source(request, tmp_path, npz):
    def write(images):
        if request.param == "arrays":
            return npz(x_train=images, y_train=LABELS[: len(images)])
        for index, image in enumerate(images):
            path = tmp_path / str(LABELS[index]) / f"{index:02}.tif"
            path.parent.mkdir(exist_ok=True)
            Image.fromarray(image).save(path)
        return tmp_path

    return write


def collect_images(*splits):
    """Return the images of `splits` in the order in which they were written."""
    images = {}
    for split in splits:
        indices = [int("".join(filter(str.isdigit, x.split("/")[-1]))) for x in split.names]
        images |= zip(indices, split.images(range(len(split))), strict=True)
    return np.stack([images[index] for index in sorted(images)])


def scale_to_pixels(samples, black, white):
    return np.clip((samples.astype(float) - black) / (white - black), 0, 1) * 255


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        (np.float32, 285, 310),
        (np.float32, 35.5, 39),
        (np.float32, 0.45, 0.5),
        (np.float32, 99_000, 103_000),
        (np.uint16, 30_000, 30_060),  # one gray level in the nominal range
        (np.uint16, 7_000, 9_000),
        (np.int32, 1_000, 1_100),
        *[(np.uint8, 0, white) for white in (3, 15, 16)],
    ],
)
def test_narrow_range_is_fitted_and_reported(write_source, caplog, dtype, black, white):
    samples = (black + (white - black) * FRACTIONS).astype(dtype)
    source = write_source(samples)
    data = ks.load_data(source, 8)
    pixels = collect_images(*data.splits.values())
    np.testing.assert_allclose(pixels[..., 0], scale_to_pixels(samples, black, white), atol=0.51)
    assert f"{black} is black and {white} is white" in caplog.text

    config = DataConfig(8, levels=PixelRanges.from_json(asdict(data.levels)))
    evaluated = load_split(source, data.class_names, config, "all")
    np.testing.assert_array_equal(collect_images(evaluated), pixels)
    for image in (samples[1], samples[1].astype(float), Image.fromarray(samples[1])):
        (image_input,) = iterate_inputs(image, config)
        np.testing.assert_array_equal(image_input.load_pixels()[..., 0], pixels[1, ..., 0])


def test_zeros_for_missing_data_do_not_widen_the_range(write_source):
    samples = TEMPERATURES.copy()
    samples[:, -2:] = 0
    pixels = collect_images(*ks.load_data(write_source(samples), 8).splits.values())
    assert not pixels[:, -2:].any()
    assert 0 < pixels[:, :-2].min() < 40
    assert pixels.max() == 255


def test_saturated_pixels_do_not_widen_the_range(write_source):
    samples = np.uint16(7_000 + 500 * FRACTIONS)
    samples[3:, -1] = 65535
    pixels = collect_images(*ks.load_data(write_source(samples), 8).splits.values())
    np.testing.assert_allclose(pixels[..., 0], scale_to_pixels(samples, 7_000, 7_500), atol=0.51)


def test_nan_in_a_pillow_image_is_missing_data():
    samples = np.where(np.eye(8), np.float32("nan"), TEMPERATURES[0])
    (image,) = iterate_inputs(
        Image.fromarray(samples), DataConfig(8, levels=PixelRanges(real=(285, 310)))
    )
    expected = scale_to_pixels(np.nan_to_num(samples), 285, 310)
    np.testing.assert_allclose(image.load_pixels()[..., 0], expected, atol=0.51)


@pytest.mark.parametrize(
    ("dtype", "scale"), [(np.uint8, 1), (np.uint16, 257), (np.float32, 1), (np.float32, 1 / 255)]
)
@pytest.mark.parametrize(("minimum", "maximum"), [(0, 25), (10, 40)])
def test_dark_photos_keep_their_pixels(write_source, caplog, dtype, scale, minimum, maximum):
    expected = np.rint(minimum + (maximum - minimum) * FRACTIONS)
    data = ks.load_data(write_source((expected * scale).astype(dtype)), 8)
    np.testing.assert_array_equal(collect_images(*data.splits.values())[..., 0], expected)
    assert "pixel range" not in caplog.text


def test_new_samples_are_clipped_near_the_range_and_refused_far_from_it(write_source):
    config = ks.load_data(write_source(TEMPERATURES), 8).data_config
    for offset in (-8, 8):
        (image,) = iterate_inputs(TEMPERATURES[0] + offset, config)
        expected = scale_to_pixels(TEMPERATURES[0] + offset, 285, 310)
        np.testing.assert_allclose(image.load_pixels()[..., 0], expected, atol=0.51)
    for samples in (TEMPERATURES[0] - 273.15, TEMPERATURES[0] * 100):
        with pytest.raises(ks.InputError, match="outside the range of 285 to 310"):
            iterate_inputs(samples, config)


def test_prediction_input_never_fits_a_range():
    config = DataConfig(8, levels=PixelRanges(byte=(0, 255)))
    dark_photos = PHOTOS // 20
    actual = [image.load_pixels() for image in iterate_inputs(dark_photos, config)]
    np.testing.assert_array_equal(actual, dark_photos)


def test_streamed_records_share_one_fitted_range(tmp_path):
    samples = np.uint16(30_000 + 60 * FRACTIONS)[..., None]
    with tf.io.TFRecordWriter(path := str(tmp_path / "train.tfrecord")) as writer:
        for image in samples:
            writer.write(tf.io.encode_png(image).numpy())
    parts = {"train": RecordRanges([path], [0], [len(samples)])}
    source = StreamedSource(["a"], parts, lambda records: (records, None), "", DataConfig(8))
    pixels = source.decode(tf.io.encode_png(samples[1]))
    expected = scale_to_pixels(samples[1], 30_000, 30_060)
    np.testing.assert_allclose(pixels[..., :1], expected, atol=0.51)


def test_constant_alpha_is_ignored(write_source):
    samples = np.concatenate([PHOTOS, np.full_like(PHOTOS[..., :1], 128)], 3)
    data = ks.load_data(write_source(samples), 8)
    np.testing.assert_array_equal(collect_images(*data.splits.values()), PHOTOS)


def test_earlier_formats_keep_their_pixels_and_keys(write_source):
    source = write_source(TEMPERATURES)
    expected = np.uint8(np.rint(scale_to_pixels(TEMPERATURES, 0, 1023)))
    stored = {"byte": None, "whole": None, "real": [0, 1023], "background": None, "stated": False}
    migrated = parse_data_config({"levels": stored, "crop": None, "image_size": 8})
    expected_ranges = stored | {"real": (0, 1023), "literal": True, "per_file": False}
    for config in (DataConfig(8, levels=LITERAL_RANGES), migrated):
        data = read_data(source, config)
        assert asdict(data.levels) == expected_ranges
        splits = data.splits.values()
        np.testing.assert_array_equal(collect_images(*splits)[..., 0], expected)
        keys = np.concatenate([split.keys for split in splits]).tolist()
        assert {hash_pixels(image[..., None]) for image in expected} <= set(keys)


@pytest.mark.parametrize("first_ranges", [PixelRanges(), LITERAL_RANGES])
def test_trained_images_are_recognized_after_the_range_changes(write_source, first_ranges):
    first = read_data(write_source(TEMPERATURES[:8]), DataConfig(8, levels=first_ranges))
    trained_keys = np.concatenate([split.keys for split in first.splits.values()])
    source = write_source(np.concatenate([TEMPERATURES[:8], TEMPERATURES[8:] + 10]))
    split = load_split(source, first.class_names, DataConfig(8), "val", trained_keys)
    assert len(split) == 4


def create_samples(dtype, black, white):
    """Return 12 images of 40x40 pixels that each cover `black` to `white`."""
    fractions = np.random.default_rng(2).random((12, 40, 40))
    fractions[:, 20, :8] = 0, 0, 0, 0, 1, 1, 1, 1
    return (black + (white - black) * fractions).astype(dtype)


def assert_consistent_decoding(source, data, samples, pixels):
    """Assert that evaluation, prediction and the graph reproduce the training `pixels`."""
    evaluated = load_split(source, data.class_names, data.data_config, "all")
    np.testing.assert_array_equal(collect_images(evaluated), pixels)
    (image,) = iterate_inputs(samples[0], data.data_config)
    np.testing.assert_array_equal(image.load_pixels()[..., 0], pixels[0, ..., 0])
    if samples.dtype.kind == "u":
        decoded = decode_image(tf.io.encode_png(samples[0, ..., None]), "0", data.levels)
        np.testing.assert_array_equal(decoded[..., 0], pixels[0, ..., 0])


@pytest.mark.parametrize(
    ("dtype", "black", "white", "outlier", "image_count"),
    [
        (np.uint16, 29_300, 30_800, 60_000, 1),
        (np.uint16, 29_300, 30_800, 5, 2),
        (np.uint16, 200, 2_700, 20_000, 1),
        (np.float32, 285, 310, 900, 1),
        (np.uint8, 0, 11, 255, 12),
        (np.uint8, 0, 15, 200, 1),
        (np.uint8, 0, 19, 0, 0),
    ],
)
def test_outlier_pixels_are_clipped(write_source, dtype, black, white, outlier, image_count):
    samples = create_samples(dtype, black, white)
    samples[:image_count, :6, :6] = outlier
    data = ks.load_data(source := write_source(samples), 40)
    pixels = collect_images(*data.splits.values())
    np.testing.assert_allclose(pixels[..., 0], scale_to_pixels(samples, black, white), atol=0.51)
    assert_consistent_decoding(source, data, samples, pixels)


def test_one_full_range_image_does_not_prevent_an_8_bit_fit(write_source):
    samples = create_samples(np.uint8, 0, 15)
    samples[0] = create_samples(np.uint8, 0, 255)[0]
    data = ks.load_data(source := write_source(samples), 40)
    pixels = collect_images(*data.splits.values())
    np.testing.assert_array_equal(pixels[..., 0], [samples[0], *(17 * samples[1:])])
    assert_consistent_decoding(source, data, samples, pixels)


def test_image_on_another_scale_is_refused_with_both_ranges(write_source):
    samples = create_samples(np.uint16, 7_000, 7_500)
    samples[0] = create_samples(np.uint16, 0, 65_535)[0]
    source = write_source(samples)
    with pytest.raises(ks.InputError, match=r"\[7000, 7500\] to clip .* \[0, 65535\] to keep"):
        ks.load_data(source, 40)
    for span in ((7_000, 7_500), (0, 65_535)):
        pixels = collect_images(*ks.load_data(source, 40, pixel_range=span).splits.values())
        np.testing.assert_allclose(pixels[..., 0], scale_to_pixels(samples, *span), atol=0.51)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65_535)])
def test_star_fields_keep_their_pixels_with_a_warning(write_source, caplog, dtype, white):
    samples = create_samples(dtype, 0, white // 25)
    samples[:, 9:12, 9:12] = np.linspace(0.9 * white, 0.3 * white, 12)[:, None, None]
    source = write_source(samples)
    pixels = collect_images(*ks.load_data(source, 40).splits.values())
    np.testing.assert_allclose(pixels[..., 0], scale_to_pixels(samples, 0, white), atol=0.51)
    span = tuple(json.loads(re.search(r"set pixel_range to (\[.*?\])", caplog.text)[1]))
    pixels = collect_images(*ks.load_data(source, 40, pixel_range=span).splits.values())
    assert np.ptp(np.percentile(pixels, [10, 90])) > 200


@pytest.mark.parametrize(("dtype", "scale"), [(np.uint16, 257), (np.float32, 1 / 255)])
def test_one_bright_photo_does_not_change_dark_photos(write_source, dtype, scale):
    expected = create_samples(np.uint8, 0, 30)
    expected[0] *= 8
    data = ks.load_data(write_source((expected * float(scale)).astype(dtype)), 40)
    np.testing.assert_array_equal(collect_images(*data.splits.values())[..., 0], expected)


def test_rare_values_in_sparse_masks_are_not_clipped(write_source):
    masks = create_samples(np.uint8, 0, 6)
    masks[:, 10:] = 0
    masks[0, 2:5, 2:5] = 100
    data = ks.load_data(write_source(masks), 40)
    np.testing.assert_array_equal(collect_images(*data.splits.values())[..., 0], masks)
