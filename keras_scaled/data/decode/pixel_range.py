"""Convert stored samples to 0-255 pixels: the pixel range and the alpha background.

A file does not declare whether its 16 bits hold 8, 12 or 16, and one dark image is weak evidence.
The range is therefore inferred from the statistics of all images in the dataset.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from keras_scaled.data.decode import narrow_range
from keras_scaled.errors import InputError
from keras_scaled.messages import warn

Range = tuple[float, float]
"""The sample values of black and white."""

SampleKind = Literal["byte", "whole", "real"]
"""How samples are stored: in 8 bits, as wider integers, or as floats."""

NOMINAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
WHITE, GRAY, BLACK = 255, 128, 0
MIN_CONTRAST = 32
"""An object whose mean is within this many gray levels of the background is hard to see."""

OVERSHOOT = 0.1
"""The fraction of the range by which resampling can overshoot it."""

PIXELS_PER_OUTLIER = 100_000
"""An image may have one hot or dead pixel, and one more for this many pixels."""

_MIN_IMAGE_LEVELS = 8  # A warning is printed if the typical image spans fewer gray levels,
_MIN_SET_LEVELS = 20  # or if the typical images together span fewer than this.
_AMBIGUOUS_PEAK = 24  # A maximum between 1 and this fits neither 0-1 nor 0-255.
_RANGE_HINT = "or set pixel_range to the values of black and white, such as [0, 4095]"


class PixelStatistics(NamedTuple):
    """The sample statistics of one image. The `low` and `top` values exclude outlier pixels."""

    kind: SampleKind
    low: float
    top: float
    peak: float
    nonzero_low: float  # ignores zeros, which mark missing data in measurements
    unsaturated_top: float  # ignores `SATURATED_VALUE`, or in 8 bits a no-data corner of 255
    percentile_5: float  # see `narrow_range.compute_percentiles`
    median: float
    percentile_95: float
    valid_fraction: float
    channel_count: int
    fractional: bool
    stretched: bool  # 8 bits that were widened to 16: every sample is a multiple of 257
    visible_mean: float | None  # the mean of the visible samples, if some are transparent
    has_extra_band: bool  # the fourth channel resembles an image band, and not an alpha mask
    constant_alpha: bool  # one partial opacity covers the image, so it masks nothing


def compute_statistics(images: np.ndarray) -> list[PixelStatistics]:
    """Return the statistics of each `[N, H, W, C]` image. Channel 2 or 4 may be alpha."""
    step = max(1, (1 << 22) // images[0].size)
    batches = (images[start : start + step] for start in range(0, len(images), step))
    return [stats for batch in batches for stats in _analyze_batch(batch)]


@dataclass(frozen=True)
class PixelRanges:
    """The pixel range of each `SampleKind`, and the background gray level. None means unset.

    Attributes:
        stated: the user specified a range, so samples outside it are clipped and not rejected.
        literal: no range is fitted, a constant alpha channel is blended, and a truncated JPEG is
            accepted if it can be decoded. Inference must use the same value as training.
        per_file: each float file or array has a nominal range of its own, and 16-bit color gives
            only its upper 8 bits.
    """

    byte: Range | None = None
    whole: Range | None = None
    real: Range | None = None
    background: int | None = None
    stated: bool = False
    literal: bool = False
    per_file: bool = False

    @property
    def deep_color(self) -> bool:
        return not self.per_file

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "PixelRanges":
        spans = {kind: tuple(stored[kind]) for kind in get_args(SampleKind) if stored[kind]}
        return PixelRanges(**{**stored, **spans})

    @property
    def non_default_fields(self) -> dict[str, Any]:
        """The fields that a client needs: those that differ from 8 bits on a white background."""
        if self.per_file:
            return {}
        values = {key: getattr(self, key) for key in (*get_args(SampleKind), "background")}
        return {key: x for key, x in values.items() if x not in (None, (0, 255), WHITE)}

    def get_range(self, stats: PixelStatistics) -> Range | None:
        return getattr(self, stats.kind)

    def describe_inferred_ranges(self) -> list[str]:
        """Return a notice for each inferred range that is not the default of its data type."""
        defaults = [(0, 255), (0, 65535), None]
        ranges = {self.byte, self.whole, None if self.real == (0, 1) else self.real}
        return [
            f"Inferred the pixel range from the images: {black:.10g} is black and {white:.10g} is "
            "white. Set pixel_range to override it."
            for black, white in sorted(x for x in ranges if x and x not in defaults)
            if not self.stated
        ]

    def fit_narrow_ranges(self, stats: Sequence[PixelStatistics]) -> "PixelRanges":
        """Return a copy with a fitted range for each kind of sample that needs one.

        Only `UNSET_RANGES` changes: a trained model must see new images in its training range.
        """
        if self != UNSET_RANGES:
            return self
        ranges: dict[str, Any] = {
            kind: _fit_robust_range([x for x in stats if x.kind == kind])
            for kind in sorted({x.kind for x in stats})
        }
        # A measurement has the same meaning when it is later passed in another data type.
        fitted_range = next(filter(None, ranges.values()), None)
        return PixelRanges(**dict[str, Any](whole=fitted_range, real=fitted_range) | ranges)

    def needs_sample_key(self, stats: PixelStatistics) -> bool:
        """Return whether an image is identified by `get_key_samples`, and not by its pixels.

        Nominal pixels can be equal for distinct images of a narrow range, and fitted pixels depend
        on the rest of the set. The stored samples have neither fault.
        """
        black, white = self.get_range(stats) or (0, 255)
        narrow = 2 * black > white if self.stated else is_fitted((black, white))
        return not self.literal and (narrow or stats.constant_alpha)

    def get_key_samples(self, image: np.ndarray, stats: PixelStatistics) -> np.ndarray:
        """Return the stored samples in a canonical data type, without an unused alpha channel."""
        samples = image if self._is_blended(stats) else _split_alpha(image)[0]
        return samples.astype(np.uint8 if stats.kind == "byte" else np.float32)

    def fill_missing(self, stats: Sequence[PixelStatistics]) -> Self:
        """Return a copy whose unset ranges and background are inferred from `stats`."""
        result = self
        for kind in {x.kind for x in stats}:
            if getattr(self, kind) is None:
                white = _infer_white([x for x in stats if x.kind == kind])
                result = replace(result, **dict[str, Any]({kind: (0, white)}))
        if self.background is None and any(map(self._is_blended, stats)):
            result = replace(result, background=result._choose_background(stats))
        return result

    def infer_for_dataset(
        self,
        stats: Mapping[str, Sequence[PixelStatistics]],
        pixel_range: Range | None = None,
        fit_ranges: bool = True,
    ) -> "PixelRanges":
        """Infer the ranges from the `stats` of each split. Raise `InputError` if ambiguous."""
        all_stats = [x for split in stats.values() for x in split]
        kinds = {x.kind for x in all_stats}
        result: PixelRanges = self
        if pixel_range:
            ranges: dict[str, Any] = dict.fromkeys(kinds - {"byte"} or kinds, pixel_range)
            result = replace(self, stated=True, **ranges)
        for kind in sorted(kind for kind in kinds if getattr(result, kind) is None):
            _check_scale({name: [x for x in xs if x.kind == kind] for name, xs in stats.items()})
        if self.background is None and 4 * sum(x.has_extra_band for x in all_stats) > len(
            all_stats
        ):
            raise InputError(
                "the images' last channel looks like a band of its own, such as infrared, and "
                "not like transparency. Save the three bands that the model should see"
            )
        if fit_ranges:
            result = result.fit_narrow_ranges(all_stats)
        result = result.fill_missing(all_stats)
        for x in all_stats:
            result.check_range(x)
        return result

    def check_range(self, stats: PixelStatistics) -> None:
        """Raise `InputError` if the image's samples lie outside `get_accepted_range`."""
        if self.stated or stats.kind == "byte" or (span := self.get_range(stats)) is None:
            return
        if _is_out_of_range(stats, span):
            raise InputError(
                f"pixels run from {stats.low:g} to {stats.top:g}, outside the range of {span[0]:g} "
                f"to {span[1]:g} that they are read in. Save them in that range"
            )

    def get_conversion(self, stats: PixelStatistics) -> tuple[Range | None, int | None]:
        """Return the range and the background with which this image is converted."""
        span = self.get_range(stats)
        # A full-range image keeps 0-255, even in a dataset of masks in 0-1 or 0-15.
        if stats.kind == "byte" and span and not self.stated:
            top = stats.percentile_95 if is_fitted(span) else stats.peak
            span = (0, 255) if top >= 2 * span[1] else span
        elif stats.kind == "real" and self.per_file:
            span = (0, 65535 if stats.peak > 256 else 255 if stats.peak > 2 else 1)
        return span, self.background if self._is_blended(stats) else None

    def convert(self, image: np.ndarray, stats: PixelStatistics) -> np.ndarray:
        """Convert one image's samples to uint8, with 1 or 3 channels."""
        span, background = self.get_conversion(stats)
        assert span is not None
        color, alpha = _split_alpha(image)
        color = scale_to_uint8(color, span)
        if alpha is None or background is None:
            return color
        mask = scale_to_uint8(alpha, (0, _get_white(alpha.max()))).astype(np.uint16)
        return alpha_blend(color, mask, background).astype(np.uint8)

    def _is_blended(self, stats: PixelStatistics) -> bool:
        return stats.visible_mean is not None and (self.literal or not stats.constant_alpha)

    def _choose_background(self, stats: Iterable[PixelStatistics]) -> int:
        """Return white, or else the background that contrasts with the visible pixels."""
        means = [
            255 * (x.visible_mean - span[0]) / (span[1] - span[0])
            for x in stats
            if x.visible_mean is not None
            and self._is_blended(x)
            and (span := self.get_conversion(x)[0])
        ]
        if max(means) < WHITE - MIN_CONTRAST:
            return WHITE
        return BLACK if min(means) > BLACK + MIN_CONTRAST else GRAY


