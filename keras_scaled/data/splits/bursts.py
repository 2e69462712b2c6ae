"""Find bursts of any length, as isolated components of a graph of similar images.

A frame of a long burst has only other frames as neighbors, just as unrelated similar images
have each other. The difference is at the boundary: those are also similar to the rest of the
dataset, while a burst is similar to nothing outside it.
"""

from typing import NamedTuple

import numpy as np

from keras_scaled.data.splits.descriptors import search_descriptors
from keras_scaled.data.splits.nearest_neighbors import find_components
from keras_scaled.data.splits.similarity import (
    ALIGNMENT_STEP_COUNT,
    COPY_SIMILARITY,
    compute_similarity,
    match_chroma,
    orient_images,
)
from keras_scaled.data.splits.templates import find_templates

MIN_SIMILARITY = 0.45
"""Images with a lower similarity are never linked."""


class _Criterion(NamedTuple):
    """What makes a connected component a burst."""

    threshold: float  # the similarity above which an edge connects
    max_boundary: float  # the similarity with other components
    min_size: int
    min_coherence: float = 0  # the length of the mean descriptor, which is 1 if all are equal


# A low threshold finds noisy frames, and a high one separates a burst from similar images.
_CRITERIA = (
    _Criterion(MIN_SIMILARITY, 0.3, 12, min_coherence=0.97),
    _Criterion(0.6, 0.4, 6, min_coherence=0.85),
    _Criterion(0.8, 0.55, 8),
    _Criterion(0.85, 0.35, 2),
    _Criterion(0.9, 0.7, 8),
    _Criterion(0.95, 0.85, 8),
)
_SEARCH_THRESHOLDS = 0.9, 0.6
_MIN_COSINE = 0.75
_CHROMA_TOLERANCE = 0.4  # Exposure and motion change saturated colors most.
_MAX_ROUNDS = 8
_CANDIDATE_COUNT = 3  # for each component, in each round
_MAX_QUERY_COUNT = 128  # for each component, in each round
_PROBE_COUNT = 6


