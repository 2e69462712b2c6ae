"""Compound scaling: the table of B0 to B7, and the rounding of scaled layer and channel counts."""

import math
from dataclasses import astuple, dataclass, fields
from itertools import pairwise
from typing import NamedTuple

from keras_scaled.errors import InputError
from keras_scaled.validation import check_number, check_positive

ALPHA, BETA, GAMMA = 1.2, 1.1, 1.15  # the paper's coefficients of depth, width and resolution
PHI_LIMIT = 12


def round_channels(count: float) -> int:
    """Return `count` rounded to a multiple of 8, and down by at most 10%."""
    exact = round(count, 6)
    rounded = max(8, int(exact + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * exact else rounded


@dataclass(frozen=True)
class Scaling:
    """Multipliers of a baseline's block counts, channel counts and input size.

    Args:
        depth: of each stage's blocks. The count rounds up.
        width: of the channels. The count rounds to a multiple of 8.
        resolution: of the input's side.
    """

    depth: float = 1.0
    width: float = 1.0
    resolution: float = 1.0

    def __post_init__(self) -> None:
        for axis in fields(self):
            value = check_positive(f"The scaling's {axis.name}", getattr(self, axis.name))
            object.__setattr__(self, axis.name, value)

    def __mul__(self, other: "Scaling") -> "Scaling":
        return Scaling(*(a * b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def scale_depth(self, count: int) -> int:
        """Return the scaled block count, rounded up. Float error is ignored: 1.1 * 50 gives 55."""
        return max(1, math.ceil(round(count * self.depth, 6)))

    def scale_width(self, count: int) -> int:
        """Return the scaled channel count, rounded by `round_channels`."""
        return round_channels(count * self.width)

    def scale_resolution(self, count: int) -> int:
        return round(count * self.resolution)


class ScalingRow(NamedTuple):
    width: float
    depth: float
    resolution: int
    dropout: float

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.depth, self.width, self.resolution / 224)


# Tan and Le (2019): B0 to B7.
SCALING_TABLE = (
    ScalingRow(width=1.0, depth=1.0, resolution=224, dropout=0.2),
    ScalingRow(width=1.0, depth=1.1, resolution=240, dropout=0.2),
    ScalingRow(width=1.1, depth=1.2, resolution=260, dropout=0.3),
    ScalingRow(width=1.2, depth=1.4, resolution=300, dropout=0.3),
    ScalingRow(width=1.4, depth=1.8, resolution=380, dropout=0.4),
    ScalingRow(width=1.6, depth=2.2, resolution=456, dropout=0.4),
    ScalingRow(width=1.8, depth=2.6, resolution=528, dropout=0.5),
    ScalingRow(width=2.0, depth=3.1, resolution=600, dropout=0.5),
)


def compound(
    exponent: float, alpha: float = ALPHA, beta: float = BETA, gamma: float = GAMMA
) -> Scaling:
    """Return the paper's scaling: depth `alpha^e`, width `beta^e` and resolution `gamma^e`.

    The published networks do not follow it: the formula at 2 is close to B3.

    Args:
        exponent: `e`. With the paper's coefficients, each step about doubles the cost.
        alpha, beta, gamma: the coefficients, each at least 1.
    """
    exponent = check_number("exponent", exponent, -100, 100)
    rates = {"alpha": alpha, "beta": beta, "gamma": gamma}
    return Scaling(*(check_number(name, rate, 1, 100) ** exponent for name, rate in rates.items()))


def interpolate_scaling(phi: float) -> Scaling:
    """Return the multipliers at position `phi` of the scaling table.

    They are interpolated geometrically between rows, and extrapolated with the paper's coefficients
    beyond the first and last.
    """
    phi = check_number("phi", phi, -PHI_LIMIT, PHI_LIMIT)
    row_index = min(max(math.floor(phi), 0), len(SCALING_TABLE) - 1)
    start = astuple(SCALING_TABLE[row_index].scaling)
    rates: tuple[float, ...] = (ALPHA, BETA, GAMMA)
    if 0 <= phi < len(SCALING_TABLE) - 1:
        end = astuple(SCALING_TABLE[row_index + 1].scaling)
        rates = tuple(b / a for a, b in zip(start, end, strict=True))
    return Scaling(*(a * rate ** (phi - row_index) for a, rate in zip(start, rates, strict=True)))


def resolve_scaling(phi: float | None, scaling: Scaling | None) -> Scaling:
    """Return the scaling that a builder's mutually exclusive `phi` and `scaling` specify."""
    if scaling is None:
        return interpolate_scaling(0 if phi is None else phi)
    if phi is not None:
        raise InputError("Give phi or scaling, not both: each sets the size of the network.")
    if not isinstance(scaling, Scaling):
        raise InputError(f"scaling must come from Scaling(...) or compound(...), not {scaling!r}.")
    return scaling


def interpolate_dropout(scaling: Scaling) -> float:
    """Return the table's dropout rate at the nominal cost of `scaling`, interpolated."""

    def compute_log_cost(x: Scaling) -> float:
        return math.log(x.depth) + 2 * math.log(x.width) + 2 * math.log(x.resolution)

    for low, high in pairwise(SCALING_TABLE):
        start, end = compute_log_cost(low.scaling), compute_log_cost(high.scaling)
        fraction = (compute_log_cost(scaling) - start) / (end - start)
        if fraction < 1:
            return round(low.dropout + max(fraction, 0) * (high.dropout - low.dropout), 6)
    return SCALING_TABLE[-1].dropout
