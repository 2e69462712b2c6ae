"""Helpers for label arrays: class indices `[N]`, or multi-hot rows `[N, classes]`."""

import numpy as np

IMBALANCE_RATIO = 2
"""Classes are reported as uneven once the largest is this many times the smallest."""


def count_per_class(labels: np.ndarray, classes: int) -> np.ndarray:
    if labels.ndim == 2:
        return labels.sum(0, np.int64)
    return np.bincount(labels, minlength=classes)


def get_present_classes(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(labels.any(0)) if labels.ndim == 2 else np.unique(labels)


def to_multi_hot(labels: np.ndarray, classes: int) -> np.ndarray:
    return labels if labels.ndim == 2 else (labels[:, None] == np.arange(classes)).view(np.uint8)


def get_rarest_labels(labels: np.ndarray) -> np.ndarray:
    """Return each image's rarest class, or an extra last class if the image has no label."""
    if labels.ndim == 1:
        return labels
    order = np.argsort(labels.sum(0), kind="stable")
    return np.where(labels.any(1), order[labels[:, order].argmax(1)], len(order)).astype(np.int32)
