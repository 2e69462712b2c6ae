"""Full-integer post-training quantization: uint8 inputs and outputs, int8 activations.

The converter's min-max calibration leaves most of EfficientNet's channels only one or two
quantization levels. This module adds cross-layer equalization, range clipping and bias correction.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from keras_scaled.errors import InputError
from keras_scaled.exporters.quantization.equalization import SIGMOID_SATURATION, equalize_channels
from keras_scaled.exporters.quantization.graph import (
    LINEAR_OPS,
    OPS,
    TYPES,
    Graph,
    make_quantization,
    quantize_per_channel,
)
from keras_scaled.exporters.quantization.hard_activations import amplify_gates, decompose_hard_swish
from keras_scaled.exporters.quantization.ranges import (
    ActivationStatistics,
    collect_statistics,
    find_best_range,
)

# The first version of each operator that supports int8.
_VERSIONS = {
    **dict.fromkeys((OPS.ADD, OPS.SUB, OPS.MUL, OPS.MEAN, OPS.LOGISTIC, OPS.SOFTMAX), 2),
    **dict.fromkeys((OPS.RELU, OPS.RELU6, OPS.L2_NORMALIZATION, OPS.PAD, OPS.REDUCE_MAX), 2),
    **dict.fromkeys((OPS.MAX_POOL_2D, OPS.AVERAGE_POOL_2D, OPS.REDUCE_MIN, OPS.ABS), 2),
    **dict.fromkeys((OPS.MAXIMUM, OPS.MINIMUM, OPS.STRIDED_SLICE), 2),
    **dict.fromkeys((OPS.RESHAPE, OPS.SHAPE, OPS.PACK, OPS.QUANTIZE, OPS.HARD_SWISH), 1),
    OPS.CONV_2D: 3,
    OPS.DEPTHWISE_CONV_2D: 3,
    OPS.FULLY_CONNECTED: 4,
}
_SHARED_SCALE_OPS = {OPS.RESHAPE, OPS.PAD, OPS.MAX_POOL_2D, OPS.AVERAGE_POOL_2D, OPS.STRIDED_SLICE}
_SHARED_SCALE_OPS |= {OPS.REDUCE_MAX, OPS.REDUCE_MIN, OPS.MAXIMUM, OPS.MINIMUM}
_FIXED_PARAMS = {
    OPS.LOGISTIC: (1 / 256, -128),
    OPS.SOFTMAX: (1 / 256, -128),
    OPS.L2_NORMALIZATION: (1 / 128, 0),
}
_DAMPING = 0.02

QuantizationParams = tuple[float, int]
"""A scale and an int8 zero point."""


def quantize_full_integer(graph: Graph, images: Iterable[np.ndarray]) -> None:
    """Quantize `graph` in place, calibrating activation ranges on the preprocessed `images`."""
    if unsupported := {graph.get_opcode(op) for op in graph.ops} - _VERSIONS.keys():
        name = next(name for name, code in vars(OPS).items() if code in unsupported)
        raise InputError(
            f"Nothing was exported: {name} has no integer form here. Use int8 instead."
        )
    floors = decompose_hard_swish(graph)
    stats = collect_statistics(graph, images)
    amplify_gates(graph, stats)
    floors = equalize_channels(graph, stats, floors)
    params = _choose_params(graph, stats, floors)
    for op in graph.ops:
        code = graph.model.operatorCodes[op.opcodeIndex]
        code.version = max(code.version, _VERSIONS[graph.get_opcode(op)])
        if graph.get_opcode(op) in LINEAR_OPS:
            _quantize_linear(graph, op, params[op.inputs[0]][0], stats[op.inputs[0]])
        for index, tensor in enumerate(op.inputs):
            if (values := graph.get_constant(tensor)) is not None:
                scale, zero_point = _compute_params(min(values.min(), 0), max(values.max(), 0))
                integers = np.rint(values / scale + zero_point).clip(-128, 127)
                op.inputs[index] = graph.add_constant(np.asarray(integers, np.int8))
                graph.tensors[op.inputs[index]].quantization = make_quantization(scale, zero_point)
    for tensor, pair in params.items():
        graph.tensors[tensor].type, graph.tensors[tensor].quantization = (
            TYPES.INT8,
            make_quantization(*pair),
        )
    _convert_io_to_uint8(graph, params)


def _choose_params(
    graph: Graph, stats: dict[int, ActivationStatistics], floors: dict[int, np.ndarray]
) -> dict[int, QuantizationParams]:
    """Choose each activation's parameters. Tensors joined by `_SHARED_SCALE_OPS` share theirs."""
    consumers, ranges = graph.find_consumers(), {}
    for tensor, observed in stats.items():
        if [graph.get_opcode(op) for op in consumers[tensor]] == [OPS.LOGISTIC]:
            ranges[tensor] = find_best_range(observed, -SIGMOID_SATURATION, SIGMOID_SATURATION)
        elif tensor in graph.subgraph.outputs or len(graph.tensors[tensor].shape) < 4:
            ranges[tensor] = min(0, 1.2 * observed.low.min()), max(0, 1.2 * observed.high.max())
        else:
            ranges[tensor] = find_best_range(observed, floors.get(tensor, -np.inf))
    params = {tensor: _compute_params(*bounds) for tensor, bounds in ranges.items()}
    opcodes = {op.outputs[0]: graph.get_opcode(op) for op in graph.ops}
    fixed = {x: _FIXED_PARAMS[code] for x, code in opcodes.items() if code in _FIXED_PARAMS}
    fixed[graph.subgraph.inputs[0]] = 1, -128

    groups = {tensor: {tensor} for tensor in stats}
    for op in (op for op in graph.ops if graph.get_opcode(op) in _SHARED_SCALE_OPS):
        merged = set().union(*(groups.get(x, ()) for x in (*op.inputs, *op.outputs)))
        groups |= dict.fromkeys(merged, merged)
    for tensor, group in groups.items():
        lows, highs = zip(*map(ranges.__getitem__, group), strict=True)
        fixed_params = (fixed[x] for x in sorted(group) if x in fixed)
        params[tensor] = next(fixed_params, _compute_params(min(lows), max(highs)))
    return params


