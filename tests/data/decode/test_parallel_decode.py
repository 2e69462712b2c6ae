import io
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from keras_scaled.data.decode import parallel_decode
from keras_scaled.data.decode.opening import UnreadableImageError
from keras_scaled.data.decode.pixels import read_samples

NOISE = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)


@pytest.fixture(autouse=True, scope="module")
def lower_large_jpeg_threshold():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel_decode, "LARGE_JPEGS", range(10**6))
        yield


def encode_jpeg(mode="RGB", orientation=1, **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).convert(mode).save(file, "JPEG", exif=exif, **options)
    return file.getvalue()


def read_bulk(file):
    with parallel_decode.ParallelDecoder(True).open_samples(file) as samples:
        return samples


def try_read(read, file):
    try:
        return read(file)
    except UnreadableImageError as error:
        return error.reason


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "options",
    [
        *({"subsampling": level} for level in range(3)),
        *({"mode": "L"}, {"mode": "CMYK"}, {"progressive": True}, {"keep_rgb": True}),
    ],
)
def test_large_jpeg_matches_pillow(options, orientation):
    file = encode_jpeg(orientation=orientation, **options)
    np.testing.assert_array_equal(read_bulk(file), read_samples(file), strict=True)


@settings(max_examples=200)
@given(st.floats(0, 1), st.integers(0, 400), st.binary(max_size=3), st.sampled_from([0, 2]))
def test_corrupt_jpeg_result_matches_pillow(fraction, removed, inserted, restarts):
    content = encode_jpeg(restart_marker_blocks=restarts)
    offset = int(fraction * len(content))
    for file in (content[:offset], content[:offset] + inserted + content[offset + removed :]):
        np.testing.assert_array_equal(try_read(read_bulk, file), try_read(read_samples, file))


def test_decode_blocks_until_pixel_budget_is_free(monkeypatch):
    monkeypatch.setattr(parallel_decode, "PIXELS_IN_FLIGHT", 1)
    reader, order = parallel_decode.ParallelDecoder(True), []

    def read_second():
        with reader.open_samples(encode_jpeg()):
            order.append("second")

    with pytest.raises(UnreadableImageError), reader.open_samples(encode_jpeg()[:-500]):
        pass
    thread = threading.Thread(target=read_second, daemon=True)
    with reader.open_samples(encode_jpeg()):
        thread.start()
        thread.join(0.1)
        order.append("first")
    thread.join(60)
    assert order == ["first", "second"]
