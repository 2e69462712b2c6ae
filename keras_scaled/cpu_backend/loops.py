"""Reduce the overhead of Keras's `fit` and `predict` for a single model on a CPU."""

from types import MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.compat import get_compiled_metrics, get_graph
from keras_scaled.cpu_backend.updates import fuse_updates
from keras_scaled.process import is_cpu_only

_BATCH_SIZE = 32  # Keras's default


def patch_loops(model: keras.Model) -> None:
    """Patch `make_train_function` and `predict` of a stock single-input, single-output model.

    A subclass may train other weights or read other inputs, so it is not patched.
    """
    is_stock = type(model).__module__.startswith("keras.") and isinstance(model, keras.Model)
    has_graph = is_cpu_only() and is_stock and get_graph(model) is not None
    if has_graph and len(model.inputs) == len(model.outputs) == 1:
        model.make_train_function = MethodType(_make_train_function, model)
        model.predict = MethodType(_predict_array, model)


def _make_train_function(model: keras.Model, force: bool = False) -> Any:
    """Build the optimizer and metrics first, or creating them would trace the step twice."""
    if model.train_function is not None and not force:
        return model.train_function
    type(model).make_train_function(model, force)
    step, optimizer, metrics = model.train_function, model.optimizer, get_compiled_metrics(model)

    def run_step(batches: Any) -> Any:
        if optimizer.built or not model.trainable_weights:
            return step(batches)
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(model.trainable_weights)
        if not metrics or metrics.built or (labels := _get_label_spec(batches)) is None:
            return step(batches)
        metrics.build(labels, model.outputs[0])
        try:
            return step(batches)
        except BaseException:
            # The metrics were built for these labels, and a retry may have others.
            metrics.built, model.train_function = False, None
            raise

    if optimizer is not None:
        fuse_updates(optimizer)
        model.train_function = run_step
    return None


def _get_label_spec(batches: Any) -> tf.TensorSpec | None:
    """Return the labels' spec if their shape is static, since it selects the "accuracy" metric."""
    match getattr(batches, "element_spec", None):
        case (_, tf.TensorSpec() as labels, *_) if labels.shape[1:].is_fully_defined():
            return labels
    return None


def _predict_array(
    model: keras.Model,
    x: Any,
    batch_size: int | None = None,
    verbose: str | int = "auto",
    steps: int | None = None,
    callbacks: Any = None,
) -> Any:
    """Predict on an array without `tf.data`, since tracing a pipeline takes longer than a batch."""
    is_images = type(x) is np.ndarray and x.ndim == 4 and x.size and x.dtype in ("uint8", "float32")
    distributed = model.distribute_strategy.num_replicas_in_sync > 1
    size = batch_size or _BATCH_SIZE
    has_options = steps or callbacks is not None
    if not is_images or has_options or distributed or model.run_eagerly or size < 1:
        return type(model).predict(model, x, batch_size, verbose, steps, callbacks)
    if len(x) > size and len(x) % size:  # One trace then also covers the partial last batch.
        model.make_predict_function()
        batch_spec = tf.TensorSpec((None, *x.shape[1:]), x.dtype)
        model.predict_function.get_concrete_function([(batch_spec,)])
    starts, outputs = range(0, len(x), size), []
    bar = keras.utils.Progbar(len(starts), verbose=1 if verbose == "auto" else verbose)
    for start in starts:
        outputs.append(model.predict_on_batch(x[start : start + size]))
        if verbose:
            bar.update(len(outputs))
    return keras.tree.map_structure(lambda *scores: np.concatenate(scores), *outputs)
