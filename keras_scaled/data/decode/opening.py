"""Open image files with a size limit, and describe decoding errors."""

import io
import os
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from PIL import Image, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from keras_scaled.errors import InputError

ImageSource = str | os.PathLike[str] | bytes
"""An image file's path, or its content."""

PIXEL_LIMIT = 250_000_000
"""Larger images are rejected by their header. The largest phone cameras have 200 megapixels."""

# By default, Pillow also tries formats that run external programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF")
HEIC = re.compile(rb".{4}ftyp(hei[cxms]|hev[cxms])", re.DOTALL)
# Pillow takes many of these for TIFF, and would return the thumbnail.
RAW_SUFFIXES = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}


class UnreadableImageError(InputError):
    """A file that cannot be used as an image. `reason` is the message without the path."""

    def __init__(self, path: ImageSource, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        name = "an image" if isinstance(self.path, bytes) else self.path
        return f"Cannot read {name}: {self.reason}."


def count_pixels(path: ImageSource) -> int:
    """Return the pixel count from the header. Raise for a non-image or above `PIXEL_LIMIT`."""
    with open_image(path) as image:
        return image.width * image.height


class _PillowSettings:
    """Raises Pillow's pixel limit to `PIXEL_LIMIT` while any thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reader_count:
                self._stack.callback(setattr, Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)
                Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT
                # Its warnings are about sizes that we refuse, or metadata that we do not use.
                self._stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", module=r"PIL\.")
            self._reader_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                self._stack.close()


pillow_settings = _PillowSettings()


@contextmanager
def open_image(path: ImageSource) -> Iterator[ImageFile]:
    """Open an image lazily. Any error inside the block becomes `UnreadableImageError`."""
    try:
        with pillow_settings, open_binary(path) as file, _open_by_header(file) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # Decoders raise many types for a damaged file.
        raise UnreadableImageError(path, _describe_error(error)) from error


def open_binary(path: ImageSource) -> BinaryIO:
    if isinstance(path, bytes):
        return io.BytesIO(path)
    path = path if isinstance(path, Path) else Path(path)
    if path.suffix.lower() in RAW_SUFFIXES:
        raise InputError("camera RAW files are not supported; export it as JPEG")
    return path.open("rb")


def _open_by_header(file: BinaryIO) -> ImageFile:
    header = file.read(16)
    file.seek(0)
    if not header:
        raise InputError("the file is empty")
    if not HEIC.match(header):
        return Image.open(file, formats=_FORMATS)
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise InputError("HEIC needs an extra: pip install '.[heic]'") from None
    return HeifImageFile(file)


def _describe_error(error: Exception) -> str:
    match error:
        case UnreadableImageError():
            return error.reason
        case InputError():
            return str(error)
        case Image.DecompressionBombError():
            return f"it is above the limit of {PIXEL_LIMIT // 10**6} megapixels; scale it down"
        case UnidentifiedImageError():
            return "it is damaged, or not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image"
        case OSError(strerror=str(text)):
            return text.lower()
        case MemoryError():
            return "there is not enough memory to decode it"
    return f"it is damaged ({' '.join(str(error).split())})"
