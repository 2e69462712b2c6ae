"""Confidence intervals and paired tests, over the images of a split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

CONFIDENCE = 0.95
MIN_IMAGES = 20
"""With fewer images, no difference counts as significant."""
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


@dataclass(frozen=True)
class PairedDifference:
    """The mean difference between two models' losses or hits on the same `count` images.

    Pairing removes most of the variance, which comes from the difficulty of each image.
    """

    mean: float
    standard_error: float  # of the mean difference
    count: int

    @classmethod
    def estimate(cls, first: ArrayLike, second: ArrayLike) -> Self:
        """Return the mean of `first` minus `second`, which have one value for each image."""
        deltas = np.subtract(first, second, dtype=float)
        count = len(deltas)
        deviation = float(deltas.std(ddof=1)) if count > 1 else math.inf
        return cls(float(deltas.mean()), deviation / math.sqrt(count), count)

    @property
    def is_significant(self) -> bool:
        """Whether a paired t-test finds the difference significant."""
        from scipy.stats import t

        return self.count >= MIN_IMAGES and bool(
            abs(self.mean) > t.ppf((1 + CONFIDENCE) / 2, self.count - 1) * self.standard_error
        )

    @property
    def exceeds_standard_error(self) -> bool:
        """Whether the mean is above zero by Breiman's one-standard-error rule."""
        return self.mean > self.standard_error


def compute_interval(accuracy: float, count: int) -> tuple[float, float]:
    """Return the Wilson score interval of `accuracy` on `count` images."""
    center = accuracy + _Z**2 / (2 * count)
    margin = _Z * math.sqrt(accuracy * (1 - accuracy) / count + (_Z / (2 * count)) ** 2)
    low, high = ((center + sign * margin) / (1 + _Z**2 / count) for sign in (-1, 1))
    return max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy))


def compute_mean_interval(proportions: Sequence[tuple[float, int]]) -> tuple[float, float]:
    """Return the interval of the mean of independent (proportion, count) pairs, such as recalls.

    Their Wilson intervals are combined by the method of variance estimates recovery (MOVER).
    """
    values = np.array([value for value, _ in proportions])
    bounds = np.array([compute_interval(*pair) for pair in proportions])
    below, above = np.linalg.norm(bounds - values[:, None], axis=0) / len(values)
    return float(values.mean() - below), float(values.mean() + above)


def compute_mcnemar_p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the two-sided p-value of McNemar's exact test on two models' per-image hits."""
    from scipy.stats import binomtest

    count = int(np.sum(first != second))
    return float(binomtest(int(np.sum(first & ~second)), count).pvalue) if count else 1.0


def compute_difference_interval(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Return the interval of one model's accuracy minus another's, from their per-image hits.

    This is the adjusted Wald interval of Agresti and Min (2005). It stays wide where few images
    differ, whereas a t interval shrinks to a point.
    """
    deltas = np.subtract(first, second, dtype=float)
    count = len(deltas) + 2
    mean = deltas.sum() / count
    standard_error = math.sqrt(((np.abs(deltas).sum() + 1) / count - mean**2) / count)
    margin = _Z * standard_error
    return max(-1.0, float(mean - margin)), min(1.0, float(mean + margin))
