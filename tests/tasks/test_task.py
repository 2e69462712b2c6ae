"""The contract of both tasks, against NumPy and SciPy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, softmax

from keras_scaled.data.config import DataConfig
from keras_scaled.data.loading import Data
from keras_scaled.data.source import Source
from keras_scaled.tasks.factory import create_task, restore_task

LOGITS = np.array([[2, -1, 0.5], [-3, 0.2, 1]], np.float32)


def create_task_for(multi_label):
    return create_task(Data(list("abc"), {}, "", DataConfig(), Source(""), multi_label=multi_label))


@pytest.mark.parametrize("smoothing", [None, 0, 0.3])
def test_single_label_task_uses_softmax_cross_entropy_and_argmax(smoothing):
    task, labels = create_task_for(multi_label=False), np.array([0, 1])
    targets = (1 - (smoothing or 0)) * np.eye(3)[labels] + (smoothing or 0) / 3
    expected = -(targets * np.log(softmax(LOGITS, 1))).sum(1)
    np.testing.assert_allclose(task.compute_losses(LOGITS, labels, smoothing), expected, rtol=1e-5)
    assert task.evaluate_logits(labels, LOGITS).predictions.tolist() == [0, 2]
    assert task.count_correct(tf.constant(LOGITS), tf.constant(labels)) == 1


@pytest.mark.parametrize("smoothing", [None, 0.3])
def test_multi_label_task_uses_binary_cross_entropy_and_exact_match(smoothing):
    task, labels = create_task_for(multi_label=True), np.array([[1, 0, 1], [0, 1, 0]], np.uint8)
    targets = (1 - (smoothing or 0)) * labels + (smoothing or 0) / 3
    expected = -(targets * np.log(expit(LOGITS)) + (1 - targets) * np.log(expit(-LOGITS))).sum(1)
    np.testing.assert_allclose(task.compute_losses(LOGITS, labels, smoothing), expected, rtol=1e-5)
    assert task.evaluate_logits(labels, LOGITS).is_correct.tolist() == [True, False]
    assert task.count_correct(tf.constant(LOGITS), tf.constant(labels, tf.float32)) == 1


@pytest.mark.parametrize("smoothing", [None, 0.1])
def test_soft_labels_never_get_a_sigmoid_loss(smoothing):
    soft_labels = tf.constant([[0.7, 0.3, 0], [0, 0.4, 0.6]])
    with pytest.raises((ValueError, tf.errors.OpError)):
        create_task_for(multi_label=False).compute_losses(LOGITS, soft_labels, smoothing)


@pytest.mark.parametrize(("thresholds", "expected"), [(None, [1]), ([0.3, 0.6, 0.2], [0, 2])])
def test_stored_thresholds_select_the_decision_rule(thresholds, expected):
    task = restore_task(3, thresholds)
    assert task.get_class_indices(task.predict_labels(np.float32([0.3, 0.5, 0.2]))) == expected


def test_decision_rule_does_not_import_tensorflow(python):
    code = """
import sys
import numpy as np
from keras_scaled.tasks import calibration, factory
for thresholds in (None, [0.5, 0.5]):
    factory.restore_task(2, thresholds).predict_labels(np.ones(2))
print("tensorflow" in sys.modules)
"""
    assert python(code).strip() == "False"
