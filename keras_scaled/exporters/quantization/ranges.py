"""Calibration: collect activation statistics, and choose each tensor's quantization range."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_scaled.exporters.quantization.graph import TYPES, Graph
from keras_scaled.process import get_cpu_count, suppress_stderr

_SAMPLE_SIZE = 8192  # values per tensor and image
_CLIPPING_WEIGHT = 64  # Outliers matter more than their frequency in a sample suggests.
_CLIP_RATIOS = (1, 0.85, 0.7, 0.58, 0.48, 0.4, 0.3, 0.2)


@dataclass
class ActivationStatistics:
    """Per-channel statistics of an activation. `rows` holds its values at sampled positions."""

    rows: np.ndarray
    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray

    def scale_channels(self, factors: np.ndarray) -> "ActivationStatistics":
        """Return the statistics after multiplying each channel by its factor."""
        return ActivationStatistics(*(x * factors for x in vars(self).values()))


def collect_statistics(
    graph: Graph, images: Iterable[np.ndarray]
) -> dict[int, ActivationStatistics]:
    """Run `graph` on `images`, and return each activation's statistics by tensor index."""
    activations = [*graph.subgraph.inputs, *(x for op in graph.ops for x in op.outputs)]
    samples: dict[int, list[tuple[np.ndarray, ...]]] = defaultdict(list)
    with (
        suppress_stderr(),
        warnings.catch_warnings(action="ignore"),
    ):  # about preserving all tensors
        interpreter = Interpreter(
            model_content=graph.serialize(),
            num_threads=get_cpu_count(),
            experimental_preserve_all_tensors=True,
        )
        interpreter.allocate_tensors()
    rng = np.random.default_rng(0)
    for image in images:
        interpreter.set_tensor(activations[0], np.float32(image[None]))
        interpreter.invoke()
        for tensor in (x for x in activations if graph.tensors[x].type == TYPES.FLOAT32):
            values = np.atleast_1d(interpreter.get_tensor(tensor))
            # Long rows are much quicker to reduce than a few channels are.
            wide = values.reshape(*values.shape[:2], -1)[0]
            rows = values.reshape(-1, values.shape[-1])
            wide = wide if values.ndim == 4 else rows
            stats = (f(f(wide, 0).reshape(-1, rows.shape[1]), 0) for f in (np.min, np.max, np.mean))
            count = min(len(rows), 1 + _SAMPLE_SIZE // rows.shape[1])
            samples[tensor].append((rows[rng.choice(len(rows), count, replace=False)], *stats))
    statistics = {}
    for tensor, per_image in samples.items():
        rows, low, high, mean = map(np.vstack, zip(*per_image, strict=True))
        statistics[tensor] = ActivationStatistics(rows, low.min(0), high.max(0), mean.mean(0))
    return statistics


def find_best_range(
    stats: ActivationStatistics, floor: np.ndarray | float = -np.inf, ceiling: float = np.inf
) -> tuple[float, float]:
    """Return the range that minimizes squared error, for values clamped to [floor, ceiling]."""
    values = np.clip(stats.rows[:: 1 + stats.rows.size // 100_000], floor, ceiling)
    low = min(0.0, float(np.maximum(stats.low, floor).min()))
    high = max(1e-6, min(float(stats.high.max()), ceiling))

    def compute_error(span: tuple[float, float]) -> float:
        excess = values - values.clip(*span)
        rounding_error = ((span[1] - span[0]) / 255) ** 2 / 12
        return _CLIPPING_WEIGHT * float(np.mean(excess * excess)) + rounding_error

    low, _ = min(((low * ratio, high) for ratio in _CLIP_RATIOS), key=compute_error)
    return min(((low, high * ratio) for ratio in _CLIP_RATIOS), key=compute_error)
