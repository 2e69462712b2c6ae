"""Select the task of a data set or of a stored model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from keras_scaled.tasks.base import Task
from keras_scaled.tasks.multi_label import DEFAULT_THRESHOLD, MultiLabelTask
from keras_scaled.tasks.single_label import SingleLabelTask

if TYPE_CHECKING:
    from keras_scaled.data.loading import Data
    from keras_scaled.data.sources.examples import Examples


def create_task(data: "Data | Examples") -> Task:
    """Return the task that `data.multi_label` declares. The shape of the labels is not used."""
    class_count = len(data.class_names)
    thresholds = [DEFAULT_THRESHOLD] * class_count if data.multi_label else None
    return restore_task(class_count, thresholds)


def restore_task(class_count: int, thresholds: Sequence[float] | None) -> Task:
    """Return the task of a stored model, which has `thresholds` only if it is multi-label."""
    if thresholds is not None and len(thresholds):
        return MultiLabelTask(class_count, list(thresholds))
    return SingleLabelTask(class_count)
