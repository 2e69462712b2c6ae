"""The cost of a network for one image, computed from its primitives."""

from collections.abc import Sequence
from dataclasses import dataclass

from keras_scaled.architecture import primitives as p

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Cost:
    """The cost of one image's forward pass.

    Args:
        macs: the multiply-adds of convolutions and dense layers.
        params: the number of trainable weights.
        activations: the number of output values of convolutions and dense layers.
    """

    macs: int = 0
    params: int = 0
    activations: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.macs + other.macs, self.params + other.params, self.activations + other.activations
        )


def compute_linear_cost(weight_count: int, position_count: int, width: int, bias: bool) -> Cost:
    """Return the cost of a convolution or dense layer with `width` output channels.

    Its kernel has `weight_count` values, and is applied at `position_count` output positions.
    """
    return Cost(weight_count * position_count, weight_count + width * bias, width * position_count)


def compute_cost(ops: Sequence[p.Op], shape: Shape) -> tuple[Cost, Shape]:
    """Return the cost of `ops` for one input of `shape`, and the output shape."""
    total = Cost()
    height, width, channels = shape
    for op in ops:
        if isinstance(op, p.Conv | p.MaxPool):
            height, width = -(-height // op.stride), -(-width // op.stride)
        match op:
            case p.Conv():
                fan_in = op.kernel**2 * (1 if op.depthwise else channels // op.groups)
                has_bias = op.bias is not None
                total += compute_linear_cost(fan_in * op.width, height * width, op.width, has_bias)
                channels = op.width
            case p.Dense():
                total += compute_linear_cost(channels * op.width, 1, op.width, bias=True)
                channels = op.width
            case p.BatchNorm():
                total += Cost(params=2 * channels)
            case p.GlobalPool():
                height = width = 1
            case p.Flatten():
                height, width, channels = 1, 1, height * width * channels
            case p.PadChannels():
                channels += op.channel_count
            case p.Merge():
                branches = [compute_cost(x, (height, width, channels)) for x in op.branches]
                total = sum((branch_cost for branch_cost, _ in branches), total)
                height, width, channels = branches[0][1]
    return total, (height, width, channels)
