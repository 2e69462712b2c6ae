"""Lower a group of stock layers to a network for the kernels, and run it instead of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_scaled import batch_norm_warmup, compat
from keras_scaled.architecture.baselines import FIRST_LAYER, SMALL_FIRST_LAYER
from keras_scaled.cpu_backend import operation
from keras_scaled.cpu_backend.coverage import get_activation, is_supported_tensor, partition_calls
from keras_scaled.cpu_backend.instructions import Activation, Opcode
from keras_scaled.cpu_backend.plan.network import NO_PADDING, Affine, Node, View, Window

Values = dict[int, tf.Tensor]
"""Tensors, by the `id` of the model's symbolic tensor that each corresponds to."""


def run_graph(model: keras.Model, inputs: Any, mode: bool | None) -> Any:
    """Compute a Functional model's `call`. Unsupported layers run as stock Keras."""
    values = compat.bind_inputs(model, inputs)
    training = bool(mode)
    for group in partition_calls(compat.list_calls(model), model.outputs, training):
        operands = [values[id(x)] for call in group.calls for x in call.inputs if id(x) in values]
        if group.is_fused and all(map(is_supported_tensor, operands)):
            values[id(group.calls[-1].outputs[0])] = _Segment(group.calls, values, training).run()
        else:
            compat.run_calls(group.calls, values, lambda x: compat.bind_training_mode(x, mode))
    return compat.collect_outputs(model, values)


