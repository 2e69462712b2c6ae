"""Single-label classification: softmax, categorical cross-entropy and argmax."""

from typing import Any

import numpy as np

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import ClassMetrics, Evaluation, compute_class_metrics

MIN_CONFIDENT_SCORE = 0.55


class SingleLabelTask(Task):
    """Each sample's label is one class index."""

    multi_label = False
    activation = "softmax"

    def compute_losses(self, logits: Any, labels: Any, smoothing: float | None = None) -> Any:
        import tensorflow as tf

        if smoothing is None:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        else:
            off_value = smoothing / self.class_count
            on_value = 1 - smoothing + off_value
            targets = tf.one_hot(labels, self.class_count, on_value, off_value, dtype=logits.dtype)
            losses = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
        if self.class_weights:
            return losses * tf.gather(tf.constant(self.class_weights, losses.dtype), labels)
        return losses

    def compute_scores(self, logits: Any) -> Any:
        import tensorflow as tf

        return tf.nn.softmax(logits)

    def predict_labels(self, scores: Any) -> Any:
        if isinstance(scores, np.ndarray):
            return scores.argmax(-1)
        import tensorflow as tf

        return tf.argmax(scores, -1, tf.int32)

    def compute_margins(self, scores: Any) -> Any:
        import tensorflow as tf

        return tf.reduce_max(scores, -1, keepdims=True) - MIN_CONFIDENT_SCORE

    def select_confidences(self, scores: np.ndarray) -> np.ndarray:
        return scores.max(-1)

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return (labels[..., None] == np.arange(self.class_count)).view(np.uint8)

    def compute_class_metrics(self, evaluation: Evaluation) -> list[ClassMetrics]:
        labels = evaluation.labels
        indices = labels[evaluation.is_correct], evaluation.predictions, labels
        counts = (np.bincount(x, minlength=self.class_count) for x in indices)
        positives = None if evaluation.class_scores is None else self.encode_labels(labels)
        return compute_class_metrics(counts, positives, evaluation.class_scores)
