import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_scaled.tasks.metrics import compute_average_precision
from keras_scaled.tasks.multi_label import MultiLabelTask


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1))
def test_average_precision_is_the_area_under_the_precision_recall_curve(examples):
    labels, scores = np.array(examples).T
    area = recall = 0
    for threshold in sorted(set(scores), reverse=True):
        selected = labels[scores >= threshold]
        gained = selected.sum() / max(labels.sum(), 1) - recall
        area, recall = area + gained * selected.mean(), recall + gained
    assert compute_average_precision(labels, scores) == (
        pytest.approx(area) if labels.any() else None
    )


def test_thresholds_maximize_f1_and_default_to_one_half():
    labels = np.array([[1, 1, 0]] * 30 + [[0, 0, 0]] * 30)
    scores = np.array([[0.305, 0.9, 0.3]] * 30 + [[0.1, 0.1, 0.3]] * 30)
    task = MultiLabelTask(3, [0.05, 0.5, 0.5])
    assert task.fit_thresholds(labels, scores).thresholds == [0.3, 0.5, 0.5]
    first, *_ = task.compute_class_metrics(task.evaluate_scores(labels, scores))
    assert (first.precision, first.recall, first.support) == (0.5, 1, 30)
