"""Low-frequency descriptors of signatures, and a nearest-neighbor search in all 8 orientations."""

from collections.abc import Iterable, Iterator

import numpy as np

from keras_scaled.data.splits.nearest_neighbors import (
    LEAF_SIZE,
    TREE_COUNT,
    l2_normalize,
    split_leaves,
)
from keras_scaled.data.splits.similarity import ORIENTATION_COUNT, SIGNATURE_SIDE, split_batches

_FREQUENCY_COUNT = 5  # on each axis
_BLOCK_SIZE = 2**17  # similarities computed at once, for each orientation


def compute_descriptors(signatures: np.ndarray) -> np.ndarray:
    """Return the lowest DCT coefficients of each signature, without the mean, as a unit vector."""
    basis = np.cos(
        np.pi
        * np.arange(_FREQUENCY_COUNT)[:, None]
        * (np.arange(SIGNATURE_SIDE) + 0.5)
        / SIGNATURE_SIDE
    )
    basis = l2_normalize(basis).astype(np.float32)
    batches = [(basis @ x @ basis.T).reshape(len(x), -1) for x in split_batches(signatures["gray"])]
    return l2_normalize(np.concatenate(batches)[:, 1:])


def search_descriptors(
    queries: np.ndarray,
    reference: np.ndarray,
    count: int,
    groups: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the `count` nearest `reference` descriptors of each query, in any orientation.

    Args:
        queries: Descriptors `[N, D]`.
        reference: Descriptors `[M, D]`.
        count: The number of neighbors.
        groups: A group for each query and for each reference descriptor. A query skips its own.

    Returns:
        The neighbors' indices, the orientation of the query that fits each, and the cosine
        similarities, all `[N, count]` with the nearest first. Missing neighbors have `-inf`.
    """
    indices = np.zeros((len(queries), count), np.intp)
    cosines = np.full((len(queries), count), -np.inf, np.float32)
    for rows, columns in _iterate_blocks(queries, reference):
        block = (_orient_descriptors(queries[rows]) @ reference[columns].T).max(0)
        if groups is not None:
            block[groups[0][rows, None] == groups[1][columns]] = -np.inf
        # Another tree may have found the same neighbors, and `columns` is sorted.
        offsets = np.searchsorted(columns, indices[rows]).clip(max=len(columns) - 1)
        is_repeated = columns[offsets] == indices[rows]
        block = np.hstack([np.where(is_repeated, -np.inf, cosines[rows]), block])
        if count == 1:
            best = block.argmax(1)[:, None]
        else:
            best = np.argpartition(-block, count - 1)[:, :count]
        previous = np.take_along_axis(indices[rows], best.clip(max=count - 1), 1)
        indices[rows] = np.where(best < count, previous, columns[(best - count).clip(0)])
        cosines[rows] = np.take_along_axis(block, best, 1)
    order = np.argsort(-cosines, 1, kind="stable")
    indices = np.take_along_axis(indices, order, 1)
    orientations = []
    for rows in split_batches(np.arange(len(queries))):
        oriented = _orient_descriptors(queries[rows])
        orientations.append(np.einsum("ond,nkd->onk", oriented, reference[indices[rows]]).argmax(0))
    return indices, np.concatenate(orientations), np.take_along_axis(cosines, order, 1)


def _iterate_blocks(
    queries: np.ndarray, reference: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the sorted query and reference indices to compare, at a cost linear in their number.

    If either array is small, these are all pairs. Otherwise they are the leaves of random
    projection trees, built on features that are the same in every orientation.
    """
    total = len(queries) + len(reference)
    leaves = [np.arange(total)]
    if len(queries) * len(reference) > total * TREE_COUNT * LEAF_SIZE // 4:
        magnitudes = np.abs(np.concatenate([queries, reference]))
        transposed = _orient_descriptors(magnitudes, [4])[0]
        features = np.hstack([magnitudes + transposed, np.abs(magnitudes - transposed)])
        rng = np.random.default_rng(0)
        trees = (split_leaves(features, np.arange(total), rng) for _ in range(TREE_COUNT))
        leaves = [np.sort(leaf) for tree in trees for leaf in tree]
    for leaf in leaves:
        rows = leaf[leaf < len(queries)]
        columns = leaf[len(rows) :] - len(queries)
        if len(columns):
            step = max(1, _BLOCK_SIZE // len(columns))
            for start in range(0, len(rows), step):
                yield rows[start : start + step], columns


def _orient_descriptors(
    descriptors: np.ndarray, orientations: Iterable[int] = range(ORIENTATION_COUNT)
) -> np.ndarray:
    """Return the descriptors `[8, N, D]` that the images have after `orient_images`."""
    vertical, horizontal = np.divmod(np.arange(1, _FREQUENCY_COUNT**2), _FREQUENCY_COUNT)
    transposition = horizontal * _FREQUENCY_COUNT + vertical - 1
    variants = []
    for orientation in orientations:
        # A flip negates the odd frequencies on its axis.
        odd = (horizontal * (orientation & 1) + vertical * (orientation >> 1 & 1)) % 2
        flipped = np.where(odd, -descriptors, descriptors)
        variants.append(flipped[:, transposition] if orientation & 4 else flipped)
    return np.stack(variants)
