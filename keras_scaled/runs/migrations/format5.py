"""How formats 2 to 5 held out subdirectories, and how format 5 linked near-duplicates."""

from itertools import zip_longest

import numpy as np

from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.sources.examples import Examples, hash_values
from keras_scaled.data.splits.grouping import find_whole_classes, merge_keys
from keras_scaled.data.splits.holdout import rank_randomly
from keras_scaled.data.splits.partition import GroupKeys, select_validation

_MIN_SUBDIRECTORIES = 3


def link_near_duplicates(examples: Examples, keys: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return `keys`, joined by the `pairs` unless those join nearly all of a class."""
    joined = merge_keys(keys, *keys[pairs.T])
    return np.where(
        np.isin(joined, find_whole_classes(joined, get_rarest_labels(examples.labels))[0]),
        keys,
        joined,
    )


def select_validation_by_class(
    examples: Examples, train: np.ndarray, known: GroupKeys, fraction: float, seed: int
) -> np.ndarray:
    """Return a mask over `train`, in which each class holds out its own whole subdirectories."""
    mask = select_validation(examples, train, known, fraction, seed)
    if examples.groups or not examples.inner_paths or not any(examples.inner_paths):
        return mask
    keys, labels, seen = known.groups[train], examples.labels[train], known.seen[train]
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        paths = [examples.inner_paths[index] for index in train[members]]
        selected = _select_subdirectories(paths, keys[members], fraction, seed, seen[members])
        if selected.any():
            mask[members] = selected
    return mask & ~np.isin(keys, keys[~mask])  # A copy in another class may have stayed.


def _select_subdirectories(
    paths: list[tuple[str, ...]], keys: np.ndarray, fraction: float, seed: int, seen: np.ndarray
) -> np.ndarray:
    """Return a mask over whole subdirectories of one class. It is empty where they are too few."""
    levels = zip_longest(*set(paths))
    depth = next((x for x, level in enumerate(levels) if len(set(level)) > 1), len(paths[0]))
    hashes = {x[depth]: int(hash_values(x[depth])[:16], 16) for x in set(paths) if len(x) > depth}
    if len(hashes) < _MIN_SUBDIRECTORIES:
        return np.zeros(len(keys), bool)
    pairs = zip(paths, keys.tolist(), strict=True)
    groups = np.array([hashes[x[depth]] if len(x) > depth else key for x, key in pairs], np.uint64)
    # Subdirectories that share an image count as one.
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    groups = merge_keys(groups, groups, groups[first][inverse])

    distinct, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_unseen = np.bincount(inverse, seen) == 0
    selected, count = np.zeros(len(distinct), bool), 0
    target, limit = fraction * len(groups), min(max(fraction, 0.5) * len(groups), len(groups) - 1)
    for index in np.argsort(rank_randomly(distinct, seed)):
        is_nearer = not count or count + sizes[index] / 2 < target
        if is_unseen[index] and count + sizes[index] <= limit and is_nearer:
            selected[index] = True
            count += sizes[index]
    return selected[inverse]
