"""Ranking metrics and intervals, against SciPy and simulation."""

import numpy as np
import pytest
from scipy.stats import binomtest, mannwhitneyu

from keras_scaled.tasks.metrics import compute_roc_auc
from keras_scaled.tasks.multi_label import MultiLabelTask
from keras_scaled.tasks.significance import (
    compute_interval,
    compute_mcnemar_p_value,
    compute_mean_interval,
)
from keras_scaled.tasks.single_label import SingleLabelTask
from keras_scaled.tasks.summary import describe_balance, summarize_evaluation


@pytest.mark.parametrize("seed", range(5))
def test_roc_auc_is_the_mann_whitney_statistic(seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(60) < 0.3
    scores = rng.integers(0, 6, 60) + labels
    statistic = mannwhitneyu(scores[labels], scores[~labels]).statistic
    expected = statistic / labels.sum() / (~labels).sum()
    assert compute_roc_auc(labels, scores) == pytest.approx(expected)


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (3, 7), (59, 60), (400, 400)])
def test_interval_matches_scipy(hits, count):
    expected = binomtest(hits, count).proportion_ci(method="wilson")
    assert compute_interval(hits / count, count) == pytest.approx(expected, abs=1e-9)


def test_balanced_interval_covers_the_true_mean_recall():
    rng, counts = np.random.default_rng(0), np.array([300, 15])
    recalls = rng.binomial(counts, [0.95, 0.8], (500, 2)) / counts
    low, high = np.transpose(
        [compute_mean_interval([*zip(x, counts, strict=True)]) for x in recalls]
    )
    assert 0.92 < np.mean((low <= 0.875) & (high >= 0.875)) < 0.995


def test_mcnemar_counts_only_the_images_that_differ():
    first, second = np.arange(100) < 60, np.arange(100) < 54
    assert compute_mcnemar_p_value(first, second) == pytest.approx(2 / 2**6)


def test_constant_prediction_is_shown_to_be_no_better_than_the_majority():
    labels, task = (np.arange(31) == 0).astype(int), SingleLabelTask(2)
    evaluation = task.evaluate_scores(labels, np.tile([0.9, 0.1], (31, 1)))
    text = describe_balance(summarize_evaluation(task, evaluation, ["good", "defect"]))
    assert "Balanced accuracy 50.00%" in text
    assert "96.77%" in text


def test_predicting_every_label_has_chance_balanced_accuracy():
    task, labels = MultiLabelTask(2, [0.5, 0.5]), np.uint8([[1, 0], [0, 1], [0, 0]])
    evaluation = task.evaluate_scores(labels, np.full((3, 2), 0.9))
    assert summarize_evaluation(task, evaluation, ["a", "b"])["balanced_accuracy"] == 0.5
