"""Plan the forward pass of a network for specific input shapes.

The program's outputs are the activations saved for the backward pass, the result, the batch mean
and variance of each batch normalization in training mode, and the workspace.

The kernels do not check bounds. So every size is derived here from the tensors' runtime shapes, and
a mismatch raises ValueError before any kernel runs.
"""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from keras_scaled.cpu_backend import instructions as t
from keras_scaled.cpu_backend.instructions import LANES, Instruction, Opcode
from keras_scaled.cpu_backend.plan.network import Network, Node, View, Window, infer_sizes
from keras_scaled.cpu_backend.plan.program import Arena, Shape, encode_table, get_address
from keras_scaled.cpu_backend.plan.tiling import CpuConfig, compute_span, count_planes, plan_tiling


class ForwardPlan:
    """The forward program. `grad_inputs` lists the inputs to differentiate, in order."""

    def __init__(
        self, network: Network, shapes: Sequence[Shape], grad_inputs: Sequence[int], cpu: CpuConfig
    ) -> None:
        self.network, self.shapes, self.grad_inputs = network, shapes, grad_inputs
        self.cpu, self.batch_size = cpu, shapes[network[0].tensor or 0][0]
        self.grad_nodes = _find_gradient_nodes(network, set(grad_inputs))
        self._sizes = infer_sizes(network, shapes)
        self.maps: dict[Node, t.FeatureMap] = {}
        self.ops: dict[Node, Instruction] = {}
        self.saved = Arena(len(shapes))
        self.table = self._build_table()

    def _build_table(self) -> np.ndarray:
        """Allocate each node's memory, free it after its last consumer, and encode the table."""
        nodes, result = self.network, self.network[-1]
        statistics = [(node.channels,) for node in nodes if node.is_training for _ in range(2)]
        index = len(self.shapes) + 2
        arena, ops = Arena(index + len(statistics)), []
        saved_nodes = {source for node in self.grad_nodes for source in (node, *node.parents)}
        use_counts = Counter(source for node in nodes for source in node.parents)
        for node in nodes:
            allocate = self.saved.allocate_permanent if node in saved_nodes else arena.allocate
            op = self.ops[node] = self._make_instruction(node)
            y, plane_count = op.y, count_planes(node.channels)
            if node.opcode is None:
                y = y._replace(values=get_address(node.tensor))
            elif node is result:
                y = y._replace(values=get_address(len(self.shapes) + 1))
            else:
                y = y._replace(values=allocate(plane_count * y.plane_stride))
            affine = allocate(plane_count * t.AFFINE_SIZE) if node.affine else 0
            y = self.maps[node] = y._replace(affine=affine)
            if node.opcode is not None:
                op = plan_tiling(op._replace(y=y), self.cpu)
                if node.is_training:
                    size = op.chunks * plane_count * t.PARTIAL_SIZE
                    y = y._replace(partials=arena.allocate(size))
                ops.append(op._replace(y=y))
            if node.affine:
                norm = self._make_batch_norm(node)
                if node.is_training:
                    norm = norm._replace(mean=get_address(index), variance=get_address(index + 1))
                    index += 2
                norm_op = Instruction(Opcode.BATCH_NORM, 1, 1, self.batch_size, y=y, norm=norm)
                ops.append(norm_op._replace(partial_count=op.chunks))
                arena.free(y.partials)
            use_counts.subtract(node.parents)
            for source in (source for source in node.parents if not use_counts[source]):
                arena.free(self.maps[source].values, self.maps[source].affine)
        outputs = [(self.saved.size,), self.get_shape(result), *statistics, (arena.size,)]
        return encode_table(ops, self.shapes, (), outputs, self.cpu.threads)

    def get_shape(self, node: Node) -> Shape:
        feature_map = self.maps[node]
        return self.batch_size, feature_map.height, feature_map.width, feature_map.channels

    def resolve_view(self, view: View) -> t.FeatureMap:
        """Return the feature map of `view.node` with the view's activation and gate."""
        x = self.maps[view.node]._replace(activation=view.activation)
        if view.gate is None:
            return x
        _check_shape(self.get_shape(view.gate), (self.batch_size, 1, 1, x.channels))
        gate = self.maps[view.gate]
        x = x._replace(gate=gate.values)
        return x._replace(gate_plane_stride=gate.plane_stride, gate_image_stride=gate.pixel_stride)

    def _make_batch_norm(self, node: Node) -> t.BatchNorm:
        assert node.affine
        tensors = node.affine.gamma, node.affine.beta, node.affine.mean, node.affine.variance
        for tensor in (tensor for tensor in tensors if tensor is not None):
            _check_shape(self.shapes[tensor], (node.channels,))
        gamma, beta, mean, variance = map(get_address, tensors)
        epsilon = int(np.float32(node.affine.epsilon).view(np.int32))
        return t.BatchNorm(gamma, beta, mean, variance, epsilon, node.is_training)

    def _make_instruction(self, node: Node) -> Instruction:
        """Return the instruction for `node`, without its output addresses and tiling."""
        op = Instruction(node.opcode or 0, 0, 0, self.batch_size, is_copy=node.is_copy)
        channels = node.channels
        height, width = self._sizes[node]
        if node.opcode is None:
            _check_shape(self.shapes[node.tensor or 0], (self.batch_size, height, width, channels))
        else:
            x, x2 = (*map(self.resolve_view, node.sources), t.FeatureMap())[:2]
            axis_h = _make_axis(node.window, 0, x.height)
            axis_w = _make_axis(node.window, 1, x.width)
            op = op._replace(x=x, x2=x2, axis_h=axis_h, axis_w=axis_w)
            op = op._replace(ignores_padding=node.window.padding == "same")
            if node.opcode == Opcode.CONV:
                op = op._replace(filter=self._make_filter(node, op.x.channels))
            for view in node.sources if node.opcode != Opcode.CONV else ():
                _check_shape(self.get_shape(view.node), (self.batch_size, *op.x[2:4], channels))
        if node.opcode is None or node is self.network[-1]:
            y = t.FeatureMap(0, channels, height, width, LANES, channels, is_nhwc=True)
            return op._replace(y=y)
        plane_stride = self.batch_size * height * width * LANES
        return op._replace(y=t.FeatureMap(0, channels, height, width, plane_stride, LANES))

    def _make_filter(self, node: Node, channels: int) -> t.Filter:
        """Check the kernel shape of a convolution with `channels` inputs, and describe it."""
        inputs, outputs = channels // node.groups, node.channels // node.groups
        _check_shape((inputs * node.groups, outputs * node.groups), (channels, node.channels))
        shape, depthwise = self.shapes[node.tensor or 0], inputs == outputs == 1
        if not (depthwise and shape == (*node.window.size, channels, 1)):
            _check_shape(shape, (*node.window.size, inputs, node.channels))
        kernel = get_address(node.tensor)
        if depthwise:
            return t.Filter(kernel, depthwise=True)
        panel = self.cpu.panel if node.groups == 1 else 1
        span = compute_span(node.channels, outputs, inputs)
        backward_span = compute_span(channels, inputs, outputs)
        return t.Filter(kernel, inputs, outputs, False, panel, span, backward_span)


