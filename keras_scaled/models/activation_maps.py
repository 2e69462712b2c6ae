"""Class activation maps by Grad-CAM."""

import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers
from numpy.typing import ArrayLike

from keras_scaled.compat import get_graph, get_logits, list_layers, replay_graph
from keras_scaled.errors import InputError
from keras_scaled.models.patching import fast_function
from keras_scaled.validation import is_shape_compatible

_BATCH_PIXELS = 16 * 224 * 224
_PREDICTED = -1
_OUTLIER_RATIO, _CLIP_RATIO = 3, 1.5  # multiples of the median feature norm
# These blur or shift a feature map, so the map before them is the better one to explain.
_RESAMPLING = (layers.MaxPooling2D, layers.AveragePooling2D, layers.ZeroPadding2D, layers.Reshape)
_PASSTHROUGH = (layers.Flatten, layers.Reshape, layers.Identity, layers.Dropout)
# Tracing costs as much as 100 images, so each model's traces are cached for its lifetime.
_traces = weakref.WeakKeyDictionary[keras.Model, dict[tuple[int, ...], Callable[..., Any]]]()


def activation_maps(
    model: keras.Model, images: ArrayLike, classes: ArrayLike | None = None
) -> np.ndarray:
    """Return the Grad-CAM of each image, as `[N, H, W]` in 0-1, at the size of `images`.

    A map is all zero if there is no positive evidence for the class. For Network in Network, whose
    last feature maps are one per class, the result is that class's map. Otherwise positions whose
    feature norm is an outlier are clipped first.

    Args:
        model: any Keras classifier with convolutions, one input and one output.
        images: a batch as the model takes it.
        classes: one class index, or one per image. By default, each image's prediction.
    """
    batch = np.asarray(images)
    if batch.ndim != 4:
        raise InputError(f"images must have 4 axes, not {batch.shape}. For one, pass image[None].")
    shape, channels_first = batch.shape[1:], _is_channels_first(model)
    class_indices = _parse_classes(classes, len(batch))
    traces = _traces.setdefault(get_graph(model) or model, {})
    if shape not in traces:
        graph = _to_functional(model, shape)
        # A strong reference from the trace would keep the model in `_traces` forever. The graph
        # of a subclass shares only its layers, and has no other reference.
        graph_reference = weakref.proxy(model) if graph is model else graph
        traces[shape] = _trace_grad_cam(graph_reference, shape, channels_first)

    size = shape[1:] if channels_first else shape[:2]
    batch_size = max(1, _BATCH_PIXELS // (size[0] * size[1]))
    maps = np.empty((len(batch), *size), np.float32)
    for start in range(0, len(batch), batch_size):
        rows = slice(start, start + batch_size)
        coarse, class_count = traces[shape](batch[rows].astype(np.float32), class_indices[rows])
        if class_indices.max() >= class_count:
            raise InputError(f"classes must be indices from 0 to {int(class_count) - 1}.")
        resized = tf.image.resize(coarse, size).numpy()[..., 0]
        peak = resized.max(axis=(1, 2), keepdims=True)
        maps[rows] = resized / np.where(peak > 0, peak, 1)
    return maps


def _is_channels_first(model: keras.Model) -> bool:
    """Return whether the last 2D convolution of `model` is channels-first."""
    layer_types = (layers.Conv2D, layers.DepthwiseConv2D, layers.SeparableConv2D)
    convolutions = [layer for layer in list_layers(model) if isinstance(layer, layer_types)]
    if not convolutions:
        raise InputError(f"{model.name!r} has no 2D convolution, so it has no activation maps.")
    return convolutions[-1].data_format == "channels_first"


def _to_functional(model: keras.Model, shape: tuple[int, ...]) -> keras.Model:
    """Return `model`, or a Functional model on the same layers if it is a subclass."""
    if get_graph(model) is None:
        pixels = keras.Input(shape)
        try:
            model = keras.Model(pixels, model.call(pixels))
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The layers of {model.name!r} cannot be traced on images of {shape}: "
                "its call must use only Keras layers and keras.ops."
            ) from error
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise InputError("Activation maps need a model with one input and one output.")
    if not is_shape_compatible(shape, expected := tuple(model.inputs[0].shape[1:])):
        raise InputError(f"The images are {shape}, but the model takes {expected}: resize them.")
    return model


def _parse_classes(classes: ArrayLike | None, count: int) -> np.ndarray:
    """Validate `classes`, and return one index for each of `count` images."""
    if classes is None or not count:
        return np.full(count, _PREDICTED, np.int64)
    indices = np.asarray(classes)
    if indices.shape not in ((), (count,)) or indices.dtype.kind not in "iu" or indices.min() < 0:
        raise InputError(f"classes must be one class index, or {count} of them: one per image.")
    return np.broadcast_to(indices, count).astype(np.int64)


