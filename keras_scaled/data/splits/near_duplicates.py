"""Near-duplicate detection: resized, re-encoded or mirrored copies, and bursts.

Images with similar descriptors are aligned, and must then match in their fine detail. Faint detail
weighs as much as strong edges, since only it tells apart, say, two trousers on black.
"""

import numpy as np

from keras_scaled.data.decode.preparing import prepare_array
from keras_scaled.data.splits.bursts import MIN_SIMILARITY, SimilarityGraph
from keras_scaled.data.splits.descriptors import compute_descriptors, search_descriptors
from keras_scaled.data.splits.nearest_neighbors import find_components, find_neighbors
from keras_scaled.data.splits.similarity import (
    COPY_SIMILARITY,
    SIGNATURE_SIDE,
    compute_similarity,
    match_chroma,
    split_batches,
)
from keras_scaled.data.splits.templates import deselect_templates, select_reference_pairs

_COLOR_SHAPE = 4, 4, 3
SIGNATURE_DTYPE = np.dtype(
    [("gray", np.uint8, (SIGNATURE_SIDE, SIGNATURE_SIDE)), ("color", np.uint8, _COLOR_SHAPE)]
)
"""An image's signature: a gray and a color thumbnail, independent of the model's input size."""

_MIN_SAMPLED_SIDE = 4 * SIGNATURE_SIDE  # pixels read from a large image, on each axis
_NEIGHBOR_COUNT = 3
_MIN_COSINE, _MIN_DETAIL_SIMILARITY = 0.75, 0.8  # cosines
# Up to `COPY_SIMILARITY`, a pair's distance must be below a fraction of the distance between
# unrelated neighbors. The fraction is lowest where that distance is, as for parts from one mold.
_RATIO_CURVE = (0.35, 0.7), (0.07, 0.22)
_MAX_SHORT_BURST, _BASELINE_SIZE = 20, 4096
_REFERENCE_NEIGHBORS = 24
_REFERENCE_SAMPLE_SIZE = 512


