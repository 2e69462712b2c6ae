"""Avoid name collisions between models that are used in one graph."""

from collections.abc import Collection
from functools import partial
from itertools import count
from typing import Any

import keras

from keras_scaled.compat import find_connected_operations


def find_unique_prefix(name: str, layer_names: Collection[str], tensor: keras.KerasTensor) -> str:
    """Return a prefix for `layer_names` that avoids the names connected to `tensor`, or ""."""
    used_names = {operation.name for operation in find_connected_operations([tensor])}
    prefixes = (f"{name}_{n}_" if n > 1 else f"{name}_" * n for n in count())
    return next(x for x in prefixes if used_names.isdisjoint(x + layer for layer in layer_names))


def enable_name_deduplication(model: keras.Model) -> None:
    """Make `model` append a number to its name if that collides on its first use as a layer."""
    model.symbolic_call = partial(_rename_and_call, model)


def _rename_and_call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Give `model` a unique name, then restore and run its stock `symbolic_call`."""
    del model.symbolic_call
    tensors = filter(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs)))
    used_names = {operation.name for operation in find_connected_operations(tensors)}
    names = (f"{model.name}_{n}" if n > 1 else model.name for n in count(1))
    model.name = next(name for name in names if name not in used_names)
    return model.symbolic_call(*args, **kwargs)
