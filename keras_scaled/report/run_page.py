"""A training run's results as one self-contained HTML page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keras_scaled.architecture.cost import Cost
from keras_scaled.report.html import (
    encode_image_uri,
    encode_plot_uri,
    encode_thumbnail_uri,
    render_template,
)
from keras_scaled.report.overlay import overlay
from keras_scaled.report.plots import Panel, Series, plot_panels
from keras_scaled.storage import write_text
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.calibration import compute_calibration_metrics
from keras_scaled.tasks.metrics import (
    ClassMetrics,
    Evaluation,
    compute_confusion_matrix,
    compute_precision_recall_curve,
    find_top_confusions,
)
from keras_scaled.tasks.summary import summarize_evaluation

MAX_MISTAKES = 12
_MAX_CURVES = 4
_MAX_TABLE_CLASSES = 20  # Above this, the confusion matrix is an image.
_MAX_IMAGE_CELLS = 1000  # Above this, adjacent classes share a cell.
_MAX_MARKERS = 30  # Above this, a curve has no markers.


@dataclass(frozen=True)
class Misclassification:
    """A misclassified uint8 image, with the score and activation map of the predicted class.

    In a multi-label task, `prediction` is the class in error, `label` is 1 for a false negative and
    0 for a false positive, and `score` is the absolute error of its score.
    """

    name: str
    image: np.ndarray
    label: int
    prediction: int
    score: float
    activation_map: np.ndarray


def write_report(
    path: Path,
    *,
    title: str,
    history: Sequence[Mapping[str, float]],
    class_names: Sequence[str],
    split: str,
    task: Task,
    evaluation: Evaluation,
    mistakes: Sequence[Misclassification],
    cost: Cost,
    facts: Mapping[str, str],
    recipe: str,
) -> None:
    """Write the report. It has no scripts or external resources, and all strings are escaped.

    `history` has a row per epoch. `evaluation` is that of `split`, one of `SPLIT_TITLES`. The
    `MAX_MISTAKES` most confident of `mistakes` are shown.
    """
    class_metrics = task.compute_class_metrics(evaluation)
    summary = summarize_evaluation(task, evaluation, class_names) if len(evaluation.labels) else {}
    recall_panels = build_precision_recall_panels(task, evaluation, class_metrics, class_names)
    page = render_template(
        "run_page.html",
        title=title,
        split=split,
        names=class_names,
        images=len(evaluation.labels),
        wrong=int((~evaluation.is_correct).sum()),
        multi_label=task.multi_label,
        scores=class_metrics,
        mean_precision=task.compute_mean_average_precision(evaluation),
        summary=summary,
        precision_recall=encode_plot_uri(plot_panels(recall_panels)) if recall_panels else None,
        epochs=history[-1]["epoch"] if history else 0,
        curves=encode_plot_uri(plot_panels(panels))
        if (panels := build_curve_panels(history))
        else None,
        **({} if task.multi_label else _describe_confusions(evaluation, task.class_count)),
        trust=compute_calibration_metrics(task, evaluation),
        mistakes=[
            (
                m,
                encode_thumbnail_uri(m.image),
                encode_thumbnail_uri(overlay(m.image, m.activation_map)),
            )
            for m in sorted(mistakes, key=lambda m: -m.score)[:MAX_MISTAKES]
        ],
        cost=cost,
        facts=facts,
        recipe=recipe,
    )
    write_text(path, page)


def _describe_confusions(evaluation: Evaluation, classes: int) -> dict[str, Any]:
    """Return the template's values for a single-label confusion matrix."""
    pair = evaluation.labels.astype(np.int64), evaluation.predictions.astype(np.int64)
    tabulated = classes <= _MAX_TABLE_CLASSES
    return {
        "matrix": compute_confusion_matrix(*pair, classes).tolist() if tabulated else None,
        "matrix_picture": None if tabulated else _render_confusion_image(*pair, classes),
        "confusions": find_top_confusions(*pair, limit=15),
    }


def build_curve_panels(history: Sequence[Mapping[str, float]]) -> list[Panel]:
    """Return the accuracy, loss and learning rate panels, omitting non-finite values."""

    def build_panel(title: str, key: str, factor: float = 1) -> Panel:
        lines = []
        for label, column in (("training", key), ("validation", f"val_{key}")):
            if rows := [row for row in history if math.isfinite(row.get(column, math.nan))]:
                x, y = [row["epoch"] for row in rows], [factor * row[column] for row in rows]
                lines.append(Series(label, x, y, "line" if len(rows) <= _MAX_MARKERS else "curve"))
        return Panel("epoch", "", lines, title, integer_x=True)

    panels = [build_panel("Accuracy, %", "accuracy", 100), build_panel("Loss", "loss")]
    panels.append(build_panel("Learning rate", "learning_rate"))
    return [x for x in panels if x.series]


def build_precision_recall_panels(
    task: Task, evaluation: Evaluation, metrics: Sequence[ClassMetrics], class_names: Sequence[str]
) -> list[Panel]:
    """Return the curve and the operating point of the classes with the lowest average precision."""
    ranked = sorted((ap, i) for i, x in enumerate(metrics) if (ap := x.average_precision))
    panels = []
    for _, index in ranked[:_MAX_CURVES]:
        positives = task.encode_labels(evaluation.labels)[:, index]
        scores = (evaluation.scores if task.multi_label else evaluation.class_scores)[:, index]
        precisions, recalls = compute_precision_recall_curve(positives, scores)
        # Each precision holds from the previous recall up to its own.
        x, y = 100 * np.r_[0, recalls], 100 * np.r_[precisions, precisions[-1]]
        series = [Series("every threshold", x.tolist(), y.tolist(), "steps")]
        if (precision := metrics[index].precision) is not None:
            recall = metrics[index].recall or 0
            series.append(Series("operating point", [100 * recall], [100 * precision]))
        panels.append(Panel("recall, %", "precision, %", series, class_names[index]))
    return panels


def _render_confusion_image(true: np.ndarray, predicted: np.ndarray, classes: int) -> str:
    """Return the row-normalized confusion matrix as a PNG data URI."""
    cells = min(classes, _MAX_IMAGE_CELLS)
    counts = compute_confusion_matrix(true * cells // classes, predicted * cells // classes, cells)
    # The square root keeps a few mistakes visible beside a full diagonal.
    intensity = np.sqrt(counts / np.maximum(1, counts.sum(axis=1, keepdims=True)))
    picture = Image.fromarray(np.ceil(255 * intensity).astype(np.uint8))
    ramp = Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    picture.putpalette(ImageOps.colorize(ramp, "white", "#08306b", mid="#4292c6").tobytes())
    return encode_image_uri(picture, "png")