UNSET_RANGES = PixelRanges()
LITERAL_RANGES = PixelRanges(literal=True)


def is_fitted(span: Range) -> bool:
    """Return whether `span` differs from the nominal range of every bit depth."""
    return span[0] != 0 or span[1] not in NOMINAL_WHITES


def get_accepted_range(span: Range) -> Range:
    """Return the limits within which samples outside `span` are clipped, and not refused.

    A fitted range only covers the training images, so new images may exceed it by its own width.
    """
    tolerance = (span[1] - span[0]) * (1 if is_fitted(span) else OVERSHOOT)
    return span[0] - tolerance, span[1] + tolerance


def _is_out_of_range(stats: PixelStatistics, span: Range) -> bool:
    """Return whether an image exceeds `get_accepted_range`. For a fitted range, by its median."""
    minimum, maximum = get_accepted_range(span)
    low, top = (stats.median, stats.median) if is_fitted(span) else (stats.nonzero_low, stats.top)
    return bool(low and low < minimum) or top > maximum


def scale_to_uint8(samples: np.ndarray, span: Range) -> np.ndarray:
    """Map `span` linearly to 0-255, then round and clip."""
    if samples.dtype == np.uint8 and span == (0, 255):
        return samples
    scaled = np.subtract(samples, span[0], dtype=np.float32)
    scaled *= 255 / (span[1] - span[0])
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)


