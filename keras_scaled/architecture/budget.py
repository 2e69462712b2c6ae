"""Find the largest scaling within limits on MACs, parameters and latency."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from keras_scaled.architecture.cost import Cost
from keras_scaled.architecture.scaling import PHI_LIMIT, Scaling, compound, interpolate_scaling
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.validation import check_positive

_STEPS_PER_ROW = 256  # a power of two, so that the table's rows are exact in floating point

MeasureLatency = Callable[[Scaling], float]


def check_within_limits(min_cost: Cost, macs: float, params: float) -> None:
    """Raise `InputError` if `min_cost`, that of the smallest network, exceeds a limit."""
    for name, limit, cost in (("macs", macs, min_cost.macs), ("params", params, min_cost.params)):
        if cost > limit:
            raise InputError(f"No network fits {name}={limit:,.0f}: the smallest one has {cost:,}.")


@dataclass
class LatencySearch[Network]:
    """An ask-and-tell search for the network with the most MACs within `limit_ms`.

    Each measurement needs an export, so the search extrapolates from the last one by a power law.
    Once the limit is bracketed, it can interpolate the MACs geometrically instead. The caller
    measures a network of about `next_macs` and passes it to `record`, until `is_done`.

    Attributes:
        min_utilization: the fraction of `limit_ms` at which a network is good enough.
        target_utilization: the fraction of `limit_ms` that an extrapolation aims at.
        exponent: of MACs as a power of latency. It is above 1, because small networks use the
            cores less efficiently.
        upper_weight: the weight of the bracket's upper end in an interpolation.
        bracket_margin: the factor by which an extrapolation must be inside the bracket to be used.
        soft_max_count: the number of measurements after which any network that fits is accepted.
        best: the largest network within the limit, and its latency.
    """

    MAX_COUNT: ClassVar[int] = 8

    limit_ms: float
    next_macs: float
    min_utilization: float = 1 / 1.08
    target_utilization: float = 0.98
    exponent: float = 1.4
    upper_weight: float = 0.5
    bracket_margin: float = 1.08
    soft_max_count: int = MAX_COUNT
    max_macs: float = math.inf
    best: tuple[Network, float] | None = field(default=None, init=False)
    count: int = field(default=0, init=False)
    _lower: float = field(default=0, init=False)
    _upper: float = field(default=math.inf, init=False)

    @property
    def is_done(self) -> bool:
        if self.best is None:
            return self.count >= self.MAX_COUNT
        is_close = self.best[1] >= self.min_utilization * self.limit_ms
        return is_close or self.count >= self.soft_max_count

    def record(self, network: Network, macs: float, latency_ms: float) -> None:
        """Add one measurement, and update `best` and `next_macs`."""
        self.count += 1
        if latency_ms > self.limit_ms:
            self._upper = min(self._upper, macs)
        elif macs > self._lower:
            self.best, self._lower = (network, latency_ms), macs
        ratio = self.target_utilization * self.limit_ms / latency_ms
        self.next_macs = min(self.max_macs, macs * ratio**self.exponent)
        lower, upper, margin = self._lower, self._upper, self.bracket_margin
        if self.best is None:
            self.next_macs /= self.count  # Fixed overhead may dominate, so shrink ever faster.
        elif upper < math.inf and not lower * margin < self.next_macs < upper / margin:
            self.next_macs = lower ** (1 - self.upper_weight) * upper**self.upper_weight


@dataclass(frozen=True)
class Budget:
    """A search for the largest network along one scaling curve.

    Attributes:
        create_spec: returns the network at a scaling.
        triple: the alpha, beta and gamma of the curve, or None for the scaling table.
    """

    create_spec: Callable[[Scaling], Spec]
    triple: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.triple is not None and (len(self.triple) != 3 or set(self.triple) == {1}):
            raise InputError(
                f"triple must be alpha, beta and gamma, not all 1. It is {self.triple!r}."
            )

    def fit(
        self,
        macs: float | None,
        params: float | None,
        latency_ms: float | None,
        measure_latency: MeasureLatency,
    ) -> Scaling:
        """Return the largest scaling within every limit that is not None.

        `measure_latency` returns milliseconds. It is called only if `latency_ms` is given.
        """
        limits = {"macs": macs, "params": params, "latency_ms": latency_ms}
        if all(limit is None for limit in limits.values()):
            raise InputError("Give a budget: macs, params or latency_ms.")
        macs, params, latency_ms = (
            math.inf if limit is None else check_positive(name, limit)
            for name, limit in limits.items()
        )
        min_cost = self.create_spec(self._get_scaling(-PHI_LIMIT * _STEPS_PER_ROW)).cost
        check_within_limits(min_cost, macs, params)
        if latency_ms == math.inf:
            return self.find_largest(macs, params)
        return self._fit_latency(min_cost.macs, macs, params, latency_ms, measure_latency)

    def _get_scaling(self, step: int) -> Scaling:
        phi = step / _STEPS_PER_ROW
        return interpolate_scaling(phi) if self.triple is None else compound(phi, *self.triple)

    def find_largest(self, macs: float, params: float = math.inf) -> Scaling:
        """Return the largest scaling within `macs` and `params`, by binary search."""

        def exceeds_limits(scaling: Scaling) -> bool:
            try:
                cost = self.create_spec(scaling).cost
            except InputError:  # The network exceeds a limit of `Spec`.
                return True
            return cost.macs > macs or cost.params > params

        def maximize(scaling: Scaling, axes: Sequence[str], steps: range) -> tuple[Scaling, int]:
            """Return `scaling` with `axes` at the last of `steps` that fits, and that step."""

            def move(step: int) -> Scaling:
                target = self._get_scaling(step)
                return replace(scaling, **{axis: getattr(target, axis) for axis in axes})

            step = steps[bisect_left(steps, True, key=lambda x: exceeds_limits(move(x))) - 1]
            return move(step), step

        end = PHI_LIMIT * _STEPS_PER_ROW + 1
        scaling, step = maximize(Scaling(), ("depth", "width", "resolution"), range(1 - end, end))
        # Depth and width are quantized, so spend the remaining budget on the finer axes.
        scaling, step = maximize(scaling, ("width", "resolution"), range(step, end))
        nearby_steps = range(step, min(end, step + _STEPS_PER_ROW))
        if macs < math.inf:  # A limit on parameters does not bound the resolution.
            scaling, _ = maximize(scaling, ("resolution",), nearby_steps)
        return maximize(scaling, ("width",), nearby_steps)[0]

    def _fit_latency(
        self, min_macs: int, max_macs: float, params: float, limit: float, measure: MeasureLatency
    ) -> Scaling:
        """Return the largest scaling that was measured at `limit` milliseconds or less."""
        first_macs = min(max_macs, self.create_spec(Scaling()).cost.macs)
        search = LatencySearch[Scaling](limit, first_macs, max_macs=max_macs)
        measured_macs = set[int]()
        while not search.is_done:
            # Report failure only after measuring the smallest network.
            is_last_attempt = search.best is None and search.count == search.MAX_COUNT - 1
            target_macs = min_macs if is_last_attempt else max(min_macs, search.next_macs)
            scaling = self.find_largest(target_macs, params)
            if (macs := self.create_spec(scaling).cost.macs) in measured_macs:
                break
            measured_macs.add(macs)
            search.record(scaling, macs, ms := measure(scaling))
        if search.best is None:
            raise InputError(
                f"No network fits latency_ms={limit:g}: the smallest one takes {ms:.3g} ms here."
            )
        return search.best[0]
