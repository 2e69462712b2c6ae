"""Cross-layer equalization: equalize channel ranges so that one scale per tensor suffices.

A convolution's output channels are multiplied by factors, and its consumers divide by them. This is
exact through ReLU, pooling, sums and gates. It is not through swish, so an explicit division is
inserted before the sigmoid.
"""

from typing import Any

import numpy as np

from keras_scaled.exporters.quantization.graph import (
    FUSIONS,
    LINEAR_OPS,
    OPS,
    Graph,
    get_fused_activation,
)
from keras_scaled.exporters.quantization.ranges import ActivationStatistics

SIGMOID_SATURATION = 6.5
"""The input magnitude beyond which an 8-bit sigmoid saturates."""

_EQUIVARIANT_OPS = (OPS.PAD, OPS.MAX_POOL_2D, OPS.AVERAGE_POOL_2D, OPS.MEAN, OPS.RELU, OPS.RESHAPE)
_EXACT_FUSIONS = (FUSIONS.NONE, FUSIONS.RELU)
MAX_FACTOR = 64.0
_MIN_SWISH_GAIN = 1.5  # The median factor that justifies an extra MUL.

Floors = dict[int, np.ndarray]
"""By tensor, the value of each channel below which its activation saturates at zero."""


def find_swish_inputs(graph: Graph) -> dict[int, Any]:
    """Map each tensor that is consumed only by a swish to the sigmoid op of that swish."""
    sigmoids = {}
    for tensor, ops in graph.find_consumers().items():
        opcodes = list(map(graph.get_opcode, ops))
        if opcodes == [OPS.LOGISTIC, OPS.MUL] and ops[0].outputs[0] in ops[1].inputs:
            sigmoids[tensor] = ops[0]
    return sigmoids


def equalize_channels(
    graph: Graph, stats: dict[int, ActivationStatistics], floors: Floors
) -> Floors:
    """Equalize `graph` and `stats` in place. Return `floors` rescaled, and swish inputs' too."""
    sigmoids, visited = find_swish_inputs(graph), set[int]()
    floors = floors | {tensor: np.full(1, -SIGMOID_SATURATION, np.float32) for tensor in sigmoids}
    consumers, producers = graph.find_consumers(), {op.outputs[0]: op for op in graph.ops}
    for start in [op.outputs[0] for op in graph.ops if graph.get_opcode(op) in LINEAR_OPS]:
        if start in visited or not (
            group := _find_scaling_group(graph, start, consumers, producers, sigmoids)
        ):
            continue
        visited |= group
        ranges = ((np.maximum(stats[x].low, floors.get(x, -np.inf)), stats[x].high) for x in group)
        peaks = np.max([np.maximum(-low, high) for low, high in ranges], 0)
        factors = (peaks.max() / np.maximum(peaks, 1e-12)).clip(1, MAX_FACTOR).astype(np.float32)
        if not peaks.any() or (group & sigmoids.keys() and np.median(factors) < _MIN_SWISH_GAIN):
            continue
        for tensor in group:
            if graph.get_opcode(op := producers[tensor]) in LINEAR_OPS:
                scale_channels(graph, op, factors, outputs=True)
            for op in consumers[tensor]:
                if graph.get_opcode(op) in LINEAR_OPS:
                    scale_channels(graph, op, 1 / factors, outputs=False)
            if op := sigmoids.get(tensor):
                op.inputs[0] = unscaled = graph.add_tensor_like(tensor)
                inputs = [tensor, graph.add_constant(1 / factors)]
                graph.add_op(graph.ops.index(op), OPS.MUL, 2, inputs, unscaled)
                stats[unscaled] = stats[tensor]
            if tensor in floors:
                floors[tensor] = floors[tensor] * factors
            stats[tensor] = stats[tensor].scale_channels(factors)
    return floors


def _find_scaling_group(
    graph: Graph,
    start: int,
    consumers: dict[int, list[Any]],
    producers: dict[int, Any],
    sigmoids: dict[int, Any],
) -> set[int]:
    """Return the tensors to scale along with `start`, or none if that would change the output."""
    group, pending, width = set(), [start], graph.tensors[start].shape[-1]
    while pending:
        if (tensor := pending.pop()) in group:
            continue
        group.add(tensor)
        if (
            tensor not in producers
            or tensor in graph.subgraph.outputs
            or graph.tensors[tensor].shape[-1] != width
        ):
            return set()
        for op in (producers[tensor], *consumers[tensor]):
            opcode, is_producer = graph.get_opcode(op), op is producers[tensor]
            commutes = get_fused_activation(op) in _EXACT_FUSIONS
            gates = [x for x in op.inputs if _is_gate(graph, x, producers)]
            if opcode in LINEAR_OPS:
                kernel = graph.get_constant(op.inputs[1])
                if kernel is None or not (commutes if is_producer else kernel.shape[-1] == width):
                    return set()
            elif commutes and opcode in _EQUIVARIANT_OPS:
                pending += [op.inputs[0], *op.outputs]
            elif commutes and (opcode == OPS.ADD or (opcode == OPS.MUL and len(gates) == 1)):
                pending += [
                    x for x in (*op.inputs, *op.outputs) if opcode == OPS.ADD or x not in gates
                ]
            elif op is not sigmoids.get(tensor):
                return set()
    return group


def _is_gate(graph: Graph, tensor: int, producers: dict[int, Any]) -> bool:
    """Return whether `tensor` is the output of a sigmoid or a ReLU6, possibly times a constant."""
    if (op := producers.get(tensor)) is None:
        return False
    if graph.get_opcode(op) == OPS.MUL and graph.get_constant(op.inputs[1]) is not None:
        return _is_gate(graph, op.inputs[0], producers)
    return graph.get_opcode(op) == OPS.LOGISTIC or get_fused_activation(op) == FUSIONS.RELU6


def scale_channels(graph: Graph, op: Any, factors: np.ndarray, outputs: bool) -> None:
    """Multiply a linear op's output channels by `factors`, or its inputs if `outputs` is False."""
    kernel = graph.get_constant(op.inputs[1])
    assert kernel is not None
    on_first_axis = outputs and graph.get_opcode(op) != OPS.DEPTHWISE_CONV_2D
    op.inputs[1] = graph.add_constant((kernel.T * factors).T if on_first_axis else kernel * factors)
    if outputs and len(op.inputs) > 2 and (bias := graph.get_constant(op.inputs[2])) is not None:
        op.inputs[2] = graph.add_constant(bias * factors)
