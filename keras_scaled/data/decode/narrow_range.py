"""Fit a pixel range to samples that occupy a small part of the range of their bit depth.

Temperatures of 285 to 310 K are an example: scaled from 0-1023, they would have 7 gray levels.
"""

import math
from typing import Any

import numpy as np

MAX_LOW_BIT_VALUE = 16
"""An 8-bit set whose maximum is at most this has a low bit depth. Above it, the set is dark."""

MAX_LOW_BIT_GRAY_VALUE = 24
"""The same limit for single-channel sets, which are less likely to be photos."""

PERCENTILES = (5, 50, 95)
GRID_SIZE = 16
"""Percentiles are estimated from at least this many evenly spaced rows and columns."""

SATURATED_VALUE = 65535
"""The value of a 16-bit sensor's hot pixels. Like zero, it is no measurement."""

NO_DATA_MARGIN = 1 / 8
"""The fraction of the range's width that separates zeros (missing data) from the lowest sample."""


def compute_percentiles(images: np.ndarray, saturated_value: int) -> np.ndarray:
    """Return `PERCENTILES` of the brightest channel of `[N, H, W, C]` images, as rows of N.

    Zeros and `saturated_value` mark missing data and are excluded. Without other samples, the
    percentiles are zero. A last row holds the fraction of the samples that are included.
    """
    row_step, column_step = (max(1, side // GRID_SIZE) for side in images.shape[1:3])
    samples = images[:, ::row_step, ::column_step].max(3).reshape(len(images), -1)
    is_valid = (samples != 0) & (samples != np.float64(saturated_value))
    ordered = np.sort(np.where(is_valid, samples.astype(np.float32), np.inf))
    counts = is_valid.sum(1, keepdims=True)
    percentiles = np.take_along_axis(ordered, counts * PERCENTILES // 100, 1)
    return np.hstack([np.where(counts, percentiles, 0), counts / samples.shape[1]]).T


def is_narrow(minimum: Any, width: Any, nominal_white: Any, is_deep: Any) -> Any:
    """Return whether samples need a fitted range. The arguments are scalars or tensors.

    Dark photos start near zero, so an offset from zero is evidence of measurements.

    Args:
        minimum: the lowest non-zero sample.
        width: the highest sample minus `minimum`.
        nominal_white: the white value of the bit depth that holds the samples.
        is_deep: False if the samples may be 8-bit values in a wider type, or reach saturation.
            The nominal range suits those, so they must be both very narrow and far from zero.
    """
    very_narrow = 8 * width < nominal_white
    narrow_and_offset = (4 * width < nominal_white) & (4 * minimum > width)
    return (width > 0) & (
        (very_narrow & (minimum > width)) | (is_deep & (very_narrow | narrow_and_offset))
    )


def round_outward(black: float, white: float) -> tuple[float, float]:
    """Round a range outward at the second significant digit of its width."""
    digits = 1 - math.floor(math.log10(white - black))
    scale = 10.0**digits
    # The inner rounding absorbs float32's representation error.
    return (
        round(math.floor(round(black * scale, 3)) / scale, digits),
        round(math.ceil(round(white * scale, 3)) / scale, digits),
    )
