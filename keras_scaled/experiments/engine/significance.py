"""Significance tests for differences between means over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_scaled.tasks.significance import CONFIDENCE


@dataclass(frozen=True)
class PooledStd:
    """The pooled standard deviation between seeds, and its degrees of freedom."""

    std: float
    dof: int

    def compute_margin(self, *counts: int, tests: int = 1) -> float:
        """Return the half-width of the t confidence interval of a mean or a difference of means.

        `counts` has the seed count of each mean. `tests` applies a Bonferroni correction, for the
        best of several comparisons.
        """
        from scipy.stats import t

        quantile = t.ppf(1 - (1 - CONFIDENCE) / (2 * tests), self.dof)
        return float(quantile * self.std * math.sqrt(sum(1 / count for count in counts)))


def compute_pooled_std(groups: Sequence[Sequence[float]], min_std: float = 0) -> PooledStd | None:
    """Return the pooled standard deviation of `groups`, or None if none has two seeds.

    `min_std` is a lower bound, since seeds that tie do not prove that the variance is zero.
    """
    dof = sum(len(group) - 1 for group in groups if group)
    sum_of_squares = sum(len(group) * float(np.var(group)) for group in groups if group)
    return PooledStd(max(math.sqrt(sum_of_squares / dof), min_std), dof) if dof else None


@dataclass(frozen=True)
class MeanDifference:
    """A difference between two means over seeds, and the half-width of its confidence interval."""

    value: float
    margin: float | None

    @classmethod
    def estimate(
        cls,
        first: Sequence[float],
        second: Sequence[float],
        noise: PooledStd | None,
        tests: int = 1,
    ) -> Self:
        """Return the mean of `first` minus that of `second`, corrected for `tests` comparisons."""
        margin = noise.compute_margin(len(first), len(second), tests=tests) if noise else None
        return cls(float(np.mean(first) - np.mean(second)), margin)

    @property
    def is_significant(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin

    def describe(self, other: str) -> str:
        """Return the predicate of a sentence that compares the first mean with `other`."""
        if self.margin is None:
            return f"differs from {other} by {100 * self.value:+.1f} points (on one seed)"
        verb = "beats" if self.value > 0 else "loses to"
        verb = verb if self.is_significant else "cannot be told from"
        return f"{verb} {other} ({100 * self.value:+.1f} ± {100 * self.margin:.1f} points)"