class SimilarityGraph:
    """A graph of images whose edges are the compared `pairs`, weighted by `similarity`."""

    def __init__(
        self,
        signatures: np.ndarray,
        descriptors: np.ndarray,
        pairs: np.ndarray,
        similarity: np.ndarray,
    ) -> None:
        self.pairs = pairs
        self.similarity = similarity
        self._signatures = signatures
        self._descriptors = descriptors
        self._compared = {
            (first, second, 0, ALIGNMENT_STEP_COUNT) for first, second in pairs.tolist()
        }

    def connect_components(self) -> None:
        """Add edges from each component to its nearest images outside it, in any orientation.

        This is Boruvka's algorithm: it repeats for the components that grew. It finds flipped and
        rotated copies, and joins the parts of a burst that were only their own neighbors.
        Only the first round covers every image, so the later ones can afford more alignment steps.
        """
        active = np.arange(len(self._signatures))
        self._add_edges(active, self._find_components(COPY_SIMILARITY), ALIGNMENT_STEP_COUNT)
        for threshold in _SEARCH_THRESHOLDS:
            active = self.pairs[self.similarity > threshold]
            for _ in range(_MAX_ROUNDS):
                components = self._find_components(threshold)
                queries = np.flatnonzero(np.isin(components, components[active]))
                queries = np.random.default_rng(0).permutation(queries)
                queries = queries[_rank_in_groups(components[queries]) < _MAX_QUERY_COUNT]
                start = len(self.pairs)
                self._add_edges(queries, components, 4 * ALIGNMENT_STEP_COUNT)
                active = self.pairs[start:][self.similarity[start:] > threshold]
                if not len(active):
                    break

    def select_bursts(self, accepted: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        """Return the mask `accepted` over the edges, with the edges of every burst added."""
        selected = accepted.copy()
        for criterion in _CRITERIA:
            components = self._find_components(criterion.threshold)
            sizes = np.bincount(components)
            edges = self.similarity > criterion.threshold
            owners = components[self.pairs[edges, 0]]
            # Only a component that is not yet connected by selected edges needs the tests.
            ends = find_components(len(components), self.pairs[selected])[self.pairs[edges]]
            bursts = np.bincount(owners, ends[:, 0] != ends[:, 1], len(sizes)) > 0
            bursts &= sizes >= criterion.min_size
            sums = [np.bincount(components, column) for column in self._descriptors.T]
            bursts &= np.linalg.norm(sums, axis=0) >= criterion.min_coherence * sizes
            if labels is not None:
                totals = np.bincount(owners, self.similarity[edges], len(sizes))
                means = totals / np.bincount(owners, minlength=len(sizes)).clip(1)
                bursts &= ~find_templates(self._signatures, labels, components, means)
            bursts = self._select_isolated(components, bursts, criterion.max_boundary)
            selected[edges] |= bursts[owners]
        return selected

    def _find_components(self, threshold: float) -> np.ndarray:
        return find_components(len(self._signatures), self.pairs[self.similarity > threshold])

    def _add_edges(self, queries: np.ndarray, components: np.ndarray, step_count: int) -> None:
        """Compare each component of `queries` with the images that come nearest to it."""
        groups = components[queries], components
        result = search_descriptors(self._descriptors[queries], self._descriptors, 1, groups)
        neighbors, orientations, cosines = (array[:, 0] for array in result)
        order = np.argsort(-cosines, kind="stable")
        order = order[cosines[order] > _MIN_COSINE]
        order = order[_rank_in_groups(groups[0][order]) < _CANDIDATE_COUNT]
        rows = []
        candidates = np.stack([queries, neighbors, orientations], 1)[order]
        for first, second, orientation in candidates.tolist():
            key = min(first, second), max(first, second), orientation, step_count
            if key not in self._compared:
                self._compared.add(key)
                rows.append((first, second, orientation))
        edges = np.array(rows, np.intp).reshape(-1, 3)
        first, second = self._signatures["color"][edges[:, :2].T]
        edges = edges[match_chroma(orient_images(first, edges[:, 2]), second, _CHROMA_TOLERANCE)]
        similarity = compute_similarity(self._signatures, edges[:, :2], edges[:, 2], step_count)
        self.pairs = np.concatenate([self.pairs, np.sort(edges[:, :2])])
        self.similarity = np.concatenate([self.similarity, similarity])

    def _select_isolated(
        self, components: np.ndarray, candidates: np.ndarray, max_boundary: float
    ) -> np.ndarray:
        """Narrow the mask `candidates` to the components that resemble few others.

        Resemblance is a similarity above `max_boundary`. A few such others are tolerated, since
        they may be detached frames of the same burst. The frames of a burst may have edges only to
        each other, so one of them is also compared with its nearest other components.
        """
        _, representatives, sizes = np.unique(components, return_index=True, return_counts=True)
        max_degrees = np.minimum(1 + sizes // 15, _PROBE_COUNT - 1)
        boundary = components[self.pairs[self.similarity > max_boundary]]
        indices = np.flatnonzero(
            candidates & (_count_adjacent(len(sizes), boundary) <= max_degrees)
        )
        descriptors = self._descriptors[representatives]
        groups = indices, np.arange(len(sizes))
        others, orientations, cosines = search_descriptors(
            descriptors[indices], descriptors, _PROBE_COUNT, groups
        )
        rows, ranks = np.nonzero(np.isfinite(cosines))
        probes = np.stack([indices[rows], others[rows, ranks]], 1)
        similarity = compute_similarity(
            self._signatures, representatives[probes], orientations[rows, ranks]
        )
        boundary = np.concatenate([boundary, probes[similarity > max_boundary]])
        return candidates & (_count_adjacent(len(sizes), boundary) <= max_degrees)


def _count_adjacent(node_count: int, pairs: np.ndarray) -> np.ndarray:
    """Return each node's number of distinct neighbors, given the edges `pairs`."""
    distinct = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]]), axis=0)
    return np.bincount(distinct.ravel(), minlength=node_count)


def _rank_in_groups(groups: np.ndarray) -> np.ndarray:
    """Return how many earlier elements of `groups` equal each one."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.intp)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
