"""Weight-only quantization: large kernels are stored as per-channel int8, and run in float32.

The converter's dynamic-range option also quantizes activations, which costs EfficientNet far more
accuracy.
"""

from keras_scaled.exporters.quantization.graph import OPS, Graph, quantize_per_channel

_MIN_SIZE = 1024  # Smaller kernels are the most sensitive to quantization, and save little.


def quantize_weights(graph: Graph) -> None:
    """Replace each large convolution or dense kernel by an int8 constant and a DEQUANTIZE op."""
    dense = (op for op in graph.ops if graph.get_opcode(op) in (OPS.CONV_2D, OPS.FULLY_CONNECTED))
    for tensor in sorted({op.inputs[1] for op in dense}):
        if (kernel := graph.get_constant(tensor)) is not None and kernel.size >= _MIN_SIZE:
            graph.add_op(
                0, OPS.DEQUANTIZE, 5, [graph.add_constant(*quantize_per_channel(kernel, 0))], tensor
            )
            graph.tensors[tensor].buffer = 0  # the empty buffer: this tensor is now computed
