"""Stratified holdout by content hash and seed, which is stable when images are added."""

import numpy as np

from keras_scaled.data.labels import count_per_class


def hold_out(
    keys: np.ndarray, labels: np.ndarray, fraction: float, seed: int, seen: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask over `fraction` of each class: at least one key, and never all of them.

    Images with equal keys stay together. Images that are `seen` are never held out.
    """
    distinct, first, group = np.unique(keys, return_index=True, return_inverse=True)
    excluded = np.bincount(group, seen) > 0 if seen is not None else np.zeros(len(distinct), bool)
    order = np.lexsort((rank_randomly(distinct, seed), excluded, labels[first]))
    classes = labels[first][order]
    counts = np.bincount(classes)
    rank = np.arange(len(order)) - (counts.cumsum() - counts)[classes]
    is_val = np.empty(len(order), bool)
    is_val[order] = rank < _compute_quota(counts, fraction)[classes]
    return (is_val & ~excluded)[group]


def hold_out_groups(
    keys: np.ndarray, labels: np.ndarray, fraction: float, seed: int, seen: np.ndarray
) -> np.ndarray:
    """Return a mask like `hold_out`, by greedy stratification of whole groups.

    A key may have many images of several classes, and `labels` may be multi-hot.
    """
    if labels.ndim == 2:  # Images with no label are held out proportionally too.
        labels = np.column_stack([labels, ~labels.any(1)])
    distinct, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(group, kind="stable"), sizes.cumsum()[:-1])
    remaining = count_per_class(labels, 0)
    target = _compute_quota(remaining, fraction).clip(0)
    weights = np.maximum(target, 1) ** -0.5
    current, is_val = np.zeros_like(remaining), np.zeros(len(sizes), bool)
    order = np.argsort(rank_randomly(distinct, seed))
    order = order[np.bincount(group, seen)[order] == 0]
    # Pass 1 adds groups that reduce the error. Pass 2 adds the smallest for each empty class.
    by_size = order[np.argsort(sizes[order], kind="stable")]
    for is_second_pass, candidates in enumerate((order, by_size)):
        for index in candidates:
            if (current >= (np.minimum(target, 1) if is_second_pass else target)).all():
                break
            counts = count_per_class(labels[members[index]], len(remaining))
            error_change = (np.abs(current + counts - target) - np.abs(current - target)) @ weights
            is_useful = counts[current == 0].any() if is_second_pass else error_change < 0
            if is_useful and not is_val[index] and (counts < remaining)[counts > 0].all():
                is_val[index], current, remaining = True, current + counts, remaining - counts
    return is_val[group]


def _compute_quota(counts: np.ndarray, fraction: float) -> np.ndarray:
    return np.minimum(np.maximum(np.rint(counts * fraction), 1), counts - 1)


def rank_randomly(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a pseudorandom sort key for each of `keys` that depends only on it and `seed`."""
    salt, factor = np.random.SeedSequence(seed).generate_state(2, np.uint64)
    return (keys ^ salt) * (factor | np.uint64(1))
