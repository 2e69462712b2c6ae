"""Count the MACs, parameters and activations of any Keras model."""

import math
from dataclasses import replace
from typing import Any

import keras
from keras import layers

from keras_scaled.architecture.cost import Cost, compute_linear_cost
from keras_scaled.compat import list_layers, replay_graph
from keras_scaled.errors import InputError
from keras_scaled.validation import is_shape_compatible

_DENSE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
# These have weights, but only scale, shift or look up values.
_ZERO_MACS = (
    layers.BatchNormalization,
    layers.Embedding,
    layers.GroupNormalization,
    layers.LayerNormalization,
    layers.Normalization,
    layers.PReLU,
    layers.RMSNormalization,
)
_MATMUL_NAMES = {
    *("AdditiveAttention", "Attention", "Dot", "Einsum", "Lambda", "Matmul", "Tensordot"),
    *("Conv", "ConvTranspose", "DepthwiseConv", "DotProductAttention", "SeparableConv"),
}


def cost(model: keras.Model, input_shape: tuple[int, ...] | None = None) -> Cost:
    """Count `.macs`, `.params` (trainable) and `.activations` for one input.

    Args:
        model: any Functional or Sequential model.
        input_shape: without the batch. It is needed only if the model has a dynamic dimension.
    """
    inputs: list[Any] = getattr(model, "inputs", None) or []
    if input_shape is not None and not all(
        is_shape_compatible(input_shape, x.shape[1:]) for x in inputs
    ):
        expected = inputs[0].shape[1:]
        raise InputError(f"input_shape {input_shape} does not match the model's {expected}.")
    shapes = [(input_shape or x.shape[1:], x.dtype) for x in inputs]
    if any(None in shape for shape, _ in shapes):
        raise InputError("The model's input size is dynamic, so its cost needs input_shape.")
    total = Cost()

    def add_cost(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        nonlocal total
        output = operation.compute_output_spec(*args, **kwargs)
        total += _compute_layer_cost(operation, keras.tree.flatten((args, kwargs))[0], output)
        return output

    replay_graph(
        model, [keras.KerasTensor((1, *shape), dtype) for shape, dtype in shapes], add_cost
    )
    # Counted separately, since a shared layer runs twice and has its weights once.
    return replace(total, params=sum(math.prod(w.shape) for w in model.trainable_weights))


def _compute_layer_cost(layer: keras.Operation, x: keras.KerasTensor, y: keras.KerasTensor) -> Cost:
    """Return the cost of one call of `layer`, with input `x` and output `y`."""
    if not isinstance(layer, (*_DENSE, *_DEPTHWISE, *_SEPARABLE, *_TRANSPOSED)):
        _check_zero_macs(layer)
        return Cost()
    axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1

    def count_kernel(kernel: keras.Variable, tensor: keras.KerasTensor, width: int) -> Cost:
        positions = math.prod(tensor.shape) // tensor.shape[axis]
        return compute_linear_cost(math.prod(kernel.shape), positions, width, bias=False)

    if isinstance(layer, _SEPARABLE):
        spatial = count_kernel(layer.depthwise_kernel, y, x.shape[axis] * layer.depth_multiplier)
        return spatial + count_kernel(layer.pointwise_kernel, y, y.shape[axis])
    if isinstance(layer, _TRANSPOSED):
        return replace(count_kernel(layer.kernel, x, y.shape[axis]), activations=math.prod(y.shape))
    return count_kernel(layer.kernel, y, y.shape[axis])


def _check_zero_macs(operation: keras.Operation) -> None:
    """Reject a layer that may multiply by a matrix, so that no count is silently too low."""
    sublayers = [operation, *list_layers(operation)]
    ignored_ids = {id(w) for x in sublayers if isinstance(x, _ZERO_MACS) for w in x.weights}
    weights = [w for w in getattr(operation, "weights", ()) if id(w) not in ignored_ids]
    has_matrices = any(sum(n > 1 for n in weight.shape) > 1 for weight in weights)
    if has_matrices or any(type(layer).__name__ in _MATMUL_NAMES for layer in sublayers):
        raise InputError(
            f"Cannot count layer {operation.name!r} ({type(operation).__name__}): "
            "only stock convolutions and dense layers are supported."
        )
