"""Transfer weights by layer name into a network of any size."""

import keras
import numpy as np

from keras_scaled.architecture.layout import HIDDEN_LAYER
from keras_scaled.architecture.primitives import BatchNorm, Conv, Dense, Merge, walk_ops
from keras_scaled.architecture.spec import Spec
from keras_scaled.batch_norm_warmup import set_step_count
from keras_scaled.errors import InputError
from keras_scaled.models.weights.channels import adapt_input_channels
from keras_scaled.models.weights.compatibility import Weights, find_pruning_reason, get_widths
from keras_scaled.models.weights.pruning import prune_weights

HEAD_LAYERS = ("class_maps", "predictions")


def transfer_weights(source: Weights, spec: Spec, model: keras.Model, prefix: str = "") -> None:
    """Load `source` into `model`, newly built from `spec`, pruning or growing it as needed.

    `source` must have passed `check_compatible`. The network's layer names start with `prefix`.
    """
    sublayers = [layer for layer in model.layers if layer.name.startswith(prefix)]
    if find_pruning_reason(source.widths, spec):
        source = prune_weights(source, spec)
        for layer in sublayers:
            set_step_count(layer, 0)  # The moving statistics are only estimates now.
    layers = {layer.name.removeprefix(prefix): layer for layer in sublayers if layer.weights}
    normalization = f"{spec.baseline.name}_normalization"
    arrays = {name: values for name, values in source.arrays.items() if values}
    arrays[normalization] = arrays.pop(f"{source.baseline}_normalization")
    adapt_input_channels(arrays, normalization, spec)
    is_resized = source.widths != get_widths(spec)

    if not spec.has_classifier:
        arrays.pop(HIDDEN_LAYER, None)
    head = {op.name: op.width for op in spec.head_ops if isinstance(op, Conv | Dense)}
    if head != {name: arrays[name][0].shape[-1] for name in HEAD_LAYERS if name in arrays}:
        arrays = {name: values for name, values in arrays.items() if name not in HEAD_LAYERS}
        if head:
            # A random head would send large, meaningless gradients into the trained features.
            _fill_zeros(layers[list(head)[-1]].kernel)

    for name, values in arrays.items():
        if name not in layers or len(values) != len(layers[name].weights):
            raise InputError(f"{source.name} does not fit: this network has no layer like {name}.")
        for variable, value in zip(layers[name].weights, values, strict=True):
            shape = tuple(variable.shape)
            if value.shape != shape:
                if not is_resized or value.shape[:-2] != shape[:-2]:
                    raise InputError(
                        f"{source.name} does not fit: its {name} has shape {value.shape}, "
                        f"and this network's has {shape}."
                    )
                value = _widen_array(value, variable.numpy(), variable.name, "_depthwise_" in name)
            variable.assign(value)
    layers[normalization].finalize_state()

    for op in walk_ops(spec.body_ops):
        if isinstance(op, Merge) and op.mode == "add" and op.name not in source.arrays:
            last = [x for x in op.branches[0] if isinstance(x, BatchNorm)][-1]
            _fill_zeros(layers[last.name].gamma)


def _fill_zeros(variable: keras.Variable) -> None:
    variable.assign(np.zeros(variable.shape))


def _widen_array(old: np.ndarray, initial: np.ndarray, name: str, depthwise: bool) -> np.ndarray:
    """Return `initial` with `old` in its first indices. No old channel depends on a new one."""
    new = initial.copy()
    # New filters get the mean squared norm and the mean moving variance of the old ones. Their
    # outputs are then correctly scaled even while the batch-norm statistics are frozen.
    if name == "moving_variance":
        new[:] = old.mean()
    elif name == "kernel":
        axis = 2 if depthwise else -1
        if old.any():
            new *= np.sqrt((old**2).sum() / old.shape[axis] / ((new**2).sum() / new.shape[axis]))
        if not depthwise:
            new[..., : old.shape[-1]] = 0
    new[tuple(map(slice, old.shape))] = old
    return new
