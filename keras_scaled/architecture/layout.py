"""Expand a baseline and a scaling into a sequence of primitives."""

from typing import Any

from keras_scaled.architecture import primitives as p
from keras_scaled.architecture.baselines import Baseline, NinStage
from keras_scaled.architecture.blocks import BlockContext, create_conv_bn, create_nin_layer
from keras_scaled.architecture.scaling import Scaling, round_channels

HIDDEN_LAYER = "hidden_conv"


def count_blocks(baseline: Baseline, scaling: Scaling) -> int:
    return sum(scaling.scale_depth(stage.depth) for stage in baseline.stages)


def create_body_ops(baseline: Baseline, scaling: Scaling, dropout: float) -> list[p.Op]:
    """Return the primitives of the stem, the stages and the final convolution.

    The stochastic depth rate rises linearly over the blocks. Only NiN's stages use `dropout`.
    """
    ops: list[p.Op] = []
    input_width = unscaled_input_width = blocks_before = 0
    block_count = count_blocks(baseline, scaling)
    if stem := baseline.stem:
        unscaled_input_width = stem.width
        input_width = scaling.scale_width(stem.width)
        ops += create_conv_bn("stem", input_width, stem.kernel, stem.stride, baseline.activation)
        if stem.pool:
            ops.append(p.MaxPool("stem_pool", kernel=3, stride=2))
    for number, stage in enumerate(baseline.stages, 1):
        if isinstance(stage, NinStage):
            ops += _create_nin_stage(
                f"stage{number}", stage, scaling, dropout, follows_pool=number > 1
            )
            continue
        width = scaling.scale_width(stage.width)
        unscaled_width = stage.block.get_output_width(stage.width)
        for block_index in range(scaling.scale_depth(stage.depth)):
            stride = 1 if block_index else stage.stride
            context = BlockContext(
                name=f"stage{number}_block{block_index + 1}",
                index=block_index,
                input_width=input_width,
                width=width,
                stride=stride,
                # Scaled widths may be equal only by rounding, which must not add a shortcut.
                preserves_shape=stride == 1 and unscaled_input_width == unscaled_width,
                activation=baseline.activation,
                drop_path=baseline.drop_path * blocks_before / block_count,
            )
            ops += stage.block.create_ops(context)
            input_width = stage.block.get_output_width(width)
            unscaled_input_width = unscaled_width
            blocks_before += 1
    if baseline.top_width:
        width = scaling.scale_width(baseline.top_width)
        ops += create_conv_bn("top", width, activation=baseline.activation)
    return ops


def _create_nin_stage(
    name: str, stage: NinStage, scaling: Scaling, dropout: float, follows_pool: bool
) -> list[p.Op]:
    """Return the primitives of one Network in Network unit. Depth scales its 1x1 layers."""
    first, hidden, last = stage.widths
    widths: list[int | None] = [first]
    if stage.kind == "mlpconv":
        widths += [*[hidden] * (scaling.scale_depth(stage.depth) - 1), last]
    ops: list[p.Op] = []
    for index, width in enumerate(filter(None, widths), 1):
        kernel, stride = (stage.kernel, stage.stride) if index == 1 else (1, 1)
        channels = scaling.scale_width(width)
        maxout = stage.kind == "maxout"
        # Max pooling and dropout each about double the activations' second moment. Without batch
        # normalization that compounds and causes dead ReLUs, so the next layer's gain cancels it.
        gain = 0.5 if index == 1 and follows_pool else 2.0
        layer = f"{name}_layer{index}"
        ops += create_nin_layer(layer, channels, kernel, stride, stage.batch_norm, maxout, gain)
    if stage.pool:
        ops.append(p.MaxPool(f"{name}_pool", kernel=3, stride=2))
    if stage.dropout and dropout:
        ops.append(p.Dropout(f"{name}_dropout", dropout))
    return ops


def create_hidden_ops(baseline: Baseline, scaling: Scaling) -> list[p.Op]:
    """Return the global pooling and the hidden layer before the classifier, if there is one.

    Their output is a 1x1 feature map, so the classification head is the same as without them.
    """
    if not (baseline.top_width and baseline.hidden_width):
        return []
    # Derived from the top's rounded width, so that networks with equal bodies are equal.
    top_width = scaling.scale_width(baseline.top_width)
    width = round_channels(top_width * baseline.hidden_width / baseline.top_width)
    return [
        p.GlobalPool("hidden_pool", keepdims=True),
        p.Conv(HIDDEN_LAYER, width, bias=0, activation=baseline.activation),
    ]


def create_classifier_ops(baseline: Baseline, dropout: float, activation: Any) -> list[p.Op]:
    """Return the primitives of the classification head that `baseline.head` names."""
    dense_ops: list[p.Op] = [p.Dropout("top_dropout", dropout)] if dropout else []
    dense_ops.append(p.Dense("predictions", baseline.classes, activation))
    if baseline.head == "linear":
        return [p.GlobalPool("avg_pool"), *dense_ops]
    # A class whose map starts below zero never gets a gradient through the ReLU. A bias of 1 on
    # all classes prevents that, and the softmax is invariant to it.
    class_maps = p.Conv("class_maps", baseline.classes, bias=1, activation="relu", init="small")
    if baseline.head == "maps":
        return [class_maps, p.GlobalPool("avg_pool"), p.Activation("predictions", activation)]
    return [class_maps, p.Flatten("flatten"), *dense_ops]
