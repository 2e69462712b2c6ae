"""A cache of decoded images, in memory or on disk."""

import atexit
import ctypes
import io
import math
import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_scaled.errors import InputError

MEMORY_LIMIT = 512 << 20
"""A source whose prepared pixels take more bytes than this is cached on disk."""

Gather = Callable[[tf.Tensor], tf.Tensor]
"""A function that returns the cached images at the given row indices."""


def allocate_stores(*shapes: tuple[int, ...]) -> list["ImageStore"]:
    """Allocate a uint8 store for each shape: in memory if the total fits, and otherwise on disk."""
    total = sum(map(math.prod, shapes))
    if total <= MEMORY_LIMIT:
        return list(map(_MemoryArray, shapes))
    check_disk_space(total)
    return list(map(_DiskArray, shapes))


def create_gather(images: np.ndarray) -> Gather:
    with tf.device("CPU"):
        stored = tf.constant(images)
    return lambda rows: tf.gather(stored, rows)


class _MemoryArray:
    """Images written directly into a tensor's buffer, since converting an array would copy it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        with tf.device("CPU"):
            self._tensor = tf.raw_ops.Empty(shape=shape, dtype=tf.uint8)
        self._read_only = np.asarray(memoryview(self._tensor))
        pointer = ctypes.cast(self._read_only.ctypes.data, ctypes.POINTER(ctypes.c_uint8))
        self._rows = np.ctypeslib.as_array(pointer, shape)

    def __setitem__(self, row: int, image: np.ndarray) -> None:
        self._rows[row] = image

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._tensor, rows)


class _DiskArray:
    """Images in an anonymous temporary file, which is deleted however the process exits.

    The file is not memory-mapped, so its pages do not count toward the process's memory.
    """

    _last_read = -math.inf

    def __init__(self, shape: tuple[int, ...], file: io.BufferedIOBase | None = None) -> None:
        self.shape = shape
        self._file: io.BufferedIOBase = file or tempfile.TemporaryFile()  # noqa: SIM115
        # Not at exit, when a pipeline may still be prefetching.
        weakref.finalize(self, self._file.close).atexit = False
        self._lock = threading.Lock()
        atexit.unregister(self._wait_for_readers)
        atexit.register(self._wait_for_readers)

    def __setitem__(self, row: int, image: np.ndarray) -> None:
        with self._lock:
            self._file.seek(row * image.size)
            self._file.write(np.ascontiguousarray(image).data)

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        images = tf.numpy_function(self._read, [rows], tf.uint8, stateful=False)
        return tf.ensure_shape(images, (None, *self.shape[1:]))

    def _read(self, rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *self.shape[1:]), np.uint8)
        with self._lock:
            for row, image in zip(rows.tolist(), images, strict=True):
                self._file.seek(row * image.size)
                self._file.readinto(image.data)
                _DiskArray._last_read = time.monotonic()
        return images

    @staticmethod
    def _wait_for_readers() -> None:
        """Wait until partially consumed pipelines have filled their prefetch buffers.

        At shutdown, Python kills any thread inside `_read`, and TensorFlow would then hang waiting
        for that thread.
        """
        while time.monotonic() - _DiskArray._last_read < 1:
            time.sleep(0.1)


ImageStore = _MemoryArray | _DiskArray


def create_file_gather(path: Path, shape: tuple[int, ...]) -> Gather:
    """Return a `Gather` for a file of raw uint8 pixels."""
    if math.prod(shape) > MEMORY_LIMIT:
        return _DiskArray(shape, path.open("rb")).gather
    return create_gather(np.fromfile(path, np.uint8).reshape(shape))


def check_disk_space(required: int) -> None:
    """Raise `InputError` unless the temporary directory has `required` bytes free."""
    directory = tempfile.gettempdir()
    if required > (free := shutil.disk_usage(directory).free):
        raise InputError(
            f"The decoded images need {required / 1e9:.1f} GB, and {directory} has "
            f"{free / 1e9:.1f} GB free. Set TMPDIR to a larger disk, or use a smaller image size."
        )
