"""Multi-threaded image decoding with a memory limit."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import tensorflow as tf
from PIL.ImageFile import ImageFile

from keras_scaled.data.decode.opening import ImageSource, open_binary, open_image
from keras_scaled.data.decode.pixels import (
    JPEG_ENDINGS,
    check_jpeg_complete,
    decode_samples,
    get_orientation_transpose,
)

PIXELS_IN_FLIGHT = 64_000_000
"""A thread blocks while its image would raise the total of all threads above this pixel count."""

LARGE_JPEGS = range(1_000_000, PIXELS_IN_FLIGHT)
"""With this many pixels TensorFlow is faster than Pillow, whose result must be copied twice."""


class ParallelDecoder:
    """A thread-safe `read_samples` that limits the number of pixels in memory."""

    def __init__(self, deep_color: bool, accept_truncated: bool = False) -> None:
        self._accept_truncated = accept_truncated
        self._deep_color, self._in_flight, self._condition = deep_color, 0, threading.Condition()

    @contextmanager
    def open_samples(self, path: ImageSource) -> Iterator[np.ndarray]:
        """Yield read-only samples, which count toward `PIXELS_IN_FLIGHT` until the block exits."""
        with ExitStack() as stack:
            with open_image(path) as image:
                stack.enter_context(self._reserve_pixels(image.width * image.height))
                if (samples := _decode_large_jpeg(path, image)) is None:
                    samples = decode_samples(path, image, self._deep_color)
                if not self._accept_truncated:
                    check_jpeg_complete(path, image, samples)
            del image  # frees Pillow's copy of the pixels
            yield samples

    @contextmanager
    def _reserve_pixels(self, pixels: int) -> Iterator[None]:
        """Block until `pixels` fit in the limit, and release them on exit."""
        with self._condition:
            while self._in_flight and self._in_flight + pixels > PIXELS_IN_FLIGHT:
                self._condition.wait()
            self._in_flight += pixels
        try:
            yield
        finally:
            with self._condition:
                self._in_flight -= pixels
                self._condition.notify_all()


def decode_jpeg_exact(content: tf.Tensor | bytes) -> tf.Tensor:
    # The default DCT method is faster, but its pixels differ from Pillow's.
    return tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE")


def _decode_large_jpeg(path: ImageSource, image: ImageFile) -> np.ndarray | None:
    """Decode a large, upright, baseline RGB JPEG. Return None to fall back to Pillow."""
    if (
        image.width * image.height not in LARGE_JPEGS
        or image.format not in ("JPEG", "MPO")
        or image.mode != "RGB"
        or "progressive" in image.info
        or get_orientation_transpose(image) is not None
    ):
        return None
    with open_binary(path) as file:
        content = file.read()
    if content.endswith(JPEG_ENDINGS[0]):
        with suppress(tf.errors.InvalidArgumentError), tf.device("CPU"):
            return np.asarray(memoryview(decode_jpeg_exact(content)))  # `numpy()` would copy
    return None
