import struct
import subprocess
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from keras_scaled.data.decode.listing import find_images
from keras_scaled.data.decode.opening import PIXEL_LIMIT, count_pixels
from keras_scaled.data.decode.pixels import read_image
from keras_scaled.errors import InputError

# The stored layout of an upright image for each EXIF orientation, from the standard's table.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def assert_images_close(actual, expected, tolerance=3):
    assert actual.dtype == np.uint8
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(float) - expected).mean() <= tolerance


def create_png_header(width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(b"IDAT")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(tmp_path, picture, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation](picture)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert_images_close(read_image(tmp_path / f"a.{suffix}"), picture)


def test_corrupt_exif_is_ignored(tmp_path, picture):
    Image.fromarray(picture).save(tmp_path / "a.jpg", exif=b"Exif\0\0not a directory")
    assert_images_close(read_image(tmp_path / "a.jpg"), picture)


@pytest.mark.parametrize(
    ("format", "mode", "tolerance"),
    [
        *[(name, "RGB", 3) for name in ("JPEG", "WEBP", "AVIF")],
        *[(name, "RGB", 0) for name in ("PNG", "TIFF", "BMP", "PPM", "JPEG2000")],
        *[("JPEG", "CMYK", 3), ("TIFF", "CMYK", 0), ("PNG", "RGBA", 0)],
        *[("PNG", "P", 16), ("GIF", "P", 16)],
    ],
)
def test_format_is_detected_from_content(tmp_path, picture, format, mode, tolerance):
    Image.fromarray(picture).convert(mode).save(tmp_path / "a.JPG", format)
    assert_images_close(read_image(tmp_path / "a.JPG"), picture, tolerance)


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [("png", "<u2", 257), ("tiff", ">u2", 257), ("pgm", "<u2", 257), ("tiff", "f4", 1 / 255)],
)
def test_high_bit_depth_gray_is_scaled_not_clipped(tmp_path, picture, suffix, dtype, scale):
    gray = picture[..., :1]
    Image.fromarray((gray[..., 0] * float(scale)).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert_images_close(read_image(tmp_path / f"a.{suffix}"), gray.repeat(3, 2), 0)


def test_transparency_is_composited_over_white(tmp_path):
    path = tmp_path / "a.png"
    rgba = np.array([[[9, 9, 9, 0], [0, 0, 0, 51], [1, 2, 3, 255]]], np.uint8)
    Image.fromarray(rgba).save(path)
    assert read_image(path).tolist() == [[[255] * 3, [204] * 3, [1, 2, 3]]]
    for values in (np.uint8([[0, 7]]), np.uint16([[0, 7 * 257]])):
        Image.fromarray(values).save(path, transparency=0)
        assert read_image(path).tolist() == [[[255] * 3, [7] * 3]]


def test_heic_is_decoded_with_pillow_heif(tmp_path, picture):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = pillow_heif.from_pillow(Image.fromarray(STORED[6](picture)))
    stored.save(tmp_path / "a.heic", quality=95, exif=exif.tobytes())
    assert_images_close(read_image(tmp_path / "a.heic"), picture)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jpg", b"", "empty"),
        ("a.jpg", b"<html>Not found</html>", "not a JPEG"),
        ("a.png", create_png_header(10, 10), "damaged"),
        ("a.png", create_png_header(16000, 16000), "250 megapixels"),
        ("a.png", create_png_header(99999, 99999), "250 megapixels"),
        ("a.heic", b"\0\0\0\x18ftypheic\0\0\0\0", r"\.\[heic\]"),
        ("a.NEF", b"II*\0", "RAW"),
        ("a.jpg", None, "no such file"),
    ],
)
def test_unreadable_file_error_names_file_and_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_image(tmp_path / name)


def test_200_megapixels_are_accepted_and_pillow_settings_restored():
    before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        counts = set(pool.map(count_pixels, [create_png_header(16384, 12288)] * 400))
    assert counts == {16384 * 12288}
    assert 200e6 < counts.pop() < PIXEL_LIMIT
    assert before == (Image.MAX_IMAGE_PIXELS, warnings.filters)


def test_find_images_skips_only_hidden_and_system_files(tmp_path):
    expected = ["a/B.JPG", "a/no suffix", "a/phone.heic", "b/deep/c.webp", "z.png"]
    skip = [".DS_Store", "a/._B.JPG", "a/Thumbs.db", "__MACOSX/a/x.jpg", ".ipynb_checkpoints/x.png"]
    for name in expected + skip:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(create_png_header(1, 1))
    (tmp_path / "notes.txt").write_text("BMW photos")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert list(find_images([tmp_path])) == [tmp_path / name for name in expected]
    with pytest.raises(InputError, match="absent"):
        list(find_images([tmp_path / "absent"]))


def test_image_and_config_modules_do_not_import_tensorflow():
    code = (
        "import sys, keras_scaled.data.decode.pixels, keras_scaled.data.config;"
        "from keras_scaled.data.sources.dispatch import open_source as o; o('sample').fingerprint;"
        "sys.exit('tensorflow' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
