"""The interface of a classification task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from keras_scaled.tasks.metrics import MAX_RANKED_CLASSES, ClassMetrics, Evaluation


@dataclass(frozen=True)
class Task(ABC):
    """The loss, the activation, the decision rule and the metrics for one kind of label.

    Logits and scores have the shape `[samples, class_count]`. Only the methods that return a tensor
    import TensorFlow.

    Attributes:
        class_count: the number of classes.
        thresholds: each class's decision threshold, or None if the decision rule has none.
        class_weights: each class's weight in the loss, if the objective is balanced accuracy.
        multi_label: whether a sample may have any number of labels.
        activation: the Keras name of the activation that `compute_scores` applies.
    """

    class_count: int
    thresholds: list[float] | None = None
    class_weights: tuple[float, ...] | None = None
    multi_label: ClassVar[bool]
    activation: ClassVar[str]

    @abstractmethod
    def compute_losses(self, logits: Any, labels: Any, smoothing: float | None = None) -> Any:
        """Return a tensor of each sample's cross-entropy, with label `smoothing` if it is given."""

    @abstractmethod
    def compute_scores(self, logits: Any) -> Any:
        """Return a tensor of probabilities."""

    @abstractmethod
    def predict_labels(self, scores: Any) -> Any:
        """Apply the decision rule to an array or a tensor. The result has the form of labels."""

    @abstractmethod
    def compute_margins(self, scores: Any) -> Any:
        """Return a `[samples, 1]` tensor that is positive where the decision is confident."""

    @abstractmethod
    def select_confidences(self, scores: np.ndarray) -> np.ndarray:
        """Return the scores that an `Evaluation` stores, which have the shape of the labels."""

    @abstractmethod
    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return `labels` as an indicator matrix, with a last axis of `class_count` 0s and 1s."""

    @abstractmethod
    def compute_class_metrics(self, evaluation: Evaluation) -> Sequence[ClassMetrics]:
        """Return each class's precision, recall, support and ranking metrics."""

    def balance_classes(self, labels: np.ndarray) -> Self:
        """Return this task with weights that make each class of single `labels` count equally."""
        counts = np.bincount(labels, minlength=self.class_count)
        weights = len(labels) / np.count_nonzero(counts) / np.maximum(counts, 1)
        return replace(self, class_weights=tuple(weights.tolist()))

    def get_sample_weights(self, labels: np.ndarray) -> np.ndarray:
        return np.take(self.class_weights, labels) if self.class_weights else np.ones(len(labels))

    def compute_mean_average_precision(self, evaluation: Evaluation) -> float | None:
        """Return the mAP, or None if the task does not report one."""
        return None

    def get_class_indices(self, label: Any) -> list[int]:
        """Return the classes in one sample's label or prediction."""
        return np.flatnonzero(self.encode_labels(np.asarray(label))).tolist()

    def count_correct(self, logits: Any, labels: Any) -> Any:
        """Return a tensor of the number of samples whose prediction equals their whole label."""
        import tensorflow as tf

        # Without a rank that its graph optimizer can see, TensorFlow 2.19 logs a warning.
        logits = tf.reshape(logits, (-1, self.class_count))
        predictions = tf.cast(self.predict_labels(self.compute_scores(logits)), labels.dtype)
        matches = tf.reshape(predictions == labels, (tf.shape(labels)[0], -1))
        return tf.reduce_sum(tf.cast(tf.reduce_all(matches, 1), tf.float32))

    def evaluate_scores(self, labels: np.ndarray, scores: np.ndarray, **fields: Any) -> Evaluation:
        """Apply the decision rule to `scores`. `fields` are the optional ones of `Evaluation`."""
        predictions = self.predict_labels(scores)
        if not self.multi_label and self.class_count <= MAX_RANKED_CLASSES:
            fields["class_scores"] = scores
        return Evaluation(labels, predictions, self.select_confidences(scores), **fields)

    def evaluate_logits(self, labels: np.ndarray, logits: Any) -> Evaluation:
        """Apply the activation, the decision rule and the loss to `logits`."""
        losses = self.compute_losses(logits, labels, 0).numpy()
        return self.evaluate_scores(labels, self.compute_scores(logits).numpy(), losses=losses)
