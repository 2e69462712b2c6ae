"""Truncated JPEGs are refused by the file reader and by the graph."""

import io
import re

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import keras_scaled as ks
from keras_scaled.data.config import DataConfig
from keras_scaled.data.decode.graph.files import decode_image
from keras_scaled.data.decode.pixel_range import LITERAL_RANGES, UNSET_RANGES
from keras_scaled.data.loading import read_data

NOISE = np.random.default_rng(0).integers(0, 256, (64, 80, 3), np.uint8)
END_MARKER = b"\xff\xd9"
ENCODINGS = [
    {"mode": mode, "progressive": progressive, "restart_marker_blocks": interval}
    for mode, interval in (("RGB", 0), ("RGB", 2), ("L", 0), ("CMYK", 0))
    for progressive in (False, True)
]


def encode_jpeg(pixels, mode="RGB", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def find_scan_offsets(content):
    return [match.start() for match in re.finditer(b"\xff\xda", content)]


@pytest.fixture(scope="module", params=["file", "graph"])
def read_jpeg(request):
    if request.param == "file":
        return ks.read_image
    signature = [tf.TensorSpec([], tf.string)]
    return tf.function(
        lambda data: decode_image(data, "0", UNSET_RANGES), signature, autograph=False
    )


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
@pytest.mark.parametrize("ending", [b"", END_MARKER])
def test_truncated_jpeg_is_refused(read_jpeg, options, ending):
    content = encode_jpeg(NOISE, **options)
    scan_offsets = find_scan_offsets(content)
    table_offsets = [content.rfind(b"\xff\xc4", 0, offset) for offset in scan_offsets]
    data_offsets = np.linspace(scan_offsets[0] + 20, 0.93 * len(content), 12).astype(int)
    for length in (*scan_offsets, *table_offsets, *data_offsets):
        with pytest.raises((ks.InputError, tf.errors.InvalidArgumentError), match="damaged"):
            read_jpeg(content[:length] + ending)


@pytest.mark.parametrize("options", ENCODINGS, ids=str)
def test_complete_jpeg_is_read_despite_gray_corners_and_extra_data(read_jpeg, options):
    pixels = NOISE.copy()
    pixels[32:] = 128
    thumbnail = encode_jpeg(NOISE[:8, :8], progressive=True)
    content = encode_jpeg(pixels, comment=thumbnail, **options)
    expected = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)
    padded = content[:-2] + b"\xff\xff" + END_MARKER
    for variant in (content, content[:-2], content + thumbnail, content + bytes(9), padded):
        np.testing.assert_allclose(read_jpeg(variant), expected, atol=2)


def test_truncated_jpeg_is_listed_except_in_earlier_formats(tmp_path):
    for index in range(6):
        (directory := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        content = encode_jpeg(np.roll(NOISE, 9 * index, 0), progressive=True)
        (directory / f"{index}.jpg").write_bytes(content)
    (tmp_path / "1/5.jpg").write_bytes(content[: find_scan_offsets(content)[1]])
    with pytest.raises(ks.InputError, match=r"5\.jpg.*truncated"):
        ks.load_data(tmp_path, 8)
    splits = read_data(tmp_path, DataConfig(8, levels=LITERAL_RANGES)).splits
    assert sum(map(len, splits.values())) == 6
