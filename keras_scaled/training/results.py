"""A run's results: its metadata, its metrics and its output files."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_scaled.data.loading import Data
from keras_scaled.data.records import Split
from keras_scaled.errors import TrainingError
from keras_scaled.exporters.export import export_model
from keras_scaled.formats import (
    CHECKPOINT,
    FOLD_DIRECTORY,
    FOLD_PREDICTIONS,
    LITERT_MODEL,
    MODEL,
    REPORT,
    RUN_RESULT,
    SERVING,
)
from keras_scaled.messages import format_name_list, warn
from keras_scaled.models.activation_maps import activation_maps
from keras_scaled.models.attachment import attach_metadata
from keras_scaled.recipe.files import to_toml
from keras_scaled.recipe.schema import Recipe
from keras_scaled.report.run_page import MAX_MISTAKES, Misclassification, write_report
from keras_scaled.report.tables import to_csv
from keras_scaled.runs.holdout import HoldoutHead, write_holdout_head
from keras_scaled.runs.litert_cache import write_litert_model
from keras_scaled.runs.metadata import ModelMetadata
from keras_scaled.runs.run import Run
from keras_scaled.runs.splits import get_inherited_keys
from keras_scaled.storage import write_atomically, write_text
from keras_scaled.tasks.base import Task
from keras_scaled.tasks.decision import DecisionRule
from keras_scaled.tasks.factory import restore_task
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.tasks.summary import SPLIT_TITLES, summarize_evaluation
from keras_scaled.training.cross_validation import CrossValidation
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.loop import TrainingResult
from keras_scaled.training.model import TrainingModel, build_inference_model
from keras_scaled.training.step import Trainer
from keras_scaled.training.strategy import describe_strategy


def create_metadata(recipe: Recipe, data: Data, task: Task) -> ModelMetadata:
    """Return the model's metadata before training: its classes, preprocessing and training set."""
    trained_keys = np.union1d(data.splits["train"].keys, get_inherited_keys(recipe))
    if data.unlabeled:
        trained_keys = np.union1d(trained_keys, data.unlabeled.keys)
    config = replace(recipe.data_config, levels=data.levels)
    return ModelMetadata(
        data.class_names, config, trained_keys, data.excluded_keys, task.thresholds
    )


def describe_run(recipe: Recipe, pipeline: InputPipeline) -> dict[str, str]:
    """Return the network, the data and the hardware as text, for the terminal and the report."""
    spec = recipe.get_spec(len(pipeline.data.class_names))
    parts = {**pipeline.data.splits, "unlabeled": pipeline.data.unlabeled}
    return {
        "Network": f"{spec.baseline.name} at {spec.size_label}",
        "Images": ", ".join(f"{len(x):,} {name}" for name, x in parts.items() if x),
        "Classes": format_name_list(pipeline.data.class_names, 10),
        "Hardware": describe_strategy(pipeline.strategy),
    }


def create_run(
    directory: Path,
    metadata: ModelMetadata,
    trainer: Trainer,
    result: TrainingResult,
    rule: DecisionRule,
    evaluations: Mapping[str, Evaluation],
) -> Run:
    """Collect the values of `result.json`. `evaluations` has "val" and any "cv" and "test"."""
    image_size = trainer.recipe.get_spec().image_size
    metrics = {
        name: summarize_evaluation(rule.task, evaluation, metadata.class_names)
        for name, evaluation in evaluations.items()
    }
    val, cv, test = (metrics.get(name, {}) for name in ("val", "cv", "test"))
    return Run(
        path=directory,
        class_names=metadata.class_names,
        image_size=image_size if isinstance(image_size, int) else list(image_size),
        crop=metadata.data_config.crop,
        val_accuracy=val["accuracy"],
        test_accuracy=test.get("accuracy"),
        epochs=len(result.progress.history),
        best_epoch=result.progress.best_epoch,
        seconds=round(result.get_elapsed_seconds(), 2),
        replicas=trainer.strategy.num_replicas_in_sync,
        thresholds=rule.task.thresholds,
        val_map=val.get("mean_average_precision"),
        test_map=test.get("mean_average_precision"),
        temperature=rule.temperature,
        calibration_error=(test or val)["calibration_error"],
        sure_share=(test or val)["sure_share"],
        cv_accuracy=cv.get("accuracy"),
        cv_interval=cv.get("interval"),
        objective="balanced_accuracy" if rule.task.class_weights else "accuracy",
        metrics=metrics,
    )


