"""Prepare hard swish and hard sigmoid for full-integer quantization, by rewriting the graph.

Neither commutes with a scale, so cross-layer equalization cannot pass through them as they are.
"""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_scaled.exporters.quantization.equalization import MAX_FACTOR, Floors, scale_channels
from keras_scaled.exporters.quantization.graph import FUSIONS, OPS, Graph, get_fused_activation
from keras_scaled.exporters.quantization.ranges import ActivationStatistics

# A convolution with ReLU6, its division by 6, the gating, and the convolution that reads it.
_GATE_OPCODES = [OPS.CONV_2D, OPS.MUL, OPS.MUL, OPS.CONV_2D]
_GATE_FUSIONS = [FUSIONS.RELU6, FUSIONS.NONE, FUSIONS.NONE]
_GATE_HEADROOM = 1.5


def decompose_hard_swish(graph: Graph) -> Floors:
    """Rewrite each hard swish of a convolution's output `x` as `z * relu6(6 * z + 3)`.

    The convolution then outputs `z = x / 6`. The second factor is a 1x1 depthwise convolution,
    whose kernel can absorb equalization factors. Return the floor of each `z`.
    """
    floors = {}
    consumers = graph.find_consumers()
    for conv in list(graph.ops):
        tensor = conv.outputs[0]
        if not (
            graph.get_opcode(conv) in (OPS.CONV_2D, OPS.DEPTHWISE_CONV_2D)
            and get_fused_activation(conv) == FUSIONS.NONE
            and graph.get_constant(conv.inputs[1]) is not None
            and [*map(graph.get_opcode, consumers[tensor])] == [OPS.HARD_SWISH]
        ):
            continue
        ones = np.ones(graph.tensors[tensor].shape[-1], np.float32)
        scale_channels(graph, conv, ones / 6, outputs=True)
        index = graph.ops.index(consumers[tensor][0])
        (output,) = graph.ops.pop(index).outputs
        gate = graph.add_tensor_like(tensor)
        weights = map(graph.add_constant, (6 * ones[None, None, None], 3 * ones))
        gate_op = graph.add_op(index, OPS.DEPTHWISE_CONV_2D, 1, [tensor, *weights], gate)
        gate_op.builtinOptionsType = schema.BuiltinOptions.DepthwiseConv2DOptions
        gate_op.builtinOptions = schema.DepthwiseConv2DOptionsT(
            strideW=1, strideH=1, depthMultiplier=1, fusedActivationFunction=FUSIONS.RELU6
        )
        graph.add_op(index + 1, OPS.MUL, 2, [tensor, gate], output)
        floors[tensor] = -ones / 2
    return floors


def amplify_gates(graph: Graph, stats: dict[int, ActivationStatistics]) -> None:
    """Scale up the channels of each hard sigmoid gate that stay near zero, in place.

    The convolution after the gate divides by the same factors. This is exact until a gate reaches
    `_GATE_HEADROOM` times its calibrated maximum, where it saturates.
    """
    consumers = graph.find_consumers()
    for gate_op in graph.ops:
        if not (chain := _match_gate(graph, gate_op, consumers)):
            continue
        peaks = _GATE_HEADROOM * stats[gate_op.outputs[0]].high
        factors = (6 / np.maximum(peaks, 1e-12)).clip(1, MAX_FACTOR).astype(np.float32)
        scale_channels(graph, gate_op, factors, outputs=True)
        scale_channels(graph, chain[-1], 1 / factors, outputs=False)
        for (tensor,) in (op.outputs for op in chain[:-1]):
            stats[tensor] = stats[tensor].scale_channels(factors)


def _match_gate(graph: Graph, first: Any, consumers: dict[int, list[Any]]) -> list[Any]:
    """Return the chain of `_GATE_OPCODES` that starts at the op `first`, or an empty list."""
    chain = [first]
    for _ in _GATE_OPCODES[1:]:
        tensor = chain[-1].outputs[0]
        if [op.inputs.count(tensor) for op in consumers[tensor]] != [1]:
            return []
        chain += consumers[tensor]
    opcodes, fusions = [*map(graph.get_opcode, chain)], [*map(get_fused_activation, chain[:-1])]
    if opcodes != _GATE_OPCODES or fusions != _GATE_FUSIONS:
        return []
    gate_kernel, kernel = (graph.get_constant(op.inputs[1]) for op in (first, chain[-1]))
    if gate_kernel is None or kernel is None or len(gate_kernel) != kernel.shape[-1]:
        return []
    return chain
