"""Detect label errors, outliers, duplicates and leaks from per-image features and keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from keras_scaled.data.splits.grouping import merge_keys
from keras_scaled.data.splits.nearest_neighbors import find_neighbors, l2_normalize
from keras_scaled.tasks.base import Task
from keras_scaled.training.linear_probe import MAX_SAMPLES, fit_linear_probe

_LABEL_ERROR_THRESHOLD = 0.5
_NEIGHBOR_COUNT = 5
_OUTLIER_Z = 3.0  # standard deviations, estimated from the median absolute deviation
_MIN_OUTLIER_SAMPLES = 20  # distinct images needed to detect outliers


class Problem(NamedTuple):
    """A detected problem. `image` and `other` are indices, and `score` is a confidence up to 1."""

    image: int
    kind: str
    score: float
    other: int | None = None
    suggested: Sequence[int] | None = None
    note: str = ""


def predict_out_of_fold(task: Task, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each image's class scores from a linear probe that was not fitted to it.

    The probe is fitted twice, the second time without the first fit's likely label errors.
    """
    order = np.random.default_rng(0).permutation(len(labels))
    for _ in range(2):
        rows = order[:MAX_SAMPLES]
        kernel, bias, loo_logits = fit_linear_probe(task, features[rows], labels[rows])
        logits = features @ kernel.astype(np.float32) + bias
        logits[rows] = loo_logits
        scores = task.compute_scores(logits).numpy()
        is_clean = score_label_errors(task, scores, labels)[order] < 0.8
        order = order[is_clean] if is_clean.mean() > 0.5 else order
    return scores


def score_label_errors(task: Task, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a score from 0 to 1 per image. Above 0.5, `scores` favor other labels."""
    if task.multi_label:
        return np.abs(scores - labels).max(1)
    label_scores, other_scores = scores[range(len(labels)), labels], scores.copy()
    other_scores[range(len(labels)), labels] = 0
    return (1 + other_scores.max(1) - label_scores) / 2


def find_label_errors(task: Task, features: np.ndarray, labels: np.ndarray) -> Iterator[Problem]:
    """Yield the images whose out-of-fold prediction disagrees with their label."""
    scores = predict_out_of_fold(task, features, labels)
    error_scores = score_label_errors(task, scores, labels)
    for index in np.flatnonzero(error_scores > _LABEL_ERROR_THRESHOLD).tolist():
        suggested = task.get_class_indices(task.predict_labels(scores[index]))
        yield Problem(index, "label", float(error_scores[index]), suggested=suggested)


def find_outliers(features: np.ndarray, groups: np.ndarray) -> Iterator[Problem]:
    """Yield images far from their nearest neighbors. Each of `groups` (duplicates) counts once."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    if len(first) < _MIN_OUTLIER_SAMPLES:
        return
    neighbors, cosines = find_neighbors(l2_normalize(features[first]), _NEIGHBOR_COUNT)
    distances = 1 - cosines.mean(1)
    median = np.median(distances)
    std = max(1.4826 * np.median(np.abs(distances - median)), 1e-3)
    is_outlier = distances > median + _OUTLIER_Z * std
    for index in np.flatnonzero(is_outlier[inverse]).tolist():
        neighbor = int(first[neighbors[inverse[index], 0]])
        yield Problem(index, "outlier", min(1.0, float(distances[inverse[index]])), neighbor)


def find_duplicates(
    keys: np.ndarray, pairs: np.ndarray, similarity: np.ndarray, splits: np.ndarray
) -> Iterator[Problem]:
    """Yield all but one image of each near-duplicate group. The one kept is in the latest split."""
    max_similarity = defaultdict[int, float](float)
    for key, score in zip(keys[pairs].ravel().tolist(), similarity.repeat(2).tolist(), strict=True):
        max_similarity[key] = max(max_similarity[key], score)
    for anchor, *rest in _group_indices(merge_keys(keys, *keys[pairs.T]), splits):
        first = {int(keys[anchor]): anchor}
        for index in rest:
            original = first.setdefault(int(keys[index]), index)
            other = original if original != index and splits[index] == splits[anchor] else anchor
            is_identical = keys[index] == keys[other]
            kind = "duplicate" if splits[index] == splits[other] else "leak"
            score = 1.0 if is_identical else min(0.999, max_similarity[int(keys[index])])
            note = "identical" if is_identical else "near-duplicate"
            yield Problem(index, kind, score, other, note=note)


def find_group_leaks(groups: Sequence[str], splits: np.ndarray) -> Iterator[Problem]:
    """Yield a leak for each image whose group also occurs in a later split."""
    for anchor, *rest in _group_indices(np.array(groups), splits):
        for index in rest if groups[anchor] else ():
            if splits[index] != splits[anchor]:
                yield Problem(index, "leak", 1.0, anchor, note=f"group {groups[index]}")


def _group_indices(keys: np.ndarray, splits: np.ndarray) -> Iterator[list[int]]:
    """Yield the indices of each key that occurs more than once, latest split first."""
    members = defaultdict(list)
    order = np.argsort(-splits, kind="stable")
    for index, key in zip(order.tolist(), keys[order].tolist(), strict=True):
        members[key].append(index)
    return (indices for indices in members.values() if len(indices) > 1)
