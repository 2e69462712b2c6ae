"""Fused JPEG decode and crop, and batches that are loaded in chunks."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

import keras_scaled as ks
from keras_scaled.data import batches
from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.graph.cropping import choose_downscaling, get_plain_jpeg_sizes
from keras_scaled.data.sources.names import translate_synsets
from keras_scaled.data.sources.streams import RecordRanges, StreamedSource, StreamedSplit


def encode_image(image, format="JPEG", orientation=None, **options):
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), format, exif=exif, quality=95, **options)
    return file.getvalue()


def test_streamed_crop_matches_pillow_for_each_encoding(scene):
    small, large = scene(0), scene(1, (803, 601))
    files = [encode_image(x) for x in (small, large, small.convert("L"), small.convert("CMYK"))]
    files += [encode_image(large, progressive=True), encode_image(small, orientation=1)]
    files += [encode_image(small, orientation=6), encode_image(small, "PNG")]
    sizes = get_plain_jpeg_sizes(tf.constant([*files, b""])).numpy()
    assert sizes.any(1).tolist() == [True] * 6 + [False] * 3
    source = StreamedSource([], {}, lambda records: (records, records), "", DataConfig((40, 60)))
    box = tf.constant([[0.25, 0.5, 1, 1]])
    load = StreamedSplit("train", RecordRanges([], [], []), source).load
    crops, _ = load(tf.constant(files), lambda rows, _: tf.repeat(box, tf.size(rows), 0))
    for file, crop in zip(files, crops.numpy(), strict=True):
        image = Image.fromarray(ks.read_image(file))
        window = image.width / 2, image.height / 4, *image.size
        assert np.abs(crop - np.array(image.resize((60, 40), box=window), float)).mean() < 3


def test_downscaling_keeps_minimum_size():
    halvings, windows = choose_downscaling(
        tf.constant([[9, 0, 63, 500], [9, 8, 64, 64], [0, 0, 999, 999]]), (32, 32)
    )
    assert halvings.numpy().tolist() == [0, 1, 3]
    assert windows.numpy().tolist() == [[9, 0, 63, 500], [4, 4, 32, 32], [0, 0, 124, 124]]


@pytest.mark.parametrize("images", [1, 5])
def test_chunked_batches_equal_unchunked_batches(stripes, stacked, monkeypatch, images):
    augmentation = ks.Augmentation(crop="resized", flip=True, randaugment=1)

    def collect_batches(parts):
        data = ks.load_data(stripes, 12, 16, augmentation=augmentation)
        options = {"size": 12, "batch_size": 24, "seed": 0, "start": 1, "stop": 6, "shard": (1, 2)}
        steps = batches.training_batches(
            data.splits["train"], augmentation=augmentation, parts=parts, **options
        )
        assert steps.element_spec[0].shape == (12 // parts, 12, 12, 3)
        evaluation = batches.evaluation_batches(data.splits["test"], batch_size=16, shard=(1, 2))
        assert [len(x) for x, _ in data.test] == [16, 16, 5]
        return list(map(stacked, (steps, evaluation, data.train, data.test)))

    expected = collect_batches(1)
    monkeypatch.setattr(batches, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(batches, "WORKING_BYTES", images * 2 * 4 * 3 * 12 * 12)
    np.testing.assert_equal(collect_batches(3), expected)


def test_imagenet_synset_ids_map_to_names():
    names = translate_synsets(["n01440764", "n03126707", "n00000000"])
    assert names == ["tench", "crane machine", "n00000000"]
    assert translate_synsets(["n01440764", "cat"]) == ["n01440764", "cat"]