class _Segment:
    """A fused group of layer calls, of which only the last output is consumed elsewhere."""

    def __init__(self, calls: list[compat.Call], values: Values, training: bool) -> None:
        self._calls, self._values, self._training = calls, values, training
        self._use_counts = Counter(id(x) for call in calls for x in call.inputs)
        self._nodes: list[Node] = []
        self._tensors: list[tf.Tensor] = []
        self._views: dict[int, View] = {}
        self._shared: set[Node] = set()  # have several consumers, so no affine may be fused
        self._inputs: dict[int, int] = {}  # input indices, by symbolic tensor
        self._weights: dict[int, keras.Variable] = {}
        self._pixel_scales: dict[Node, tuple[np.ndarray, np.ndarray]] = {}
        self._masks: dict[compat.Call, tf.Tensor] = {}
        self._training_norms: dict[Node, layers.BatchNormalization] = {}
        for call in calls:
            view = self._lower_call(call, *map(self._get_view, call.inputs))
            self._set_view(call.outputs[0], view)

    def _set_view(self, symbol: keras.KerasTensor, view: View) -> None:
        """Record `view` as the value of `symbol`. Several consumers make its node shared."""
        if self._use_counts[id(symbol)] > 1:
            view = self._materialize(view) if view.gate else view
            self._shared.add(view.node)
        self._views[id(symbol)] = view

    def _get_view(self, symbol: keras.KerasTensor) -> View:
        """Return the view of `symbol`, adding an input node if it comes from outside the group."""
        if id(symbol) not in self._views:
            index = self._inputs[id(symbol)] = self._add_input(self._values[id(symbol)])
            self._set_view(symbol, self._add_node(Node(None, symbol.shape[3], tensor=index)))
        return self._views[id(symbol)]

    def _add_input(self, value: Any) -> int:
        self._tensors.append(tf.convert_to_tensor(value, tf.float32))
        return len(self._tensors) - 1

    def _add_weight(self, variable: keras.Variable | None) -> int | None:
        if variable is None:
            return None
        self._weights[len(self._tensors)] = variable
        return self._add_input(variable)

    def _add_node(self, node: Node) -> View:
        self._nodes.append(node)
        return View(node)

    def _materialize(self, view: View) -> View:
        """Add a node that stores the values of `view`, so that no lazy operation is pending."""
        if view.padding == NO_PADDING:
            return self._add_node(Node(Opcode.ADD, view.node.channels, (view,)))
        return self._add_window(Opcode.MAX_POOL, view, view.node.channels, Window(), is_copy=True)

    def _flush_padding(self, view: View) -> View:
        return view if view.padding == NO_PADDING else self._materialize(view)

    def _add_window(
        self, opcode: Opcode, view: View, channels: int, window: Window, **fields: Any
    ) -> View:
        """Add a convolution or pooling node, and fuse the padding of `view` into it if possible."""
        if window.padding == "same":
            view = self._flush_padding(view)
        else:
            view, window = replace(view, padding=NO_PADDING), replace(window, padding=view.padding)
        return self._add_node(Node(opcode, channels, (view,), window=window, **fields))

    def _fuse_activation(self, view: View, activation: Activation | None) -> View:
        if not activation:
            return view
        view = view if view == View(view.node) else self._materialize(view)
        return replace(view, activation=activation)

    def _is_bare(self, view: View) -> bool:
        """Return whether `view` is its node unchanged, and no other consumer shares that node."""
        return view == View(view.node) and view.node not in self._shared

    def _fuse_affine(self, view: View, affine: Affine) -> View:
        """Attach `affine` to the node of `view`, or to a copy if that node cannot take it."""
        has_stats = view.node.opcode not in (None, Opcode.AVG_POOL)
        if not self._is_bare(view) or view.node.affine or (affine.is_training and not has_stats):
            view = self._materialize(view)
        view.node.affine = affine
        return view

    def _lower_rescaling(self, layer: layers.Rescaling, x: View) -> View:
        ones = np.ones(x.node.channels, np.float32)
        scale, shift = (np.ravel(v).astype(np.float32) * ones for v in (layer.scale, layer.offset))
        x = self._fuse_affine(x, Affine(self._add_input(scale), self._add_input(shift)))
        if layer.name in (FIRST_LAYER, SMALL_FIRST_LAYER):
            self._pixel_scales[x.node] = scale, shift
        return x

    def _lower_normalization(self, layer: layers.Normalization, x: View) -> View:
        scale = 1 / tf.maximum(tf.sqrt(layer.adapt_variance), keras.config.epsilon())
        mean = tf.convert_to_tensor(layer.adapt_mean)
        # A builder's Rescaling and Normalization are folded into one affine transform. For other
        # models that would change the rounding, and in a constant channel the scale amplifies a
        # rounding error ten million times.
        if self._is_bare(x) and x.node in self._pixel_scales:
            pixel_scale, shift = self._pixel_scales.pop(x.node)
            x.node.affine, scale, mean = None, pixel_scale * scale, (mean - shift) / pixel_scale
        return self._fuse_affine(x, Affine(self._add_input(scale), mean=self._add_input(mean)))

    def _fuse_gate(self, view: View, gate: View) -> View:
        view = self._flush_padding(view)
        return replace(self._materialize(view) if view.gate else view, gate=gate.node)

    def _lower_call(self, call: compat.Call, x: View, other: View | None = None) -> View:
        """Add the nodes for `call` on the inputs `x` and `other`, and return its output."""
        layer, channels = call.operation, call.outputs[0].shape[-1]
        match type(layer), other:
            case layers.Conv2D | layers.DepthwiseConv2D, _:
                groups = layer.groups if type(layer) is layers.Conv2D else channels
                fields = {"tensor": self._add_weight(layer.kernel), "groups": groups}
                window = _make_window(layer, layer.kernel_size)
                x = self._add_window(Opcode.CONV, x, channels, window, **fields)
                if layer.use_bias:
                    x = self._fuse_affine(x, Affine(beta=self._add_weight(layer.bias)))
                return self._fuse_activation(x, get_activation(layer))
            case layers.Activation | layers.ReLU, _:
                return self._fuse_activation(x, get_activation(layer))
            case layers.BatchNormalization, _:
                return self._lower_batch_norm(layer, x)
            case layers.Rescaling, _:
                return self._lower_rescaling(layer, x)
            case layers.Normalization, _:
                return self._lower_normalization(layer, x)
            case layers.Dropout, _ if self._training and layer.rate:
                ones = tf.ones((tf.shape(self._tensors[0])[0], 1, 1, channels))
                mask = self._masks[call] = layer.call(ones, training=True)
                gate = Node(None, channels, tensor=self._add_input(mask))
                return self._fuse_gate(x, self._add_node(gate))
            case layers.Add, View():
                sources = self._flush_padding(x), self._flush_padding(other)
                return self._add_node(Node(Opcode.ADD, channels, sources))
            case layers.Multiply, View():
                return self._fuse_gate(x, self._materialize(other))
            case layers.MaxPooling2D, _:
                window = _make_window(layer, layer.pool_size)
                return self._add_window(Opcode.MAX_POOL, x, channels, window)
            case layers.GlobalAveragePooling2D, _:
                return self._add_node(Node(Opcode.AVG_POOL, channels, (self._flush_padding(x),)))
            case layers.ZeroPadding2D, _:
                return replace(self._flush_padding(x), padding=layer.padding)
        return x

    def _lower_batch_norm(self, layer: layers.BatchNormalization, x: View) -> View:
        gamma = self._add_weight(layer.gamma) if layer.scale else None
        beta = self._add_weight(layer.beta) if layer.center else None
        if not (self._training and layer.trainable):
            mean, variance = map(self._add_input, (layer.moving_mean, layer.moving_variance))
            return self._fuse_affine(x, Affine(gamma, beta, mean, variance, layer.epsilon))
        x = self._fuse_affine(x, Affine(gamma, beta, epsilon=layer.epsilon, is_training=True))
        self._training_norms[x.node] = layer
        return x

    def run(self) -> tf.Tensor:
        """Add the fused operation and the updates of the moving statistics to the graph."""
        output = self._calls[-1].outputs[0]
        self._materialize(self._flush_padding(self._views[id(output)]))
        likely = dict.fromkeys(self._inputs.values(), True)
        likely |= {index: variable.trainable for index, variable in self._weights.items()}
        needed = {n: likely[n] and compat.is_recorded(self._tensors[n]) for n in likely}
        result, moments = operation.add_network(self._nodes, self._tensors, needed, self._run_stock)
        if compat.has_tangents(self._tensors):  # The operation's tangents would be zero.
            result = self._run_stock(self._tensors)
        norms = [self._training_norms[node] for node in self._nodes if node.is_training]
        for norm, mean, variance in zip(norms, moments[::2], moments[1::2], strict=True):
            _update_moving_stats(norm, mean, variance)
        return result if len(output.shape) == 4 else tf.squeeze(result, (1, 2))

    def _run_stock(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """Compute the same output with the stock layers, without changing their state."""
        values = {symbol: tensors[index] for symbol, index in self._inputs.items()}
        weights = [(variable, tensors[index]) for index, variable in self._weights.items()]
        with keras.StatelessScope(weights):
            for call in self._calls:
                layer, (x,) = call.operation, call.fill_in(values)[0]
                if call in self._masks:
                    y = x * self._masks[call]
                elif type(layer) is layers.BatchNormalization:
                    y = layers.BatchNormalization.call(layer, x, self._training)
                else:
                    y = layer.call(x)
                values[id(call.outputs[0])] = y
        return y if y.shape.rank == 4 else y[:, None, None]


def _make_window(layer: Any, size: tuple[int, int]) -> Window:
    return Window(size, layer.strides, "same" if layer.padding == "same" else NO_PADDING)


# All batch normalization layers share one function. Inlining it for each makes the first step a
# fifth longer.
_advance: Callable[..., Any] = tf.function(
    batch_norm_warmup.compute_schedule,
    reduce_retracing=True,
    autograph=False,
    experimental_attributes=compat.NOT_INLINED,
)


def _update_moving_stats(
    norm: layers.BatchNormalization, mean: tf.Tensor, variance: tf.Tensor
) -> None:
    momentum = batch_norm_warmup.advance_momentum(norm, _advance)
    for moving, value in ((norm.moving_mean, mean), (norm.moving_variance, variance)):
        moving.assign(moving * momentum + value * (1 - momentum))
