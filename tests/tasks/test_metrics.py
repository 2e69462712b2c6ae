from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_scaled.tasks.metrics import ClassMetrics, compute_confusion_matrix, find_top_confusions
from keras_scaled.tasks.single_label import SingleLabelTask


def test_precision_and_recall_of_a_worked_example():
    labels, predictions = [0, 0, 0, 0, 1, 2], [0, 0, 0, 3, 0, 0]
    task = SingleLabelTask(4)
    evaluation = task.evaluate_scores(np.array(labels), np.eye(4)[predictions])
    assert task.compute_class_metrics(evaluation) == [
        ClassMetrics(
            0.6, 0.75, support=4, f1=2 / 3, roc_auc=0.375, average_precision=pytest.approx(37 / 60)
        ),
        ClassMetrics(None, 0, support=1, f1=0, roc_auc=0.5, average_precision=1 / 6),
        ClassMetrics(None, 0, support=1, f1=0, roc_auc=0.5, average_precision=1 / 6),
        ClassMetrics(0, None, support=0, f1=0, roc_auc=None, average_precision=None),
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3))))
def test_confusion_counts_match_a_counter(pairs):
    labels, predictions, counts = [a for a, _ in pairs], [b for _, b in pairs], Counter(pairs)
    matrix = compute_confusion_matrix(labels, predictions, 5)
    assert matrix.tolist() == [[counts[a, b] for b in range(5)] for a in range(5)]
    errors = sorted((-n, a, b) for (a, b), n in counts.items() if a != b)
    assert find_top_confusions(labels, predictions, 3) == [[a, b, -n] for n, a, b in errors[:3]]
