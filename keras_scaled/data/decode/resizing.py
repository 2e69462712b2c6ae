"""A compiled implementation of TensorFlow's antialiased bicubic resize, for one array.

The result is bit-exact, because it performs TensorFlow's float32 operations in the same order. A
fused multiply-add or a reordered sum would change some pixels.
"""

import ctypes
import threading
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from keras_scaled import compilation

_BYTES, _FLOATS, _SPANS = "CPointer(uint8)", "CPointer(float32)", "CPointer(intp)"
_AXIS = f"intp, intp, {_SPANS}, {_FLOATS}"
_SIGNATURE = f"void({_BYTES}, intp, intp, intp, {_AXIS}, {_AXIS}, {_FLOATS}, {_FLOATS}, {_BYTES})"
_LANES = _ROWS = 4
_load_lock = threading.Lock()


def is_available() -> bool:
    with _load_lock:
        return _load_kernel() is not None


@cache
def _load_kernel() -> Any:
    """Return the compiled `_resize`, which releases the GIL, or None if it is unavailable."""
    try:
        if not (processor := compilation.get_host_processor()):
            return None
        build = partial(compilation.compile_functions, {_resize: _SIGNATURE}, processor, True)
        code = compilation.get_or_compile("resize", [Path(__file__)], processor, build)
        address = compilation.load_object_code(code, _resize.__name__, {})
    except compilation.COMPILER_ERRORS:
        return None
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * _resize.__code__.co_argcount)(address)


def resize_bicubic(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a uint8 `[H, W, C]` image with at most four channels. Requires `is_available()`."""
    height, width, channels = image.shape
    assert image.dtype == np.uint8 and image.size and channels <= _LANES
    if image.strides[1:] != (channels, 1) or image.strides[0] < 0:
        image = np.ascontiguousarray(image)
    result = np.empty((*size, channels), np.uint8)
    lines = [np.zeros(_ROWS * (side * channels + _LANES), np.float32) for side in (width, size[1])]
    axes = *_compute_taps(height, size[0]), *_compute_taps(width, size[1])
    arguments = image, image.strides[0], width, channels, *axes, *lines, result
    _load_kernel()(*[x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments])
    return result


@lru_cache(maxsize=1024)
def _compute_taps(old: int, new: int) -> tuple[int, int, np.ndarray, np.ndarray]:
    """Return `new`, the tap count, and each output pixel's first input index and weights."""
    step = 1 / (np.float32(new) / np.float32(old))
    kernel_scale = max(step, np.float32(1))
    centers = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step
    first = np.ceil(centers - 2 * kernel_scale - 0.5).astype(np.intp).clip(0, old - 1)
    last = np.floor(centers + 2 * kernel_scale - 0.5).astype(np.intp).clip(0, old - 1)
    taps = int((last - first).max()) + 1
    starts = np.minimum(first, old - taps)
    i = starts + np.arange(taps)
    x = np.abs((i.astype(np.float32) + 0.5 - centers) * (1 / kernel_scale))
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)
    weights[(x >= 2) | (i < first) | (i > last)] = 0
    weights *= 1 / weights.cumsum(1)[:, -1:]  # `sum` adds in another order
    return new, taps, starts, weights


def _resize(
    image: Any, stride: int, width: int, channels: int,
    rows: int, row_taps: int, row_starts: Any, row_weights: Any,
    columns: int, taps: int, starts: Any, weights: Any,
    wide: Any, narrow: Any, result: Any,
) -> None:  # fmt: skip
    """Resize separably: vertically into the buffer `wide`, then horizontally into `narrow`."""
    old, new = width * channels, columns * channels
    wide_step, narrow_step = old + _LANES, new + _LANES

    def resize_row(row: int, line: int) -> None:
        for x in range(old):
            wide[line + x] = 0
        # Unrolling over four input rows saves loads and stores of `wide`.
        for tap in range(0, row_taps - 3, 4):
            i, w = (row_starts[row] + tap) * stride, row * row_taps + tap
            a, b, c, d = row_weights[w], row_weights[w + 1], row_weights[w + 2], row_weights[w + 3]
            for x in range(old):
                total = wide[line + x] + a * np.float32(image[i + x])
                total += b * np.float32(image[i + stride + x])
                total += c * np.float32(image[i + 2 * stride + x])
                wide[line + x] = total + d * np.float32(image[i + 3 * stride + x])
        for tap in range(row_taps - row_taps % 4, row_taps):
            i, a = (row_starts[row] + tap) * stride, row_weights[row * row_taps + tap]
            for x in range(old):
                wide[line + x] += a * np.float32(image[i + x])

    # A pixel is one vector of four lanes. The next pixel overwrites those beyond the channels.
    def add_tap(pixel: Any, weight: Any, i: int) -> Any:
        a, b, c, d = wide[i], wide[i + 1], wide[i + 2], wide[i + 3]
        return (
            pixel[0] + weight * a,
            pixel[1] + weight * b,
            pixel[2] + weight * c,
            pixel[3] + weight * d,
        )

    def store(pixel: Any, i: int) -> None:
        narrow[i], narrow[i + 1], narrow[i + 2], narrow[i + 3] = pixel

    def resize_column(column: int) -> None:
        """Compute one output column of four rows, with shared weights and independent sums."""
        zero = np.float32(0)
        a = b = c = d = zero, zero, zero, zero
        for tap in range(taps):
            i, weight = (starts[column] + tap) * channels, weights[column * taps + tap]
            a, b = add_tap(a, weight, i), add_tap(b, weight, i + wide_step)
            c, d = add_tap(c, weight, i + 2 * wide_step), add_tap(d, weight, i + 3 * wide_step)
        store(a, column * channels)
        store(b, column * channels + narrow_step)
        store(c, column * channels + 2 * narrow_step)
        store(d, column * channels + 3 * narrow_step)

    for top in range(0, rows, _ROWS):
        lines = min(_ROWS, rows - top)
        for line in range(lines):
            resize_row(top + line, line * wide_step)
        for column in range(columns):
            resize_column(column)
        for line in range(lines):
            for x in range(new):
                level = np.int32(narrow[line * narrow_step + x] + np.float32(0.5))
                result[(top + line) * new + x] = min(max(level, np.int32(0)), np.int32(255))
