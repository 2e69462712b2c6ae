"""Classification metrics, in NumPy."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MAX_RANKED_CLASSES = 256
"""With more classes, a single-label evaluation keeps only each image's top score."""

_CALIBRATION_BINS = 15


@dataclass(frozen=True)
class ClassMetrics:
    """A metric is None where it is undefined, as is `precision` for a class never predicted."""

    precision: float | None
    recall: float | None
    support: int
    f1: float | None
    roc_auc: float | None
    average_precision: float | None


class Evaluation(NamedTuple):
    """A model's per-sample results on a split.

    Attributes:
        labels: class indices, or multi-hot rows.
        predictions: the result of the task's decision rule, in the shape of `labels`.
        scores: the predicted class's score, or every class's for a multi-label task.
        losses: each sample's cross-entropy, if it was computed.
        sure: whether each prediction is confident and in distribution, given an OOD detector.
        class_scores: every class's score in a single-label task, for the ranking metrics.
    """

    labels: np.ndarray
    predictions: np.ndarray
    scores: np.ndarray
    losses: Any = None
    sure: Any = None
    class_scores: Any = None

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each prediction equals the sample's whole label (an exact match)."""
        return (self.labels == self.predictions).all(tuple(range(1, self.labels.ndim)))

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.is_correct))

    @property
    def loss(self) -> float:
        return float(np.mean(self.losses))


def concatenate_evaluations(batches: Iterable[Evaluation], order: Any = slice(None)) -> Evaluation:
    """Join the evaluations of `batches`, and index the samples with `order`."""
    fields: list[Any] = [
        None if parts[0] is None else np.concatenate(parts)[order]
        for parts in zip(*batches, strict=True)
    ]
    return Evaluation(*fields)


def compute_class_metrics(
    counts: Iterable[np.ndarray], positives: np.ndarray | None, scores: np.ndarray | None
) -> list[ClassMetrics]:
    """Return each class's metrics.

    Args:
        counts: the true positives, the predictions and the images of each class.
        positives: the labels as an indicator matrix, or None to leave out the ranking metrics.
        scores: the scores in the same shape, or None.
    """
    metrics = []
    for index, (tp, predicted, total) in enumerate(np.column_stack([*counts]).tolist()):
        roc_auc = average_precision = None
        if positives is not None and scores is not None:
            roc_auc = compute_roc_auc(positives[:, index], scores[:, index])
            average_precision = compute_average_precision(positives[:, index], scores[:, index])
        precision = tp / predicted if predicted else None
        recall = tp / total if total else None
        f1 = 2 * tp / (predicted + total) if predicted + total else None
        metrics.append(ClassMetrics(precision, recall, total, f1, roc_auc, average_precision))
    return metrics


def compute_roc_auc(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Return the chance that a positive outscores a negative, or None without one of each."""
    positives, negatives = scores[labels > 0], np.sort(scores[labels == 0])
    if not (len(positives) and len(negatives)):
        return None
    ranks = [np.searchsorted(negatives, positives, side) for side in ("left", "right")]
    return float(np.mean(ranks) / len(negatives))


def compute_precision_recall_curve(
    labels: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the recall at each positive's score, from the highest down."""
    positive_scores = np.sort(scores[labels > 0])
    true_positives, predicted_counts = (
        len(x) - np.searchsorted(x, positive_scores[::-1])
        for x in (positive_scores, np.sort(scores))
    )
    return true_positives / predicted_counts, true_positives / len(positive_scores)


def compute_average_precision(labels: np.ndarray, scores: np.ndarray) -> float | None:
    """Return one class's area under the precision-recall curve, or None without a positive."""
    return float(compute_precision_recall_curve(labels, scores)[0].mean()) if labels.any() else None


def compute_calibration_error(scores: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the expected calibration error (ECE) of `scores`, for `outcomes` of 0 and 1."""
    bins = np.minimum((_CALIBRATION_BINS * scores).astype(int), _CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, scores - outcomes)).sum() / len(scores))


def compute_confusion_matrix(
    labels: ArrayLike, predictions: ArrayLike, class_count: int
) -> np.ndarray:
    """Return counts, with a row for each true class and a column for each predicted class."""
    shape = class_count, class_count
    cells = np.ravel_multi_index(tuple(np.array([labels, predictions], np.int64)), shape)
    return np.bincount(cells, minlength=class_count**2).reshape(shape)


def find_top_confusions(labels: ArrayLike, predictions: ArrayLike, limit: int) -> list[list[int]]:
    """Return up to `limit` rows of (true class, predicted class, count), most frequent first."""
    pairs = np.array([labels, predictions], np.int64).T
    errors, counts = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0, return_counts=True)
    return np.column_stack([errors, counts])[np.argsort(-counts, kind="stable")[:limit]].tolist()
