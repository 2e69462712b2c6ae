"""Verify an export against its Keras model, and measure its latency and accuracy."""

import statistics
import timeit
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_scaled.compat import get_logits
from keras_scaled.errors import InputError
from keras_scaled.exporters.folding import force_float32
from keras_scaled.exporters.tracing import Scorer, TracedModel
from keras_scaled.messages import warn

# Rounding error is about 1e-6, and a bug far exceeds this. Relative for outputs above 1.
TOLERANCE = 1e-3
MAX_ACCURACY_LOSS = 0.01
_MAX_CALIBRATION_IMAGES, _MIN_IMAGES_FOR_TIE = 96, 24


def measure_difference(
    model: keras.Model, scorer: Scorer, traced: TracedModel, exact: bool
) -> float:
    """Return the maximum absolute difference from the Keras model on two synthetic images.

    With `exact`, raise InputError if it exceeds `TOLERANCE`.
    """
    expected = np.asarray(_compute_reference(model, images := _create_test_images(traced)))
    if not np.isfinite(expected).all():
        raise InputError(
            "Nothing was exported: the model's output is NaN or infinite. Did training diverge?"
        )
    actual = _score_individually(scorer, images)
    if exact:
        _check_close(actual, expected, 1)
    if exact and traced.output_op_type == "Softmax":
        # Saturated probabilities hide errors, so also compare their logarithms, the logits.
        _check_close(np.log(actual + 1e-30), np.log(expected + 1e-30), 1)
    return float(np.abs(actual - expected).max())


def has_constant_scores(scorer: Scorer, traced: TracedModel) -> bool:
    """Return whether the scores vary too little to reveal an error, as in a new EfficientNet."""
    return np.ptp(_score_individually(scorer, _create_test_images(traced)), axis=0).max() < 1e-6


def measure_logit_difference(model: keras.Model, scorer: Scorer, traced: TracedModel) -> float:
    """Verify an export traced with `logits=True`, and return its maximum relative difference."""
    images = _create_test_images(traced)
    actual = _score_individually(scorer, images)
    return _check_close(actual, np.asarray(get_logits(_compute_reference(model, images))), 1e-30)


def _create_test_images(traced: TracedModel) -> np.ndarray:
    """Return two smooth random images of the model's input shape."""
    height, width, channels = traced.shape
    coarse = np.random.default_rng(0).uniform(0, 255, (2, 8, 8, channels))
    return tf.image.resize(coarse, (height, width)).numpy()


def _compute_reference(model: keras.Model, images: np.ndarray) -> tf.Tensor:
    """Run the Keras model on the CPU, since a GPU may use TF32 for convolutions."""
    with tf.device("/CPU:0"), force_float32(model):
        # XLA, which compiles grouped convolutions, cannot read another device's variables.
        copies = [(variable, tf.constant(variable.numpy())) for variable in model.variables]
        with keras.StatelessScope(copies):
            return tf.nest.flatten(model(images, training=False))[0]


def _score_individually(scorer: Scorer, images: np.ndarray) -> np.ndarray:
    """Score with batch size 1, so that the runtime prepares kernels for only one shape."""
    return np.concatenate([scorer(image[None]) for image in images])


def _check_close(actual: np.ndarray, expected: np.ndarray, min_scale: float) -> float:
    """Return the maximum relative difference, or raise InputError if it exceeds `TOLERANCE`."""
    max_error = float(np.abs(actual - expected).max()) if actual.shape == expected.shape else np.inf
    if not (relative := max_error / max(min_scale, float(np.abs(expected).max()))) <= TOLERANCE:
        raise InputError(
            f"Nothing was exported: the export differs from the model by {max_error:.2g}. "
            "Look for a layer that stays random outside training, or that this format lacks."
        )
    return relative


def measure_latency_ms(scorer: Scorer, traced: TracedModel, seconds: float) -> float:
    """Return the median single-image latency, over at least seven calls and `seconds`."""
    image, times = np.full((1, *traced.shape), 128, "float32"), list[float]()
    while not times or sum(times) < seconds:
        times += timeit.repeat(lambda: scorer(image), number=1, repeat=7)
    return 1000 * statistics.median(times)


def sample_calibration_images(
    traced: TracedModel, validation: Iterable[tuple[Any, Any]]
) -> list[np.ndarray]:
    """Return evenly spaced validation images, for calibrating quantization ranges."""
    samples, stride, count = list[np.ndarray](), 1, 0
    for images, _ in _iterate_batches(traced, validation):
        samples += [image.copy() for image in images[-count % stride :: stride]]
        count += len(images)
        while len(samples) > _MAX_CALIBRATION_IMAGES:
            samples, stride = samples[::2], 2 * stride
    return samples


def measure_quantized_accuracy(
    scorer: Scorer, traced: TracedModel, validation: Iterable[tuple[Any, Any]], quantization: str
) -> tuple[float, float]:
    """Return the accuracy before and after `quantization`. Raise if it drops over one point."""
    correct, total = np.zeros(2, int), 0
    for images, labels in _iterate_batches(traced, validation):
        outputs = traced.compute_scores(tf.constant(images))["scores"], scorer(images)
        predictions = (
            traced.predict_labels(scores).numpy().reshape(labels.shape) for scores in outputs
        )
        correct += [np.sum((predicted == labels).all(1)) for predicted in predictions]
        total += len(images)
    if total < 1 / MAX_ACCURACY_LOSS:
        warn(f"{quantization} was checked on only {total} images, too few to see one point lost.")
    before, after = (correct / total).tolist()
    # Quantization may flip one near tie, which among a few dozen images exceeds one point.
    if correct[0] - correct[1] > max(MAX_ACCURACY_LOSS * total, total >= _MIN_IMAGES_FOR_TIE):
        raise InputError(
            f"Nothing was exported: {quantization} takes the accuracy on {total} validation images "
            f"from {before:.2%} to {after:.2%}, a loss of more than one point. "
            "Export float32 instead."
        )
    return before, after


def _iterate_batches(
    traced: TracedModel, validation: Iterable[tuple[Any, Any]]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield checked (images, labels) arrays, with one-hot labels converted to class indices."""
    images = None
    for images, labels, *_ in validation:
        images, labels = np.asarray(images, "float32"), np.asarray(labels)
        if images.shape[1:] != traced.shape:
            raise InputError(
                f"validation has batches of shape {images.shape}, but the model takes batches of "
                f"{traced.shape} images."
            )
        labels = labels.reshape(len(images), -1)
        one_hot = labels.shape[1] > 1 and not traced.thresholds
        yield images, labels.argmax(1, keepdims=True) if one_hot else labels
    if images is None:
        raise InputError("validation holds no images, so the accuracy cannot be measured.")
