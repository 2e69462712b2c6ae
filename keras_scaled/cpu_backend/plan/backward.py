"""Plan the backward pass that corresponds to a forward plan.

The program's inputs are the forward inputs, the saved activations and the output gradient. Its
outputs are the requested gradients and the workspace.
"""

from collections import Counter

import numpy as np

from keras_scaled.cpu_backend import instructions as t
from keras_scaled.cpu_backend.instructions import LANES, FeatureMap, Instruction, Opcode
from keras_scaled.cpu_backend.plan.forward import ForwardPlan
from keras_scaled.cpu_backend.plan.network import Node, View
from keras_scaled.cpu_backend.plan.program import Arena, encode_table, get_address
from keras_scaled.cpu_backend.plan.tiling import count_planes, count_tasks, plan_tiling

_BACKWARD_OPCODES = {
    Opcode.CONV: Opcode.CONV_BACKWARD,
    Opcode.ADD: Opcode.ADD_BACKWARD,
    Opcode.AVG_POOL: Opcode.AVG_POOL_BACKWARD,
    Opcode.MAX_POOL: Opcode.MAX_POOL_BACKWARD,
}


class BackwardPlan:
    def __init__(self, forward: ForwardPlan) -> None:
        self._forward, network = forward, forward.network
        inputs = [*forward.shapes, (forward.saved.size,), forward.get_shape(network[-1])]
        self._targets: dict[int | None, int] = {
            tensor: get_address(len(inputs) + i) for i, tensor in enumerate(forward.grad_inputs)
        }
        self._arena = Arena(len(inputs) + len(forward.grad_inputs))
        self._use_counts = Counter(x for node in forward.grad_nodes for x in node.parents)
        # The output gradient has the same tensor index here as the output has in the forward pass.
        self._gradients = {network[-1]: forward.maps[network[-1]].values}
        self._partials: dict[Node, tuple[int, int]] = {}  # address and chunk count
        self._ops: list[Instruction] = []
        for node in reversed(network):
            if node in forward.grad_nodes:
                self._plan_node(node)
        outputs = [*(forward.shapes[tensor] for tensor in forward.grad_inputs), (self._arena.size,)]
        self.table: np.ndarray = encode_table(self._ops, inputs, (), outputs, forward.cpu.threads)

    def _plan_node(self, node: Node) -> None:
        """Append the instructions that backpropagate through `node`."""
        y = self._forward.maps[node]._replace(gradient=self._get_gradient(node))
        if node in self._partials:
            y = self._plan_batch_norm(node, y)
        op, target = self._forward.ops[node]._replace(y=y), self._targets.get(node.tensor, 0)
        if node.opcode is not None:
            self._plan_sources(node, op._replace(opcode=_BACKWARD_OPCODES[node.opcode]), target)
        elif node.affine and target:
            op = op._replace(opcode=Opcode.ADD_BACKWARD, x=y._replace(affine=0, gradient=target))
            self._ops.append(plan_tiling(op, self._forward.cpu))
        self._arena.free(y.gradient, y.corrections)

    def _get_gradient(self, node: Node) -> int:
        """Return the address of the gradient of `node`, which is allocated on first use."""
        if node not in self._gradients:
            batch_size, height, width, channels = self._forward.get_shape(node)
            direct = node.opcode is None and not node.affine and self._targets.get(node.tensor)
            size = batch_size * height * width * count_planes(channels) * LANES
            self._gradients[node] = direct or self._arena.allocate(size)
        return self._gradients[node]

    def _plan_batch_norm(self, node: Node, y: FeatureMap) -> FeatureMap:
        """Append the reduction for gamma and beta, and return `y` with its correction terms."""
        assert node.affine
        partials, chunk_count = self._partials[node]
        if node.is_training:
            y = y._replace(corrections=self._arena.allocate(count_planes(y.channels) * 2 * LANES))
        gamma, beta = (self._targets.get(x, 0) for x in (node.affine.gamma, node.affine.beta))
        op = Instruction(Opcode.BATCH_NORM_BACKWARD, 1, 1, self._forward.batch_size)
        norm = t.BatchNorm(gamma_gradient=gamma, beta_gradient=beta)
        op = op._replace(y=y._replace(partials=partials), norm=norm, partial_count=chunk_count)
        self._ops.append(op)
        self._arena.free(partials)
        return y

    def _plan_sources(self, node: Node, op: Instruction, target: int) -> None:
        """Backpropagate to the sources of `node`. `target` receives a kernel's gradient."""
        operands = [*map(self._resolve_operand, node.sources), FeatureMap()]
        op = plan_tiling(op._replace(x=operands[0], x2=operands[1]), self._forward.cpu)
        for index, source in enumerate(view.node for view in node.sources):
            self._use_counts[source] -= 1
            if not self._use_counts[source] and self._needs_partials(source):
                size = op.chunks * count_planes(source.channels) * t.PARTIAL_SIZE
                partials = self._arena.allocate(size)
                self._partials[source] = partials, op.chunks
                operands[index] = operands[index]._replace(partials=partials)
        op = op._replace(x=operands[0], x2=operands[1])
        self._ops += self._plan_kernel_gradient(op, target) if target else [op]

    def _resolve_operand(self, view: View) -> FeatureMap:
        """Return the feature map of `view` with the addresses of its gradients."""
        x = self._forward.resolve_view(view)
        if view.gate and view.gate in self._forward.grad_nodes:
            x = x._replace(gate_gradient=self._get_gradient(view.gate))
        if view.node in self._forward.grad_nodes:
            is_written = view.node in self._gradients
            x = x._replace(accumulate=is_written, gradient=self._get_gradient(view.node))
        return x

    def _needs_partials(self, node: Node) -> bool:
        if not (affine := node.affine) or node not in self._forward.grad_nodes:
            return False
        return affine.is_training or affine.gamma in self._targets or affine.beta in self._targets

    def _plan_kernel_gradient(self, op: Instruction, target: int) -> list[Instruction]:
        """Return `op`, set to write partial kernel gradients, and their reduction to `target`."""
        plane_count = count_planes(op.y.channels)
        vector_count = op.chunks * plane_count * op.axis_h.size * op.axis_w.size * op.filter.span
        partials = self._arena.allocate(vector_count * LANES)
        self._arena.free(partials)
        op = op._replace(filter=op.filter._replace(partials=partials, gradient=target))
        blocks = min(count_tasks(8 * vector_count, self._forward.cpu), plane_count)
        reduction = op._replace(opcode=Opcode.KERNEL_GRADIENT, chunks=1, blocks=blocks)
        return [op, reduction._replace(partial_count=op.chunks)]
