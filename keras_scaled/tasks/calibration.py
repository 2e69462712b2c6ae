"""Temperature scaling (Guo et al., https://arxiv.org/abs/1706.04599) and calibration metrics."""

import numpy as np

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.metrics import Evaluation, compute_calibration_error

_PRIOR_SAMPLES = 100


def fit_temperature(task: Task, logits: np.ndarray, labels: np.ndarray, smoothing: float) -> float:
    """Return the temperature that minimizes the cross-entropy of single-label `logits`.

    A small validation split has too few errors for a stable estimate. So a prior worth 100 samples
    is added, whose targets are the model's own scores with the label `smoothing` removed.
    """
    from scipy.optimize import minimize_scalar

    prior = np.maximum(task.compute_scores(logits).numpy() - smoothing / task.class_count, 0)
    prior_weight = _PRIOR_SAMPLES / len(logits)
    targets = prior_weight * prior / prior.sum(1, keepdims=True) + task.encode_labels(labels)
    weights = task.get_sample_weights(labels)
    target_logit_sum = weights @ np.sum(targets * logits, 1)

    def compute_loss(temperature: float) -> float:
        log_partition = weights @ np.logaddexp.reduce(logits / temperature, 1)
        return (1 + prior_weight) * log_partition - target_logit_sum / temperature

    return round(float(minimize_scalar(compute_loss, bounds=(0.2, 5)).x), 3)


def fit_offsets(task: Task, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the offset of each class's logit that minimizes the task's loss, by Newton's method.

    At that point, each class's mean score equals its frequency, both under the sample weights.
    """
    weights = task.get_sample_weights(labels) / task.get_sample_weights(labels).sum()
    prior = weights @ task.encode_labels(labels)
    offsets = np.zeros(task.class_count)
    # A softmax couples its classes, so full steps on all of them at once would overshoot.
    step_size, step_count = (1, 8) if task.multi_label else (0.5, 16)
    for _ in range(step_count):
        p = task.compute_scores(logits + offsets).numpy()
        steps = (prior - weights @ p) / (weights @ (p * (1 - p)) + 1e-6)
        offsets += step_size * np.clip(steps, -2, 2)
    return offsets


def compute_calibration_metrics(task: Task, evaluation: Evaluation) -> dict[str, float | None]:
    """Return the calibration error, and the coverage and accuracy of the `sure` predictions.

    The result is empty if `evaluation` was made without an OOD detector.
    """
    if (sure := evaluation.sure) is None:
        return {}
    outcomes = evaluation.labels if task.multi_label else evaluation.is_correct
    return {
        "calibration_error": compute_calibration_error(evaluation.scores.ravel(), outcomes.ravel()),
        "sure_share": float(sure.mean()),
        "sure_accuracy": float(evaluation.is_correct[sure].mean()) if sure.any() else None,
    }
