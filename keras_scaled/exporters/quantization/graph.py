"""An editable object representation of a LiteRT flatbuffer."""

from collections import defaultdict
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

OPS, TYPES = schema.BuiltinOperator, schema.TensorType
FUSIONS = schema.ActivationFunctionType
LINEAR_OPS = (OPS.CONV_2D, OPS.DEPTHWISE_CONV_2D, OPS.FULLY_CONNECTED)
_TYPES = {"float32": TYPES.FLOAT32, "int8": TYPES.INT8, "int32": TYPES.INT32}


class Graph:
    """The main subgraph of a LiteRT model. Tensors are identified by index."""

    def __init__(self, content: bytes) -> None:
        self.model = schema.ModelT.InitFromPackedBuf(content)
        self.subgraph = self.model.subgraphs[0]
        self.tensors, self.ops = self.subgraph.tensors, self.subgraph.operators
        for node in (self.subgraph, *self.ops):
            node.inputs, node.outputs = node.inputs.tolist(), node.outputs.tolist()

    def get_opcode(self, op: Any) -> int:
        """Return the `BuiltinOperator` code of `op`."""
        return int(self.model.operatorCodes[op.opcodeIndex].builtinCode)

    def find_consumers(self) -> dict[int, list[Any]]:
        """Map each tensor index to the ops that consume it."""
        consumers = defaultdict(list)
        for op in self.ops:
            for tensor in dict.fromkeys(op.inputs):
                consumers[tensor].append(op)
        return consumers

    def get_constant(self, tensor: int) -> np.ndarray | None:
        """Return the values of a float32 constant, or None for any other tensor."""
        spec = self.tensors[tensor]
        data = self.model.buffers[spec.buffer].data
        if tensor < 0 or data is None or spec.type != TYPES.FLOAT32:
            return None
        return data.view("float32").reshape(() if spec.shape is None else spec.shape)

    def add_constant(self, values: np.ndarray, scales: Any = None, axis: int = 0) -> int:
        """Add a constant, quantized along `axis` if `scales` is given, and return its index."""
        self.model.buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), "uint8")))
        buffer = len(self.model.buffers) - 1
        self.tensors.append(schema.TensorT(list(values.shape), _TYPES[values.dtype.name], buffer))
        if scales is not None:
            self.tensors[-1].quantization = make_quantization(scales, 0, axis)
        return len(self.tensors) - 1

    def add_tensor_like(self, tensor: int) -> int:
        """Add an activation tensor with the shape and type of `tensor`, and return its index."""
        old = self.tensors[tensor]
        self.tensors.append(schema.TensorT(old.shape, old.type, shapeSignature=old.shapeSignature))
        return len(self.tensors) - 1

    def add_op(self, index: int, opcode: int, version: int, inputs: list[int], output: int) -> Any:
        """Insert and return an operator at `index`, registering `opcode` if it is new."""
        codes = self.model.operatorCodes
        if opcode not in (opcodes := [code.builtinCode for code in codes]):
            codes.append(
                schema.OperatorCodeT(min(opcode, 127), builtinCode=opcode, version=version)
            )
        op = schema.OperatorT([*opcodes, opcode].index(opcode), inputs, [output])
        if opcode == OPS.MUL:
            op.builtinOptionsType = schema.BuiltinOptions.MulOptions
            op.builtinOptions = schema.MulOptionsT()
        self.ops.insert(index, op)
        return op

    def serialize(self) -> bytes:
        """Serialize the model, dropping unused tensors and buffers."""
        live = {
            *self.find_consumers(),
            *self.subgraph.outputs,
            *(x for op in self.ops for x in op.outputs),
        }
        for index, tensor in enumerate(self.tensors):
            if index not in live and index not in self.subgraph.inputs:
                self.tensors[index] = schema.TensorT([0], TYPES.INT8, name=tensor.name)
        used = {tensor.buffer for graph in self.model.subgraphs for tensor in graph.tensors}
        used |= {entry.buffer for entry in self.model.metadata or ()}
        for index in set(range(len(self.model.buffers))) - used:
            self.model.buffers[index].data = None
        byte_count = sum(len(x.data) for x in self.model.buffers if x.data is not None)
        builder = flatbuffers.Builder(byte_count)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def get_fused_activation(op: Any) -> int:
    """Return the member of `FUSIONS` that `op` applies to its output."""
    return getattr(op.builtinOptions, "fusedActivationFunction", FUSIONS.NONE)


def make_quantization(scales: Any, zero_point: int, axis: int = 0) -> Any:
    """Return per-tensor or per-channel parameters for `scale * (integer - zero_point)`."""
    scales = np.atleast_1d(scales).astype("float32")
    zeros = np.full(len(scales), zero_point, "int64")
    return schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)


def quantize_per_channel(
    kernel: np.ndarray, axis: int, min_scale: Any = 1e-30
) -> tuple[np.ndarray, np.ndarray]:
    """Quantize `kernel` symmetrically per channel of `axis`. Return the int8 values and scales."""
    other_axes = tuple(index for index in range(kernel.ndim) if index != axis)
    scales = np.maximum(np.abs(kernel).max(other_axes) / 127, min_scale).astype("float32")
    return np.rint(kernel / np.expand_dims(scales, other_axes)).astype("int8"), scales
