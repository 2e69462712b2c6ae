"""Patch model instances to use the kernels, and decide in which graphs they run.

A graph with the custom operations can be loaded only in this process, so they are added only to
graphs that are never serialized: Keras's own step functions, and those of `fast_function`.
"""

import functools
import weakref
from types import MethodType
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_scaled import compat
from keras_scaled.cpu_backend import grouped, library, onednn, segment
from keras_scaled.process import is_cpu_only

_no_autograph = tf.autograph.experimental.do_not_convert
_fast_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()
# Other strategies run a step in processes where the custom operations are not registered.
_LOCAL_STRATEGIES = (
    "_DefaultDistributionStrategy",
    "OneDeviceStrategy",
    "MirroredStrategy",
    "CollectiveAllReduceStrategy",
)


def allow_kernels() -> None:
    """Allow the kernels in the graph that is being traced."""
    if not tf.executing_eagerly():
        _fast_graphs.add(tf.compat.v1.get_default_graph())


def should_use_kernels() -> bool:
    """Return whether the graph that is being traced can use the kernels."""
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    return (
        (graph in _fast_graphs or compat.is_keras_step(graph))
        and not compat.is_for_xla(graph)
        and type(tf.distribute.get_strategy()).__name__ in _LOCAL_STRATEGIES
        and is_cpu_only()
        and library.is_available()
    )


def bind_kernels(model: keras.Model) -> None:
    """Route `model` through the kernels, and its stock convolutions around oneDNN's faults."""
    if not is_cpu_only():
        return
    _bind_graphs(model)
    for layer in compat.list_layers(model):
        if isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D):
            compat.hook_outermost_call(layer, _bind_outer_model)
        is_plain = type(layer) is layers.Conv2D and layer.dilation_rate == (1, 1)
        if is_plain and layer.data_format == "channels_last":
            if layer.groups > 1:
                layer.convolution_op = MethodType(grouped.convolve_layer, layer)
            elif compat.is_onednn_enabled() is not False:
                layer.convolution_op = MethodType(onednn.convolve_layer, layer)


@_no_autograph
def _bind_outer_model(model: keras.Layer) -> None:
    """Bind a model that the user built from already patched layers."""
    graph = compat.get_graph(model) or model
    if not tf.executing_eagerly() and "call" not in vars(graph) and should_use_kernels():
        _bind_graphs(model)


def _bind_graphs(model: keras.Layer) -> None:
    """Replace the stock `call` of each Functional graph in `model`."""
    for graph in map(compat.get_graph, (model, *compat.list_layers(model))):
        if graph is not None and "call" not in vars(graph) and compat.has_stock_call(graph):
            graph.call = MethodType(_wrap_call(type(graph).call), graph)


@functools.cache
def _wrap_call(stock_call: Any) -> Any:
    """Return a `call` method that uses the kernels where possible, and `stock_call` otherwise."""

    @functools.wraps(stock_call)  # Keras inspects the signature for `training`
    def call(
        model: keras.Model, inputs: Any, training: Any = None, mask: Any = None, **kwargs: Any
    ) -> Any:
        masked = any(x is not None for x in keras.tree.flatten(mask))
        unsupported = masked or kwargs or tf.is_tensor(training) or model.compute_dtype != "float32"
        if unsupported or not should_use_kernels():
            return stock_call(model, inputs, training, mask, **kwargs)
        return segment.run_graph(model, inputs, training)

    return _no_autograph(call)