def compute_signature(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the gray and color thumbnails of a uint8 `image` `[H, W, 1 or 3]`."""
    row_step, step = (max(1, side // _MIN_SAMPLED_SIDE) for side in image.shape[:2])
    step = step if step > 3 else 1  # Gathering every other pixel is slower than resizing all.
    sampled = image[row_step // 2 :: row_step, step // 2 :: step]
    small = prepare_array(sampled, (SIGNATURE_SIDE, SIGNATURE_SIDE), None)
    return small[..., small.shape[2] // 2], prepare_array(small, _COLOR_SHAPE[:2], None)


def find_duplicate_pairs(
    signatures: np.ndarray, find_bursts: bool = True, labels: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the near-duplicates as index pairs `[N, 2]`, and each pair's similarity, up to 1.

    The pairs connect each burst, and their number is linear in `len(signatures)`.

    Args:
        signatures: An array of dtype `SIGNATURE_DTYPE`.
        find_bursts: Whether to find flipped and rotated copies, and bursts of more than 20 frames.
        labels: One class index for each signature. Without them, similar images of several classes,
            such as good and defective parts from one mold, can be taken for one burst.
    """
    if len(signatures) < 2:
        return np.empty((0, 2), np.intp), np.empty(0)
    descriptors = compute_descriptors(signatures)
    neighbors, cosines = find_neighbors(descriptors, _NEIGHBOR_COUNT)
    rows, rank = np.nonzero(cosines > _MIN_COSINE)
    pairs = np.unique(np.sort(np.stack([rows, neighbors[rows, rank]], 1), 1), axis=0)
    pairs = pairs[match_chroma(*signatures["color"][pairs.T])]
    similarity = compute_similarity(signatures, pairs)
    if not find_bursts:
        selected = _select_copies(signatures, descriptors, pairs, similarity)
        return pairs[selected], similarity[selected]
    graph = SimilarityGraph(signatures, descriptors, pairs, similarity)
    graph.connect_components()
    selected = _select_copies(signatures, descriptors, graph.pairs, graph.similarity)
    selected = graph.select_bursts(selected, labels)
    if labels is not None:
        selected = deselect_templates(graph.pairs, graph.similarity, selected, labels)
    # A pair may have been compared in several orientations. Its best similarity is returned.
    edges = np.flatnonzero(selected)[np.argsort(-graph.similarity[selected], kind="stable")]
    pairs, first = np.unique(graph.pairs[edges], axis=0, return_index=True)
    return pairs, graph.similarity[edges[first]]


def match_reference(
    signatures: np.ndarray,
    reference: np.ndarray,
    reference_labels: np.ndarray | None = None,
    is_target: np.ndarray | None = None,
) -> np.ndarray:
    """Return a mask of the `signatures` that are near-duplicates of a `reference` image.

    Both arrays have dtype `SIGNATURE_DTYPE`, and `reference_labels` are as `labels` in
    `find_duplicate_pairs`. Equal signatures match unless they are constant, as those of unrelated
    fine textures also are. With the mask `is_target`, only those reference images count as matches.
    """
    is_target = np.ones(len(reference), bool) if is_target is None else is_target
    if not len(signatures) or not is_target.any():
        return np.zeros(len(signatures), bool)
    hashes = {hash(row.tobytes()) for row in reference[is_target]}
    matched = np.array([hash(row.tobytes()) in hashes for row in signatures])
    matched &= np.ptp(signatures["gray"], axis=(1, 2)) > 0
    if matched.all() or not len(subset := _select_reference_subset(signatures, reference)):
        return matched
    labels = None
    if reference_labels is not None:
        labels = np.concatenate([np.full(len(signatures), -1), reference_labels[subset]])
    combined = np.concatenate([signatures, reference[subset]])
    pairs, similarity = find_duplicate_pairs(combined, labels=labels)
    if labels is not None:
        pairs = pairs[select_reference_pairs(pairs, similarity, labels)]
    components = find_components(len(combined), pairs)
    query_components, reference_components = np.split(components, [len(signatures)])
    return matched | np.isin(query_components, reference_components[is_target[subset]])


def _select_reference_subset(signatures: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the indices in `reference` that a search for matches of `signatures` needs.

    They are the neighbors of each signature that may have a match, and a sample of all the others,
    which shows how similar unrelated images are. There are none if no signature may match.
    """
    indices, orientations, cosines = search_descriptors(
        compute_descriptors(signatures), compute_descriptors(reference), _REFERENCE_NEIGHBORS
    )
    rows, ranks = np.nonzero(np.isfinite(cosines[:, :_NEIGHBOR_COUNT]))
    candidates, inverse = np.unique(indices[rows, ranks], return_inverse=True)
    similarity = compute_similarity(
        np.concatenate([signatures, reference[candidates]]),
        np.stack([rows, len(signatures) + inverse], 1),
        orientations[rows, ranks],
    )
    rows = rows[similarity > MIN_SIMILARITY]
    if not len(rows):
        return np.empty(0, np.intp)
    sample = np.arange(0, len(reference), 1 + len(reference) // _REFERENCE_SAMPLE_SIZE)
    return np.union1d(indices[rows], sample)


def _select_copies(
    signatures: np.ndarray, descriptors: np.ndarray, pairs: np.ndarray, similarity: np.ndarray
) -> np.ndarray:
    """Return a mask of the `pairs` that are almost identical, or far closer than the baseline."""
    ambiguous = (similarity > _MIN_DETAIL_SIMILARITY) & (similarity <= COPY_SIMILARITY)
    queries, inverse = np.unique(pairs[ambiguous, 0], return_inverse=True)
    baseline = 1 - _compute_baseline(signatures, descriptors, queries)[inverse]
    selected = similarity > COPY_SIMILARITY
    selected[ambiguous] = 1 - similarity[ambiguous] < baseline * np.interp(baseline, *_RATIO_CURVE)
    return selected


def _compute_baseline(
    signatures: np.ndarray, descriptors: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Return each query's similarity to its nearest neighbors past a short burst's length."""
    sample = np.arange(0, len(descriptors), 1 + len(descriptors) // _BASELINE_SIZE)
    start = min(_MAX_SHORT_BURST, len(sample) // 2)
    ranks = np.arange(start, min(start + _NEIGHBOR_COUNT, len(sample)))
    cosines = (descriptors[rows] @ descriptors[sample].T for rows in split_batches(queries))
    others = np.concatenate([np.argpartition(-x, ranks, axis=1)[:, ranks] for x in cosines])
    pairs = np.stack([queries.repeat(len(ranks)), sample[others.ravel()]], 1)
    return compute_similarity(signatures, pairs).reshape(-1, len(ranks)).max(1)
