"""The grid of compound scaling coefficients (alpha, beta, gamma) that `search` trains."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from keras_scaled.architecture.primitives import Conv, walk_ops
from keras_scaled.architecture.scaling import ALPHA, BETA, GAMMA, compound
from keras_scaled.architecture.spec import Spec
from keras_scaled.errors import InputError
from keras_scaled.validation import check_number

NOMINAL_COST_RANGE = (1.9, 2.1)  # alpha * beta^2 * gamma^2
STEP_RANGE = (0.01, 0.5)
MIN_COST_BAND = 0.05
MIN_NETWORKS = 12
COST_EXPONENT = -0.07  # from MnasNet (Tan et al., 2019)

AXES = ("depth", "width", "resolution")
_AXIS_PERCENTAGES = range(101, 1001)  # the coefficients that are tried for a single axis

Triple = tuple[float, float, float]
PAPER_TRIPLE: Triple = (ALPHA, BETA, GAMMA)


def name_coefficients(triple: Iterable[float]) -> dict[str, float]:
    return dict(zip(("alpha", "beta", "gamma"), map(float, triple), strict=True))


@dataclass(frozen=True)
class Candidate:
    """A triple of coefficients, with the cost and the input size of its network."""

    triple: Triple
    macs: int
    params: int
    size: int

    @property
    def name(self) -> str:
        return ", ".join(f"{value:g}" for value in self.triple)

    @property
    def axis(self) -> int:
        """The index of the axis that adds the most cost: 0 depth, 1 width or 2 resolution."""
        alpha, beta, gamma = self.triple
        return max(range(3), key=(alpha, beta**2, gamma**2).__getitem__)


@dataclass(frozen=True)
class Grid:
    """The candidates of one search.

    Attributes:
        baseline: the unscaled network.
        candidates: distinct networks. The first has the paper's triple.
        band: the largest relative difference in MACs from the first candidate.
        triple_count: the number of triples that meet the paper's constraint.
        network_count: the number of distinct networks that they round to.
    """

    baseline: Candidate
    candidates: list[Candidate]
    band: float
    triple_count: int
    network_count: int

    @property
    def paper(self) -> Candidate:
        return self.candidates[0]

    def compute_objective(self, accuracy: float, candidate: Candidate) -> float:
        """Return `accuracy`, penalized by the candidate's MACs relative to the paper's triple."""
        return accuracy * (candidate.macs / self.paper.macs) ** COST_EXPONENT


def search_grid(spec: Spec, step: float, exponent: float = 1) -> Grid:
    """Return the grid with spacing `step` around `spec`, with each triple raised to `exponent`.

    The band is widened from `MIN_COST_BAND` until it holds `MIN_NETWORKS` candidates. A triple is
    omitted if its network cannot be built, as when its images would be too small.
    """
    check_number("step", step, *STEP_RANGE)

    def create_candidate(triple: Triple) -> tuple[object, Candidate]:
        """Return a key that is equal for identical networks, and the candidate."""
        network = spec.scale_by(compound(exponent, *triple))
        convs = (op for op in walk_ops(network.body_ops) if isinstance(op, Conv))
        layout = tuple((op.name, op.width) for op in convs)
        cost = network.cost
        return (network.size, layout), Candidate(triple, cost.macs, cost.params, network.size)

    # Of the triples that round to one network, keep the closest to the paper's constraint.
    triples = sorted(_generate_triples(step), key=lambda x: abs(_compute_nominal_cost(x) - 2))
    baseline_layout, baseline = create_candidate((1, 1, 1))
    distinct = dict([create_candidate(PAPER_TRIPLE)])
    for triple in triples:
        if spec.is_clamped_by(compound(exponent, *triple)):
            continue  # Its gamma would not describe the network that is trained.
        with suppress(InputError):  # The network exceeds a limit of `Spec`.
            layout, candidate = create_candidate(triple)
            if layout != baseline_layout:
                distinct.setdefault(layout, candidate)
    paper, *others = distinct.values()
    deviations = {candidate: abs(candidate.macs / paper.macs - 1) for candidate in others}
    required_band = max(sorted(deviations.values())[: MIN_NETWORKS - 1], default=0)
    band = max(MIN_COST_BAND, math.ceil(round(100 * required_band, 9)) / 100)
    in_band = sorted((x for x in others if deviations[x] <= band + 1e-12), key=lambda x: x.triple)
    return Grid(baseline, [paper, *in_band], band, len(triples), len(distinct))


def find_single_axes(spec: Spec, exponent: float, target_macs: float) -> list[Candidate]:
    """Return a candidate for each of `AXES` that scales only it, to about `target_macs`.

    An axis is omitted if it cannot be scaled at all, as when the images have the minimum size.
    """

    def create_candidate(axis: int, percentage: int) -> Candidate | None:
        alpha, beta, gamma = (percentage / 100 if index == axis else 1 for index in range(3))
        growth = compound(exponent, alpha, beta, gamma)
        if spec.is_clamped_by(growth):
            return None
        with suppress(InputError):  # The network exceeds a limit of `Spec`.
            network = spec.scale_by(growth)
            cost = network.cost
            return Candidate((alpha, beta, gamma), cost.macs, cost.params, network.size)
        return None

    def find_closest(axis: int) -> Candidate | None:
        def is_past_target(percentage: int) -> bool:
            candidate = create_candidate(axis, percentage)
            return candidate is None or (candidate.macs - target_macs) * exponent >= 0

        index = bisect_left(_AXIS_PERCENTAGES, True, key=is_past_target)
        neighbors = (create_candidate(axis, x) for x in _AXIS_PERCENTAGES[max(0, index - 1) :][:2])
        return min(filter(None, neighbors), key=lambda x: abs(x.macs - target_macs), default=None)

    return list(filter(None, map(find_closest, range(len(AXES)))))


def _compute_nominal_cost(triple: Triple) -> float:
    return round(triple[0] * triple[1] ** 2 * triple[2] ** 2, 9)


def _generate_triples(step: float) -> Iterator[Triple]:
    """Yield the triples at multiples of `step` whose nominal cost is in `NOMINAL_COST_RANGE`."""
    low, high = NOMINAL_COST_RANGE
    values = [round(1 + index * step, 6) for index in range(int((high - 1) / step + 1e-6) + 1)]
    squared = [value for value in values if value**2 <= high]
    triples = ((alpha, beta, gamma) for alpha in values for beta in squared for gamma in squared)
    return (triple for triple in triples if low <= _compute_nominal_cost(triple) <= high)
