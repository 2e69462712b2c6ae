"""Summarize an evaluation: accuracy with its interval, and metrics that weigh classes equally."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from keras_scaled.data.labels import IMBALANCE_RATIO
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.calibration import compute_calibration_metrics
from keras_scaled.tasks.metrics import Evaluation, compute_roc_auc
from keras_scaled.tasks.significance import compute_interval, compute_mean_interval

MACRO_METRICS = {
    "balanced_accuracy": "recall",
    "f1": "f1",
    "roc_auc": "roc_auc",
    "average_precision": "average_precision",
}
"""Each macro average, and the per-class metric that it averages."""

SPLIT_TITLES = {"cv": "cross-validation", "val": "validation", "test": "test"}


def compute_macro_metrics(task: Task, evaluation: Evaluation) -> dict[str, float | None]:
    """Return each of `MACRO_METRICS`, over the classes that have an image."""
    classes = task.compute_class_metrics(evaluation)

    def compute_mean(key: str) -> float | None:
        values = [value for x in classes if x.support and (value := getattr(x, key)) is not None]
        return float(np.mean(values)) if values else None

    means = {name: compute_mean(key) for name, key in MACRO_METRICS.items()}
    if task.multi_label:  # The AUC of a yes-or-no answer is the mean of recall and specificity.
        areas = map(compute_roc_auc, evaluation.labels.T, evaluation.predictions.T)
        defined = [area for area in areas if area is not None]
        means["balanced_accuracy"] = float(np.mean(defined)) if defined else None
    return means


def summarize_evaluation(
    task: Task, evaluation: Evaluation, class_names: Sequence[str]
) -> dict[str, Any]:
    """Return the overall, calibration and per-class metrics, as `evaluate` reports them."""
    count, classes = len(evaluation.labels), task.compute_class_metrics(evaluation)
    summary: dict[str, Any] = {"accuracy": evaluation.accuracy, "images": count}
    summary["interval"] = list(compute_interval(evaluation.accuracy, count))
    summary |= compute_macro_metrics(task, evaluation)
    if task.multi_label:
        summary["mean_average_precision"] = task.compute_mean_average_precision(evaluation)
    else:
        recalls = [(x.recall, x.support) for x in classes if x.recall is not None]
        summary["balanced_interval"] = list(compute_mean_interval(recalls))
        summary["majority_accuracy"] = max(x.support for x in classes) / count
    summary |= compute_calibration_metrics(task, evaluation)
    return summary | {"classes": dict(zip(class_names, map(asdict, classes), strict=True))}


def describe_interval(accuracy: float, count: int) -> str:
    low, high = compute_interval(accuracy, count)
    return f"95% interval {low:.1%} to {high:.1%}, {count:,} images"


def describe_balance(summary: Mapping[str, Any]) -> str:
    """Return the balanced accuracy and the majority baseline, or "" if the classes are even."""
    supports = [x["support"] for x in summary["classes"].values() if x["support"]]
    if "balanced_interval" not in summary or max(supports) < IMBALANCE_RATIO * min(supports):
        return ""
    low, high = summary["balanced_interval"]
    return (
        f"Balanced accuracy {summary['balanced_accuracy']:.2%} (95% interval {low:.1%} to "
        f"{high:.1%}). Always answering the commonest class has an accuracy of "
        f"{summary['majority_accuracy']:.2%}."
    )
