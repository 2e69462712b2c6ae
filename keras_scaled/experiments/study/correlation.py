"""Correlations and distributions of networks' errors."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from keras_scaled.errors import InputError
from keras_scaled.tasks.significance import CONFIDENCE

MIN_FOR_INTERVAL = 8
_RESAMPLES = 2000


def ecdf(errors: ArrayLike, x: float) -> float:
    """Return the empirical CDF at `x`: the fraction of `errors` below it.

    Args:
        errors: one for each network.
        x: an error, in the same unit.
    """
    values = _to_finite_array("errors", errors)
    with suppress(TypeError):
        if len(values) and not math.isnan(x):
            return float(np.mean(values < x))
    raise InputError("The eCDF needs at least one error, and one number as x.")


def apr(errors_a: ArrayLike, errors_b: ArrayLike) -> float:
    """Return the Pearson correlation (APR) of the same networks' errors on two data sets.

    Args:
        errors_a, errors_b: one error for each network, in the same order. At least three.
    """
    a, b = _to_finite_array("errors_a", errors_a), _to_finite_array("errors_b", errors_b)
    if len(a) != len(b):
        raise InputError(f"Each network needs an error in both lists: got {len(a)} and {len(b)}.")
    if reason := _find_undefined_reason(a, b, min_count=3):
        raise InputError(f"There is no correlation to give: {reason}.")
    return float(_compute_pearson(a, b))


@dataclass(frozen=True)
class Correlation:
    """Correlations with bootstrap intervals over the networks. All are None if `reason` is set."""

    networks: int
    reason: str | None = None
    pearson: float | None = None
    interval: tuple[float, float] | None = None
    spearman: float | None = None
    spearman_interval: tuple[float, float] | None = None

    @property
    def sign(self) -> int:
        """1 or -1 if both intervals lie on that side of zero, and otherwise 0.

        A few networks at chance level on all data sets suffice to bring Pearson's r alone near 1.
        """
        bounds = (*(self.interval or (0,)), *(self.spearman_interval or (0,)))
        return (min(bounds) > 0) - (max(bounds) < 0)


def correlate(first: Sequence[float], second: Sequence[float]) -> Correlation:
    """Return the Pearson and Spearman correlations, with bootstrap confidence intervals."""
    from scipy.stats import norm, rankdata, t

    a, b = np.array(first, float), np.array(second, float)
    if reason := _find_undefined_reason(a, b, MIN_FOR_INTERVAL):
        return Correlation(len(a), reason)
    # Sort first, so that the intervals do not depend on the order of a file's rows.
    order = np.lexsort((b, a))
    samples = order[np.random.default_rng(0).integers(len(a), size=(_RESAMPLES, len(a)))]
    samples = samples[(np.ptp(a[samples], axis=1) > 0) & (np.ptp(b[samples], axis=1) > 0)]

    def compute_both(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _compute_pearson(x, y), _compute_pearson(rankdata(x, axis=-1), rankdata(y, axis=-1))

    # Expanded percentile interval: plain percentiles are too narrow for a few dozen networks.
    t_value = t.ppf((1 + CONFIDENCE) / 2, len(a) - 2) * math.sqrt(len(a) / (len(a) - 1))
    tails = norm.cdf([-t_value, t_value])
    pearson, spearman = map(float, compute_both(a[order], b[order]))
    resampled = compute_both(a[samples], b[samples])
    pearson_ci, spearman_ci = (tuple(np.quantile(r, tails).tolist()) for r in resampled)
    return Correlation(len(a), None, pearson, pearson_ci, spearman, spearman_ci)


def _to_finite_array(name: str, values: ArrayLike) -> np.ndarray:
    """Return `values` as a 1-D array of finite floats, or raise `InputError` naming `name`."""
    try:
        numbers = np.asarray(values, float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a list of numbers, one for each network.") from None
    if numbers.ndim != 1:
        raise InputError(f"{name} must be a flat list, with one number for each network.")
    if count := int(np.sum(~np.isfinite(numbers))):
        raise InputError(f"{name} has {count} missing or infinite values: leave out failed runs.")
    return numbers


def _find_undefined_reason(a: np.ndarray, b: np.ndarray, min_count: int) -> str | None:
    """Return why the correlation of `a` and `b` is undefined, or None if it is defined."""
    if len(a) < min_count:
        return f"too few networks: {len(a)} of the {min_count} needed"
    if any(np.ptp(values) <= 1e-12 * np.abs(values).max() for values in (a, b)):
        return "the values on one side are constant"
    return None


def _compute_pearson(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the Pearson correlation along the last axis."""
    a, b = a - a.mean(-1, keepdims=True), b - b.mean(-1, keepdims=True)
    return np.clip((a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1)), -1, 1)