def write_fold_predictions(run: Run, cv: CrossValidation, evaluation: Evaluation) -> None:
    """Write each image's fold, label and out-of-fold prediction as a table."""
    labels, predictions = map(run.name_labels, (evaluation.labels, evaluation.predictions))
    scores = evaluation.scores.reshape(len(labels), -1).max(1).astype(float).round(6).tolist()
    columns = zip(
        cv.names, (cv.predictions.folds + 1).tolist(), labels, predictions, scores, strict=True
    )
    headings = "file", "fold", "label", "prediction", "score"
    rows = [dict(zip(headings, row, strict=True)) for row in columns]
    write_text(run.path / FOLD_PREDICTIONS, to_csv(rows))


def write_run(
    run: Run,
    recipe: Recipe,
    metadata: ModelMetadata,
    training_model: TrainingModel,
    pipeline: InputPipeline,
    result: TrainingResult,
    evaluations: Mapping[str, Evaluation],
    holdout_head: HoldoutHead | None,
) -> None:
    """Write the model, the report and the exports, and delete the checkpoint.

    `result.json` is written last and marks the run as finished, so an interrupted write is resumed.
    """
    task = restore_task(len(run.class_names), run.thresholds)
    model = build_inference_model(recipe, task, training_model)
    with write_atomically(run.path / MODEL) as temporary_path:
        attach_metadata(model, metadata.json_text).save(temporary_path)
    if holdout_head:
        write_holdout_head(run.path, holdout_head)
    with _warn_on_failure(REPORT):
        split_name = "test" if "test" in evaluations else "val"
        mistakes = _find_worst_mistakes(
            model, task, pipeline.data.splits[split_name], evaluations[split_name]
        )
        # Out-of-fold predictions cover ten times as many images as the validation split.
        report_name = next(name for name in ("test", "cv", "val") if name in evaluations)
        facts = describe_run(recipe, pipeline)
        facts |= {"Kept": run.describe_best_epoch(), "Time": f"{run.seconds:,.0f} s"}
        write_report(
            run.path / REPORT,
            title=run.path.absolute().name,
            history=result.progress.rows,
            class_names=run.class_names,
            split=SPLIT_TITLES[report_name],
            task=task,
            evaluation=evaluations[report_name],
            mistakes=mistakes,
            cost=recipe.get_spec(len(run.class_names)).cost,
            facts=facts | ({"Temperature": f"{run.temperature:g}"} if run.temperature else {}),
            recipe=to_toml(recipe),
        )
    with _warn_on_failure(LITERT_MODEL):
        write_litert_model(run, model, metadata)
    with _warn_on_failure(f"{SERVING}/1"):
        keys = "class_names", "data_config", "thresholds", "ood_detector"
        export_model(
            model, run.path / SERVING, version=1, **{x: getattr(metadata, x) for x in keys}
        )
    RUN_RESULT.write(run.path, run.result)
    (run.path / CHECKPOINT.file).unlink(missing_ok=True)
    shutil.rmtree(run.path / FOLD_DIRECTORY, ignore_errors=True)


@contextmanager
def _warn_on_failure(output_name: str) -> Iterator[None]:
    """Turn an error into a warning, since resuming would raise it again and never finish."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TrainingError) or isinstance(error.__cause__, OSError | TrainingError):
            raise  # A disk error can be fixed before resuming.
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        warn("The model is trained and saved, but %s could not be written: %s", output_name, cause)


def _find_worst_mistakes(
    model: keras.Model, task: Task, split: Split, evaluation: Evaluation
) -> list[Misclassification]:
    """Return the most confident misclassifications, with their class activation maps."""
    indices = np.flatnonzero(~evaluation.is_correct)
    labels = evaluation.labels[indices]
    classes = evaluation.predictions[indices]
    scores = evaluation.scores[indices]
    if task.multi_label:  # Select each image's largest false positive or false negative.
        classes = (np.abs(scores - labels) * (classes != labels)).argmax(1)
        labels, scores = (x[range(len(indices)), classes] for x in (labels, scores))
        scores = np.abs(scores - labels)
    worst = np.argsort(-scores, kind="stable")[:MAX_MISTAKES]
    names = [split.names[index] for index in indices[worst]]
    images = split.images(indices[worst])
    columns = (column[worst].tolist() for column in (labels.astype(int), classes, scores))
    maps = activation_maps(model, images, classes[worst])
    return list(map(Misclassification, names, images, *columns, maps))
