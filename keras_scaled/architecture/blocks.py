"""The building blocks of all families, each defined once in terms of primitives."""

from dataclasses import dataclass, replace
from typing import Protocol

from keras_scaled.architecture import primitives as p
from keras_scaled.architecture.scaling import round_channels


@dataclass(frozen=True)
class BlockContext:
    """The values that a block takes from its position in a scaled network.

    Attributes:
        index: the block's index in its stage.
        preserves_shape: whether the input and the output have the same shape at every scaling.
    """

    name: str
    index: int
    input_width: int
    width: int
    stride: int
    preserves_shape: bool
    activation: str
    drop_path: float

    def create_depthwise(self, width: int, kernel: int) -> list[p.Op]:
        """Return the block's strided depthwise convolution, batch normalization and activation."""
        name = f"{self.name}_depthwise"
        return create_conv_bn(name, width, kernel, self.stride, self.activation, depthwise=True)

    def create_squeeze_excite(
        self, width: int, reduced_width: int, activation: str, gate: str
    ) -> p.Op:
        """Return squeeze-and-excitation, which scales `width` channels by a `gate` function."""
        gate_ops: list[p.Op] = [
            p.GlobalPool(f"{self.name}_se_squeeze", keepdims=True),
            p.Conv(f"{self.name}_se_reduce", reduced_width, bias=0, activation=activation),
            p.Conv(f"{self.name}_se_expand", width, bias=0, activation=gate),
        ]
        return p.Merge(f"{self.name}_se_excite", "multiply", ((), gate_ops))

    def add_identity_shortcut(self, ops: list[p.Op]) -> list[p.Op]:
        """Return `ops(x) + x` with stochastic depth, or `ops` if they change the shape."""
        if not self.preserves_shape:
            return ops
        if self.drop_path:
            ops = [*ops, p.Dropout(f"{self.name}_drop", self.drop_path, drops_whole_sample=True)]
        return [p.Merge(f"{self.name}_add", "add", (ops, ()))]


class Block(Protocol):
    """A kind of block, with the hyperparameters that do not change with scaling."""

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        """Return the primitives of one block."""

    def get_output_width(self, width: int) -> int:
        """Return the output channel count in a stage whose nominal width is `width`."""
        return width


def create_conv_bn(
    name: str,
    width: int,
    kernel: int = 1,
    stride: int = 1,
    activation: str | None = None,
    depthwise: bool = False,
    groups: int = 1,
) -> list[p.Op]:
    """Return a convolution, batch normalization and, if given, an activation."""
    conv = p.Conv(f"{name}_conv", width, kernel, stride, depthwise, groups=groups)
    ops: list[p.Op] = [conv, p.BatchNorm(f"{name}_bn")]
    return [*ops, p.Activation(f"{name}_act", activation)] if activation else ops


@dataclass(frozen=True)
class Separable(Block):
    """MobileNetV1's depthwise separable convolution: depthwise, then pointwise."""

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        ops = context.create_depthwise(context.input_width, kernel=3)
        name = f"{context.name}_project"
        return ops + create_conv_bn(name, context.width, activation=context.activation)


@dataclass(frozen=True)
class MBConv(Block):
    """MobileNetV2's inverted residual block, optionally with squeeze-and-excitation."""

    expand: int
    kernel: int = 3
    squeeze_excite: bool = True

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        name = context.name
        hidden_width = context.input_width * self.expand
        ops: list[p.Op] = []
        if self.expand != 1:
            ops += create_conv_bn(f"{name}_expand", hidden_width, activation=context.activation)
        ops += context.create_depthwise(hidden_width, self.kernel)
        if self.squeeze_excite:
            widths = hidden_width, context.input_width // 4
            ops.append(context.create_squeeze_excite(*widths, context.activation, "sigmoid"))
        return context.add_identity_shortcut(ops + create_conv_bn(f"{name}_project", context.width))


@dataclass(frozen=True)
class FusedMBConv(Block):
    """EfficientNetV2's MBConv with one 3x3 convolution for its expansion and depthwise layers.

    If `expand` is 1, that convolution is also the projection.
    """

    expand: int

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        project = f"{context.name}_project"
        if self.expand == 1:
            ops = create_conv_bn(project, context.width, 3, context.stride, context.activation)
        else:
            expand = f"{context.name}_expand"
            hidden_width = context.input_width * self.expand
            ops = create_conv_bn(expand, hidden_width, 3, context.stride, context.activation)
            ops += create_conv_bn(project, context.width)
        return context.add_identity_shortcut(ops)