def _make_axis(window: Window, axis: int, length: int) -> t.WindowAxis:
    """Return the geometry of `window` along `axis`, for an input of size `length`."""
    size, stride = window.size[axis], window.strides[axis]
    output_size = window.count_outputs(axis, length)
    if window.padding == "same":
        pad = max((output_size - 1) * stride + size - length, 0) // 2
    else:
        pad = window.padding[axis][0]
    halo_before = max((size - 1 - pad) // stride, 0)
    halo_after = max((pad - 1) // stride + 1, (length - 1 + pad) // stride - output_size + 1, 0)
    return t.WindowAxis(size, stride, pad, halo_before, halo_after)


def _find_gradient_nodes(network: Network, grad_inputs: Collection[int]) -> set[Node]:
    """Return the nodes that backpropagation to `grad_inputs` passes through."""
    nodes: set[Node] = set()
    for node in network:
        tensors = node.tensor, *((node.affine.gamma, node.affine.beta) if node.affine else ())
        if any(x in grad_inputs for x in tensors) or any(x in nodes for x in node.parents):
            nodes.add(node)
            # A gate's gradient is a by-product of the gated map's.
            nodes |= {view.node for view in node.sources if view.gate in nodes}
    return nodes


def _check_shape(shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise ValueError(f"A layer received a tensor of shape {shape}, expected {expected}.")
