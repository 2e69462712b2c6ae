"""A model's decision rule: its temperature, class offsets and thresholds, from held-out logits.

The temperature and the offsets are folded into the classifier's weights. So the top score is the
decision in every export, with nothing left for a client to apply.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.calibration import fit_offsets, fit_temperature
from keras_scaled.tasks.multi_label import MultiLabelTask
from keras_scaled.tasks.significance import CONFIDENCE

RECALL_CONFIDENCE = 0.9
# Where positives are too few for that confidence, the threshold lies below the lowest of them by
# this many standard deviations of the negatives.
_EXTRAPOLATION = 0.5
# Offsets are shrunk toward zero, by half if the rarest class has this many held-out images.
_SHRINKAGE_COUNT = 2
_MAX_SWEEPS = 20


class HeldOutPredictions(NamedTuple):
    """Logits from models that did not train on these images, and each image's fold."""

    logits: np.ndarray
    labels: np.ndarray
    folds: np.ndarray

    def select(self, rows: np.ndarray) -> "HeldOutPredictions":
        return HeldOutPredictions(*(column[rows] for column in self))


class DecisionRule(NamedTuple):
    """`task` has any thresholds. A multi-label rule has no `temperature`."""

    task: Task
    temperature: float | None
    offsets: np.ndarray

    def adjust_logits(self, logits: np.ndarray) -> np.ndarray:
        return (logits / (self.temperature or 1) + self.offsets).astype(logits.dtype)

    def adjust_head(self, kernel: np.ndarray, bias: np.ndarray) -> list[np.ndarray]:
        """Return the weights of a linear classifier that outputs the adjusted logits."""
        return [kernel / (self.temperature or 1), self.adjust_logits(bias)]


@dataclass(frozen=True)
class RuleFitter:
    """Fits the decision rule of `task`. `min_recall` maps class indices to their minimum recall."""

    task: Task
    smoothing: float
    min_recall: Mapping[int, float]

    @property
    def changes_decisions(self) -> bool:
        """Whether the rule is more than a temperature, which changes no label."""
        return bool(self.task.multi_label or self.task.class_weights or self.min_recall)

    def fit_rule(self, predictions: HeldOutPredictions) -> DecisionRule:
        task, labels = self.task, predictions.labels
        logits = predictions.logits.astype(np.float64)
        if isinstance(task, MultiLabelTask):
            tuned = self._fit_thresholds(task, logits, labels)
            return DecisionRule(tuned, None, np.zeros(task.class_count))
        # Offsets come first, since a temperature would otherwise flatten the classes' bias away.
        offsets = self._fit_balanced_offsets(logits, labels)
        temperature = fit_temperature(task, logits + offsets, labels, self.smoothing)
        logits /= temperature
        offsets = self._fit_balanced_offsets(logits, labels)
        offsets += self._fit_recall_offsets(logits + offsets, labels)
        return DecisionRule(task, temperature, offsets)

    def cross_fit_labels(self, predictions: HeldOutPredictions) -> np.ndarray:
        """Return each image's predicted label, under a rule that is fitted to the other folds."""
        task, folds = self.task, predictions.folds
        decisions = task.predict_labels(task.compute_scores(predictions.logits).numpy())
        for fold in np.unique(folds) if self.changes_decisions and np.ptp(folds) else ():
            rule = self.fit_rule(predictions.select(folds != fold))
            scores = task.compute_scores(rule.adjust_logits(predictions.logits[folds == fold]))
            decisions[folds == fold] = rule.task.predict_labels(scores.numpy())
        return decisions

    def _fit_thresholds(self, task: MultiLabelTask, logits: np.ndarray, labels: np.ndarray) -> Task:
        scores = task.compute_scores(logits).numpy()
        thresholds = task.fit_thresholds(labels, scores).thresholds
        for index, recall in self.min_recall.items():
            if (is_positive := labels[:, index] > 0).any():
                threshold = find_recall_threshold(logits[:, index], is_positive, recall)
                thresholds[index] = float(f"{task.compute_scores(threshold).numpy():.6g}")
        return replace(task, thresholds=thresholds)

    def _fit_balanced_offsets(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the offsets that make the classes equally likely, if that is the objective."""
        if not self.task.class_weights:
            return np.zeros(self.task.class_count)
        count = np.bincount(labels, minlength=self.task.class_count).min()
        offsets = fit_offsets(self.task.balance_classes(labels), logits, labels)
        return count / (count + _SHRINKAGE_COUNT) * offsets

    def _fit_recall_offsets(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the offsets at which each class of `min_recall` just meets its recall.

        One class's offset takes images from the others, so later sweeps raise those again.
        """
        offsets = np.zeros(self.task.class_count)
        targets = {index: value for index, value in self.min_recall.items() if index in labels}
        for sweep in range(_MAX_SWEEPS if len(targets) > 1 else 1):
            for index, recall in targets.items():
                shifted = logits + offsets
                margins = shifted[:, index] - np.delete(shifted, index, 1).max(1)
                threshold = find_recall_threshold(margins, labels == index, recall)
                offsets[index] -= min(threshold, 0) if sweep else threshold
        return offsets


def count_required_positives(recall: float) -> int:
    """Return how many held-out positives it takes to show `recall` with `RECALL_CONFIDENCE`."""
    return math.ceil(math.log(1 - RECALL_CONFIDENCE) / math.log(recall))


def find_recall_threshold(margins: np.ndarray, is_positive: np.ndarray, recall: float) -> float:
    """Return a threshold that `recall` of new positives exceed, with the fewest false alarms.

    This is a distribution-free tolerance bound, as in Neyman-Pearson classification. It is then
    lowered halfway to the next negative, which adds no false alarm.
    """
    from scipy.stats import binom

    positives, negatives = np.sort(margins[is_positive]), margins[~is_positive]
    count = len(positives)
    # The probability that the threshold at each rank misses more than 1 - recall of new positives.
    risks = binom.cdf(np.arange(count), count, 1 - recall)
    safe_count = np.count_nonzero(risks <= 1 - RECALL_CONFIDENCE)
    spread = max(negatives.std() if len(negatives) else 0, 1e-3)
    if safe_count:
        bound = positives[safe_count - 1]
    else:  # Too few for any rank. The normal bound keeps one outlier from setting the threshold.
        bound = max(
            positives[0] - _EXTRAPOLATION * spread, _compute_normal_bound(positives, recall)
        )
    lower = negatives[negatives < bound]
    return float((bound + lower.max()) / 2 if len(lower) else bound - 1e-3 * spread)


def _compute_normal_bound(values: np.ndarray, coverage: float) -> float:
    """Return the lower tolerance bound of normal `values`, which `coverage` of new ones exceed."""
    from scipy.stats import nct, norm

    if (count := len(values)) < 2:
        return -math.inf
    factor = nct.ppf(CONFIDENCE, count - 1, norm.ppf(coverage) * math.sqrt(count)) / math.sqrt(
        count
    )
    return float(values.mean() - factor * values.std(ddof=1))
