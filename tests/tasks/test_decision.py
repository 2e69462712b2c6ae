"""Decision rules, on Gaussian logits whose optimal rule is known."""

import numpy as np
import pytest
from scipy.stats import norm

from keras_scaled.tasks.decision import (
    HeldOutPredictions,
    RuleFitter,
    count_required_positives,
    find_recall_threshold,
)
from keras_scaled.tasks.multi_label import MultiLabelTask
from keras_scaled.tasks.single_label import SingleLabelTask


def sample_predictions(counts, seed=0, separation=2):
    """Return the exact log posteriors of unit Gaussians, under the priors that `counts` give."""
    labels = np.repeat(np.arange(len(counts)), counts)
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(len(labels), len(counts))) + separation * np.eye(len(counts))[labels]
    logits = separation * points + np.log(counts)
    return HeldOutPredictions(logits, labels, np.arange(len(labels)) % 5)


@pytest.mark.parametrize("counts", [(8000, 400), (6000, 2000, 400)])
def test_balanced_offsets_remove_the_class_priors(counts):
    predictions = sample_predictions(counts)
    task = SingleLabelTask(len(counts)).balance_classes(predictions.labels)
    rule = RuleFitter(task, 0, {}).fit_rule(predictions)
    residuals = rule.offsets + np.log(counts) / rule.temperature
    assert np.ptp(residuals) < 0.25
    assert rule.temperature == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("count", [15, 22, 200])
def test_recall_threshold_holds_on_new_positives(count):
    rng, is_positive = np.random.default_rng(0), np.arange(count + 300) < count
    samples = rng.normal(size=(400, len(is_positive))) + 2 * is_positive
    recalls = norm.sf([find_recall_threshold(x, is_positive, 0.9) - 2 for x in samples])
    assert np.mean(recalls >= 0.9) > 0.87
    assert np.median(recalls) < (0.94 if count == 200 else 0.995)


def test_required_positives_follow_the_rule_of_the_minimum():
    count = count_required_positives(0.9)
    assert 0.9**count <= 0.1 < 0.9 ** (count - 1)


def test_several_minimum_recalls_are_met_together():
    fitter = RuleFitter(SingleLabelTask(3), 0, {1: 0.8, 2: 0.85})
    rule = fitter.fit_rule(sample_predictions((3000, 500, 500)))
    logits, labels, _ = sample_predictions((3000, 5000, 5000), seed=1)
    logits += np.log([1, 0.1, 0.1])
    decisions = rule.adjust_logits(logits).argmax(1)
    assert 0.79 < np.mean(decisions[labels == 1] == 1) < 0.87
    assert 0.84 < np.mean(decisions[labels == 2] == 2) < 0.91


def test_multi_label_minimum_recall_sets_only_its_threshold():
    logits, labels, folds = sample_predictions((900, 300))
    predictions = HeldOutPredictions(logits - 8, np.eye(2, dtype=np.uint8)[labels], folds)
    task = MultiLabelTask(2, [0.5, 0.5])
    plain, rule = (RuleFitter(task, 0, x).fit_rule(predictions) for x in ({}, {1: 0.95}))
    assert rule.task.thresholds[0] == plain.task.thresholds[0]
    evaluation = rule.task.evaluate_logits(predictions.labels, predictions.logits)
    assert 0.95 <= rule.task.compute_class_metrics(evaluation)[1].recall < 0.98


def test_cross_fitted_labels_ignore_the_labels_of_their_own_fold():
    predictions = sample_predictions((200, 40))
    fitter, in_fold = RuleFitter(SingleLabelTask(2), 0, {1: 0.9}), predictions.folds == 0
    flipped = predictions._replace(labels=predictions.labels ^ in_fold)
    original, changed = map(fitter.cross_fit_labels, (predictions, flipped))
    assert (original == changed)[in_fold].all()
    assert (original != changed).any()
