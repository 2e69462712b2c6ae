"""Assign images to cross-validation folds, with related images in one fold."""

import numpy as np

from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.splits.holdout import rank_randomly

NO_FOLD = -1


def assign_folds(keys: np.ndarray, labels: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each image's fold, by greedy stratification of the groups that share a key.

    Images with the key 0 may never be held out, and get `NO_FOLD`.
    """
    classes = np.unique(get_rarest_labels(labels), return_inverse=True)[1]
    totals = np.bincount(classes)
    distinct, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    members = np.split(classes[np.argsort(group, kind="stable")], sizes.cumsum()[:-1])
    counts = np.zeros((fold_count, len(totals)))
    fold_sizes = np.zeros(fold_count)
    folds = np.full(len(distinct), NO_FOLD)
    order = np.lexsort((rank_randomly(distinct, seed), -sizes))  # Large groups are placed first.
    for index in order[distinct[order] != 0]:
        overlaps = counts[:, members[index]] @ (1 / totals[members[index]])
        folds[index] = fold = np.lexsort((fold_sizes, overlaps))[0]
        np.add.at(counts[fold], members[index], 1)
        fold_sizes[fold] += sizes[index]
    return folds[group]
