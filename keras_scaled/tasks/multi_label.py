"""Multi-label classification: sigmoids, binary cross-entropy and a threshold for each class."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import (
    ClassMetrics,
    Evaluation,
    compute_average_precision,
    compute_class_metrics,
)

DEFAULT_THRESHOLD = 0.5
MIN_CONFIDENT_DISTANCE = 0.05
"""A decision is confident if no score is within this distance of its threshold."""

_THRESHOLD_GRID = np.arange(5, 96) / 100
# The F1 penalty per unit of distance from `DEFAULT_THRESHOLD`, for a class with one positive.
_THRESHOLD_PENALTY = 0.5


@dataclass(frozen=True)
class LabelMetrics(ClassMetrics):
    threshold: float


class MultiLabelTask(Task):
    """Each sample's label is a multi-hot row, with a 0 or 1 for each class."""

    thresholds: list[float]
    multi_label = True
    activation = "sigmoid"

    def compute_losses(self, logits: Any, labels: Any, smoothing: float | None = None) -> Any:
        import tensorflow as tf

        smoothing = smoothing or 0.0
        targets = (1 - smoothing) * tf.cast(labels, logits.dtype) + smoothing / self.class_count
        return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), -1)

    def compute_scores(self, logits: Any) -> Any:
        import tensorflow as tf

        return tf.sigmoid(logits)

    def predict_labels(self, scores: Any) -> Any:
        return scores >= np.array(self.thresholds, np.float32)

    def compute_margins(self, scores: Any) -> Any:
        import tensorflow as tf

        distances = tf.abs(scores - np.array(self.thresholds, np.float32))
        return tf.reduce_min(distances, -1, keepdims=True) - MIN_CONFIDENT_DISTANCE

    def select_confidences(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def compute_class_metrics(self, evaluation: Evaluation) -> list[LabelMetrics]:
        positives = evaluation.labels > 0
        masks = positives & evaluation.predictions, evaluation.predictions, positives
        metrics = compute_class_metrics((x.sum(0) for x in masks), positives, evaluation.scores)
        rows = zip(metrics, self.thresholds, strict=True)
        return [LabelMetrics(**vars(x), threshold=value) for x, value in rows]

    def compute_mean_average_precision(self, evaluation: Evaluation) -> float | None:
        """Return the mean over the classes that have a positive sample."""
        precisions = map(compute_average_precision, evaluation.labels.T, evaluation.scores.T)
        defined = [value for value in precisions if value is not None]
        return float(np.mean(defined)) if defined else None

    def fit_thresholds(self, labels: np.ndarray, scores: np.ndarray) -> Self:
        """Return this task with the thresholds that maximize each class's F1 score.

        A penalty shrinks each toward `DEFAULT_THRESHOLD`, more for a class with few positives.
        """

        def fit_threshold(class_labels: np.ndarray, class_scores: np.ndarray) -> float:
            predicted = class_scores[:, None] >= _THRESHOLD_GRID
            support = class_labels.sum()
            f1 = 2 * predicted[class_labels > 0].sum(0) / np.maximum(predicted.sum(0) + support, 1)
            penalty = _THRESHOLD_PENALTY * np.abs(_THRESHOLD_GRID - DEFAULT_THRESHOLD)
            return float(_THRESHOLD_GRID[np.argmax(f1 - penalty / np.sqrt(max(support, 1)))])

        return replace(self, thresholds=list(map(fit_threshold, labels.T, scores.T)))