def alpha_blend(color: Any, alpha: Any, background: Any) -> Any:
    """Composite `color` over a gray level, rounded. Takes integer arrays or tensors in 0-255."""
    return (color * alpha + (255 - alpha) * background + 127) // 255


def _split_alpha(images: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    return (images, None) if images.shape[-1] % 2 else (images[..., :-1], images[..., -1:])


def _analyze_batch(images: np.ndarray) -> Iterable[PixelStatistics]:
    """Return the statistics of `[N, H, W, C]` images, vectorized over the batch."""
    color, alpha = _split_alpha(images)
    count, dtype = len(images), images.dtype
    kind: SampleKind = (
        "real" if dtype.kind == "f" else "byte" if dtype in (np.uint8, bool) else "whole"
    )
    low = nonzero_low = fractional = stretched = np.zeros(count, bool)
    top = unsaturated_top = peak = color.max((1, 2, 3))
    saturated_value = WHITE if kind == "byte" else narrow_range.SATURATED_VALUE
    percentiles = narrow_range.compute_percentiles(color, saturated_value)
    if kind == "byte":
        has_no_data = (color[:, [0, 0, -1, -1], [0, -1, 0, -1]] == WHITE).any((1, 2))
        has_no_data &= percentiles[2] <= narrow_range.MAX_LOW_BIT_GRAY_VALUE
        selected, unsaturated_top = color[has_no_data], peak.copy()
        unsaturated_top[has_no_data] = selected.max((1, 2, 3), where=selected != WHITE, initial=0)
    else:
        flat = color.reshape(count, -1)
        pixels = flat.shape[1] // color.shape[3]
        outliers = min(
            color.shape[3] * (1 + pixels // PIXELS_PER_OUTLIER), (flat.shape[1] - 1) // 2
        )
        low, top = (np.partition(flat, i, 1)[:, i] for i in (outliers, -1 - outliers))
        nonzero_low = low
        if not low.all():
            nonzero = np.where(flat == 0, top[:, None], flat)
            nonzero_low = np.partition(nonzero, outliers, 1)[:, outliers]
        unsaturated_top = top
        if (top == np.float64(narrow_range.SATURATED_VALUE)).any():
            unsaturated = np.where(flat == narrow_range.SATURATED_VALUE, 0, flat)
            unsaturated_top = np.partition(unsaturated, -1 - outliers, 1)[:, -1 - outliers]
        if kind == "real":
            fractional = (flat != np.rint(flat)).any(1)
        elif dtype.itemsize > 1:
            stretched = ~(flat % 257).any(1)
    masks = [(None, False, False)] * count if alpha is None else map(_analyze_alpha, color, alpha)
    statistics = low, top, peak, nonzero_low, unsaturated_top, *percentiles
    channel_counts = np.full(count, color.shape[3])
    columns = (x.tolist() for x in (*statistics, channel_counts, fractional, stretched))
    return (
        PixelStatistics(kind, *values, *mask) for *values, mask in zip(*columns, masks, strict=True)
    )


def _analyze_alpha(color: np.ndarray, alpha: np.ndarray) -> tuple[float | None, bool, bool]:
    """Return the `visible_mean`, `has_extra_band` and `constant_alpha` statistics."""
    opaque, lowest = _get_white(alpha.max()), alpha.min()
    # Some programs leave the channel at zero where they do not use it.
    if lowest >= opaque or not alpha.any():
        return None, False, False
    weights = alpha[..., 0].astype(np.float32)
    mean = np.sum(color.mean(2, np.float32) * weights) / weights.sum()
    partial = np.mean((weights > 0.02 * opaque) & (weights < 0.98 * opaque))
    is_uniform = (color.min((0, 1)) == color.max((0, 1))).all()
    constant = bool(lowest == alpha.max())
    return float(mean), bool(partial > 0.35 and not constant and not is_uniform), constant


def _get_white(top: float, tolerance: float = 0) -> int:
    """Return the white value of the lowest bit depth that holds `top`, within `tolerance`."""
    return next(
        (white for white in NOMINAL_WHITES if top <= (1 + tolerance) * white), NOMINAL_WHITES[-1]
    )


def _infer_white(stats: Sequence[PixelStatistics]) -> int:
    """Return the nominal white value of images that have the same `SampleKind`."""
    low, top = min(x.low for x in stats), max(x.top for x in stats)
    peak, kind = max(x.peak for x in stats), stats[0].kind
    if kind == "byte":
        return 1 if peak == 1 and len(stats) > 1 else 255
    if low < -OVERSHOOT * top:
        raise InputError(
            f"pixels run from {low:g} to {top:g}. The models normalise inside, so save them as "
            f"0-255 or 0-1, not normalised, {_RANGE_HINT}"
        )
    if peak and all(x.stretched for x in stats):
        return 65535
    tolerance = OVERSHOOT * (kind == "real")
    white = _get_white(top, tolerance)
    # If the other pixels are dark, the few bright ones are content, and not outliers.
    return white if 4 * top > white else _get_white(peak, tolerance)


def _fit_robust_range(stats: Sequence[PixelStatistics]) -> Range | None:
    """Return `_fit_range`, without outliers if they would leave the other images no contrast.

    Raises:
        InputError: an outlier image lies mostly outside the range of the others.
    """
    fitted_range, kind = _fit_range(stats), stats[0].kind
    if len(stats) == 1:
        return fitted_range
    black, white = fitted_range or (0, _infer_white(stats))
    typical_width = float(np.median([x.percentile_95 - x.percentile_5 for x in stats]))
    level_count = WHITE * typical_width / (white - black)
    if not 0 < level_count < MIN_CONTRAST:
        return fitted_range
    inliers = _select_inliers(stats, typical_width)
    if len(inliers) < len(stats) and any(x.percentile_5 < x.percentile_95 for x in inliers):
        inlier_range = _fit_range(inliers)
        if kind == "byte" and inlier_range:
            return inlier_range
        # Dark photos need no fit of their own, and have the bit depth of the brighter ones.
        if kind != "byte" and (inlier_range or _infer_white(inliers) < _infer_white(stats)):
            low = min(x.nonzero_low for x in inliers if x.nonzero_low)
            span = _finalize_range(inliers, low, max(x.unsaturated_top for x in inliers))
            if outlier_count := sum(_is_out_of_range(x, span) for x in stats):
                raise InputError(
                    f"{outlier_count} of {len(stats)} images exceed the range of the others, so "
                    "they seem to be on different scales. Remove them, or set pixel_range to "
                    f"[{span[0]:.10g}, {span[1]:.10g}] to clip them or to "
                    f"[{black:.10g}, {white:.10g}] to keep their values"
                )
            return span
    measured = [x for x in stats if x.median]
    low = float(np.percentile([x.percentile_5 for x in measured], 10))
    top = float(np.percentile([x.percentile_95 for x in measured], 90))
    if level_count < _MIN_IMAGE_LEVELS or WHITE * (top - low) / (white - black) < _MIN_SET_LEVELS:
        low, top = narrow_range.round_outward(low, top)
        warn(
            f"Most pixels of a typical image span only {math.ceil(level_count)} of 256 gray "
            f"levels in the range [{black:.10g}, {white:.10g}]. That suits dark photos and small "
            f"bright objects. Otherwise set pixel_range to [{low:.10g}, {top:.10g}], which clips "
            "the other pixels."
        )
    return fitted_range


def _select_inliers(
    stats: Sequence[PixelStatistics], typical_width: float
) -> Sequence[PixelStatistics]:
    """Return the images that exceed the range of four fifths of the set by at most its width.

    If the typical image is mostly zero or fills little of that range, as masks and star fields
    do, the extreme samples are the content, and all images are returned.
    """
    index = max(len(stats) // 5, int(len(stats) > 2))
    low = sorted(x.nonzero_low for x in stats)[index]
    top = sorted(x.unsaturated_top for x in stats)[-1 - index]
    width = top - low
    is_sparse = np.median([x.valid_fraction for x in stats]) < 0.5
    if is_sparse or not 0 < width <= 4 * typical_width:
        return stats
    lower, upper = low - width, top + width
    return [x for x in stats if x.unsaturated_top <= upper and (x.nonzero_low or low) >= lower]


def _fit_range(stats: Sequence[PixelStatistics]) -> Range | None:
    """Return the range that images of one kind occupy, or None if the nominal range suits them."""
    kind, peak = stats[0].kind, max(x.peak for x in stats)
    if kind == "byte":
        is_gray = all(x.channel_count == 1 for x in stats)
        limit = narrow_range.MAX_LOW_BIT_GRAY_VALUE if is_gray else narrow_range.MAX_LOW_BIT_VALUE
        top = max(x.unsaturated_top for x in stats)
        return (0, top) if 1 < top <= limit and len(stats) > 1 else None
    nominal_white = _infer_white(stats)
    top = max(x.top for x in stats)
    if saturated := top == narrow_range.SATURATED_VALUE:
        top = max(x.unsaturated_top for x in stats)
    elif nominal_white > _get_white(top):  # The brightest pixels are content, not outliers.
        top = peak
    minimum = min((x.nonzero_low for x in stats if x.nonzero_low), default=top)
    exceeds_8_bits = not all(x.stretched for x in stats) and (
        nominal_white > 255 or (nominal_white == 255 and any(x.fractional for x in stats))
    )
    is_deep = exceeds_8_bits and not saturated
    if not narrow_range.is_narrow(minimum, top - minimum, nominal_white, is_deep):
        return None
    return _finalize_range(stats, minimum, top)


def _finalize_range(stats: Sequence[PixelStatistics], minimum: float, top: float) -> Range:
    """Add a margin above missing data to the range of non-zero samples, and round float limits."""
    if any(x.low == 0 for x in stats):
        minimum = max(0, minimum - narrow_range.NO_DATA_MARGIN * (top - minimum))
    return narrow_range.round_outward(minimum, top) if stats[0].kind == "real" else (minimum, top)


def _check_scale(stats: Mapping[str, Sequence[PixelStatistics]]) -> None:
    """Raise `InputError` if images of one kind fit no standard range, or mix several."""
    all_stats = [x for split in stats.values() for x in split]
    white, byte = _infer_white(all_stats), all_stats[0].kind == "byte"
    peak = max(x.peak for x in all_stats)
    if not byte and 0 < peak <= {1: _AMBIGUOUS_PEAK / 255, 255: _AMBIGUOUS_PEAK}.get(white, 0):
        raise InputError(
            f"pixels reach {peak:g}, which fits neither 0-1 nor 0-255. Save them in one of those "
            f"ranges, not normalised, {_RANGE_HINT}"
        )
    peaks = {name: max(x.peak for x in split) for name, split in stats.items() if split}
    for name, top in peaks.items():
        dark = top == 1 if byte else 0 < 8 * top < white
        if dark and len(stats[name]) > 1 and _infer_white(stats[name]) < white:
            raise InputError(
                f"the {name} images reach {top:g} and others reach {peak:g}, so the splits are on "
                f"different scales. Save them all in one range, {_RANGE_HINT}"
            )
    for depth in (x for x in NOMINAL_WHITES[1:] if x < white):
        # Dark images have any maximum. Those of a lower bit depth peak at its white, below a gap.
        gap = not any(depth < x.top <= 1.5 * depth for x in all_stats)
        full = ([0.9 * depth <= x.top <= depth for x in split] for split in stats.values())
        if gap and any(sum(split) > max(1, len(split) / 4) for split in full):
            raise InputError(
                f"many images reach {depth} and others reach {peak:g}, so they seem to be on "
                f"different scales. Save them all in one range, {_RANGE_HINT}"
            )
    unit = [x.top for x in all_stats if x.fractional and x.top <= 1 + OVERSHOOT]
    if white > 1 and unit and (max(unit) > 0.5 or 2 * len(unit) > len(all_stats)):
        raise InputError(
            f"{len(unit)} of the images lie within 0-1 and others reach {peak:g}, so they seem to "
            f"be on different scales. Save them all in one range, {_RANGE_HINT}"
        )
