"""Scalings of equal cost, to compare compound scaling with each single axis."""

import math
from bisect import bisect_left
from dataclasses import astuple
from functools import cache

from keras_scaled.architecture.budget import Budget
from keras_scaled.architecture.grid import PAPER_TRIPLE
from keras_scaled.architecture.scaling import Scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError

_PERCENTAGES = range(100, 10_001)  # the multipliers that are searched


def find_equal_cost_scalings(spec: Spec, cost_ratio: float) -> dict[str, Scaling]:
    """Return "depth", "width", "resolution" and "compound" scalings of `spec` with equal MACs.

    Each costs about `cost_ratio` times `spec`. Depth has the coarsest steps, so the other three
    target the actual cost of the depth scaling.
    """

    @cache
    def compute_macs(growth: Scaling) -> float:
        try:
            return spec.scale_by(growth).cost.macs
        except InputError:  # The network exceeds a limit of `Spec`.
            return math.inf

    def scale_axis(axis: str, target_macs: float) -> Scaling:
        """Return the scaling of `axis` alone whose MACs are closest to `target_macs`."""

        def scale(percentage: int) -> Scaling:
            return Scaling(**{axis: percentage / 100})

        index = bisect_left(_PERCENTAGES, target_macs, key=lambda x: compute_macs(scale(x)))
        return find_closest([*map(scale, _PERCENTAGES[max(0, index - 1) : index + 1])], target_macs)

    def find_closest(options: list[Scaling], target_macs: float) -> Scaling:
        """Return the option closest to `target_macs`, preferring those above the baseline."""
        larger = [option for option in options if compute_macs(option) > baseline_macs] or options
        return min(larger, key=lambda option: abs(compute_macs(option) - target_macs))

    def clamp_to_baseline(growth: Scaling) -> Scaling:
        return Scaling(*(max(1, value) for value in astuple(growth)))

    def match_cost(depth: Scaling) -> dict[str, Scaling]:
        """Return the four scalings at the cost of `depth`."""
        target_macs = compute_macs(depth)
        largest = (budget.find_largest(factor * target_macs) for factor in (1, 1.04, 1.08))
        return {
            "depth": depth,
            "width": scale_axis("width", target_macs),
            "resolution": scale_axis("resolution", target_macs),
            "compound": find_closest([*map(clamp_to_baseline, largest)], target_macs),
        }

    def compute_mismatch(scalings: dict[str, Scaling]) -> float:
        """Return the spread of the log costs, plus a third of the log error from the target."""
        log_errors = [math.log(compute_macs(x) / requested_macs) for x in scalings.values()]
        return max(log_errors) - min(log_errors) + abs(log_errors[0]) / 3

    baseline_macs = compute_macs(Scaling())
    requested_macs = cost_ratio * baseline_macs
    budget = Budget(lambda growth: spec.scale_by(clamp_to_baseline(growth)), PAPER_TRIPLE)
    depths = dict.fromkeys(scale_axis("depth", factor * requested_macs) for factor in (1, 0.9, 1.1))
    return min(map(match_cost, depths), key=compute_mismatch)
