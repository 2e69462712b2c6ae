"""Keys for arrays whose pixels do not identify them. See `PixelRanges.needs_sample_key`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from keras_scaled.data.decode.pixel_range import LITERAL_RANGES, PixelRanges, PixelStatistics
from keras_scaled.data.sources.examples import ArrayExamples, hash_pixels


@dataclass(kw_only=True)
class SampleKeyedArrays(ArrayExamples):
    """Arrays with precomputed keys.

    Attributes:
        sample_keys: `[N, 2]`: each image's key, and its key under literal pixel ranges.
    """

    sample_keys: np.ndarray

    def select(self, indices: np.ndarray) -> Self:
        return replace(super().select(indices), sample_keys=self.sample_keys[indices])


def attach_sample_keys(
    examples: ArrayExamples, samples: Iterable[np.ndarray], statistics: Sequence[PixelStatistics]
) -> ArrayExamples:
    """Return `examples`, with keys from each image's stored `samples` if any image needs one."""
    ranges = examples.pixel_ranges
    if not any(map(ranges.needs_sample_key, statistics)):
        return examples
    stated_ranges = PixelRanges(ranges.byte, ranges.whole, ranges.real, stated=True, literal=True)
    literal_ranges = (stated_ranges if ranges.stated else LITERAL_RANGES).fill_missing(statistics)
    keys = []
    for image, pixels, stats in zip(samples, examples.images, statistics, strict=True):
        values = ranges.get_key_samples(image, stats) if ranges.needs_sample_key(stats) else pixels
        keys.append((hash_pixels(values), hash_pixels(literal_ranges.convert(image, stats))))
    return SampleKeyedArrays(**vars(examples), sample_keys=np.array(keys, np.uint64))
