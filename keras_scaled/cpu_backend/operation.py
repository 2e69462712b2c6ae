"""Add a network to a TensorFlow graph as one custom operation, with its gradients."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from keras_scaled.cpu_backend import library
from keras_scaled.cpu_backend.plan.backward import BackwardPlan
from keras_scaled.cpu_backend.plan.forward import ForwardPlan
from keras_scaled.cpu_backend.plan.network import Network, infer_sizes

Tensors = list[tf.Tensor]


def add_to_graph(
    name: str, table: tf.Tensor, inputs: Tensors, variables: Tensors, output_count: int
) -> Tensors:
    """Create the operation `name`, and return its outputs without the trailing scratch tensor."""
    counts = {"I": len(inputs), "V": len(variables), "O": output_count + 1}
    attributes = {key: tf.compat.v1.AttrValue(i=count) for key, count in counts.items() if count}
    graph = tf.compat.v1.get_default_graph()
    op = graph.create_op(name, [table, *inputs, *variables], attrs=attributes)
    return op.outputs[:output_count]


class _ForwardPass:
    """A forward pass that saves what the gradients for `grad_inputs` need."""

    def __init__(self, network: Network, inputs: Tensors, grad_inputs: Sequence[int]) -> None:
        self._inputs, self.grad_inputs = inputs, grad_inputs
        static_shapes, cpu = [tuple(x.shape.as_list()) for x in inputs], library.get_cpu_config()
        dynamic_inputs = [i for i, shape in enumerate(static_shapes) if None in shape]

        @lru_cache(maxsize=32)
        def get_plan(backward: bool, *dynamic_shapes: tuple[int, ...]) -> Any:
            if backward:
                return BackwardPlan(get_plan(False, *dynamic_shapes))
            shapes = dict(enumerate(static_shapes))
            shapes.update(zip(dynamic_inputs, dynamic_shapes, strict=True))
            return ForwardPlan(network, list(shapes.values()), grad_inputs, cpu)

        def make_table(backward: bool) -> tf.Tensor:
            """Return the instruction table, planned lazily at run time, when shapes are known."""

            def encode(*shapes: np.ndarray) -> np.ndarray:
                return get_plan(backward, *(tuple(shape.tolist()) for shape in shapes)).table

            shapes = [tf.shape(inputs[i]) for i in dynamic_inputs]
            return tf.numpy_function(encode, shapes, tf.int64, stateful=False)

        widths = [node.channels for node in network if node.is_training for _ in range(2)]
        table = make_table(backward=False)
        outputs = add_to_graph(library.RUN_OP, table, inputs, [], 3 + len(widths))
        self._make_table, (self._saved, self.result, *self.statistics, _) = make_table, outputs
        size = infer_sizes(network, static_shapes)[network[-1]]
        self.result.set_shape((static_shapes[0][0], *size, network[-1].channels))
        for width, statistic in zip(widths, self.statistics, strict=True):
            statistic.set_shape([width])

    def compute_gradients(self, upstream: tf.Tensor) -> Tensors:
        """Add the backward pass, and return the gradients for `grad_inputs`."""
        inputs, table = [*self._inputs, self._saved, upstream], self._make_table(backward=True)
        *gradients, _ = add_to_graph(library.RUN_OP, table, inputs, [], len(self.grad_inputs) + 1)
        for tensor, gradient in zip(self.grad_inputs, gradients, strict=True):
            gradient.set_shape(self._inputs[tensor].shape)
        return gradients


def add_network(
    network: Network,
    inputs: Tensors,
    is_needed: Mapping[int, bool],
    run_stock: Callable[[Tensors], tf.Tensor],
) -> tuple[tf.Tensor, Tensors]:
    """Return the output of `network`, and the batch mean and variance of each normalization.

    `is_needed` maps the index of each differentiable input to whether its gradient is likely to be
    used. The forward pass saves only what the likely ones need. The others come from a second pass,
    which TensorFlow prunes if they are unused. `run_stock` computes the output without the kernels,
    and provides all higher-order derivatives.
    """
    needed, others = ([n for n in is_needed if is_needed[n] == flag] for flag in (True, False))
    main_pass = _ForwardPass(network, inputs, needed)

    def backpropagate(forward: _ForwardPass, upstream: tf.Tensor) -> dict[int, tf.Tensor]:
        operands = [*inputs, upstream]
        second_order = partial(_differentiate_backward, run_stock, operands, forward.grad_inputs)
        gradients = _attach_gradient(operands, forward.compute_gradients(upstream), second_order)
        return dict(zip(forward.grad_inputs, gradients, strict=True))

    def compute_gradients(upstream: tf.Tensor) -> list[tf.Tensor | None]:
        gradients = backpropagate(main_pass, upstream) if needed else {}
        if others:
            gradients |= backpropagate(_ForwardPass(network, inputs, others), upstream)
        return [gradients.get(index) for index in range(len(inputs))]

    return _attach_gradient(inputs, [main_pass.result], compute_gradients)[0], main_pass.statistics


def _attach_gradient(inputs: Tensors, outputs: Tensors, gradient: Callable[..., Any]) -> Tensors:
    """Return `outputs` with the custom `gradient`, which only the graph references strongly.

    TensorFlow never releases a custom gradient, so a strong reference would leak the model.
    """
    outputs[0].op.keras_scaled_gradient, proxy = gradient, weakref.proxy(gradient)
    return tf.custom_gradient(lambda *_: (outputs, lambda *upstreams: proxy(*upstreams)))(*inputs)


def _differentiate_backward(
    run_stock: Callable[[Tensors], tf.Tensor],
    operands: Sequence[tf.Tensor],
    grad_inputs: Sequence[int],
    *weights: tf.Tensor,
) -> Tensors:
    """Return the gradient of the backward pass, whose `operands` end with the upstream gradient."""
    operands = [tf.identity(tensor) for tensor in operands]
    zero = tf.UnconnectedGradients.ZERO
    with tf.GradientTape() as outer:
        outer.watch(operands)
        with tf.GradientTape() as inner:
            inner.watch(operands)
            result = run_stock(operands[:-1])
        gradients = inner.gradient(result, [operands[i] for i in grad_inputs], operands[-1], zero)
    return outer.gradient(gradients, operands, list(weights), zero)