@dataclass(frozen=True)
class MobileNetV3Block(Block):
    """MobileNetV3's inverted residual block, whose squeeze-and-excitation has a hard sigmoid.

    Attributes:
        expand: the expansion ratio of each block of the stage. Further blocks repeat the last.
    """

    expand: tuple[float, ...]
    kernel: int
    activation: str = "hard_swish"
    squeeze_excite: bool = True

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        name = context.name
        context = replace(context, activation=self.activation)
        expand = self.expand[min(context.index, len(self.expand) - 1)]
        hidden_width = round_channels(context.input_width * expand)
        ops: list[p.Op] = []
        if expand != 1:
            ops += create_conv_bn(f"{name}_expand", hidden_width, activation=self.activation)
        ops += context.create_depthwise(hidden_width, self.kernel)
        if self.squeeze_excite:
            widths = hidden_width, round_channels(hidden_width / 4)
            ops.append(context.create_squeeze_excite(*widths, "relu", "hard_sigmoid"))
        return context.add_identity_shortcut(ops + create_conv_bn(f"{name}_project", context.width))


@dataclass(frozen=True)
class Residual(Block):
    """ResNet's `F(x) + x`, where F is two 3x3 convolutions or a 1x1, 3x3, 1x1 bottleneck."""

    bottleneck: bool
    shortcut: str  # "projection", "pad" or "none"

    def get_output_width(self, width: int) -> int:
        return 4 * width if self.bottleneck else width

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        name = context.name
        output_width = self.get_output_width(context.width)
        if self.bottleneck:
            ops = _create_bottleneck(context, context.width, output_width, groups=1)
        else:
            ops = [
                *create_conv_bn(f"{name}_1", context.width, 3, context.stride, context.activation),
                *create_conv_bn(f"{name}_2", output_width, 3),
            ]
        return _add_shortcut(context, ops, output_width, self.shortcut)


@dataclass(frozen=True)
class Grouped(Block):
    """AnyNetX's bottleneck, whose 3x3 convolution works in groups of `group_width` channels."""

    bottleneck: int
    group_width: int

    def create_ops(self, context: BlockContext) -> list[p.Op]:
        # A scaled width may not be a multiple of group_width, so round to whole groups.
        hidden_width = context.width // self.bottleneck
        group_width = min(self.group_width, hidden_width)
        groups = round(hidden_width / group_width)
        branch = _create_bottleneck(context, groups * group_width, context.width, groups)
        return _add_shortcut(context, branch, context.width, "projection")


def _create_bottleneck(context: BlockContext, hidden: int, width: int, groups: int) -> list[p.Op]:
    """Return 1x1 and strided 3x3 convolutions with `hidden` channels, then a 1x1 with `width`."""
    name, activation = context.name, context.activation
    return [
        *create_conv_bn(f"{name}_1", hidden, 1, 1, activation),
        *create_conv_bn(f"{name}_2", hidden, 3, context.stride, activation, groups=groups),
        *create_conv_bn(f"{name}_3", width),
    ]


def _add_shortcut(context: BlockContext, ops: list[p.Op], width: int, shortcut: str) -> list[p.Op]:
    """Return `activation(ops(x) + shortcut(x))`.

    Where `ops` change the shape, `shortcut` is "projection" (a 1x1 convolution) or "pad"
    (subsampling and zero channels). "none" omits the addition.
    """
    activation = p.Activation(f"{context.name}_act", context.activation)
    if shortcut == "none":
        return [*ops, activation]
    shortcut_ops: list[p.Op]
    if context.stride == 1 and context.input_width == width:
        shortcut_ops = []
    elif shortcut == "projection":
        shortcut_ops = create_conv_bn(f"{context.name}_shortcut", width, stride=context.stride)
    else:
        shortcut_ops = [
            p.MaxPool(f"{context.name}_shortcut_subsample", 1, context.stride),
            p.PadChannels(f"{context.name}_shortcut_pad", width - context.input_width),
        ]
    return [p.Merge(f"{context.name}_add", "add", (ops, shortcut_ops)), activation]


def create_nin_layer(
    name: str, width: int, kernel: int, stride: int, batch_norm: bool, maxout: bool, gain: float
) -> list[p.Op]:
    """Return one Network in Network layer: a convolution with ReLU, or a maxout of two.

    `gain` scales the variance of the initial weights, and applies only without `batch_norm`.
    """

    def create_piece(name: str, activation: str | None) -> list[p.Op]:
        if batch_norm:
            return create_conv_bn(name, width, kernel, stride, activation)
        conv = p.Conv(f"{name}_conv", width, kernel, stride, bias=0, activation=activation)
        return [replace(conv, init="fan_in", gain=gain)]

    if maxout:
        pieces = (create_piece(f"{name}a", None), create_piece(f"{name}b", None))
        return [p.Merge(f"{name}_max", "maximum", pieces)]
    return create_piece(name, "relu")