def _trace_grad_cam(
    model: keras.Model, shape: tuple[int, ...], channels_first: bool
) -> Callable[..., Any]:
    """Return `_compute_grad_cam` as a `tf.function` for images of `shape`."""

    def compute_maps(images: tf.Tensor, classes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return _compute_grad_cam(model, images, classes, channels_first)

    signature = tf.TensorSpec((None, *shape)), tf.TensorSpec([None], tf.int64)
    return fast_function(compute_maps, input_signature=signature, autograph=False)


def _compute_grad_cam(
    model: keras.Model, images: tf.Tensor, classes: tf.Tensor, channels_first: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the last feature maps weighted by their mean gradients, and the class count."""
    features = logits = None
    spatial_axes = slice(2, 4) if channels_first else slice(1, 3)

    def is_feature_map(operation: keras.Operation, y: Any) -> bool:
        is_map = len(y.shape) == 4 and tuple(y.shape[spatial_axes]) != (1, 1)
        is_float = keras.backend.is_float_dtype(y.dtype)
        return is_map and is_float and not isinstance(operation, _RESAMPLING)

    def apply_operation(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
        nonlocal features, logits
        if isinstance(operation, keras.Layer):
            kwargs["training"] = False
        y = operation(*args, **kwargs)
        if not tf.is_tensor(y):
            return y
        if is_feature_map(operation, y):
            features = y
        logits = _find_logits(operation, y, logits)
        return y

    pixels = tf.cast(images, model.inputs[0].dtype)
    # The layers before the last feature map run as one model, and so use the fast kernels.
    (output,) = keras.tree.flatten(
        replay_graph(model, pixels, apply_operation, is_start=is_feature_map)
    )
    if features is None:  # On images this small, that map is one pixel.
        (output,) = keras.tree.flatten(replay_graph(model, pixels, apply_operation))
    if features is None or output is features:
        raise InputError(
            f"{model.name!r} must turn feature maps of more than one pixel into class scores. "
            "Was it built with include_top=False?"
        )
    scores = tf.reshape(logits, (tf.shape(images)[0], -1))
    class_count = tf.shape(scores, tf.int64)[1]
    if output.shape[1:].num_elements() == 1:  # a binary classifier with one logit
        scores, class_count = tf.concat([-scores, scores], 1), class_count + 1
    classes = tf.where(classes == _PREDICTED, tf.argmax(scores, 1), classes)
    one_hot = tf.one_hot(classes, tf.cast(class_count, tf.int32), dtype=scores.dtype)
    (gradients,) = tf.gradients(scores, features, one_hot)
    if gradients is None:
        raise InputError(f"The scores of {model.name!r} have no gradient.")
    features, gradients = tf.cast(features, tf.float32), tf.cast(gradients, tf.float32)
    if channels_first:
        features, gradients = (tf.transpose(x, (0, 2, 3, 1)) for x in (features, gradients))
    weights = tf.reduce_mean(gradients, (1, 2), keepdims=True)
    evidence = tf.nn.relu(tf.reduce_sum(weights * features, -1, keepdims=True))
    has_class_maps = features.shape[-1] == output.shape[-1]
    return evidence if has_class_maps else _clip_outliers(evidence, features), class_count


def _clip_outliers(evidence: tf.Tensor, features: tf.Tensor) -> tf.Tensor:
    """Return `evidence`, scaled down where the feature norm is far above the image's median.

    Some networks store global information in a corner. Its feature norm is ten times that of the
    other positions, and would be the peak of every map.
    """
    norms = tf.norm(features, axis=-1, keepdims=True)
    count, height, width, _ = tf.unstack(tf.shape(norms))
    sorted_norms = tf.sort(tf.reshape(norms, (count, 1, 1, -1)))
    median = sorted_norms[..., (height * width - 1) // 2, None]
    outliers = (median > 0) & (norms > _OUTLIER_RATIO * median)
    clipped = tf.reduce_any(outliers, (1, 2), keepdims=True) & (norms > _CLIP_RATIO * median)
    evidence *= tf.where(clipped, _CLIP_RATIO * median / norms, 1.0)

    # An outlier corner has no local information, so it is limited to the mean of its neighbors.
    rows, columns = ((tf.range(n) == 0) | (tf.range(n) == n - 1) for n in (height, width))
    ring = 1 - tf.reshape(tf.one_hot(4, 9), (3, 3, 1, 1))
    sums, counts = (tf.nn.conv2d(x, ring, 1, "SAME") for x in (evidence, tf.ones_like(evidence)))
    corners = outliers & (rows[:, None] & columns)[..., None]
    return tf.where(corners, tf.minimum(evidence, sums / counts), evidence)


def _find_logits(operation: keras.Operation, y: tf.Tensor, previous: tf.Tensor | None) -> tf.Tensor:
    """Return `y` before any final softmax or sigmoid, whose gradient vanishes when saturated."""
    if isinstance(operation, layers.Activation):
        use_previous = operation.activation in (activations.linear, activations.log_softmax)
    else:
        use_previous = isinstance(operation, (*_PASSTHROUGH, layers.Softmax))
    return previous if use_previous else get_logits(y)
