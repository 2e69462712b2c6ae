"""Out-of-distribution (OOD) detection, by cosine similarity to centroids of training features.

A prediction is `sure` if its image is in distribution and the task's decision is confident.
"""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from keras_scaled.data.splits.nearest_neighbors import l2_normalize
from keras_scaled.tasks.base import Task

_KMEANS_ITERATIONS = 10
_STANDARD_DEVIATIONS = 2.2


@dataclass(frozen=True)
class OodDetector:
    """An image is in distribution if its features exceed `min_similarity` with any centroid."""

    centroids: np.ndarray
    min_similarity: float

    @classmethod
    def fit(cls, train_features: np.ndarray, val_features: np.ndarray, max_centroids: int) -> Self:
        """Cluster `train_features` by spherical k-means, and set the threshold on `val_features`.

        The threshold is 2.2 standard deviations below their mean similarity to a nearest centroid.
        """
        points = l2_normalize(train_features)
        centroids = points[:: -(-len(points) // max_centroids)]
        for _ in range(_KMEANS_ITERATIONS):
            sums = 1e-6 * centroids  # An empty cluster keeps its centroid.
            np.add.at(sums, (points @ centroids.T).argmax(1), points)
            centroids = l2_normalize(sums)
        centroids = centroids.astype(np.float16).astype(np.float32)  # as `to_json` stores them
        similarities = (l2_normalize(val_features) @ centroids.T).max(1)
        deviation = max(similarities.std(), 1e-3)
        return cls(centroids, float(similarities.mean() - _STANDARD_DEVIATIONS * deviation))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Restore a detector. "typical" holds its centroids, and "least" its `min_similarity`."""
        values = np.frombuffer(base64.b64decode(stored["typical"]), "<f2")
        return cls(values.reshape(stored["count"], -1).astype(np.float32), stored["least"])

    def to_json(self) -> dict[str, Any]:
        encoded = base64.b64encode(self.centroids.astype("<f2").tobytes()).decode()
        return {"least": self.min_similarity, "count": len(self.centroids), "typical": encoded}

    def compute_margins(self, task: Task, scores: Any, features: Any) -> Any:
        """Return a `[samples, 1]` tensor that is positive where the prediction is `sure`."""
        import tensorflow as tf

        similarities = tf.matmul(tf.math.l2_normalize(features, -1), self.centroids.T)
        ood_margins = tf.reduce_max(similarities, -1, keepdims=True) - self.min_similarity
        return tf.minimum(ood_margins, task.compute_margins(scores))

    def is_sure(self, task: Task, scores: np.ndarray, features: np.ndarray) -> np.ndarray:
        return self.compute_margins(task, scores, features).numpy()[:, 0] > 0
