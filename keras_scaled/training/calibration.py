"""Fit a trained model's decision rule and OOD detector to held-out images."""

import math
from itertools import islice

import numpy as np

from keras_scaled.data.labels import get_rarest_labels
from keras_scaled.messages import warn
from keras_scaled.runs.objective import resolve_min_recall
from keras_scaled.tasks.decision import (
    DecisionRule,
    HeldOutPredictions,
    RuleFitter,
    count_required_positives,
)
from keras_scaled.tasks.metrics import Evaluation
from keras_scaled.tasks.ood import OodDetector
from keras_scaled.training.input_pipeline import InputPipeline
from keras_scaled.training.loop import TrainingResult
from keras_scaled.training.step import BatchOutputs, Trainer, assign_variables, read_variables

_MIN_VAL_SAMPLES, _MAX_VAL_SAMPLES = 40, 5000
_MIN_CENTROIDS, _MAX_CENTROIDS = 64, 1024
_VAL_FOLD_COUNT = 5


def calibrate_model(
    trainer: Trainer,
    pipeline: InputPipeline,
    val: BatchOutputs,
    out_of_fold: HeldOutPredictions | None,
    detector: OodDetector,
) -> tuple[DecisionRule, dict[str, Evaluation]]:
    """Fit the decision rule and fold it into the model. Return it, and the "val" and "cv" results.

    The rule is fitted to any `out_of_fold` predictions, which start with those of `val`.
    """
    held_out = out_of_fold or divide_validation(val)
    fitter = create_rule_fitter(trainer, pipeline)
    rule = fitter.fit_rule(held_out)
    apply_rule(trainer, rule)
    evaluation = trainer.evaluate(pipeline.iterate_split("val"), rule.task, detector)
    cross_fitted = evaluate_held_out(fitter, rule, held_out)
    _report_min_recall(fitter, cross_fitted, pipeline.data.class_names, bool(out_of_fold))
    if fitter.changes_decisions:  # No image is labeled by a rule that was fitted to it.
        rows = slice(len(val.labels))
        evaluation = evaluation._replace(
            predictions=cross_fitted.predictions[rows], losses=cross_fitted.losses[rows]
        )
    return rule, {"val": evaluation} | ({"cv": cross_fitted} if out_of_fold else {})


def create_rule_fitter(trainer: Trainer, pipeline: InputPipeline) -> RuleFitter:
    min_recall = resolve_min_recall(trainer.recipe, pipeline.data.class_names)
    return RuleFitter(trainer.task, trainer.recipe.label_smoothing, min_recall)


def predict_validation(trainer: Trainer, pipeline: InputPipeline) -> BatchOutputs:
    """Return the validation outputs in order. A mere temperature needs only a sample of them."""
    stride = math.ceil(len(pipeline.data.splits["val"]) / _MAX_VAL_SAMPLES)
    if trainer.recipe.fold_count or create_rule_fitter(trainer, pipeline).changes_decisions:
        stride = 1
    batches = trainer.run_inference(islice(pipeline.iterate_split("val"), 0, None, stride))
    outputs = BatchOutputs(*map(np.concatenate, zip(*batches, strict=True)))
    order = np.argsort(outputs.indices)
    return BatchOutputs(*(column[order] for column in outputs))


def divide_validation(val: BatchOutputs) -> HeldOutPredictions:
    """Return the validation logits in stratified folds, for cross-fitting the decision rule."""
    ranks = np.argsort(np.argsort(get_rarest_labels(val.labels), kind="stable"))
    return HeldOutPredictions(val.logits, val.labels, ranks % _VAL_FOLD_COUNT)


def evaluate_held_out(
    fitter: RuleFitter, rule: DecisionRule, predictions: HeldOutPredictions
) -> Evaluation:
    """Return the scores under `rule`, and labels from rules that were fitted to other folds.

    The losses are from before any offsets, which trade loss for recall on purpose.
    """
    logits, labels, _ = predictions
    task = rule.task
    losses = task.compute_losses(logits / (rule.temperature or 1), labels, 0).numpy()
    scores = task.compute_scores(rule.adjust_logits(logits)).numpy()
    evaluation = task.evaluate_scores(labels, scores, losses=losses)
    return evaluation._replace(predictions=fitter.cross_fit_labels(predictions))


def apply_rule(trainer: Trainer, rule: DecisionRule) -> None:
    """Fold the rule's temperature and offsets into the classifier's weights."""
    classifier = trainer.model.head_weights[-2:]
    assign_variables(classifier, rule.adjust_head(*read_variables(classifier)))


def _report_min_recall(
    fitter: RuleFitter, evaluation: Evaluation, class_names: list[str], is_cross_validated: bool
) -> None:
    """Say what each minimum recall costs in false alarms, and whether it can be promised."""
    positives = fitter.task.encode_labels(evaluation.labels) > 0
    predicted = fitter.task.encode_labels(evaluation.predictions) > 0
    for index, recall in fitter.min_recall.items():
        name, is_positive = class_names[index], positives[:, index]
        hits, alarms = predicted[is_positive, index], predicted[~is_positive, index]
        text = (
            f"With min_recall {recall:g}, the model finds {hits.sum()} of {len(hits)} held-out "
            f"images of '{name}', with {alarms.sum()} false alarms in {len(alarms)}."
        )
        if len(hits) < (required_count := count_required_positives(recall)):
            text += f" Promising that recall takes {required_count} of them, so they are too few."
            text += " Add more." if is_cross_validated else " Set folds=5 to use every image."
        if 2 * alarms.sum() > len(alarms):
            text += " It flags most other images too, so a lower min_recall may be more useful."
        is_contested = len(fitter.min_recall) > 1 and not fitter.task.multi_label
        if is_contested and hits.sum() < recall * len(hits):
            text += " That recall may conflict with another class's: lower one of them."
        warn("%s", text)


def fit_ood_detector(
    trainer: Trainer, pipeline: InputPipeline, result: TrainingResult, val_features: np.ndarray
) -> OodDetector:
    """Cluster the training images' features, and set the threshold on `val_features`."""
    max_centroids = int(np.clip(4 * trainer.task.class_count, _MIN_CENTROIDS, _MAX_CENTROIDS))
    if result.train_sample and not result.progress.best_epoch:  # It saw no augmented image.
        train_features = result.train_sample.features
    else:
        outputs = trainer.run_inference(pipeline.iterate_augmented_sample(5 * max_centroids))
        train_features = np.concatenate([batch.features for batch in outputs])
    if len(val_features) < _MIN_VAL_SAMPLES and len(train_features) > 4:
        # Too few to estimate the threshold, so a quarter of the training sample is held out too.
        val_features = np.vstack([val_features, train_features[::4]])
        train_features = np.delete(train_features, np.s_[::4], 0)
    return OodDetector.fit(train_features, val_features, max_centroids)
