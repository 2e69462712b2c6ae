"""Approximate nearest-neighbor search with random projection trees, and connected components."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array, csgraph

LEAF_SIZE = 512
TREE_COUNT = 6


def l2_normalize(rows: np.ndarray) -> np.ndarray:
    """L2-normalize `rows` along the last axis. Zero vectors are unchanged."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), np.float32(1e-12))


def find_neighbors(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and cosines of each unit vector's `count` nearest others, nearest first.

    The search is exact for up to `TREE_COUNT * LEAF_SIZE` vectors. Beyond that, vectors are
    compared only within the leaves of `TREE_COUNT` random projection trees.
    """
    total, rng = len(vectors), np.random.default_rng(0)
    count, exact = min(count, total - 1), total <= TREE_COUNT * LEAF_SIZE
    indices = np.zeros((total, count), np.intp)
    cosines = np.full((total, count), -np.inf, np.float32)
    for _ in range(1 if exact else TREE_COUNT):
        all_rows = np.arange(total)
        for leaf in [all_rows] if exact else split_leaves(vectors, all_rows, rng):
            members = vectors[leaf]
            for start in range(0, len(leaf), LEAF_SIZE):
                rows = leaf[start : start + LEAF_SIZE]
                scores, offsets = (
                    members[start : start + LEAF_SIZE] @ members.T,
                    np.arange(len(rows)),
                )
                scores[offsets, start + offsets] = -np.inf
                for _ in range(count):
                    best, worst = scores.argmax(1), cosines[rows].argmin(1)
                    cosine, other = scores[offsets, best], leaf[best]
                    is_known = (indices[rows] == other[:, None]) & np.isfinite(cosines[rows])
                    is_new = (cosine > cosines[rows, worst]) & ~is_known.any(1)
                    indices[rows[is_new], worst[is_new]] = other[is_new]
                    cosines[rows[is_new], worst[is_new]] = cosine[is_new]
                    scores[offsets, best] = -np.inf
    order = np.argsort(-cosines, 1, kind="stable")
    return np.take_along_axis(indices, order, 1), np.take_along_axis(cosines, order, 1)


def find_components(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return each node's connected component, numbered from 0, given the edges `pairs`."""
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (node_count, node_count))
    return csgraph.connected_components(graph, directed=False)[1]


def split_leaves(
    vectors: np.ndarray, members: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield the indices `members` as the leaves of one random projection tree over `vectors`."""
    if len(members) <= LEAF_SIZE:
        yield members
        return
    # The line between two of the vectors tends to lie where they vary most.
    first, second = vectors[rng.choice(members, 2, replace=False)]
    order = np.argsort(vectors[members] @ (first - second), kind="stable")
    for half in np.array_split(members[order], 2):
        yield from split_leaves(vectors, half, rng)
