"""Decode image files to upright pixels."""

import io
import re

import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from keras_scaled.data.decode import jpeg
from keras_scaled.data.decode.opening import (
    ImageSource,
    UnreadableImageError,
    open_binary,
    open_image,
)
from keras_scaled.data.decode.pixel_range import UNSET_RANGES, PixelRanges, compute_statistics
from keras_scaled.errors import InputError

JPEG_ENDINGS = (
    b"\xff\xd9",
    b"".join(b"\xa5" * 16 + bytes([0xFF, 0xD0 + restart]) for restart in range(8)) + b"\xff\xd9",
)
"""The end marker, alone and after noise. A JPEG that decodes equally with both is complete."""

_DEEP_COLOR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: ImageSource, levels: PixelRanges = UNSET_RANGES) -> np.ndarray:
    """Return the image in a file as upright uint8 RGB, `[H, W, 3]`.

    Args:
        path: the file, or its content. The format is detected from the content.
        levels: the pixel ranges of the image's dataset, such as `load_data(...).levels`.
            By default, the black and white values are inferred from this image alone.
    """
    return convert_samples(path, read_samples(path, levels.deep_color, levels.literal), levels)


def convert_samples(
    path: ImageSource, samples: np.ndarray, pixel_ranges: PixelRanges
) -> np.ndarray:
    """Convert one image's samples to uint8 RGB. `path` is used only in errors."""
    (stats,) = compute_statistics(samples[None])
    try:
        pixel_ranges = pixel_ranges.fit_narrow_ranges([stats]).fill_missing([stats])
        pixel_ranges.check_range(stats)
    except InputError as error:
        raise UnreadableImageError(path, f"its {error}") from None
    pixels = pixel_ranges.convert(samples, stats)
    return np.require(pixels, requirements="W") if pixels.shape[2] == 3 else pixels.repeat(3, 2)


def read_samples(
    path: ImageSource, deep_color: bool = True, accept_truncated: bool = False
) -> np.ndarray:
    """Return the stored samples, upright, as `[H, W, C]`: gray or RGB, then any alpha.

    Without `deep_color`, 16-bit color gives only its upper 8 bits. The array may be read-only.
    `accept_truncated` skips `check_jpeg_complete`.
    """
    with open_image(path) as image:
        samples = decode_samples(path, image, deep_color)
        if not accept_truncated:
            check_jpeg_complete(path, image, samples)
        return samples


def check_jpeg_complete(path: ImageSource, image: ImageFile, samples: np.ndarray) -> None:
    """Raise `InputError` if `image` is a JPEG whose `samples` were decoded from truncated data.

    If the last scan may be truncated, it is decoded again with noise before its end marker. The
    decoder reads that noise only if data is missing.
    """
    if image.format not in ("JPEG", "MPO"):
        return
    with open_binary(path) as file:
        content = file.read()
    if (scans := jpeg.summarize_scans(content)) is None:
        return
    if not scans.complete:
        raise InputError("it is damaged (the JPEG is truncated before its last scan)")
    # Any corner can be the last block, since the samples are upright. CMYK has other fill values.
    corners = samples[[0, 0, -1, -1], [0, -1, 0, -1]]
    if scans.progressive or image.mode == "CMYK" or (corners == jpeg.FILL_VALUE).all(1).any():
        data_end = content.find(JPEG_ENDINGS[0], scans.data_start)
        if data_end >= 0 and not np.array_equal(
            samples, _decode_jpeg(content[:data_end].rstrip(b"\xff") + JPEG_ENDINGS[1])
        ):
            raise InputError("it is damaged (the JPEG is truncated within its last scan)")


def decode_samples(path: ImageSource, image: ImageFile, deep_color: bool) -> np.ndarray:
    """Return the result of `read_samples` for an `image` from `open_image`."""
    layout = _DEEP_COLOR.fullmatch(_get_raw_mode(image)) if deep_color else None
    key = image.info.get("transparency")
    if layout:
        samples = _decode_deep_color(path, image, *layout.groups())
    elif image.mode.startswith(("I", "F")):
        samples = np.nan_to_num(_load_upright(image, None), posinf=0, neginf=0)
    else:
        try:
            return _load_upright(image, _get_8_bit_mode(image))
        except OSError:
            if image.format not in ("JPEG", "MPO") or (array := _decode_unterminated(path)) is None:
                raise
            return array
    if key is None:
        return samples
    opaque = (samples != key).any(2, keepdims=True)
    return np.concatenate([samples, opaque.astype(samples.dtype)], 2)


def get_pillow_samples(image: Image.Image) -> np.ndarray:
    """Return the upright samples of a caller's Pillow image, without modifying it."""
    mode = None if image.mode.startswith(("I", "F")) else _get_8_bit_mode(image)
    method, result = get_orientation_transpose(image), image.convert(mode) if mode else image
    samples = np.atleast_3d(np.asarray(result if method is None else result.transpose(method)))
    return samples if mode else np.nan_to_num(samples, posinf=0, neginf=0)


def get_orientation_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that applies the EXIF orientation, or None."""
    # ImageOps.exif_transpose also rewrites the EXIF block, which fails on many real photos.
    try:
        return _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, OSError):
        return None  # The metadata is corrupt. Image viewers also show the pixels as stored.


def _get_8_bit_mode(image: Image.Image) -> str:
    return "RGBA" if image.has_transparency_data else "L" if image.mode in "1L" else "RGB"


def _load_upright(image: Image.Image, mode: str | None) -> np.ndarray:
    """Return the upright pixels in `mode`. This may close `image`."""
    image.load()
    method = get_orientation_transpose(image)
    result = image if mode in (None, image.mode) else image.convert(mode)
    if method is not None:
        result = result.transpose(method)
        image.close()  # At the pixel limit each copy is a gigabyte.
    return np.atleast_3d(np.asarray(result))


def _get_raw_mode(image: ImageFile) -> str:
    """Return Pillow's raw mode, which describes the sample layout in the file."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _decode_deep_color(path: ImageSource, image: ImageFile, bands: str, order: str) -> np.ndarray:
    """Decode 16-bit color. Pillow keeps the high byte, or the low one if the order is swapped."""

    def decode_as(image: ImageFile, mode: str) -> np.ndarray:
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
            for tile in image.tile
        ]
        return _load_upright(image, None)

    if bands == "LA":
        return decode_as(image, "RGBA").view(">u2").astype(np.uint16)
    upper = _load_upright(image, None).astype(np.uint16)
    with open_image(path) as reopened:
        lower = decode_as(reopened, f"{bands};16{'L' if order == 'B' else 'B'}")
    return (upper << 8 | lower)[..., : 4 if bands == "RGBA" else 3]


def _decode_unterminated(path: ImageSource) -> np.ndarray | None:
    """Decode a JPEG that lacks only its end marker. Return None if pixel data is missing."""
    with open_binary(path) as file:
        content = file.read().removesuffix(b"\xff")
    first, second = (_decode_jpeg(content + end) for end in JPEG_ENDINGS)
    return first if np.array_equal(first, second) else None


def _decode_jpeg(content: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(content), formats=["JPEG"])
    return _load_upright(image, _get_8_bit_mode(image))
