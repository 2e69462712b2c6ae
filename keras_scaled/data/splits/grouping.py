"""Keys that are equal for images that must share a split: copies, near-duplicates and groups."""

from collections.abc import Container, Sequence

import numpy as np
import xxhash

from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.data.sources.examples import Examples
from keras_scaled.data.splits.similarity import COPY_SIMILARITY
from keras_scaled.data.splits.templates import WHOLE_CLASS_FRACTION
from keras_scaled.messages import format_name_list, warn


def merge_keys(keys: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Replace each of `keys` by the minimum of its connected component, using union-find.

    `first` and `second` are the keys at the two ends of each edge.
    """
    parents: dict[int, int] = {}

    def find_root(key: int) -> int:
        while (parent := parents.get(key, key)) != key:
            parents[key] = key = parents.get(parent, parent)
        return key

    for pair in zip(first.tolist(), second.tolist(), strict=True):
        low, high = sorted(map(find_root, pair))
        parents[high] = low
    return np.array(list(map(find_root, keys.tolist())), np.uint64) if parents else keys


def group_near_duplicates(
    examples: Examples,
    keys: np.ndarray,
    pairs: np.ndarray,
    similarity: np.ndarray | None = None,
) -> np.ndarray:
    """Return `keys`, made equal within each set of near-duplicates that `pairs` connect.

    A set that holds nearly all of a class is dissolved if it holds nearly all of another too, or if
    the source could not be loaded with it. With `similarity`, the copies within it stay together.
    """
    if not len(pairs):
        return keys
    merged, labels = merge_keys(keys, *keys[pairs.T]), get_rarest_labels(examples.labels)
    whole = find_whole_classes(merged, labels)
    whole = whole[:, _must_dissolve(whole[0], merged, labels, examples.parts)]
    fallback = keys
    if similarity is not None:
        copies = merge_keys(keys, *keys[pairs[similarity > COPY_SIMILARITY].T])
        fallback = np.where(np.isin(copies, find_whole_classes(copies, labels)[0]), keys, copies)
    is_dissolved = np.isin(merged, whole[0])
    if (merged != keys)[is_dissolved].any():
        names = format_name_list(
            [*examples.class_names, "none"][label] for label in np.unique(whole[1])
        )
        warn(
            f"Nearly all images of class {names} are near-duplicates, so they are split one by "
            "one. The scores apply only to images of the same scene or template."
        )
    return np.where(is_dissolved, fallback, merged)


def find_whole_classes(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the keys and labels `[2, N]` for which one key covers nearly all of the class."""
    cells, sizes = np.unique([keys, labels.astype(np.uint64)], axis=1, return_counts=True)
    return cells[:, sizes >= np.maximum(2, WHOLE_CLASS_FRACTION * np.bincount(labels)[cells[1]])]


def _must_dissolve(
    candidates: np.ndarray, keys: np.ndarray, labels: np.ndarray, parts: dict[str, np.ndarray]
) -> np.ndarray:
    """Return a mask of the `candidates`, one key for each class that it covers, to dissolve."""
    train = parts.get("train", np.empty(0, np.intp))
    train_classes = np.unique([keys[train], labels[train].astype(np.uint64)], axis=1)[1]
    if "val" not in parts and len(set(train_classes)) == len(train_classes):
        return np.ones(len(candidates), bool)  # No class has a second key to validate on.
    distinct, class_counts = np.unique(candidates, return_counts=True)
    dissolved = np.isin(candidates, distinct[class_counts > 1])
    # A key in the source's own validation or test split would take its class out of training.
    for name in parts.keys() - {"train"}:
        dissolved |= np.isin(candidates, np.intersect1d(keys[train], keys[parts[name]]))
    return dissolved


def merge_groups(keys: np.ndarray, groups: Sequence[str], unreadable: Container[int]) -> np.ndarray:
    """Return `keys`, merged by the names in `groups`. `unreadable` indices have no valid key."""
    indices = [index for index, name in enumerate(groups) if name and index not in unreadable]
    # A truncated hash is almost always the minimum key, so new images do not move a group.
    hashes = [xxhash.xxh3_64_intdigest(groups[x].encode(errors="replace")) >> 16 for x in indices]
    return merge_keys(keys, keys[indices], np.array(hashes, np.uint64))
