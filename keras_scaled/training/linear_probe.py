"""Linear probing: fit the classifier head to fixed features, by ridge regression.

On a few hundred images, gradient descent needs many epochs to find a head this good, and distorts
the pretrained features meanwhile (Kumar et al., https://arxiv.org/abs/2202.10054).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.calibration import fit_offsets

MAX_SAMPLES = 10_000
PENALTY_GRID = (0.125, 0.25, 0.5, 1, 2, 4)
_LOGIT_SCALES = np.geomspace(0.5, 40, 20)
_UPDATE_L2 = 0.03


def sample_by_class(task: Task, batches: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Concatenate (features, labels) `batches`, up to an equal quota of `MAX_SAMPLES` per class."""
    # The last quota is for samples without a label.
    quotas = np.full(task.class_count + 1, math.ceil(MAX_SAMPLES / task.class_count))
    rows, labels = [], []
    for batch in batches:
        for row, label in zip(*map(np.asarray, batch), strict=True):
            classes = task.get_class_indices(label) or [task.class_count]
            if (quotas[classes] > 0).any():
                quotas[classes] -= 1
                rows.append(row.copy())
                labels.append(label)
    return np.array(rows, np.float32), np.array(labels)


def get_penalty_unit(x: np.ndarray) -> float:
    """Return the unit of a ridge penalty on centered features `x`, which cancels their scale."""
    return max(np.sum(x * x) / len(x), 1e-12)


def fit_linear_probe(
    task: Task,
    features: np.ndarray,
    labels: np.ndarray,
    smoothing: float = 0,
    penalties: Sequence[float] = (1,),
    groups: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Return the kernel, the bias and the leave-one-out logits of a ridge regression.

    It has the one of `penalties` with the lowest leave-one-out squared error. All three results are
    scaled to minimize the task's leave-one-out loss, which calibrates the scores. With class
    weights, that also moves the biases. Samples with equal nonzero `groups` are left out together.
    """
    task = task.balance_classes(labels) if task.class_weights else task
    targets = task.encode_labels(labels)
    mean = features.mean(0, np.float64)
    prior = targets.mean(0)
    x = features - mean
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x)
    rotated = x @ eigenvectors

    def solve_ridge(penalty: float) -> tuple[np.ndarray, np.ndarray]:
        solver = rotated / (eigenvalues + penalty * get_penalty_unit(x))
        coefficients = solver.T @ (targets - prior)
        leverage = np.sum(rotated * solver, 1, keepdims=True) + 1 / len(x)
        fitted = rotated @ coefficients + prior
        outputs = (fitted - leverage * targets) / (1 - leverage)
        for rows in _list_groups(groups):
            hat = rotated[rows] @ solver[rows].T + 1 / len(x)
            residuals = np.linalg.solve(np.eye(len(rows)) - hat, targets[rows] - fitted[rows])
            outputs[rows] = targets[rows] - residuals
        return eigenvectors @ coefficients, outputs

    solutions = map(solve_ridge, penalties)
    kernel, outputs = min(solutions, key=lambda pair: np.sum((pair[1] - targets) ** 2))

    def fit_biases(scale: float) -> np.ndarray:
        """Return the offsets of sigmoids, or of a balanced softmax. A plain softmax needs none."""
        if not (task.multi_label or task.class_weights):
            return np.zeros(task.class_count)
        initial = -scale / 2 if task.multi_label else -scale * prior
        return initial + fit_offsets(task, scale * outputs + initial, labels)

    def compute_loss(scale: float) -> float:
        return np.mean(task.compute_losses(scale * outputs + fit_biases(scale), labels, smoothing))

    scale = min(_LOGIT_SCALES, key=compute_loss)
    offsets = fit_biases(scale)
    return [scale * kernel, scale * (prior - mean @ kernel) + offsets, scale * outputs + offsets]


def _list_groups(groups: np.ndarray | None) -> list[np.ndarray]:
    """Return the indices of each nonzero group that has several samples, but not all of them."""
    if groups is None:
        return []
    keys, sizes = np.unique(groups, return_counts=True)
    shared = keys[(keys != 0) & (sizes > 1) & (sizes < len(groups))]
    return [np.flatnonzero(groups == key) for key in shared]


def update_classes(
    task: Task,
    features: np.ndarray,
    labels: np.ndarray,
    head: list[np.ndarray],
    columns: np.ndarray,
) -> list[np.ndarray]:
    """Return `head` after logistic regression on the mask `columns`, with its change penalized."""
    from scipy.optimize import minimize

    mean = features.mean(0, np.float64)
    norm = max(np.linalg.norm(features - mean) / math.sqrt(len(features)), 1e-6)
    x = np.column_stack([(features - mean) / norm, np.ones(len(features))])
    initial_logits = features @ head[0] + head[1]
    targets = task.encode_labels(labels)[:, columns]

    def compute_loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = initial_logits.astype(np.float64)
        logits[:, columns] += x @ flat.reshape(x.shape[1], -1)
        errors = task.compute_scores(logits).numpy()[:, columns] - targets
        errors *= task.get_sample_weights(labels)[:, None]
        loss = np.sum(task.compute_losses(logits, labels, 0)) + _UPDATE_L2 / 2 * flat @ flat
        return loss, (x.T @ errors).ravel() + _UPDATE_L2 * flat

    zeros = np.zeros(x.shape[1] * columns.sum())
    solution = minimize(compute_loss_and_gradient, zeros, jac=True, method="L-BFGS-B")
    delta = solution.x.reshape(x.shape[1], -1)
    kernel, bias = (array.copy() for array in head)
    kernel[:, columns] += delta[:-1] / norm
    bias[columns] += delta[-1] - mean @ delta[:-1] / norm
    return [kernel, bias]