def _compute_params(low: float, high: float) -> QuantizationParams:
    """Return the scale and zero point that map [low, high] onto int8."""
    scale = max(float(high - low) / 255, 1e-8)
    return scale, round(-128 - float(low) / scale)


def _quantize_linear(graph: Graph, op: Any, scale: float, stats: ActivationStatistics) -> None:
    """Quantize the kernel and bias of `op`, with bias correction.

    `scale` and `stats` describe its input.
    """
    kernel, depthwise = (
        graph.get_constant(op.inputs[1]),
        graph.get_opcode(op) == OPS.DEPTHWISE_CONV_2D,
    )
    if kernel is None:
        raise InputError("Nothing was exported: a kernel that is computed cannot be made integer.")
    axis = 3 * depthwise
    bias = graph.get_constant(op.inputs[2]) if len(op.inputs) > 2 else None
    bias = np.zeros(kernel.shape[axis]) if bias is None else bias
    # A channel with near-zero weights needs a scale at which its bias fits in int32.
    integers, scales = quantize_per_channel(
        kernel, axis, np.maximum(np.abs(bias) / scale / 2**30, 1e-12)
    )
    if not depthwise and kernel[0].size == len(stats.mean):
        rows = kernel.reshape(len(kernel), -1) / scales[:, None]
        integers = _round_with_gptq(rows, stats.rows - stats.mean).reshape(kernel.shape)
    if kernel.shape[-1] == len(stats.mean):
        error = (integers * scales if depthwise else (integers.T * scales).T) - kernel
        bias = bias - np.moveaxis(error * stats.mean, axis, 0).reshape(len(bias), -1).sum(1)
    op.inputs[1:] = (
        graph.add_constant(integers, scales, axis),
        graph.add_constant(np.rint(bias / (scale * scales)).astype(np.int32), scale * scales),
    )


def _round_with_gptq(rows: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Round column by column, compensating the error in later ones (GPTQ; Frantar et al., 2022)."""
    hessian = inputs.T.astype(np.float64) @ inputs
    hessian += np.eye(len(hessian)) * (_DAMPING * hessian.diagonal().mean() + 1e-12)
    cholesky, columns = np.linalg.cholesky(np.linalg.inv(hessian)), rows.T.astype(np.float64)
    errors = np.zeros(columns.shape)
    for index, weights in enumerate(cholesky):
        target = columns[index] - weights[:index] @ errors[:index]
        columns[index] = np.rint(target).clip(-127, 127)
        errors[index] = (target - columns[index]) / weights[index]
    return columns.T.astype(np.int8)


def _convert_io_to_uint8(graph: Graph, params: dict[int, QuantizationParams]) -> None:
    """Make the input and outputs uint8, keeping the tensor indices that the signature refers to."""
    sure_ids = [x.tensorIndex for x in graph.model.signatureDefs[0].outputs if x.name == b"sure"]
    for tensor in (*graph.subgraph.inputs, *graph.subgraph.outputs):
        inner, (scale, zero_point) = graph.add_tensor_like(tensor), params[tensor]
        graph.tensors[inner].quantization = make_quantization(scale, zero_point)
        # At scale 1, `sure` is 0 or 1 whether or not the client dequantizes it.
        unsigned = (
            make_quantization(1, 0)
            if tensor in sure_ids
            else make_quantization(scale, zero_point + 128)
        )
        graph.tensors[tensor].type, graph.tensors[tensor].quantization = TYPES.UINT8, unsigned
        for op in graph.ops:
            op.inputs, op.outputs = (
                [inner if x == tensor else x for x in xs] for xs in (op.inputs, op.outputs)
            )
        if tensor in graph.subgraph.inputs:
            graph.add_op(0, OPS.QUANTIZE, 1, [tensor], inner)
        else:
            graph.add_op(len(graph.ops), OPS.QUANTIZE, 1, [inner], tensor)
