"""The primitive operations of all blocks. Each becomes one stock Keras layer of the same name.

Convolutions and pooling are padded so that a stride of `s` gives `ceil(size / s)` pixels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Conv:
    name: str
    width: int
    kernel: int = 1
    stride: int = 1
    depthwise: bool = False
    bias: float | None = None  # the initial value, or None for no bias
    activation: str | None = None
    # He initialization preserves the variance of gradients ("fan_out") or activations ("fan_in").
    init: Literal["fan_out", "fan_in", "small"] = "fan_out"
    gain: float = 2.0
    groups: int = 1


@dataclass(frozen=True)
class Dense:
    name: str
    width: int
    activation: Any = None


@dataclass(frozen=True)
class BatchNorm:
    name: str


@dataclass(frozen=True)
class Activation:
    name: str
    function: Any


@dataclass(frozen=True)
class MaxPool:
    name: str
    kernel: int
    stride: int


@dataclass(frozen=True)
class GlobalPool:
    name: str
    kind: str = "avg"
    keepdims: bool = False


@dataclass(frozen=True)
class Flatten:
    name: str


@dataclass(frozen=True)
class Dropout:
    name: str
    rate: float
    drops_whole_sample: bool = False  # stochastic depth


@dataclass(frozen=True)
class PadChannels:
    """Append `channel_count` channels of zeros."""

    name: str
    channel_count: int


@dataclass(frozen=True)
class Merge:
    """Run each branch on the same input and combine them. An empty branch is the identity."""

    name: str
    mode: Literal["add", "multiply", "maximum"]
    branches: tuple[Sequence["Op"], ...]


Op = (
    Conv
    | Dense
    | BatchNorm
    | Activation
    | MaxPool
    | GlobalPool
    | Flatten
    | Dropout
    | PadChannels
    | Merge
)


def compute_total_stride(ops: Sequence[Op]) -> int:
    """Return the factor by which `ops` reduce the height and width."""
    stride = 1
    for op in ops:
        if isinstance(op, Conv | MaxPool):
            stride *= op.stride
        elif isinstance(op, Merge):
            stride *= compute_total_stride(op.branches[0])
    return stride


def walk_ops(ops: Sequence[Op]) -> Iterator[Op]:
    """Yield every operation in execution order, including those inside branches."""
    for op in ops:
        if isinstance(op, Merge):
            for branch in op.branches:
                yield from walk_ops(branch)
        yield op
